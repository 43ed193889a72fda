"""Algorithms that change whose updates the server takes, and when."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.views import Client
from widefed.parts import Count, NonNegative


@dataclass(frozen=True)
class BestClient(FedAvg):
    """Only the client with the lowest training loss uploads its update.

    Each client first sends its trained model's loss on its training rows. From Otiobo 2023, chapter 4.
    """

    name = "best-client"

    def bid(self, client: Client, trained: Tensor) -> Tensor:
        # The loss, because accuracy often ties at 100% and regression has none.
        loss, _ = client.score(trained)
        return torch.neg(loss)


@dataclass(frozen=True)
class FedBuff(FedAvg):
    """Asynchronous training, in which the server steps whenever a buffer of updates is full.

    The other clients train on meanwhile. From Nguyen et al. 2022.

    Args:
        buffer: The number of updates in a step. The default is half of `per_round`, but at most 10.
        exponent: The power p. An update to the model of s steps ago is multiplied by (1 + s)^(−p).
    """

    name = "fedbuff"
    buffer: Count | None = None
    exponent: NonNegative = 0.5

    def buffer_size(self, concurrency: int) -> int:
        return self.buffer or min(10, -(-concurrency // 2))

    def discount(self, staleness: int) -> float:
        """(1 + s)^−exponent, for an update to the model of s steps ago."""
        return float((1 + staleness) ** -self.exponent)
