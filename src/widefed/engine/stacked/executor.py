"""Training the cohorts of one run or many as one stack, a chunk of clients at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import BatchKey, Examples, Indices
from widefed.engine.stacked.pools import Pools
from widefed.engine.stacked.stack import Stack
from widefed.engine.work import ClientTask, LocalWork, StepKind, Trained
from widefed.randomness import Purpose, seed_globals

NO_STEPS = np.empty((0, 0), np.int64)


class StackedExecutor:
    """Slots are filled from the client of a chunk with the most steps down.

    Those with steps left are then neighbours, so a step works on a slice of the stack, and a client
    outside it is frozen whole. Nothing is padded or masked.
    """

    def __init__(self, stack: Stack, work: LocalWork, pools: Pools | None = None) -> None:
        """Without `pools`, every task's data are the stack's own pool."""
        self._stack, self._work, self._pools = stack, work, pools
        self._held_by = pools.held_by if pools else Examples.held_by

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        # A chunk's clients all step in one way, and a general step's function serves one task.
        groups: dict[tuple[StepKind, int], list[int]] = {}
        for position, each in enumerate(tasks):
            groups.setdefault((each.step_kind, position * (each.step_kind is StepKind.GENERAL)), []).append(
                position
            )
        for positions in groups.values():
            yield from self._train_alike(tasks, positions)

    def _train_alike(self, tasks: Sequence[ClientTask], positions: list[int]) -> Iterator[Trained]:
        alike = [tasks[position] for position in positions]
        owners = np.repeat(positions, [len(each.cohort) for each in alike])
        clients = np.concatenate([each.cohort for each in alike])
        steps = np.concatenate([each.steps for each in alike])
        sizes = np.concatenate([each.data.sizes_of(each.cohort) for each in alike])
        order = np.lexsort((-sizes, -steps, owners))
        for first in range(0, len(order), self._stack.slots):
            chunk = order[first : first + self._stack.slots]
            chunk = chunk[np.lexsort((-sizes[chunk], -steps[chunk]))]
            owned = {
                owner: np.flatnonzero(owners[chunk] == owner) for owner in np.unique(owners[chunk]).tolist()
            }
            for owner, own in owned.items():
                self._stack.start(self._slots(own), tasks[owner], tasks[owner].set_up(clients[chunk[own]]))
            self._train_chunk([tasks[owner] for owner in owners[chunk]], clients[chunk], steps[chunk])
            weights, buffers, loss_sums = self._stack.results(len(chunk))
            for owner, own in owned.items():
                slots = self._slots(own)
                own_buffers = {name: stack[slots] for name, stack in buffers.items()}
                yield Trained(owner, clients[chunk[own]], weights[slots], own_buffers, loss_sums[slots])

    def _slots(self, own: Indices) -> slice | Tensor:
        """A slice where one serves, because it copies nothing."""
        adjacent = own[-1] - own[0] < len(own)
        return slice(own[0], own[-1] + 1) if adjacent else torch.from_numpy(own).to(self._stack.device)

    @torch.no_grad()
    def _train_chunk(self, tasks: list[ClientTask], clients: Indices, steps: Indices) -> None:
        """Each argument has an entry for each slot."""
        first = tasks[0]
        seed_globals(self._stack.device, first.seed, Purpose.LAYERS, first.round_number, int(clients[0]))
        self._stack.begin(tasks)
        plans = [
            self._work.batches(self._held_by(each.data, client), count, each.seed, each.round_number, client)
            for each, client, count in zip(tasks, clients.tolist(), steps.tolist(), strict=True)
        ]
        keys = [each.batch_keys(self._work, k) for each, k in zip(tasks, clients.tolist(), strict=True)]
        if not any(each.watch for each in tasks):
            self._take(plans, keys)
            return
        legs = [
            _in_legs(plan, each.watch.stops(count) if each.watch else [count])
            for plan, each, count in zip(plans, tasks, steps.tolist(), strict=True)
        ]
        watches = [each.watch for each in tasks]
        for point, leg in enumerate(itertools.zip_longest(*legs, fillvalue=[])):
            self._take(leg, keys)
            weights = self._stack.results(len(clients))[0]
            for watch in {id(each): each for each in watches if each and point < each.points}.values():
                own = np.flatnonzero([each is watch for each in watches])
                watch.see(point, clients[own], weights[self._slots(own)])

    def _take(self, plans: Sequence[Iterable[Indices]], keys: Sequence[Iterator[BatchKey]]) -> None:
        for blocks in itertools.zip_longest(*plans, fillvalue=NO_STEPS):
            for first_slot, rows in abreast(blocks):
                own = keys[first_slot : first_slot + rows.shape[1]]
                for part in self._pools.made_ready(rows, own) if self._pools else [rows]:
                    self._stack.take_steps(first_slot, part)


def _in_legs(blocks: Iterator[Indices], stops: Sequence[int]) -> Iterator[list[Indices]]:
    """A client's blocks, cut after each of these numbers of steps."""
    block, taken = NO_STEPS, 0
    for stop in stops:
        leg = []
        while taken < stop:
            block = block if len(block) else next(blocks)
            leg.append(block[: stop - taken])
            block, taken = block[len(leg[-1]) :], taken + len(leg[-1])
        yield leg


def abreast(blocks: Sequence[Indices]) -> Iterator[tuple[int, Indices]]:
    """Cut one block of batches for each slot into rectangles: neighbours whose batches have equal size.

    Yields a rectangle's first slot and its rows, [steps, clients, batch size]. Each slot's steps stay
    in order.
    """
    # Stretches of slots, each with the number of steps that all its slots have taken.
    stretches = [(list(range(len(blocks))), 0)]
    while stretches:
        stretch, taken = stretches.pop()
        widths = [blocks[slot].shape[1] * (len(blocks[slot]) > taken) for slot in stretch]
        for width, neighbours in itertools.groupby(
            zip(widths, stretch, strict=True), key=lambda pair: pair[0]
        ):
            if width:
                slots = [slot for _, slot in neighbours]
                shared = min(len(blocks[slot]) for slot in slots)
                yield slots[0], np.stack([blocks[slot][taken:shared] for slot in slots], axis=1)
                stretches.append((slots, shared))
