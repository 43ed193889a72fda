"""Fitting a table's scaling and categories on its training rows, and applying them to any rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import CompactInputs, Inputs, empty_pool, stays_compact
from widefed.data.federation import Indices, offsets_of
from widefed.data.preprocessing import MAX_DEVIATIONS, CategoryColumn, NumberColumn, TableInputs
from widefed.data.reading import ReadOptions
from widefed.data.records import Targets, moments
from widefed.data.tables.columns import DIGITS, Column
from widefed.data.tables.table import name_key
from widefed.data.tensors import require_room
from widefed.data.threads import map_in_threads
from widefed.errors import InputError

MAX_FEATURES = 20_000
UNSEEN = -1
BLOCK_CELLS, MIN_BLOCK_ROWS = 1 << 18, 256
# Up to this many runs of adjacent numbers are copied as slices, which is faster than indexing.
MAX_RUNS = 8


@dataclass(frozen=True)
class TableFeatures:
    columns: list[Column]
    identifiers: list[str]
    reading: ReadOptions
    group: str | None = None

    def fit(self, rows: Indices, standardise: bool) -> TableInputs:
        return TableInputs(
            columns=tuple(map_in_threads(lambda column: _fit(column, rows), self.columns, len(rows))),
            standardised=standardise,
            identifiers=tuple(self.identifiers),
            group=self.group,
            missing=self.reading.missing,
            letter_case=self.reading.letter_case,
        )

    def encode(self, fitted: TableInputs, dtype: torch.dtype) -> Inputs:
        rows, width = len(self.columns[0].values), fitted.shape[0]
        if width > MAX_FEATURES:
            raise InputError(
                f"The columns make {width:,} inputs, and the limit is {MAX_FEATURES:,}. "
                "Name columns with many categories in drop."
            )
        pairs = list(zip(self.columns, fitted.columns, strict=True))
        numeric = [(column, each) for column, each in pairs if isinstance(each, NumberColumn)]
        categorical = [(column, each) for column, each in pairs if isinstance(each, CategoryColumn)]
        widths = [each.width for _, each in numeric]
        remedy = "Use fewer rows or columns."
        needed = 2 * rows * (sum(widths) + len(categorical)) * dtype.itemsize
        require_room(needed, f"holding {rows:,} rows of {len(pairs):,} columns", remedy)
        pa.default_memory_pool().release_unused()  # Arrow would keep the memory of the table's text.
        codes = np.empty((len(categorical), rows), np.int16)
        for own, (column, each) in zip(codes, categorical, strict=True):
            own[:] = category_codes(column, each, fitted.letter_case)
        decoder = _Decoder(fitted, dtype, np.flatnonzero((codes == UNSEEN).any(1)).tolist())
        scaler = _Scaler(numeric, fitted.standardised, dtype)
        stored_bytes = rows * sum(widths) * dtype.itemsize + codes.nbytes
        if not categorical or stays_compact(stored_bytes, rows * width * dtype.itemsize):
            numbers = _by_blocks(rows, sum(widths), dtype, lambda block, out: out.copy_(scaler(block)))
            if not categorical:
                return numbers
            return CompactInputs((numbers, torch.from_numpy(codes).T.contiguous()), decoder, takes_out=True)
        require_room(rows * width * dtype.itemsize, remedy=remedy)
        by_row = torch.from_numpy(codes).T
        return _by_blocks(
            rows, width, dtype, lambda block, out: decoder(scaler(block), by_row[block], out=out)
        )


def _by_blocks(rows: int, width: int, dtype: torch.dtype, fill: Callable[[slice, Tensor], Tensor]) -> Tensor:
    """A new matrix. `fill` writes a block of its rows, which are few enough to stay in the cache."""
    inputs, step = empty_pool((rows, width), dtype), max(MIN_BLOCK_ROWS, BLOCK_CELLS // max(1, width))
    for first in range(0, rows, step):
        block = slice(first, min(rows, first + step))
        fill(block, inputs[block])
    return inputs


class _Scaler:
    """Gives a block of rows' scaled numbers, each followed by any mark of a missing cell."""

    def __init__(
        self, pairs: Sequence[tuple[Column, NumberColumn]], standardise: bool, dtype: torch.dtype
    ) -> None:
        self._values = [column.values for column, _ in pairs]
        self._standardise, self._dtype = standardise, dtype
        scalings = np.reshape([(each.mean, each.deviation, each.missing_share) for _, each in pairs], (-1, 3))
        self._means, self._deviations, self._shares = scalings.T[:, :, None]
        self._offsets = offsets_of([each.width for _, each in pairs])
        self._marked = np.flatnonzero(self._shares)

    def __call__(self, rows: slice) -> Tensor:
        count, starts, marked = rows.stop - rows.start, self._offsets[:-1], self._marked
        block = np.reshape([values[rows] for values in self._values], (len(starts), count))
        absent = np.isnan(block)
        np.copyto(block, self._means, where=absent)
        numbers = torch.empty((self._offsets[-1], count), dtype=self._dtype)
        with np.errstate(over="ignore"):
            if self._standardise:
                block -= self._means
                block /= self._deviations
                block.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=block)
            numbers.numpy()[starts] = block
        numbers.numpy()[starts[marked] + 1] = absent[marked] - self._shares[marked]
        return numbers.T


