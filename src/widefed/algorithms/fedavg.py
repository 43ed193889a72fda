"""Federated algorithms. Weights are flat vectors on the last axis, so one formula serves any stack."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from widefed.parts import Part, by_name


@dataclass(frozen=True)
class FedAvg(Part):
    """w ← w + α Σ q_k (w_k − w), where client k reaches w_k from w by local steps."""

    name = "fedavg"
    single_gradient: ClassVar[bool] = False

    def client_update(self, start: Tensor, trained: Tensor) -> Tensor:
        """What a client returns: w_k − w."""
        return trained - start

    def server_update(self, weights: Tensor, aggregate: Tensor, server_lr: float) -> Tensor:
        """The next global weights: w + α·aggregate."""
        return weights.add(aggregate, alpha=server_lr)


@dataclass(frozen=True)
class FedSGD(FedAvg):
    """w ← w − αη Σ q_k ∇F_k(w), which is FedAvg with one plain step on each client."""

    name = "fedsgd"
    single_gradient = True


ALGORITHMS = by_name(FedAvg, FedSGD)
