"""Excel's xlsx. A formula gives the value that Excel last stored for it."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openpyxl
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from widefed.data.reading import reading_as, require_size
from widefed.data.tables.header import MAX_HEADER_ROW, Header, find_header
from widefed.data.tables.table import Origin, Table, column_name, name_key, python_cells, require_shape
from widefed.errors import InputError, unknown
from widefed.text import listed

MAX_UNPACKED_BYTES = 300_000_000


def read_workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Table:
    # A damaged workbook can raise almost any error, in the zip, in the XML or in openpyxl itself.
    with reading_as("a workbook", path, Exception), zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        require_size(size, path, MAX_UNPACKED_BYTES, "Save it as CSV or Parquet.")
        with (
            warnings.catch_warnings(action="ignore"),  # They concern styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            chosen, header = _choose_sheet(book.worksheets, path, wanted, sheet)
            cells_by_row = chosen.iter_rows(min_row=header.position + 1)
            names, *rows = [[_value(cell) for cell in row] for row in cells_by_row] or [[]]
        merged, formulas = _scan_xml(archive, chosen._worksheet_path)
    if not header.width:
        raise InputError(f"{path} is empty.")
    require_shape(len(rows), len(names), path)
    top = header.position + 1  # The header's row number.
    columns = [list(column) for column in itertools.zip_longest(names, *rows)]  # Each starts with its name.
    for left, first, _, last in merged:
        if top < first <= top + len(rows) and left <= len(columns):
            column, covered = columns[left - 1], slice(first - top, last - top + 1)
            column[covered] = [column[first - top]] * len(column[covered])
    origin = Origin(str(path))
    uncalculated = [
        (column_name(columns[left - 1][0], left), origin.where(row))
        for left, row in formulas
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
        candidates = [each for each in sheets if name_key(each.title) == name_key(name)]
        if not candidates:
            raise unknown("sheet", name, [each.title for each in sheets])
    headers = {}
    for each in candidates:
        each.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
        headers[each] = find_header(list(each.iter_rows(max_row=MAX_HEADER_ROW, values_only=True)), wanted)
    best = max(headers, key=lambda each: headers[each][:2])
    matches, width, _ = headers[best]
    # A narrow sheet that names the target is only a list of the columns.
    rivals = [each.title for each, row in headers.items() if row.matches == matches and 2 * row.width > width]
    if len(rivals) > 1 and matches:
        raise InputError(f"The sheets {listed(rivals)} of {path} could each be the table. Set sheet to one.")
    return best, headers[best]


def _scan_xml(archive: zipfile.ZipFile, sheet_entry: str) -> tuple[list[Any], list[tuple[int, int]]]:
    """What openpyxl's streaming reader omits: the merged ranges, and the formulas that have no value.

    A range is (left, top, right, bottom), a formula is (column, row), and all count from 1.
    """
    sheet = archive.read(sheet_entry)
    if not re.search(rb"[<:](?:f|mergeCell)[\s/>]", sheet):
        return [], []
    merged, empty, zero = [], [], []
    any_calculated = False
    row, column = 1, 0
    for _, element in ElementTree.iterparse(io.BytesIO(sheet)):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            merged.append(range_boundaries(element.attrib["ref"]))
        elif tag == "c":
            address = element.get("r")
            row, column = coordinate_to_tuple(address) if address else (row, column + 1)
            if element.find("{*}f") is not None:
                value = element.findtext("{*}v")
                if value is None or (not value and element.get("t") != "str"):
                    empty.append((column, row))
                elif value == "0":
                    zero.append((column, row))
                else:
                    any_calculated = True
        elif tag == "row":
            row, column = int(element.get("r", row)) + 1, 0
            element.clear()
    # XlsxWriter stores 0 for every formula, and asks the program that opens the file to calculate them.
    books = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
    awaits_calculation = any(re.search(rb'fullCalcOnLoad="(?:1|true)"', book) for book in books)
    return merged, sorted(empty + zero) if awaits_calculation and not any_calculated else empty
