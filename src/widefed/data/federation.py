"""All clients' examples, stored once, with row numbers that say which client has which."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import (
    BLOCK_BYTES,
    CompactInputs,
    Inputs,
    TreeInputs,
    add_to_digest,
    as_inputs,
    compact_if_large,
    moved_to,
    row_bytes,
)
from widefed.data.pixels import ScaledPixels
from widefed.data.preprocessing import Preprocessing
from widefed.data.trees import Tree, tree_leaves

Indices = NDArray[np.int64]
Pair = tuple[Tree, Tensor]  # Inputs and targets.


class BatchKey(NamedTuple):
    """Identifies a batch of a run. A batch source seeds its random draws with it."""

    seed: int
    round_number: int
    client: int
    epoch: int
    step: int


class BatchSource(Protocol):
    """Makes training batches that are not just stored rows. Evaluation always uses the stored rows."""

    def __call__(self, pool: "Examples", rows: Indices, keys: Sequence[BatchKey], /) -> Pair:
        """New tensors like `pool.take(rows.ravel())`. `rows` has a row, and `keys` a key, for each batch."""


def offsets_of(sizes: Sequence[int] | NDArray[Any]) -> Indices:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def by_part(offsets: Indices, rows: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """For parts laid end to end: each part that has any of `rows`, their positions, and their rows in it."""
    parts = np.searchsorted(offsets, rows, "right") - 1
    order = np.argsort(parts, kind="stable")
    distinct, starts = np.unique(parts[order], return_index=True)
    for part, positions in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
        yield part, positions, rows[positions] - offsets[part]


def evenly_spread(
    rows: Indices, labels: NDArray[Any], count: int, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Split `rows` into the rest and a sample of `count`, which is stratified by label."""
    shuffled = rng.permutation(rows)
    ordered = shuffled[np.argsort(labels[shuffled], kind="stable")]
    chosen = ((np.arange(count) + rng.random()) * len(rows) / max(1, count)).astype(np.int64)
    return np.delete(ordered, chosen), ordered[chosen]


@dataclass(frozen=True, eq=False)
class Groups:
    """Which rows of a pool belong together."""

    column: str
    names: NDArray[np.object_]
    of_rows: Indices  # For each row, a position in `names`.


