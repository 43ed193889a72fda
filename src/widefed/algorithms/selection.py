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
    """Draw `candidates` clients by their sizes, and take those whose loss is highest. Cho et al. 2022.

    This is pow-d. With `stale` it is rpow-d, which ranks by each client's last training loss and asks nobody.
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
