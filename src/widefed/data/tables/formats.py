"""Opening a table in any of its formats."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from widefed.data.reading import Reading, require_size
from widefed.data.tables.delimited import read_delimited
from widefed.data.tables.table import Cells, Mixed, Origin, Table, python_cells, require_shape
from widefed.errors import InputError, one_line

TableSource = Path | pd.DataFrame


def open_table(source: TableSource, wanted: Collection[str], reading: Reading) -> Table:
    """`wanted` are names that the header is known by."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    require_size(source.stat().st_size, source)
    if source.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(source)
    if source.suffix.lower() in (".xlsx", ".xlsm"):
        from widefed.data.tables.workbook import read_workbook

        return read_workbook(source, wanted, reading.sheet)
    return read_delimited(source, wanted, reading.encoding)


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            require_shape(file.metadata.num_rows, file.metadata.num_columns, path)
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet ({one_line(error)}).") from None
    # pandas stores an unnamed index as such a column.
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    columns = [_plain(cells) for cells in table.columns]
    return Table.of(table.column_names, columns, Origin(str(path)), 1 + np.arange(len(table)))


def _from_frame(frame: pd.DataFrame) -> Table:
    require_shape(*frame.shape, "The table")
    columns = [_from_series(series) for _, series in frame.items()]
    return Table.of(list(frame.columns), columns, Origin("the table"), 1 + np.arange(len(frame)))


def _from_series(series: "pd.Series[Any]") -> Cells | Mixed:
    try:
        return _plain(pa.array(series))
    except (
        pa.ArrowException,
        OverflowError,
    ):  # Its objects are of several types, or of none that Arrow casts.
        return python_cells(
            [None if absent else cell for cell, absent in zip(series, series.isna(), strict=True)]
        )


def _plain(cells: Cells) -> Cells:
    """Numbers keep their type. Everything else is read from its text, as in any other table."""
    if pa.types.is_dictionary(cells.type) and pa.types.is_primitive(cells.type.value_type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    try:
        return cells.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:  # Lists, records and bytes.
        return pa.array(["" if cell is None else str(cell) for cell in cells.to_pylist()], pa.large_string())