@dataclass(frozen=True)
class Examples:
    """A pool of inputs and targets, shared among holders: holder k has `rows[offsets[k]:offsets[k + 1]]`.

    A holder is usually a client. Partitioning copies no data, so the runs of a sweep share one pool.
    """

    inputs: Inputs
    targets: Tensor
    rows: Indices
    offsets: Indices
    batch_source: BatchSource | None = None  # Without one, training takes the stored rows.

    @classmethod
    def in_order(cls, inputs: Inputs | Tree, targets: Tensor, sizes: Sequence[int] | None = None) -> Self:
        """Holders of these sizes, one after another. By default one holder has everything."""
        inputs = as_inputs(inputs)
        return cls(inputs, targets, np.arange(len(inputs)), offsets_of(sizes or [len(inputs)]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def holders(self) -> Indices:
        """The holder of each of `rows`."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def sizes_of(self, holders: Indices) -> Indices:
        """Unlike `sizes`, this takes no longer when there are many other holders."""
        sizes: Indices = self.offsets[holders + 1] - self.offsets[holders]
        return sizes

    @property
    def has_labels(self) -> bool:
        """Whether each row's target is one class number."""
        return self.targets.dtype == torch.int64 and self.targets.ndim == 1

    def labels(self) -> Indices:
        return self.targets.cpu().numpy()[self.rows]

    def label_counts(self, classes: int) -> Indices:
        """[holders, classes], without ignored labels. It has no columns if the targets are real numbers."""
        holders = len(self.offsets) - 1
        if self.targets.is_floating_point():
            return np.zeros((holders, 0), np.int64)
        labels = self.targets[self.rows].long().cpu().numpy().reshape(len(self), -1)
        cells = (self.holders[:, None] * classes + labels)[(labels >= 0) & (labels < classes)]
        return np.bincount(cells, minlength=holders * classes).reshape(holders, classes)

    def held_by(self, holder: int) -> Indices:
        return self.rows[self.offsets[holder] : self.offsets[holder + 1]]

    def take(self, rows: Indices) -> Pair:
        """A copy of these rows of the pool."""
        index = torch.from_numpy(rows).to(self.inputs.device)
        return self.inputs.index_select(0, index), self.targets.index_select(0, index)

    def training_batches(self, rows: Indices, keys: Iterator[BatchKey]) -> Pair:
        """A batch for each row of the matrix `rows`, laid end to end. Both executors train on these."""
        if self.batch_source:
            return self.batch_source(self, rows, list(itertools.islice(keys, len(rows))))
        return self.take(rows.ravel())

    @property
    def is_resident(self) -> bool:
        """Whether training batches are plain rows of `tensors`, which a stack can then read in place."""
        return not self.batch_source and isinstance(self.inputs, Tensor | TreeInputs)

    @property
    def tensors(self) -> Pair:
        """The whole pool. Only compact inputs are copied."""
        return self.inputs if isinstance(self.inputs, Tensor) else self.inputs[:], self.targets

    def first_rows(self, count: int) -> Pair:
        """A batch to test a model with. Rows repeat if there are too few."""
        return self.take(self.rows[np.arange(count) % len(self)])

    def holds_non_finite(self, rows: Indices) -> bool:
        size = max(1, BLOCK_BYTES // row_bytes(self.inputs))
        batches = (rows[first : first + size] for first in range(0, len(rows), size))
        return not all(
            tensor.isfinite().all() for batch in batches for tensor in tree_leaves(self.take(batch))
        )

    def regroup(self, holdings: Sequence[Indices]) -> Self:
        """New holders, each with the listed rows of the pool."""
        offsets = offsets_of([len(held) for held in holdings])
        return replace(self, rows=np.concatenate(holdings), offsets=offsets)

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """The same holders, with those of their rows that `kept` marks. It has a flag for each pool row."""
        own = kept[self.rows]
        return replace(self, rows=self.rows[own], offsets=offsets_of(own)[self.offsets])

    def without_holders(self, holders: Indices) -> Self:
        """The same holders, of which these have no rows."""
        own = ~np.isin(self.holders, holders)
        return replace(self, rows=self.rows[own], offsets=offsets_of(own)[self.offsets])

    def over(self, inputs: Inputs | Tree, targets: Tensor) -> Self:
        """The same rows of another pool."""
        return replace(self, inputs=as_inputs(inputs), targets=targets, batch_source=None)

    def relabelled(self, relabel: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `relabel` applied to the targets, including those that a batch source makes later."""

        def relabelled_batches(_pool: Examples, rows: Indices, keys: Sequence[BatchKey]) -> Pair:
            inputs, targets = self.training_batches(rows, iter(keys))
            return inputs, relabel(targets)

        return replace(
            self, targets=relabel(self.targets), batch_source=self.batch_source and relabelled_batches
        )

    def split(
        self,
        share: float,
        streams: Iterator[np.random.Generator],
        choose: Callable[[Indices, int, np.random.Generator], tuple[Indices, Indices]],
    ) -> tuple[Self, Self]:
        """What each holder keeps, which is at least a row, and the `share` that it holds out.

        `choose` splits a holder's rows into those two, given how many to hold out and its stream.
        """
        holdings = (self.held_by(holder) for holder in range(len(self.offsets) - 1))
        halves = [
            choose(rows, max(0, min(round(share * len(rows)), len(rows) - 1)), next(streams))
            for rows in holdings
        ]
        return self.regroup([kept for kept, _ in halves]), self.regroup([held for _, held in halves])

    def pooled(self) -> Self:
        return replace(self, offsets=offsets_of([len(self)]))

    def to(self, device: torch.device, dtype: torch.dtype, real_inputs: bool = False) -> Self:
        """Move to `device`. Real numbers take `dtype`, and so do integer inputs if `real_inputs`."""

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        inputs = moved_to(self.inputs, device, cast)
        if real_inputs and not inputs.dtype.is_floating_point:
            if isinstance(inputs, Tensor):
                are_pixels = inputs.dtype == torch.uint8 and inputs.ndim == 4
                decode = ScaledPixels(dtype) if are_pixels else lambda rows: rows.to(dtype)
                inputs = compact_if_large([inputs], decode, "Use fewer examples.")
            else:
                inputs = inputs.mapped(lambda rows: rows.to(dtype))
        return replace(self, inputs=inputs, targets=cast(self.targets.to(device)).contiguous())


def _changed_examples(holder: object, change: Callable[[Examples], Examples]) -> dict[str, Any]:
    return {name: change(each) for name, each in vars(holder).items() if isinstance(each, Examples)}


@dataclass(frozen=True)
class Source:
    """Data as they were read. They have clients if they have `names`, and otherwise need a partition."""

    train: Examples
    test: Examples | None = None
    names: list[str] | None = None
    class_names: Sequence[str] | None = None
    own_test: Examples | None = None  # The rows of `test` that belong to each of `names`.
    left_out: Indices | None = None  # The positions of the table's rows that are not in the pool.
    preprocessing: Preprocessing | None = None
    notes: Sequence[str] = ()  # What was inferred or left out in reading, in sentences.
    groups: Groups | None = None
    classes: int | None = None  # Their number, if the labels must not decide it.

    @property
    def splits(self) -> list[Examples]:
        return [self.train] if self.test is None else [self.train, self.test]

    def mapped(self, change: Callable[[Examples], Examples]) -> Self:
        return replace(self, **_changed_examples(self, change))

    def to(self, device: torch.device, dtype: torch.dtype, real_inputs: bool = False) -> Self:
        """As `Examples.to`. Sets that share a pool still do."""
        pools: dict[int, Examples] = {}

        def moved(examples: Examples) -> Examples:
            if id(examples.inputs) not in pools:
                pools[id(examples.inputs)] = examples.to(device, dtype, real_inputs)
            pool = pools[id(examples.inputs)]
            return replace(examples, inputs=pool.inputs, targets=pool.targets)

        return self.mapped(moved)

    @cached_property
    def outputs(self) -> int:
        """Classes run from 0 to the largest label in any split, so train and test always agree on them."""
        if self.train.targets.is_floating_point():
            return math.prod(self.train.targets.shape[1:])
        if self.class_names:
            return len(self.class_names)
        return self.classes or max(2, 1 + max(int(split.targets.max()) for split in self.splits))

    @cached_property
    def digest(self) -> bytes:
        first, *others = {id(each): each for s in self.splits for each in (s.inputs, s.targets)}.values()
        digest = (
            first.hashed.copy()
            if isinstance(first, CompactInputs)
            else add_to_digest(hashlib.sha256(), first)
        )
        for values in others:
            add_to_digest(digest, values)
        return digest.digest()


@dataclass(frozen=True)
class Federation:
    """A source as one run uses it. Each set of examples but `unseen` has a holder for each of `names`."""

    source: Source
    names: list[str]
    train: Examples
    validation: Examples | None = None
    own_test: Examples | None = None
    partitioned: Examples | None = None  # What a partition gave each client, before any row was held out.
    unseen: Examples | None = None  # Clients that never train. It has a holder for each of `unseen_names`.
    unseen_names: Sequence[str] = ()
    grouped: Examples | None = None  # If `train` has one row for each group, the groups' rows in its order.

    @property
    def test(self) -> Examples | None:
        """The test set that came with the data, or else all the clients' test rows."""
        test = self.source.test or self.own_test
        return test and test.pooled()

    @property
    def target_units(self) -> tuple[float, ...]:
        """The factor that converts each standardised target back to its own units."""
        fitted = self.source.preprocessing
        return fitted.target.deviation if fitted else (1.0,)

    def hold_out(self, share: float, streams: Iterator[np.random.Generator]) -> Self:
        """Move `share` of each client's rows to validation."""

        def at_random(rows: Indices, count: int, rng: np.random.Generator) -> tuple[Indices, Indices]:
            shuffled = rng.permutation(rows)
            return shuffled[count:], shuffled[:count]

        train, validation = self.train.split(share, streams, at_random)
        return replace(self, train=train, validation=validation)

    def hold_out_test(self, share: float, streams: Iterator[np.random.Generator], stratified: bool) -> Self:
        """Move `share` of each client's rows to its test set, which may be `stratified` by label."""
        targets = self.train.targets
        labels = targets.cpu().numpy() if stratified and self.train.has_labels else np.zeros(len(targets))
        train, own_test = self.train.split(
            share, streams, lambda rows, count, rng: evenly_spread(rows, labels, count, rng)
        )
        return replace(self, train=train, own_test=own_test)

    def without_rows_of(self, clients: Indices) -> Self:
        """These clients keep their places and their test rows, but have none to train or validate on."""
        validation = self.validation and self.validation.without_holders(clients)
        return replace(self, train=self.train.without_holders(clients), validation=validation or None)

    def mapped(self, change: Callable[[Examples], Examples]) -> Self:
        """A copy with `change` applied to each set of examples, including the source's."""

        return replace(self, **_changed_examples(self, change), source=self.source.mapped(change))

    def over(self, inputs: Inputs, targets: Tensor, preprocessing: Preprocessing) -> Self:
        """The same clients and rows, in the pool that `preprocessing` made."""
        moved = self.mapped(lambda examples: examples.over(inputs, targets))
        return replace(moved, source=replace(moved.source, preprocessing=preprocessing))

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with any value, name or assignment of rows."""
        digest = hashlib.sha256(self.source.digest + json.dumps(self.names).encode())
        digest.update(self.train.offsets.tobytes() + self.train.rows.tobytes())
        if self.grouped:
            digest.update(self.grouped.offsets.tobytes() + self.grouped.rows.tobytes())
        return digest.hexdigest()
