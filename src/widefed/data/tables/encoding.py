"""Fitting a table's scaling and categories on its training rows, and applying them to any rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import Inputs, compact_if_large
from widefed.data.federation import Indices
from widefed.data.preprocessing import MAX_DEVIATIONS, CategoryColumn, NumberColumn, TableInputs
from widefed.data.reading import ReadOptions
from widefed.data.records import Targets, moments
from widefed.data.tables.columns import DIGITS, Column
from widefed.data.tables.table import name_key
from widefed.data.tensors import require_room
from widefed.errors import InputError

MAX_FEATURES = 20_000
UNSEEN = -1


@dataclass(frozen=True)
class TableFeatures:
    columns: list[Column]
    identifiers: list[str]
    reading: ReadOptions
    group: str | None = None

    def fit(self, rows: Indices, standardise: bool) -> TableInputs:
        return TableInputs(
            columns=tuple(_fit(column, rows) for column in self.columns),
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
        numbers = torch.empty((sum(widths), rows), dtype=dtype)
        for (column, scaling), block in zip(numeric, numbers.split(widths), strict=True):
            _fill_numbers(block.numpy(), column.values, scaling, fitted.standardised)
        codes = torch.empty((len(categorical), rows), dtype=torch.int16)
        for (column, each), own in zip(categorical, codes, strict=True):
            own.numpy()[:] = category_codes(column, each, fitted.letter_case)
        stored = numbers.T.contiguous(), codes.T.contiguous()
        if not categorical:
            return stored[0]
        return compact_if_large(stored, _Decoder(fitted, dtype), remedy)


class _Decoder:
    """Builds a batch's inputs from its scaled numbers and its category codes."""

    def __init__(self, fitted: TableInputs, dtype: torch.dtype) -> None:
        widths = torch.tensor([each.width for each in fitted.columns])
        is_category = torch.tensor([isinstance(each, CategoryColumn) for each in fitted.columns])
        self._number_positions = (~is_category).repeat_interleave(widths).nonzero().flatten()
        self._starts = (widths.cumsum(0) - widths)[is_category]
        self._widths = widths[is_category].tolist()
        shares = (
            each.shares if isinstance(each, CategoryColumn) else [0.0] * each.width for each in fitted.columns
        )
        self._blank = -torch.tensor([share for column in shares for share in column], dtype=dtype)

    def __call__(self, numbers: Tensor, codes: Tensor) -> Tensor:
        inputs = self._blank.to(numbers.device).repeat(len(numbers), 1)
        inputs.index_copy_(1, self._number_positions.to(numbers.device), numbers)
        indices = self._starts.to(codes.device) + codes.clamp(min=0)
        unseen = codes == UNSEEN
        inputs.scatter_add_(1, indices, (~unseen).to(inputs.dtype))
        for column in unseen.any(0).nonzero().flatten().tolist():
            block = inputs.narrow(1, int(self._starts[column]), self._widths[column])
            block[unseen[:, column]] *= 0
        return inputs


def _fit(column: Column, rows: Indices) -> NumberColumn | CategoryColumn:
    values = column.values[rows]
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
        missing_share=float(np.isnan(values).mean()),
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


def category_codes(column: Column, fitted: CategoryColumn, letter_case: str | None) -> Indices:
    """Each row's position among the fitted categories, or UNSEEN."""
    assert column.levels is not None
    return indices_among(column.levels, fitted.categories, letter_case).take(column.values)


def _fill_numbers(block: NDArray[Any], values: NDArray[Any], fitted: NumberColumn, standardise: bool) -> None:
    absent = np.isnan(values)
    filled = np.where(absent, fitted.mean, values)
    with np.errstate(over="ignore"):
        scaled = ((filled - fitted.mean) / fitted.deviation).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        block[0] = scaled if standardise else filled
    if fitted.missing_share:
        block[1] = absent - fitted.missing_share
