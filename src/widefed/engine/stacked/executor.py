"""Training the cohorts of one run or many as one stack, a chunk of clients at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from widefed.data.federation import Examples, Indices
from widefed.engine.stacked.stack import Stack
from widefed.engine.work import Assignment, LocalWork, Trained
from widefed.randomness import Purpose, seed_globals


class StackedExecutor:
    """Slots are filled from a chunk's largest client down.

    Those with steps left are then always neighbours, so a step works on a slice of the stack, and a
    client outside it is frozen whole. Nothing is padded or masked.
    """

    def __init__(
        self, stack: Stack, work: LocalWork, held_by: Callable[[Examples, int], Indices] = Examples.held_by
    ) -> None:
        """`held_by` gives a client's rows as the stack's pool numbers them."""
        self._stack, self._work, self._held_by = stack, work, held_by

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Trained]:
        runs = np.repeat(np.arange(len(assignments)), [len(each.cohort) for each in assignments])
        clients = np.concatenate([each.cohort for each in assignments])
        sizes = np.concatenate([each.data.sizes_of(each.cohort) for each in assignments])
        order = np.lexsort((-sizes, runs))
        for first in range(0, len(order), self._stack.slots):
            chunk = order[first : first + self._stack.slots]
            chunk = chunk[np.argsort(-sizes[chunk], kind="stable")]
            self._train_chunk([assignments[run] for run in runs[chunk]], clients[chunk].tolist())
            yield from self._hand_over(runs[chunk], clients[chunk])

    @torch.no_grad()
    def _train_chunk(self, assignments: list[Assignment], clients: list[int]) -> None:
        """Both lists have an entry for each slot."""
        first = assignments[0]
        seed_globals(self._stack.device, first.seed, Purpose.LAYERS, first.round_number, clients[0])
        self._stack.start(assignments)
        plans = [
            self._work.batches(self._held_by(run.data, client), run.seed, run.round_number, client)
            for run, client in zip(assignments, clients, strict=True)
        ]
        for blocks in zip(*plans, strict=True):
            for first_slot, rows in abreast(blocks):
                self._stack.take_steps(first_slot, rows)

    def _hand_over(self, runs: Indices, clients: Indices) -> Iterator[Trained]:
        weights, buffers, loss_sums = self._stack.results(len(runs))
        for run in np.unique(runs).tolist():
            own = np.flatnonzero(runs == run)
            adjacent = own[-1] - own[0] < len(own)
            slots = slice(own[0], own[-1] + 1) if adjacent else torch.from_numpy(own).to(weights.device)
            own_buffers = {name: stack[slots] for name, stack in buffers.items()}
            yield Trained(run, clients[own], weights[slots], own_buffers, loss_sums[slots])


def abreast(blocks: Sequence[Indices]) -> Iterator[tuple[int, Indices]]:
    """Cut one block of batches for each slot into rectangles: neighbours whose batches have equal size.

    Yields a rectangle's first slot and its rows, [steps, clients, batch size]. Each slot's steps stay
    in order. Among neighbours with one batch size, a later slot must not have more steps.
    """
    first = 0
    for _, neighbours in itertools.groupby(blocks, key=lambda block: block.shape[1]):
        group = list(neighbours)
        taken = 0
        for count in range(len(group), 0, -1):
            steps = len(group[count - 1])
            if steps > taken:
                yield first, np.stack([block[taken:steps] for block in group[:count]], axis=1)
                taken = steps
        first += len(group)
