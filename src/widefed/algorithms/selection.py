"""Algorithms that choose their own cohort."""

from dataclasses import dataclass

import torch

from widefed.algorithms.candidates import Candidates, Ids
from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.views import Server
from widefed.errors import InputError
from widefed.parts import Count


@dataclass(frozen=True)
class PowerOfChoice(FedAvg):
    """Each cohort is made of the candidates on which the global model's loss is highest.

    The candidates are drawn in proportion to their rows. This is pow-d of Cho et al. 2022.

    Args:
        candidates: The number of clients to choose from. The default is twice `per_round`.
        stale: Whether to rank them by their last training loss, and ask nobody. That is the paper's rpow-d.
    """

    name = "power-of-choice"
    default_weighting = "uniform"  # The draw already favours large clients.
    candidates: Count | None = None
    stale: bool = False

    def select(self, server: Server, clients: Candidates) -> Ids:
        size, wanted = clients.cohort_size, self.candidates or 2 * clients.cohort_size
        if wanted < size:
            raise InputError(
                f"{self.name} chooses {size:,} clients from candidates={wanted}. Raise candidates, or lower "
                "per_round."
            )
        drawn = torch.multinomial(clients.examples, min(wanted, int(clients.examples.count_nonzero())))
        drawn = drawn[torch.randperm(len(drawn))]  # Ties are broken at random.
        losses = clients.last_loss[drawn] if self.stale else clients.loss(drawn)
        return drawn[losses.argsort(descending=True, stable=True)[:size]]
