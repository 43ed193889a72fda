"""Which rank trains which client."""

import heapq

import numpy as np

from widefed.data.federation import Indices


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
