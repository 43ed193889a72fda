"""What openpyxl's streaming reader leaves out of a sheet: merged cells, and formulas without values."""

import io
import re
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from openpyxl.utils import coordinate_to_tuple, range_boundaries


class Markup(NamedTuple):
    """Columns and rows count from 1."""

    merged: list[tuple[int, int, int]]  # Each range's first column, first row and last row.
    uncalculated: list[tuple[int, int]]  # Each formula's column and row.


def read_markup(path: Path, sheet_entry: str) -> Markup:
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read(sheet_entry)
        books = [archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml")]
    if not re.search(rb"[<:](?:f|mergeCell)[\s/>]", sheet):
        return Markup([], [])
    merged, empty, zero, any_other = [], [], [], False
    row, column = 1, 0
    for _, element in ElementTree.iterparse(io.BytesIO(sheet)):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            left, first, _, last = range_boundaries(element.attrib["ref"])
            merged.append((left, first, last))
        elif tag == "c":
            row, column = (
                coordinate_to_tuple(element.attrib["r"]) if "r" in element.attrib else (row, column + 1)
            )
            if element.find("{*}f") is not None:
                value = element.findtext("{*}v")
                if value is None or (not value and element.get("t") != "str"):
                    empty.append((column, row))
                elif value == "0":
                    zero.append((column, row))
                else:
                    any_other = True
        elif tag == "row":
            row, column = int(element.get("r", row)) + 1, 0
            element.clear()
    # XlsxWriter stores 0 for every formula, and asks the program that opens the file to calculate them.
    awaits_calculation = any(re.search(rb'fullCalcOnLoad="(?:1|true)"', book) for book in books)
    return Markup(merged, sorted(empty + zero) if awaits_calculation and not any_other else empty)
