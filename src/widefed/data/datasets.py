"""Reading PyTorch Datasets. A Dataset with random items is read again whenever a client trains."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from widefed.data.federation import BatchKey, Examples, Indices, Pair
from widefed.data.generators import Generators
from widefed.data.tensors import as_tensor, require_room
from widefed.errors import InputError, RunError
from widefed.randomness import Purpose

# A Dataset that draws from no known generator counts as constant if this many items read the same twice.
ITEMS_COMPARED = 200


def read_dataset(dataset: Any, owner: str) -> tuple[Pair, "DatasetReader | None"]:
    """A first reading, for labels and evaluation, and a reader for training if the Dataset is random."""
    reader = DatasetReader(dataset, owner)
    first, is_random = reader.read_first()
    return first, reader if is_random else None


class DatasetReader:
    def __init__(self, dataset: Any, owner: str) -> None:
        self._dataset, self.owner = dataset, owner
        self._is_iterable = isinstance(dataset, IterableDataset)
        self._generators = Generators(dataset)
        self._shapes: list[torch.Size] = []
        self._last_pass: tuple[object, Pair] | None = None
        self.reorders = False  # Whether the order of the items changes from pass to pass.

    def read_first(self) -> tuple[Pair, bool]:
        """All items, and whether another reading could differ."""
        with self._generators.own_keyed(0, Purpose.SETUP):
            before = self._generators.snapshot()
            first = self._read_all()
            drew = self._generators.snapshot() != before
        self._shapes = [tensor.shape for tensor in first]
        if not len(first[0]):
            return first, False
        with self._generators.keyed(1, Purpose.SETUP):
            if self._is_iterable:
                return first, self._passes_differ(first, self._read_all(), drew)
            indices = np.unique(np.linspace(0, len(first[0]) - 1, ITEMS_COMPARED).astype(np.int64))
            return first, drew or _digests(self._read(indices)) != _digests(_rows(first, indices))

    def _passes_differ(self, first: Pair, second: Pair, drew: bool) -> bool:
        """A pass that only shuffles the items changes nothing, and an exhausted stream has nothing new."""
        ours, theirs = _digests(first), _digests(second)
        if not theirs:
            return False
        if len(ours) != len(theirs):
            raise InputError(
                f"{self.owner}: the IterableDataset gave {len(ours):,} items and then {len(theirs):,}. "
                "Every pass must give the same number."
            )
        self.reorders = not first[1].equal(second[1])
        return drew if ours == theirs else sorted(ours) != sorted(theirs)

    def read_again(self, indices: Indices, key: BatchKey, part: int) -> Pair:
        """New draws of these items. `part` tells apart the Datasets that share a batch."""
        if self._is_iterable:
            epoch = key.seed, key.round_number, key.epoch, part
            if self._last_pass is None or self._last_pass[0] != epoch:
                with self._generators.keyed(key.seed, Purpose.TRANSFORMS, *epoch[1:]):
                    self._last_pass = epoch, self._like_first(self._read_all(), self._shapes[0][0])
            return _rows(self._last_pass[1], indices)
        with self._generators.keyed(
            key.seed, Purpose.TRANSFORMS, key.round_number, key.client, key.step, part
        ):
            return self._like_first(self._read(indices), len(indices))

    def _like_first(self, pair: Pair, rows: int) -> Pair:
        for new, first in zip(pair, self._shapes, strict=True):
            if new.shape != (rows, *first[1:]):
                raise RunError(
                    f"{self.owner}: the Dataset now gives {len(new):,} items of shape {list(new.shape[1:])}, "
                    f"where {rows:,} of shape {list(first[1:])} were expected."
                )
        return pair

    def _read_all(self) -> Pair:
        return self._stacked(self._all_items())

    def _all_items(self) -> Iterator[Any]:
        dataset = self._dataset
        items = dataset if self._is_iterable else (dataset[index] for index in range(len(dataset)))
        for index, item in enumerate(items):
            if index == 0 and hasattr(dataset, "__len__"):
                require_room(2 * len(dataset) * sum(tensor.nbytes for tensor in self._stacked([item])))
            yield item

    def _read(self, indices: Indices) -> Pair:
        return self._stacked(self._dataset[index] for index in indices.tolist())

    def _stacked(self, items: Iterable[Any]) -> Pair:
        pairs = []
        for item in items:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"{self.owner}: each item of a Dataset must be an (input, target) pair.")
            pairs.append([as_tensor(values, self.owner) for values in item])
        if len({(x.shape, y.shape) for x, y in pairs}) > 1:
            raise InputError(
                f"{self.owner}: the Dataset's items differ in shape. Pad or resize them to one shape."
            )
        if not pairs:
            return torch.empty(0), torch.empty(0)
        return torch.stack([x for x, _ in pairs]), torch.stack([y for _, y in pairs])


@dataclass(frozen=True)
class RandomDatasets:
    """The batch source for a pool of Datasets' first readings. A constant Dataset has no reader."""

    readers: Sequence[DatasetReader | None]
    offsets: Indices

    def require_stable_order(self) -> None:
        """Rows can be partitioned or held out only if every reading has them in the same order."""
        for reader in self.readers:
            if reader and reader.reorders:
                raise InputError(
                    f"{reader.owner} is an IterableDataset whose items and their order change from pass to "
                    "pass, so its rows cannot be partitioned or held out. Give a Dataset with __getitem__."
                )

    def __call__(self, pool: Examples, rows: Indices, keys: Sequence[BatchKey]) -> Pair:
        batches = pool.take(rows.ravel())
        for number, (batch, key) in enumerate(zip(rows, keys, strict=True)):
            origins = np.searchsorted(self.offsets, batch, "right") - 1
            for origin in np.unique(origins).tolist():
                if reader := self.readers[origin]:
                    own = np.flatnonzero(origins == origin)
                    drawn = reader.read_again(batch[own] - self.offsets[origin], key, origin)
                    for tensor, values in zip(batches, drawn, strict=True):
                        tensor[number * len(batch) + own] = values.reshape(-1, *tensor.shape[1:]).to(tensor)
        return batches


def _rows(pair: Pair, indices: Indices) -> Pair:
    return pair[0][indices], pair[1][indices]


def _digests(pair: Pair) -> list[bytes]:
    """A digest of each item."""
    if not len(pair[0]):
        return []
    rows = torch.cat([each.reshape(len(each), -1).contiguous().view(torch.uint8) for each in pair], 1)
    return [hashlib.sha256(row).digest() for row in rows.numpy()]
