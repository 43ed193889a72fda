"""FLANDERS (Gabrielli et al. 2023): keep the clients whose models are nearest to a forecast of them.

Θ_t has a row for each client, with a sample of its weights in round t. The server fits Θ_t ≈ AΘ_{t−1}B to the
last rounds by alternating least squares, and averages the `keep` clients that it predicted best. The others'
rows take the new global model, so that an attacker cannot shape later forecasts.
"""

from dataclasses import dataclass

import torch

from widefed.algorithms import FedAvg


def forecast(history, iterations=10, ridge=1e-3):
    """AΘB for the last Θ in `history`, which is [rounds, clients, sampled weights]."""

    def fitted(inputs, outputs):
        """The M that minimises Σ‖M·input − output‖² + ridge·‖M‖²."""
        gram = (inputs @ inputs.mT).sum(0) + ridge * torch.eye(inputs.shape[1]).to(inputs)
        return torch.linalg.solve(gram, (outputs @ inputs.mT).sum(0), left=False)

    before, after = history[:-1].double(), history[1:].double()
    right = torch.eye(history.shape[2]).to(before)
    for _ in range(iterations):
        left = fitted(before @ right, after)
        right = fitted((left @ before).mT, after.mT).mT
    return (left @ after[-1] @ right).to(history)


@dataclass(frozen=True)
class FLANDERS(FedAvg):
    reads_messages = True
    clients: int = 10  # At least the run's number.
    keep: int = 8
    window: int = 2
    sampled: int = 500

    def _sample(self, weights):
        return weights[..., :: max(1, weights.shape[-1] // self.sampled)][..., : self.sampled]

    def server_state(self, weights):
        return {"history": self._sample(weights).repeat(self.window, self.clients, 1)}

    def server_update(self, server, aggregate):
        history, updates = server.state["history"], server.messages["update"]
        seen = self._sample(server.weights + updates)
        kept = (seen - forecast(history)[server.senders]).norm(dim=1).argsort()[: self.keep]
        weights = (
            server.weights + server.lr * server.examples[kept] @ updates[kept] / server.examples[kept].sum()
        )
        latest = self._sample(weights).repeat(self.clients, 1).index_copy(0, server.senders[kept], seen[kept])
        return weights, {"history": torch.cat([history[1:], latest[None]])}
