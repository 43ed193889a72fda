"""A user's inputs as columns: a tensor, a dict or a tuple, whose rows may be sequences of unequal length."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from widefed.data.federation import Indices
from widefed.data.tensors import as_tensor, require_room
from widefed.errors import InputError
from widefed.text import listed

LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class Sequences:
    """Rows that differ in length."""

    values: Tensor  # Padded with zeros to the longest.
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Indices) -> "Sequences":
        return Sequences(self.values[rows], self.lengths[rows])


Column = Tensor | Sequences
# A dict's key, a tuple's position, or None for a bare tensor.
Key = str | int | None
Columns = dict[Key, Column]
# The lengths of a column's shortest and longest rows. A row that is one number has length 0.
LengthRange = tuple[int, int]


def values_of(column: Column) -> Tensor:
    return column.values if isinstance(column, Sequences) else column


def length_range(column: Any) -> LengthRange:
    """`column` may also be an array."""
    if isinstance(column, Sequences):
        return int(column.lengths.min()), int(column.lengths.max())
    length = column.shape[1] if column.ndim > 1 else 0
    return length, length


def spanning(*ranges: LengthRange) -> LengthRange:
    return min(shortest for shortest, _ in ranges), max(longest for _, longest in ranges)


def by_key(inputs: Any, owner: str) -> dict[Key, Any]:
    """The members of a dict or a tuple of arrays, or else the inputs themselves. A dict's are sorted."""
    if isinstance(inputs, Mapping):
        if not inputs or not all(isinstance(key, str) for key in inputs):
            raise InputError(f"{owner}: a dict of inputs needs the names of the model's arguments as keys.")
        return {key: inputs[key] for key in sorted(inputs)}
    if isinstance(inputs, tuple) and any(map(has_rows, inputs)):
        return dict(enumerate(inputs))
    return {None: inputs}


def named(owner: str, key: Key) -> str:
    return owner if key is None else f"{owner}: the input {key!r}"


def label_key(record: Mapping[Any, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if key in record), None)


def without_labels(record: Mapping[Any, Any], owner: str) -> tuple[dict[Any, Any], Any]:
    """The inputs and the labels of a dict that has both."""
    if (key := label_key(record)) is None:
        raise InputError(f"{owner}: a dict needs its targets as labels. It has {listed(map(str, record))}.")
    return {name: value for name, value in record.items() if name != key}, record[key]


def has_rows(value: object) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def as_column(values: Any, owner: str) -> Column:
    if isinstance(values, Sequences):
        return values
    if getattr(values, "dtype", None) == np.dtype(object) and values.ndim == 1:
        values = list(values)
    if isinstance(values, list | tuple) and all(map(has_rows, values)) and len(set(map(len, values))) > 1:
        return stacked([as_tensor(row, owner) for row in values], owner)
    return as_tensor(values, owner)


def lengths_among(shapes: set[torch.Size], owner: str) -> LengthRange:
    """The range of the first axis, which is the only one in which examples may differ."""
    if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        raise InputError(
            f"{owner}: the examples differ in shape, as {list(min(shapes))} and {list(max(shapes))} do. Only "
            "their first axis can be padded, so resize them to one shape."
        )
    lengths = [shape[0] if shape else 0 for shape in shapes]
    return min(lengths), max(lengths)


def stacked(rows: Sequence[Tensor], owner: str) -> Column:
    shapes = {row.shape for row in rows}
    if len(shapes) == 1:
        return torch.stack(list(rows))
    lengths_among(shapes, owner)
    # An empty list has no type of its own.
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in rows if len(row)})
    require_room(len(rows) * max(shapes).numel() * dtype.itemsize, remedy="Cut the longest examples.")
    padded = pad_sequence([row.to(dtype) for row in rows], batch_first=True)
    return Sequences(padded, torch.tensor([len(row) for row in rows]))
