"""One set of a user's examples, such as a client's, before it joins the others in a pool."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from widefed.data.federation import BatchKey, Indices
from widefed.data.objects.columns import Column, Columns, Key, LengthRange


class Redraws(Protocol):
    """Reads the items of a random Dataset anew."""

    owner: str
    reorders: bool  # Whether the order of the items changes from pass to pass.

    def read_again(self, indices: Indices, key: BatchKey, part: int) -> tuple[Columns, Column]: ...


@dataclass(frozen=True, eq=False)
class Entry:
    """Its targets are held in memory. Its inputs need not be."""

    owner: str  # What an error calls it.
    targets: Column
    read: Callable[[Indices], Columns]  # New tensors with the inputs of these rows, the same every time.
    lengths: dict[Key, LengthRange]
    is_record: bool = False  # Whether the inputs are what was left of a dict once its labels were taken.
    redraws: Redraws | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def first_row(self) -> Columns:
        return self.read(np.zeros(1, np.int64))
