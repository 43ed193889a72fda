"""Training the cohorts of one run or many as one stack, a chunk of clients at a time."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.graphs import Unsupported
from widefed.data.federation import BatchKey, Indices
from widefed.engine.private.poisson import poisson_blocks
from widefed.engine.stacked.joint_steps import joint_steps
from widefed.engine.stacked.pools import Pools
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.steps import Steps, positions_in_runs
from widefed.engine.work import ClientTask, StepKind, Trained
from widefed.randomness import Purpose, seed_global_rngs

NO_STEPS = np.empty((0, 0), np.int64)
# A chunk with more takes its steps an epoch at a time, so that memory does not grow with their number.
MOST_ROWS_AT_ONCE = 1 << 21


class StackedExecutor:
    """A chunk's clients fill the stack's slots in descending order of their steps.

    Those with steps left are then neighbours, so a step works on a slice of the stack and leaves the clients
    outside it untouched.
    """

    def __init__(self, stack: Slots, pools: Pools) -> None:
        self._stack, self._pools = stack, pools

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        # A chunk's clients share a kind of step and a loss, and a gradient transform belongs to one task.
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, task in enumerate(tasks):
            alone = position if task.step_kind is StepKind.GENERAL else None
            groups[task.step_kind, task.own_loss, alone].append(position)
        for positions in groups.values():
            yield from self._train_alike(tasks, positions)
        self._stack.end_round()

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
            in_slots = owners[chunk]
            owned = {owner: np.flatnonzero(in_slots == owner) for owner in np.unique(in_slots).tolist()}
            for owner, own in owned.items():
                self._stack.start(self._slots(own), tasks[owner], clients[chunk[own]])
            self._train_chunk(
                [tasks[owner] for owner in in_slots.tolist()], clients[chunk], steps[chunk], sizes[chunk]
            )
            for owner, own in owned.items():
                for part in self._parts(own):
                    slots, stack = self._slots(part), self._stack
                    buffers = {name: each[slots] for name, each in stack.buffers.items()}
                    yield Trained(
                        owner,
                        clients[chunk[part]],
                        stack.final_weights(slots),
                        buffers,
                        stack.loss_sums[slots],
                    )

    def _parts(self, own: Indices) -> Iterator[Indices]:
        count = self._stack.results_at_once
        return (own[first : first + count] for first in range(0, len(own), count))

    def _slots(self, own: Indices) -> slice | Tensor:
        """A slice if the slots are adjacent, because indexing by a slice copies nothing."""
        adjacent = own[-1] - own[0] < len(own)
        return slice(own[0], own[-1] + 1) if adjacent else torch.from_numpy(own).to(self._stack.device)

    @torch.no_grad()
    def _train_chunk(self, tasks: list[ClientTask], clients: Indices, steps: Indices, sizes: Indices) -> None:
        """Each argument has an entry for each slot."""
        first, work = tasks[0], self._stack.work
        seed_global_rngs(self._stack.device, first.seed, Purpose.LAYERS, first.round_number, int(clients[0]))
        self._stack.begin(tasks, clients)
        hooks, seen = [task.step_hook for task in tasks], work.examples_seen(sizes, steps)
        pairs = zip(tasks, clients.tolist(), strict=True) if self._pools.is_staged else ()
        keys = [task.batch_keys(work, client) for task, client in pairs]
        if work.is_private:
            self._take_private_steps(tasks, clients, steps, keys)
            return
        needs_blocks = any(hooks) or not 0 < seen.sum() <= MOST_ROWS_AT_ONCE
        if self._stack.takes_whole_clients and not needs_blocks:
            rows = list(self._rows_seen(tasks, clients, seen))
            slots = np.arange(len(clients)).repeat(steps)
            batch_sizes = work.batch_sizes_at(sizes[slots], positions_in_runs(slots))
            self._take_all(Steps(slots, batch_sizes, np.concatenate(rows)), keys)
            return
        plans = [
            work.batches(self._pools.held_by(task.data, client), count, task.seed, task.round_number, client)
            for task, client, count in zip(tasks, clients.tolist(), steps.tolist(), strict=True)
        ]
        if not any(hooks):
            self._take_steps(plans, keys)
            return
        segments = [
            _cut_at(plan, hook.steps_at_points(count) if hook else [count])
            for plan, hook, count in zip(plans, hooks, steps.tolist(), strict=True)
        ]
        for point, segment in enumerate(itertools.zip_longest(*segments, fillvalue=[])):
            self._take_steps(segment, keys)
            for hook in {id(each): each for each in hooks if each and point < each.points}.values():
                for part in self._parts(np.flatnonzero([each is hook for each in hooks])):
                    hook.callback(point, clients[part], self._stack.flat_weights(self._slots(part)))

    def _rows_seen(self, tasks: list[ClientTask], clients: Indices, counts: Indices) -> Iterator[Indices]:
        """Runs that differ only in settings such as the learning rate take the same batches."""
        drawn: dict[Hashable, Indices] = {}
        for task, client, count in zip(tasks, clients.tolist(), counts.tolist(), strict=True):
            plan = count, task.seed, task.round_number, client
            if (key := (id(task.data), *plan)) not in drawn:
                drawn[key] = self._stack.work.rows_seen(self._pools.held_by(task.data, client), *plan)
            yield drawn[key]

    def _take_private_steps(
        self, tasks: list[ClientTask], clients: Indices, steps: Indices, keys: Sequence[Iterator[BatchKey]]
    ) -> None:
        if any(task.step_hook for task in tasks):
            raise Unsupported("the weights are watched between DP-SGD's steps")
        pairs = list(zip(tasks, clients.tolist(), strict=True))
        held = [self._pools.held_by(task.data, client) for task, client in pairs]
        plans = [
            poisson_blocks(task, self._stack.work, client, count)
            for (task, client), count in zip(pairs, steps.tolist(), strict=True)
        ]
        for by_slot in itertools.zip_longest(*plans):
            blocks = {slot: block for slot, block in enumerate(by_slot) if block}
            sizes = [own for own, _ in blocks.values()]
            rows = np.concatenate([held[slot][positions] for slot, (_, positions) in blocks.items()])
            together = Steps(np.repeat(list(blocks), list(map(len, sizes))), np.concatenate(sizes), rows)
            for part in self._pools.staged_examples(together, keys):
                self._stack.take_all(part)

    def _take_all(self, steps: Steps, keys: Sequence[Iterator[BatchKey]]) -> None:
        for part in self._pools.staged_steps(steps, keys):
            self._stack.take_all(part)

    def _take_steps(self, plans: Sequence[Iterable[Indices]], keys: Sequence[Iterator[BatchKey]]) -> None:
        for by_slot in itertools.zip_longest(*plans, fillvalue=NO_STEPS):
            blocks = {slot: block for slot, block in enumerate(by_slot) if len(block)}
            if blocks and self._stack.takes_whole_clients:
                self._take_all(Steps.of_blocks(blocks), keys)
                continue
            if blocks and not self._pools.is_staged:
                self._stack.take_blocks(blocks)
                continue
            for first_slot, rows in joint_steps(blocks) if blocks else ():
                for part in self._pools.staged(rows, keys[first_slot : first_slot + rows.shape[1]]):
                    self._stack.take_blocks(dict(enumerate(part.swapaxes(0, 1), first_slot)))


def _cut_at(blocks: Iterator[Indices], stops: Sequence[int]) -> Iterator[list[Indices]]:
    """A client's blocks in segments, which end after each of these numbers of steps."""
    block, taken = NO_STEPS, 0
    for stop in stops:
        segment = []
        while taken < stop:
            block = block if len(block) else next(blocks)
            segment.append(block[: stop - taken])
            block = block[len(segment[-1]) :]
            taken += len(segment[-1])
        yield segment
