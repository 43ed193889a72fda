"""Arrays that are too large to hold, and are read from their files a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.compact import BLOCK_BYTES, resident_limit
from widefed.data.federation import Indices, by_part, offsets_of


@dataclass(frozen=True, eq=False)
class StreamedArray:
    """Stands in for an array, with the members that the readers of files need."""

    count: int
    read: Callable[[Indices], NDArray[Any]]  # A new array of these rows.

    @cached_property
    def _first_row(self) -> NDArray[Any]:
        return self.read(np.arange(min(1, self.count)))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return self.read(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self._first_row.shape[1:]

    @property
    def ndim(self) -> int:
        return self._first_row.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first_row.dtype

    @property
    def nbytes(self) -> int:
        return self.count * self._first_row.nbytes


Array = NDArray[Any] | StreamedArray


def blocks_of_rows(values: Array, rows: Indices) -> Iterator[NDArray[Any]]:
    size = max(1, BLOCK_BYTES // (math.prod(values.shape[1:]) * values.dtype.itemsize))
    return (values[rows[first : first + size]] for first in range(0, len(rows), size))


def concatenated(arrays: Sequence[Array]) -> Array:
    """Streamed if it is too large to hold. Otherwise it is in row-major order, and takes at most one copy."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    offsets, shape = offsets_of([len(array) for array in arrays]), arrays[0].shape[1:]
    count = int(offsets[-1])

    def read(rows: Indices) -> NDArray[Any]:
        values = np.empty((len(rows), *shape), dtype)
        for part, positions, own in by_part(offsets, rows):
            values[positions] = arrays[part][own]
        return values

    held = [array for array in arrays if isinstance(array, np.ndarray)]
    if len(held) < len(arrays):
        return StreamedArray(count, read)
    if len(held) == 1:
        return np.ascontiguousarray(held[0])
    if dtype.kind != "U" and count * math.prod(shape) * dtype.itemsize > resident_limit():
        return StreamedArray(count, read)
    return np.concatenate(held, out=np.empty((count, *shape), dtype))
