"""Opening a table in any of its formats."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from widefed.data.reading import BYTES_PER_ROW, ReadOptions, names_in, reading_as, require_size
from widefed.data.tables.delimited import read_delimited
from widefed.data.tables.identifiers import NameHint, name_hint
from widefed.data.tables.table import (
    Cells,
    MixedColumn,
    Origin,
    Table,
    as_text,
    join,
    name_key,
    python_cells,
    require_shape,
)
from widefed.data.tables.text_column import dictionary_encoded
from widefed.data.tensors import require_room
from widefed.data.threads import map_in_threads
from widefed.errors import InputError, one_line

# One table in several files, each with the column values that its folders give it, as site=a does.
TableParts = dict[Path, dict[str, str]]
TableSource = Path | pd.DataFrame | TableParts


def open_table(source: TableSource, wanted: Collection[str], reading: ReadOptions) -> Table:
    """`wanted` are the column names by which the header is found."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, [*wanted, reading.group or ""])
    if isinstance(source, dict):
        return _read_parts(source, wanted, reading)
    require_size(source.stat().st_size, source)
    if source.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(source)
    if source.suffix.lower() in (".xlsx", ".xlsm"):
        from widefed.data.tables.workbook import read_workbook

        return read_workbook(source, wanted, reading.sheet)
    return read_delimited(source, wanted, reading)


def _read_parts(parts: TableParts, wanted: Collection[str], reading: ReadOptions) -> Table:
    tables, rows = [], 0
    for file, values in parts.items():
        table = open_table(file, wanted, reading)
        rows += len(table)
        require_shape(rows, len(table.columns), "The data")
        for key, value in values.items():
            table = table.with_constant(key, value)
        tables.append(table)
    return join([table for table in tables if len(table)] or tables[:1], optional=names_in(reading.drop))


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with reading_as("Parquet", path, pa.ArrowException, KeyError), pyarrow.parquet.ParquetFile(path) as file:
        require_shape(file.metadata.num_rows, file.metadata.num_columns, path)
        # A constant column takes almost no space in the file, however long it is.
        require_room(file.metadata.num_rows * (BYTES_PER_ROW + 16 * file.metadata.num_columns))
        table = file.read()
        # Parquet stores a category of numbers as numbers, and pandas' metadata marks it as one.
        described = (table.schema.pandas_metadata or {}).get("columns", [])
        categories = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    # pandas stores an unnamed index as such a column.
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    names = table.column_names
    columns = map_in_threads(
        lambda index: _normalised(table[index], names[index] in categories), range(len(names)), len(table)
    )
    return Table.of(names, columns, Origin(str(path)), 1 + np.arange(len(table)))


def _from_frame(frame: pd.DataFrame, wanted: Collection[str]) -> Table:
    """A level of the index is a column if a setting names it, or if it may be the group."""
    require_shape(*frame.shape, "The table")
    levels = [
        name
        for name in frame.index.names
        if isinstance(name, str)
        and name_key(name) not in map(name_key, frame.columns)
        and (name_key(name) in map(name_key, wanted) or name_hint(name) >= NameHint.INDIVIDUAL)
    ]
    frame = frame.reset_index(levels) if levels else frame
    try:
        columns = map_in_threads(_from_series, [series for _, series in frame.items()], len(frame))
    except UnicodeEncodeError as error:
        raise InputError(f"The table holds a text that is not valid Unicode ({one_line(error)}).") from None
    return Table.of(list(frame.columns), columns, Origin("the table"), 1 + np.arange(len(frame)))


def _from_series(series: "pd.Series[Any]") -> Cells | MixedColumn:
    try:
        return _normalised(pa.array(series))
    except (pa.ArrowException, OverflowError):  # Its objects are of several types, or of none that Arrow has.
        cells = [None if absent else cell for cell, absent in zip(series, series.isna(), strict=True)]
        return python_cells(cells)


def _normalised(cells: Cells, is_category: bool = False) -> Cells:
    """Numbers, durations and categories keep their type. The rest is read from its text, as in any table."""
    if pa.types.is_dictionary(cells.type):
        values = cells.type.value_type
        is_category = True
        cells = cells.cast(values) if pa.types.is_primitive(values) else cells
    is_number = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
    if pa.types.is_duration(cells.type) or (is_number and not is_category):
        return cells
    try:
        texts = _dates_as_text(cells) if pa.types.is_temporal(cells.type) else as_text(cells)
    except pa.ArrowException:  # Lists, records and bytes.
        texts = pa.array(["" if cell is None else str(cell) for cell in cells.to_pylist()], pa.large_string())
    return texts.dictionary_encode() if is_category else texts


def _dates_as_text(cells: Cells) -> Cells:
    """Formatting is slow and dates repeat, so each is formatted once."""
    encoded = dictionary_encoded(cells)
    return as_text(encoded.dictionary).take(encoded.indices)
