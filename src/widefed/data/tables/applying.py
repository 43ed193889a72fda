"""Reading a new table in the way that a model's training table was read."""

from dataclasses import replace

import numpy as np
import pandas as pd

from widefed.data.preprocessing import MOST_DEVIATIONS, CategoryColumn, NumberColumn, TableInputs
from widefed.data.reading import Reading
from widefed.data.records import listed
from widefed.data.tables.columns import Column, ColumnReader
from widefed.data.tables.encoding import UNSEEN, TableFeatures, category_places
from widefed.data.tables.formats import TableSource, open_table
from widefed.data.tables.table import Table, as_text
from widefed.errors import InputError


def read_new_table(
    source: TableSource, fitted: TableInputs, reading: Reading
) -> tuple[TableFeatures, pd.DataFrame, list[str]]:
    """Its features, its identifiers, and notes on what training never met. Other columns are ignored."""
    reading = replace(reading, missing=",".join(filter(None, (fitted.missing, reading.missing))))
    table = open_table(source, [each.name for each in fitted.columns], reading)
    features, notes = read_known_columns(table, fitted, reading, "training")
    if skipped := int((np.diff(table.line_of) - 1)[np.diff(table.origin_of) == 0].sum()):
        notes.append(f"Empty rows and repeated headers, which get no prediction: {skipped:,}.")
    present = filter(None, map(table.find, (*fitted.identifiers, fitted.group or "")))
    identifiers = {name: pd.Series(as_text(table.columns[name]), dtype="str") for name in present}
    return features, pd.DataFrame(identifiers, index=range(len(table))), notes


def read_known_columns(
    table: Table, fitted: TableInputs, reading: Reading, fitted_on: str
) -> tuple[TableFeatures, list[str]]:
    label = table.origins[0].label
    if absent := [each.name for each in fitted.columns if table.find(each.name) is None]:
        raise InputError(f"{label} lacks columns that the model needs: {listed(absent, 40)}.")
    if not len(table):
        raise InputError(f"{label} has no rows.")
    # Other spellings of a category are matched to the fitted ones later, so none is ambiguous here.
    table.require_readable(table.require(each.name, "The model") for each in fitted.columns)
    reader = ColumnReader(table, replace(reading, letter_case="keep"), usual_convention(fitted, "number"))
    columns, notes = [], []
    for each in fitted.columns:
        name = table.require(each.name, "The model")
        if isinstance(each, CategoryColumn):
            columns.append(reader.categories(name, limited=False))
            notes += _unseen(columns[-1], each, fitted.letter_case, fitted_on)
        else:
            columns.append(
                reader.read_as(name, each.kind, each.convention or usual_convention(fitted, each.kind))
            )
            notes += _far_out(columns[-1], each) if fitted.standardised else []
    return TableFeatures(columns, [], reading), notes


def usual_convention(fitted: TableInputs, kind: str) -> str | None:
    """The decimal mark, or the order of day and month, that all fitted columns of this kind agree on."""
    met = {each.convention for each in fitted.columns if isinstance(each, NumberColumn) and each.kind == kind}
    return next(iter(met - {None})) if len(met - {None}) == 1 else None


def _unseen(column: Column, fitted: CategoryColumn, letter_case: str | None, fitted_on: str) -> list[str]:
    assert column.levels is not None
    rows = category_places(column, fitted, letter_case) == UNSEEN
    names = listed(column.levels[level] for level in np.unique(column.values[rows]))
    note = f"Rows whose {column.name!r} {fitted_on} never saw, taken as average: {rows.sum():,} ({names})."
    return [note] * bool(rows.any())


def _far_out(column: Column, fitted: NumberColumn) -> list[str]:
    count = int((np.abs(column.values - fitted.mean) > MOST_DEVIATIONS * fitted.deviation).sum())
    note = f"Rows whose {column.name!r} is capped at {MOST_DEVIATIONS:g} deviations from its mean: {count:,}."
    return [note] * bool(count)
