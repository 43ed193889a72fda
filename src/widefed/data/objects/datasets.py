"""Reading PyTorch Datasets. One with random items, or too large to hold, is read again when it is used."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from widefed.data.byte_list import ByteList
from widefed.data.compact import resident_limit
from widefed.data.federation import BatchKey, Indices
from widefed.data.generators import Generators, Snapshots
from widefed.data.objects.columns import (
    Column,
    Columns,
    Key,
    LengthRange,
    by_key,
    length_range,
    lengths_among,
    named,
    stacked,
    values_of,
    without_labels,
)
from widefed.data.objects.entry import Entry
from widefed.data.reading import BYTES_PER_ROW
from widefed.data.tensors import as_tensor, require_room
from widefed.errors import InputError, RunError
from widefed.randomness import Purpose

# A Dataset that draws from no known generator counts as constant if this many items read the same twice.
ITEMS_COMPARED = 200


class Item(NamedTuple):
    inputs: dict[Key, Tensor]
    target: Tensor

    @property
    def input_bytes(self) -> int:
        return sum(each.nbytes for each in self.inputs.values())

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(map(_as_bytes, (*self.inputs.values(), self.target)))).digest()


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _from_bytes(content: bytes, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)


@dataclass
class Allowance:
    """The bytes of Datasets' items that may still be kept. All the clients share them."""

    left: int = field(default_factory=resident_limit)


