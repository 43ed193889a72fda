"""The one tensor of inputs and one of targets from which a stack's steps take their rows.

A replayed step reads fixed addresses. So the pools of runs that have encoded or labelled their rows in
different ways are laid end to end, and rows that must be decoded or drawn go through a staging buffer.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from widefed import memory
from widefed.data.compact import row_bytes
from widefed.data.federation import BatchKey, Examples, Indices, offsets_of

STAGING_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
MOST_STAGED_ROWS = 1 << 16


class Pools:
    def __init__(self, sets: Sequence[Examples], rows_per_step: int) -> None:
        """`sets` has each run's training rows. No step takes more than `rows_per_step` over all clients."""
        self._sets = sets  # Kept, so that the identities of their tensors stay theirs.
        self._pools: list[Examples] = []
        self._places: dict[tuple[int, int], int] = {}
        for each in sets:
            alike = (place for place, pool in enumerate(self._pools) if _is_same_pool(each, pool))
            place = self._places[id(each.inputs), id(each.targets)] = next(alike, len(self._pools))
            if place == len(self._pools):
                self._pools.append(each)
        self._starts = offsets_of([len(pool.inputs) for pool in self._pools])
        tensors = [pool.inputs for pool in self._pools if isinstance(pool.inputs, Tensor) and not pool.redraw]
        self._is_staged = len(tensors) < len(self._pools)
        self.joined = first = sets[0]
        device = first.inputs.device
        if self._is_staged:
            fitting = min(MOST_STAGED_ROWS, STAGING_BYTES[device.type] // row_bytes(first.inputs))
            rows = max(rows_per_step, fitting)
            remedy = "Use a smaller batch_size or chunk_size."
            memory.require(2 * rows * row_bytes(first.inputs), device, "holding a step's batches", remedy)
            self.joined = Examples.in_order(*first.first_rows(rows))
        elif len(tensors) > 1:
            needed = sum(each.nbytes for each in tensors)
            memory.require(needed, device, "holding each run's data", "Use fewer runs or rows.")
            self.joined = first.over(torch.cat(tensors), torch.cat([each.targets for each in self._pools]))

    def held_by(self, data: Examples, client: int) -> Indices:
        """The client's rows, numbered through all the pools."""
        rows: Indices = data.held_by(client) + self._starts[self._places[id(data.inputs), id(data.targets)]]
        return rows

    def made_ready(self, rows: Indices, keys: Sequence[Iterator[BatchKey]]) -> Iterator[Indices]:
        """These steps as rows of `joined`, a few at a time. Each part is valid until the next is yielded.

        `rows` has shape [steps, clients, batch size], and `keys` has an entry for each of the clients.
        """
        if not self._is_staged:
            yield rows
            return
        fitting = len(self.joined) // rows[0].size
        for first in range(0, len(rows), fitting):
            yield self._stage(rows[first : first + fitting], keys)

    def _stage(self, rows: Indices, keys: Sequence[Iterator[BatchKey]]) -> Indices:
        """Each client's rows come to lie together, and so do those of each pool."""
        steps, _, batch_size = rows.shape
        homes = np.searchsorted(self._starts, rows[0, :, 0], "right") - 1
        staged, filled = np.empty_like(rows), 0
        for home in np.unique(homes).tolist():
            pool, clients = self._pools[home], np.flatnonzero(homes == home)
            own = rows[:, clients].swapaxes(0, 1) - self._starts[home]
            inputs, targets = (
                each[filled : filled + own.size] for each in (self.joined.inputs, self.joined.targets)
            )
            for buffer, values in zip((inputs, targets), pool.take(own.flatten()), strict=True):
                buffer.copy_(values)
            if pool.redraw:
                batches = zip(inputs.split(batch_size), targets.split(batch_size), strict=True)
                for position, batch in enumerate(batches):
                    client, step = divmod(position, steps)
                    pool.redraw(own[client, step], next(keys[clients[client]]), batch)
            staged[:, clients] = (filled + np.arange(own.size)).reshape(own.shape).swapaxes(0, 1)
            filled += own.size
        return staged


def _is_same_pool(ours: Examples, theirs: Examples) -> bool:
    return (
        ours.inputs is theirs.inputs
        and ours.redraw is theirs.redraw
        and (ours.targets is theirs.targets or ours.targets.equal(theirs.targets))
    )
