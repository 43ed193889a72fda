"""Algorithms that change whose updates the server takes, and when."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.views import Client
from widefed.parts import Count, NonNegative


@dataclass(frozen=True)
class BestClient(FedAvg):
    """Each client sends its trained model's score on its training rows, and only the best one uploads."""

    name = "best-client"

    def bid(self, client: Client, trained: Tensor) -> Tensor:
        # The loss, because accuracy often ties at 100% and regression has none.
        loss, _ = client.score(trained)
        return torch.neg(loss)


@dataclass(frozen=True)
class FedBuff(FedAvg):
    """The server steps whenever `buffer` updates have arrived, while others train on. Nguyen et al. 2022."""

    name = "fedbuff"
    buffer: Count | None = None
    exponent: NonNegative = 0.5

    def buffer_size(self, concurrency: int) -> int:
        return self.buffer or min(10, -(-concurrency // 2))

    def discount(self, staleness: int) -> float:
        """(1 + s)^−exponent, for an update to the model of s steps ago."""
        return float((1 + staleness) ** -self.exponent)