class DatasetReader:
    """`as_record` turns each item into a dict with labels. Without it, items are such dicts or pairs."""

    def __init__(
        self, dataset: Any, owner: str, as_record: Callable[[Any], Mapping[str, Any]] | None = None
    ) -> None:
        self._dataset, self.owner, self._as_record = dataset, owner, as_record
        self._is_iterable = isinstance(dataset, IterableDataset)
        self._generators = Generators(dataset)
        self._keys: list[Key] | None = None
        self._is_record = False
        self._count = 0
        self._compared: dict[int, bytes] = {}  # The digests of some items of the first reading.
        self._snapshots: Snapshots | None = None  # The generators' states before each of its items.
        self._last_pass: tuple[object, Columns, Column] | None = None
        self.reorders = False

    def entry(self, allowance: Allowance) -> Entry:
        """The first reading, which gives the labels and the rows to evaluate on, and takes one pass."""
        with self._generators.own_keyed(0, Purpose.SETUP):
            before = self._generators.snapshot()
            items = self._read_if_small(allowance)
            if items is None:
                self._generators.restore(before)
                targets, lengths = self._survey()
                read: Callable[[Indices], Columns] = self._repeat_first_reading
            elif not items:
                return Entry(self.owner, torch.empty(0), lambda rows: {}, {})
            else:
                columns, targets = self._stacked(items)
                lengths = {key: length_range(column) for key, column in columns.items()}
                allowance.left -= sum(values_of(column).nbytes for column in columns.values())

                def read(rows: Indices) -> Columns:
                    return {key: column[rows] for key, column in columns.items()}

            drew = self._generators.snapshot() != before
        self._count = len(targets)
        if not drew:
            self._snapshots = None
        with self._generators.keyed(1, Purpose.SETUP):
            if items and self._is_iterable:
                is_random = self._passes_differ(items, list(self._all_items()), drew)
            else:
                is_random = drew or any(self._at(row).digest() != was for row, was in self._compared.items())
        return Entry(self.owner, targets, read, lengths, self._is_record, self if is_random else None)

    def _read_if_small(self, allowance: Allowance) -> list[Item] | None:
        """None as soon as it is clear that the items must be streamed."""
        items, largest, checked = [], 0, 0
        known = len(self._dataset) if hasattr(self._dataset, "__len__") else 0
        require_room(known * BYTES_PER_ROW)
        for item in self._first_pass():
            items.append(item)
            largest = max(largest, item.input_bytes)
            size = max(known, len(items)) * largest
            if size > allowance.left and not self._is_iterable:
                return None
            if size > 2 * checked:
                checked = size
                remedy = "Only a Dataset with __getitem__ can be streamed." * self._is_iterable
                require_room(2 * size, remedy=remedy or "Use fewer or smaller examples.")
        return items

    def _survey(self) -> tuple[Column, dict[Key, LengthRange]]:
        """The targets and the inputs' lengths, from a pass that keeps no inputs."""
        self._snapshots = Snapshots()
        self._snapshots.append(self._generators.snapshot())
        contents, target_shapes = ByteList(), []
        shapes: dict[Key, set[torch.Size]] = {}
        for item in self._first_pass():
            self._snapshots.append(self._generators.snapshot())
            if not contents:
                require_room(3 * len(self._dataset) * item.target.nbytes, "holding the targets")
            contents.append(_as_bytes(item.target))
            target_shapes.append((item.target.dtype, item.target.shape))
            for key, tensor in item.inputs.items():
                shapes.setdefault(key, set()).add(tensor.shape)
        lengths = {key: lengths_among(own, self.owner) for key, own in shapes.items()}
        targets = [_from_bytes(contents[row], *form) for row, form in enumerate(target_shapes)]
        return stacked(targets, self.owner), lengths

    def _first_pass(self) -> Iterator[Item]:
        last = -1 if self._is_iterable else len(self._dataset) - 1
        compared = set(np.linspace(0, last, ITEMS_COMPARED).astype(np.int64).tolist()) if last >= 0 else ()
        for row, item in enumerate(self._all_items()):
            if row in compared:
                self._compared[row] = item.digest()
            yield item

    def _repeat_first_reading(self, rows: Indices) -> Columns:
        """Each item gets the random draws that it had then, so streaming changes no value."""
        if self._snapshots is None:
            return self._stacked([self._at(row) for row in rows.tolist()])[0]
        items = []
        with self._generators.keyed(0, Purpose.SETUP):
            for row in rows.tolist():
                self._generators.restore(self._snapshots[row])
                items.append(self._at(row))
        return self._stacked(items)[0]

    def _passes_differ(self, first: list[Item], second: list[Item], drew: bool) -> bool:
        """A pass that only shuffles the items changes nothing, and an exhausted stream has nothing new."""
        ours, theirs = ([item.digest() for item in items] for items in (first, second))
        if not theirs:
            return False
        if len(ours) != len(theirs):
            raise InputError(
                f"{self.owner}: the IterableDataset gave {len(ours):,} items and then {len(theirs):,}. "
                "Every pass must give the same number."
            )
        self.reorders = not all(a.target.equal(b.target) for a, b in zip(first, second, strict=True))
        return drew if ours == theirs else sorted(ours) != sorted(theirs)

    def read_again(self, indices: Indices, key: BatchKey, part: int) -> tuple[Columns, Column]:
        """New draws of these items. `part` tells apart the Datasets that share a batch."""
        if self._is_iterable:
            epoch = key.seed, key.round_number, key.epoch, part
            if self._last_pass is None or self._last_pass[0] != epoch:
                with self._generators.keyed(key.seed, Purpose.TRANSFORMS, *epoch[1:]):
                    items = list(self._all_items())
                if len(items) != self._count:
                    raise RunError(
                        f"{self.owner}: the Dataset now gives {len(items):,} items, and not {self._count:,}."
                    )
                self._last_pass = epoch, *self._stacked(items)
            _, columns, targets = self._last_pass
            return {name: column[indices] for name, column in columns.items()}, targets[indices]
        with self._generators.keyed(
            key.seed, Purpose.TRANSFORMS, key.round_number, key.client, key.step, part
        ):
            return self._stacked([self._at(row) for row in indices.tolist()])

    def _all_items(self) -> Iterable[Item]:
        if self._is_iterable:
            return map(self._converted, self._dataset)
        return map(self._at, range(len(self._dataset)))

    def _at(self, row: int) -> Item:
        return self._converted(self._dataset[row])

    def _converted(self, item: Any) -> Item:
        if self._as_record:
            item = self._as_record(item)
        if isinstance(item, Mapping):
            self._is_record, item = True, without_labels(item, self.owner)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(
                f"{self.owner}: each item of a Dataset must be an (input, target) pair, or a dict with "
                "labels."
            )
        inputs = by_key(item[0], self.owner)
        self._keys = self._keys or list(inputs)
        if list(inputs) != self._keys:
            raise InputError(f"{self.owner}: the Dataset's items do not all have the same inputs.")
        tensors = {key: as_tensor(values, named(self.owner, key)) for key, values in inputs.items()}
        return Item(tensors, as_tensor(item[1], self.owner))

    def _stacked(self, items: Sequence[Item]) -> tuple[Columns, Column]:
        columns = {key: stacked([item.inputs[key] for item in items], self.owner) for key in items[0].inputs}
        return columns, stacked([item.target for item in items], self.owner)
