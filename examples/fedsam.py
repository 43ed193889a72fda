"""FedSAM (Qu et al. 2022) with momentum on the server: an algorithm of one's own."""

from dataclasses import dataclass

import torch

from widefed.algorithms import FedAvg


@dataclass(frozen=True)
class FedSAM(FedAvg):
    rho: float = 0.05
    momentum: float = 0.5

    def gradient(self, client, weights, gradient_at):
        """The gradient at the worst point within rho. Each row of `weights` is a client's."""
        uphill = gradient_at(weights)
        uphill = uphill / (uphill.norm(dim=-1, keepdim=True) + 1e-12)
        return gradient_at(weights + self.rho * uphill)

    def server_state(self, weights):
        return {"velocity": torch.zeros_like(weights)}

    def server_update(self, server, aggregate):
        velocity = self.momentum * server.state["velocity"] + aggregate["update"]
        return server.weights + server.lr * velocity, {"velocity": velocity}