class _Decoder:
    """Builds a batch's inputs from its scaled numbers and its category codes."""

    def __init__(self, fitted: TableInputs, dtype: torch.dtype, with_unseen: Sequence[int]) -> None:
        """`with_unseen` are the positions, among the columns of codes, of those that hold UNSEEN."""
        widths = torch.tensor([each.width for each in fitted.columns])
        is_category = torch.tensor([isinstance(each, CategoryColumn) for each in fitted.columns])
        self._number_positions = (~is_category).repeat_interleave(widths).nonzero().flatten()
        positions = self._number_positions.numpy()
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        self._runs = [(int(run[0]), len(run)) for run in runs if len(run)]
        self._starts = (widths.cumsum(0) - widths)[is_category]
        spans = list(zip(self._starts.tolist(), widths[is_category].tolist(), strict=True))
        self._with_unseen = [(column, *spans[column]) for column in with_unseen]
        shares = (
            each.shares if isinstance(each, CategoryColumn) else [0.0] * each.width for each in fitted.columns
        )
        self._blank = -torch.tensor([share for column in shares for share in column], dtype=dtype)

    def __call__(self, numbers: Tensor, codes: Tensor, out: Tensor | None = None) -> Tensor:
        device = numbers.device
        inputs = numbers.new_empty((len(numbers), len(self._blank))) if out is None else out
        inputs.copy_(self._blank)
        if len(self._runs) > MAX_RUNS:
            inputs.index_copy_(1, self._number_positions.to(device), numbers)
        else:
            copied = 0
            for start, width in self._runs:
                inputs.narrow(1, start, width).copy_(numbers.narrow(1, copied, width))
                copied += width
        indices = (codes.clamp(min=0) if self._with_unseen else codes).long().add_(self._starts.to(device))
        inputs.scatter_add_(1, indices, inputs.new_ones(()).expand(indices.shape))
        for column, start, width in self._with_unseen:
            zeros = self._blank[start : start + width].to(device) * 0
            inputs.narrow(1, start, width)[codes[:, column] == UNSEEN] = zeros
        return inputs


def _fit(column: Column, rows: Indices) -> NumberColumn | CategoryColumn:
    values = column.values.take(rows)
    if column.levels is not None:
        counts = np.bincount(values, minlength=len(column.levels))
        seen = np.flatnonzero(counts)
        categories = tuple(column.levels[level] for level in seen)
        return CategoryColumn(name=column.name, categories=categories, shares=tuple(counts[seen] / len(rows)))
    assert column.kind in ("number", "boolean", "date", "duration")
    mean, deviation = moments(values, column.name)
    return NumberColumn(
        kind=column.kind,
        name=column.name,
        mean=mean,
        deviation=deviation,
        missing_share=np.count_nonzero(np.isnan(values)) / len(values),
        convention=column.convention,
    )


def indices_among(texts: Iterable[str], known: Sequence[str], letter_case: str | None) -> Indices:
    """Each text's position in `known`, by its own spelling or else by another, or UNSEEN."""

    def key(text: str) -> str | float:
        text = re.sub(DIGITS, r"\1", text)
        try:  # A code is the same in a file that writes 3 and in one that writes 3.0.
            return float(text) if "." in text or str(int(text)) == text else text
        except ValueError:
            return text if letter_case == "keep" else name_key(text)

    exact = {text: index for index, text in enumerate(known)}
    # A program that read 02139 as a number writes 2139.
    loose: dict[str | float, int] = {float(text): index for text, index in exact.items() if text.isdecimal()}
    loose |= {key(text): index for text, index in exact.items()}
    return np.array([exact.get(text, loose.get(key(text), UNSEEN)) for text in texts], np.int64)


def renumbered(
    targets: Targets, classes: Sequence[str], letter_case: str | None
) -> tuple[Targets, str | None]:
    """The targets as indices into `classes`, and the first of their classes that is not there, if any."""
    assert targets.classes is not None
    indices = indices_among(targets.classes, classes, letter_case)[targets.values]
    unseen = targets.values[indices == UNSEEN]
    first_unseen = targets.classes[unseen.min()] if len(unseen) else None
    return Targets(targets.name, indices, list(classes)), first_unseen


def category_codes(column: Column, fitted: CategoryColumn, letter_case: str | None) -> NDArray[np.int16]:
    """Each row's position among the fitted categories, or UNSEEN."""
    assert column.levels is not None
    return indices_among(column.levels, fitted.categories, letter_case).astype(np.int16).take(column.values)
