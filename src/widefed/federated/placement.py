"""Which rank trains which client."""

import heapq
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.ranks import Ranks


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    work: Indices  # For each client, the examples that it sees in a round.
    clients_keep_state: bool

    @cached_property
    def is_owned(self) -> NDArray[np.bool_]:
        """For each client, whether this rank keeps its state."""
        return self._own_share(self.work)

    @property
    def state_is_sharded(self) -> bool:
        """Whether the ranks hold the clients' state between them, so that a checkpoint takes them all."""
        return self.ranks.size > 1 and self.clients_keep_state

    def trained_here(self, members: Indices) -> NDArray[np.bool_]:
        """For each member of a cohort, whether this rank trains it."""
        return self.is_owned[members] if self.clients_keep_state else self._own_share(self.work[members])

    def _own_share(self, work: Indices) -> NDArray[np.bool_]:
        if self.ranks.size == 1:
            return np.ones(len(work), bool)
        return np.equal(balanced(work, self.ranks.size), self.ranks.rank)


def balanced(work: Indices, ranks: int) -> Indices:
    """A rank for each task: the longest first, each to the rank that has least so far.

    The busiest rank then has at most 4/3 of the least possible (Graham 1969).
    """
    owners = np.zeros(len(work), np.int64)
    loads = [(0, rank) for rank in range(ranks)]
    for task in np.argsort(-work, kind="stable").tolist():
        load, owners[task] = loads[0]
        heapq.heapreplace(loads, (load + int(work[task]), loads[0][1]))
    return owners
