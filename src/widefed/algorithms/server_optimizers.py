"""Optimisers on the server, which take the aggregated update Δ as a negative gradient. α is `server_lr`."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.views import UPDATE, Named, Server
from widefed.parts import BelowOne, Positive


@dataclass(frozen=True)
class FedAvgM(FedAvg):
    """FedAvg with momentum on the server.

        v ← βv + Δ̄,   w ← w + αv

    From Hsu et al. 2019.

    Args:
        momentum: The factor β. At 0, this is FedAvg.
    """

    name = "fedavgm"
    momentum: BelowOne = 0.9

    def server_state(self, weights: Tensor) -> Named:
        return {"velocity": torch.zeros_like(weights)}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        velocity = aggregate[UPDATE].add(server.state["velocity"], alpha=self.momentum)
        return server.weights.add(velocity, alpha=server.lr), {"velocity": velocity}


@dataclass(frozen=True)
class AdaptiveServer(FedAvg):
    """The step that FedAdagrad, FedAdam and FedYogi share. Each defines its own `second_moment`."""

    # A step moves each weight by about α, whatever the size of the update.
    default_server_lr = 0.01
    beta1: BelowOne = 0.9
    tau: Annotated[Positive, Field(le=1e12)] = 1e-3

    def second_moment(self, previous: Tensor, square: Tensor) -> Tensor:
        """The next v, from the previous one and the square of the mean update."""
        raise NotImplementedError

    def server_state(self, weights: Tensor) -> Named:
        return {"mean": torch.zeros_like(weights), "square": torch.full_like(weights, self.tau**2)}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        mean = server.state["mean"].lerp(aggregate[UPDATE], 1 - self.beta1)
        square = self.second_moment(server.state["square"], aggregate[UPDATE].square())
        scale = square.sqrt().add_(self.tau)
        return torch.addcdiv(server.weights, mean, scale, value=server.lr, out=scale), {
            "mean": mean,
            "square": square,
        }


@dataclass(frozen=True)
class FedAdagrad(AdaptiveServer):
    """FedAvg with Adagrad on the server.

        m ← β₁m + (1 − β₁)Δ̄,   v ← v + Δ̄²,   w ← w + αm/(√v + τ)

    It starts from m = 0 and v = τ². `server_lr` defaults to 0.01. From Reddi et al. 2021.

    Args:
        beta1: The decay β₁ of the first moment.
        tau: The constant τ. The smaller it is, the more the step adapts to each weight.
    """

    name = "fedadagrad"
    beta1: BelowOne = 0.0

    def second_moment(self, previous: Tensor, square: Tensor) -> Tensor:
        """v + Δ²."""
        return previous + square


@dataclass(frozen=True)
class FedAdam(AdaptiveServer):
    """FedAvg with Adam on the server.

        m ← β₁m + (1 − β₁)Δ̄,   v ← β₂v + (1 − β₂)Δ̄²,   w ← w + αm/(√v + τ)

    It starts from m = 0 and v = τ², and does not correct the moments' bias. `server_lr` defaults to 0.01.
    From Reddi et al. 2021.

    Args:
        beta1: The decay β₁ of the first moment.
        tau: The constant τ. The smaller it is, the more the step adapts to each weight.
        beta2: The decay β₂ of the second moment.
    """

    name = "fedadam"
    beta2: BelowOne = 0.99

    def second_moment(self, previous: Tensor, square: Tensor) -> Tensor:
        """β₂v + (1 − β₂)Δ²."""
        return previous.lerp(square, 1 - self.beta2)


@dataclass(frozen=True)
class FedYogi(AdaptiveServer):
    """FedAvg with Yogi on the server.

    This is `FedAdam`, with the same parameters, except that the second moment changes additively:

        v ← v − (1 − β₂)·Δ̄²·sign(v − Δ̄²).

    From Reddi et al. 2021.
    """

    name = "fedyogi"
    beta2: BelowOne = 0.99

    def second_moment(self, previous: Tensor, square: Tensor) -> Tensor:
        """v − (1 − β₂)·Δ²·sign(v − Δ²)."""
        return previous - (1 - self.beta2) * square * (previous - square).sign()
