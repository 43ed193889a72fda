"""Excel's xlsx. A formula gives the value that Excel last stored for it."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl

from widefed.data.reading import require_size
from widefed.data.records import listed
from widefed.data.tables.header import ROWS_SEARCHED, Header, find_header
from widefed.data.tables.sheet_markup import read_markup
from widefed.data.tables.table import Origin, Table, column_name, fold, python_cells, require_shape
from widefed.errors import InputError, one_line, unknown

# Unpacked.
MOST_BYTES = 300_000_000


def read_workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        require_size(size, path, MOST_BYTES, "Save it as CSV or Parquet.")
        with (
            warnings.catch_warnings(action="ignore"),  # They concern styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            chosen, header = _choose_sheet(book.worksheets, path, wanted, sheet)
            cells_by_row = chosen.iter_rows(min_row=header.position + 1)
            names, *rows = [[_value(cell) for cell in row] for row in cells_by_row] or [[]]
            markup = read_markup(path, chosen._worksheet_path)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails in the zip, the XML or openpyxl itself.
        raise InputError(f"Cannot read {path} as a workbook ({one_line(error)}).") from None
    if not header.width:
        raise InputError(f"{path} is empty.")
    require_shape(len(rows), len(names), path)
    # Each has its name first, from the row of this number.
    columns, top = [list(column) for column in itertools.zip_longest(names, *rows)], header.position + 1
    for left, first, last in markup.merged:
        if top < first <= top + len(rows) and left <= len(columns):
            column, covered = columns[left - 1], slice(first - top, last - top + 1)
            column[covered] = [column[first - top]] * len(column[covered])
    origin = Origin(str(path))
    uncalculated = [
        (column_name(columns[left - 1][0], left), origin.place(row))
        for left, row in markup.uncalculated
        if row > top and left <= len(columns)
    ]
    cells = [python_cells(column[1:]) for column in columns]
    table = Table.of([column[0] for column in columns], cells, origin, top + 1 + np.arange(len(rows)))
    return replace(table, uncalculated=uncalculated).without_layout()


def _value(cell: Any) -> Any:
    """A number whose format pads it with zeros, as a postcode's does, is the code that the sheet shows."""
    value = cell.value
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value


def _choose_sheet(
    sheets: list[Any], path: Path, wanted: Collection[str], name: str | None
) -> tuple[Any, Header]:
    candidates = [each for each in sheets if each.sheet_state == "visible"]
    if name is not None:
        candidates = [each for each in sheets if fold(each.title) == fold(name)]
        if not candidates:
            raise unknown("sheet", name, [each.title for each in sheets])
    headers = {}
    for each in candidates:
        each.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
        headers[each] = find_header(list(each.iter_rows(max_row=ROWS_SEARCHED, values_only=True)), wanted)
    best = max(headers, key=lambda each: headers[each][:2])
    # A narrow sheet that names the target is a list of the columns.
    matches, width, _ = headers[best]
    rivals = [
        each.title
        for each, header in headers.items()
        if header.matches == matches and 2 * header.width > width
    ]
    if len(rivals) > 1 and headers[best].matches:
        raise InputError(f"The sheets {listed(rivals)} of {path} could each be the table. Set sheet to one.")
    return best, headers[best]
