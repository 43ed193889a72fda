"""Finding the steps that neighbouring slots can take together."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from widefed.data.federation import Indices


def joint_steps(blocks: Mapping[int, Indices]) -> Iterator[tuple[int, Indices]]:
    """Given a block of batches for each slot, group the steps of neighbours whose batches have equal size.

    Yields each group's first slot and its rows, [steps, clients, batch size]. A slot's steps stay in order.
    """
    # Ranges of slots, each with the number of steps that all its slots have taken.
    ranges = [(list(range(min(blocks), max(blocks) + 1)), 0)]
    while ranges:
        candidates, taken = ranges.pop()
        batch_sizes = {
            slot: blocks[slot].shape[1] if len(blocks.get(slot, ())) > taken else 0 for slot in candidates
        }
        for batch_size, neighbours in itertools.groupby(candidates, key=batch_sizes.get):
            if batch_size:
                slots = list(neighbours)
                shared = min(len(blocks[slot]) for slot in slots)
                yield slots[0], np.stack([blocks[slot][taken:shared] for slot in slots], axis=1)
                ranges.append((slots, shared))
