"""Reading a table's columns as those of a fitted model, without inferring anything."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from widefed.data.preprocessing import (
    MAX_DEVIATIONS,
    CategoryColumn,
    ColumnInputs,
    NumberColumn,
    TableInputs,
    TextInputs,
)
from widefed.data.reading import ReadOptions
from widefed.data.records import Features
from widefed.data.tables.columns import Column, ColumnReader
from widefed.data.tables.encoding import UNSEEN, TableFeatures, category_codes
from widefed.data.tables.formats import TableSource, open_table
from widefed.data.tables.questions import map_asking_all, read_asking_all
from widefed.data.tables.table import Table, as_text
from widefed.data.tables.texts import TextFeatures, read_texts
from widefed.errors import InputError
from widefed.text import listed


def read_new_table(
    source: TableSource, fitted: ColumnInputs, reading: ReadOptions
) -> tuple[Features, pd.DataFrame, list[str]]:
    """Its features, its identifiers, and notes on what training never saw. Other columns are ignored."""
    features: Features
    if isinstance(fitted, TextInputs):
        assert reading.tokeniser is not None
        table = open_table(source, fitted.columns, reading)
        tokens, notes = read_texts(table, _require_columns(table, fitted.columns), reading.tokeniser())
        features = TextFeatures(fitted.columns, tokens)
    else:
        reading = replace(reading, missing=",".join(filter(None, (fitted.missing, reading.missing))))
        table = open_table(source, [each.name for each in fitted.columns], reading)
        features, notes = read_asking_all(
            partial(read_known_columns, table, fitted, fitted_on="training"), reading
        )
    if skipped := int((np.diff(table.line_of) - 1)[np.diff(table.origin_of) == 0].sum()):
        notes.append(f"Empty rows and repeated headers, which get no prediction: {skipped:,}.")
    present = filter(None, map(table.find, (*fitted.identifiers, fitted.group or "")))
    identifiers = {name: pd.Series(as_text(table.columns[name]), dtype="str") for name in present}
    return features, pd.DataFrame(identifiers, index=range(len(table))), notes


def _require_columns(table: Table, needed: Sequence[str]) -> list[str]:
    """The names that these columns have in the table."""
    label = table.origins[0].label
    if absent := [name for name in needed if table.find(name) is None]:
        raise InputError(f"{label} lacks columns that the model needs: {listed(absent, 40)}.")
    if not len(table):
        raise InputError(f"{label} has no rows.")
    names = [table.require(name, "The model") for name in needed]
    table.require_calculated(names)
    return names


def read_known_columns(
    table: Table, fitted: TableInputs, reading: ReadOptions, fitted_on: str
) -> tuple[TableFeatures, list[str]]:
    """The features, and notes on unseen categories and clipped numbers."""
    names = _require_columns(table, [each.name for each in fitted.columns])
    # Other spellings of a category are matched to the fitted ones later, so none is ambiguous here.
    reader = ColumnReader(table, replace(reading, letter_case="keep"), usual_convention(fitted, "number"))

    def read(pair: tuple[str, NumberColumn | CategoryColumn]) -> tuple[Column, str | None]:
        name, each = pair
        if isinstance(each, CategoryColumn):
            column = reader.categories(name, limited=False)
            unseen = column.values[category_codes(column, each, fitted.letter_case) == UNSEEN]
            if len(unseen) and column.levels:
                found = f"{len(unseen):,} ({listed(column.levels[level] for level in np.unique(unseen))})"
                return column, f"Rows whose {name!r} {fitted_on} never saw, taken as average: {found}."
        else:
            column = reader.read_as(name, each.kind, each.convention or usual[each.kind])
            far = np.count_nonzero(np.abs(column.values - each.mean) > MAX_DEVIATIONS * each.deviation)
            if far and fitted.standardised:
                limit = f"{MAX_DEVIATIONS:g} deviations from its mean"
                return column, f"Rows whose {name!r} is capped at {limit}: {far:,}."
        return column, None

    usual = {kind: usual_convention(fitted, kind) for kind in {each.kind for each in fitted.columns}}
    results = map_asking_all(read, zip(names, fitted.columns, strict=True), len(table))
    return TableFeatures([column for column, _ in results], [], reading), [
        note for _, note in results if note
    ]


def usual_convention(fitted: TableInputs, kind: str) -> str | None:
    """The decimal mark, or the order of day and month, that all fitted columns of this kind agree on."""
    columns = (each for each in fitted.columns if isinstance(each, NumberColumn) and each.kind == kind)
    conventions = {each.convention for each in columns} - {None}
    return conventions.pop() if len(conventions) == 1 else None
