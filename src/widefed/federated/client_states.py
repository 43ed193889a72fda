"""What clients remember between rounds. A client has a row only once it has taken part."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from widefed import memory
from widefed.data.federation import Indices
from widefed.errors import RunError
from widefed.ranks import Ranks

# A table goes to the nearest place where it takes no more than this share of the free memory.
MEMORY_SHARE = 0.25
ROWS_COPIED_AT_ONCE = 64
BYTES_SENT_AT_ONCE = 64 << 20

# Some clients' new rows, by the table's name.
Change = tuple[Indices, Mapping[str, Tensor]]


class _Table:
    def __init__(self, like: Tensor, most: int, spill: Path | None) -> None:
        self.places: dict[int, int] = {}
        self.rows = like.new_empty((0, *like.shape[1:]))
        self._most, self._spill, self.device = most, spill, like.device

    def write(self, clients: Indices, values: Tensor) -> None:
        """Doing this again after an interrupt gives the same table."""
        needed = min(self._most, len(self.places) + len(clients))
        if needed > len(self.rows):
            larger = self._allocate(min(self._most, max(needed, 2 * len(self.rows))))
            larger[: len(self.rows)] = self.rows
            self.rows = larger
        places = [self.places.setdefault(client, len(self.places)) for client in clients.tolist()]
        self.rows.index_copy_(0, torch.tensor(places, device=self.rows.device), values.to(self.rows.device))

    def _allocate(self, count: int) -> Tensor:
        shape, dtype = (count, *self.rows.shape[1:]), self.rows.dtype
        size = math.prod(shape) * dtype.itemsize
        for device in (self.device, torch.device("cpu")):
            if size <= MEMORY_SHARE * memory.available(device):
                return torch.empty(shape, dtype=dtype, device=device)
        folder = self._spill or Path(tempfile.gettempdir())
        # A mapped file that meets a full disk would kill the process.
        if size > shutil.disk_usage(folder).free / 2:
            raise RunError(
                f"The clients' state needs {decimal(size)}, which fits neither in memory nor in {folder}."
            )
        with tempfile.TemporaryFile(dir=folder) as file:
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(dtype).view(shape)


@dataclass(frozen=True)
class ClientStates:
    """Tables by name, on the device, in host memory or on disk, with one round's changes not yet written.

    So a round's result exists beside its start, and whichever of the two the run keeps is whole.
    """

    clients: int
    spill: Path | None = None  # Where a table too large for memory goes.
    _tables: dict[str, _Table] = field(default_factory=dict)
    _unwritten: list[Change] = field(default_factory=list)

    def after(self, changes: Sequence[Change]) -> Self:
        """These states stay valid until the new ones are committed."""
        self.commit()
        return replace(self, _unwritten=list(changes))

    def commit(self) -> None:
        for change in self._unwritten:
            self.write(*change)
        self._unwritten.clear()

    def write(self, clients: Indices, rows: Mapping[str, Tensor]) -> None:
        for name, values in rows.items():
            if name not in self._tables:
                self._tables[name] = _Table(values, self.clients, self.spill)
            self._tables[name].write(clients, values)

    def read(self, name: str, clients: Indices, default: Tensor) -> Tensor:
        """A row for each client. `default` broadcasts to the rows, and serves those that have none."""
        found: dict[int, Tensor] = {}
        if table := self._tables.get(name):
            found = {k: table.rows[table.places[k]] for k in clients.tolist() if k in table.places}
        for changed, rows in self._unwritten:
            if name in rows:
                found |= {
                    int(changed[at]): rows[name][at] for at in np.flatnonzero(np.isin(changed, clients))
                }
        result = default.expand(len(clients), *default.shape[1:])
        if not found:
            return result
        return torch.stack(
            [found.get(k, row).to(row.device) for k, row in zip(clients.tolist(), result, strict=True)]
        )

    def holders(self, names: Sequence[str]) -> list[int]:
        """The clients that have a row in any of these tables."""
        written = [self._tables[name].places for name in names if name in self._tables]
        fresh = [clients.tolist() for clients, rows in self._unwritten if rows.keys() & set(names)]
        return sorted(set().union(*written, *fresh))

    def tables(self) -> dict[str, tuple[Indices, Tensor]]:
        """Each table's clients and their rows, which are not copied."""
        self.commit()
        return {
            name: (np.array(list(table.places), np.int64), table.rows[: len(table.places)])
            for name, table in self._tables.items()
        }

    def collected(self, ranks: Ranks, keep: bool = True) -> Self:
        """All ranks' rows, where `keep`. They travel a few at a time, because they may not fit in memory."""
        if ranks.size == 1:
            return self
        whole = type(self)(self.clients, self.spill)
        pieces = [
            (name, clients[first:last], rows[first:last], self._tables[name].device)
            for name, (clients, rows) in self.tables().items()
            for first, last in _slices(len(rows), BYTES_SENT_AT_ONCE // ranks.size // max(1, rows[:1].nbytes))
        ]
        for turn in range(max(ranks.gather(len(pieces)))):
            own = [
                (name, clients, rows.to("cpu", copy=True), device.type)
                for name, clients, rows, device in pieces[turn : turn + 1]
            ]
            for name, clients, rows, kind in itertools.chain(*ranks.gather(own)):
                if keep:
                    whole.write(clients, {name: rows.to(kind)})
        return whole

    def restore(
        self, name: str, clients: Indices, rows: Tensor, wanted: NDArray[np.bool_], device: torch.device
    ) -> None:
        """`wanted` has an entry for every client."""
        places = np.flatnonzero(wanted[clients])
        for first, last in _slices(len(places), ROWS_COPIED_AT_ONCE):
            self.write(
                clients[places[first:last]], {name: rows[torch.from_numpy(places[first:last])].to(device)}
            )


def _slices(count: int, length: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([*range(0, count, max(1, length)), count])
