"""A table's cells under their columns' names, and where each row came from."""

import datetime
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.records import listed
from widefed.errors import InputError, unknown

MOST_COLUMNS = 5_000
MOST_CELLS = 500_000_000

Cells = Any  # One of Arrow's arrays: text as it was written, or values that the file gave a type.


def tidy(name: object) -> str:
    """Without stray or invisible spaces, and with each accented letter spelled one way."""
    text = "" if name is None else unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("\ufeff", "").replace("\u200b", "").split())


def column_name(header: object, position: int) -> str:
    """`position` counts from 1."""
    return tidy(header) or f"column {position}"


def fold(name: object) -> str:
    """What two spellings of one name share."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


@dataclass(frozen=True)
class Origin:
    label: str
    semicolons: bool = False  # Such a file is likely to have decimal commas.

    def place(self, line: int) -> str:
        return f"row {line:,} of {self.label}"


@dataclass(frozen=True)
class Mixed:
    """A column of numbers and other things, all as text."""

    texts: Cells
    typed: NDArray[np.bool_]  # Which were numbers.


def python_cells(values: Sequence[Any]) -> Cells | Mixed:
    """None is an empty cell."""
    typed = np.array(
        [isinstance(value, float) or (type(value) is int and abs(value) < 2**53) for value in values], bool
    )
    if all(is_number or value is None for value, is_number in zip(values, typed, strict=True)):
        return pa.array(values, pa.float64())
    texts = (
        "" if value is None else value.isoformat() if isinstance(value, datetime.date) else str(value)
        for value in values
    )
    return Mixed(pa.array(list(texts), pa.large_string()), typed)


@dataclass(frozen=True)
class Table:
    columns: dict[str, Cells]
    origins: list[Origin]
    origin_of: Indices  # For each row.
    line_of: Indices  # For each row, its number as a spreadsheet shows it.
    # In a column of text, the rows that were typed numbers. Their decimal mark is a point.
    typed: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    categorical: frozenset[str] = frozenset()  # The columns whose type in the file is a category.
    uncalculated: Sequence[tuple[str, str]] = ()  # A formula without a value: its column, and `where` it is.
    # Under privacy, a number for each row's client and file. Only those rows show how it is written.
    clients_apart: Indices | None = None

    @classmethod
    def of(
        cls, names: Sequence[object], columns: Sequence[Cells | Mixed], origin: Origin, lines: Indices
    ) -> Self:
        """One file's table, without its empty unnamed columns."""
        table, categorical = cls({}, [origin], np.zeros(len(lines), np.int64), lines), set()
        for position, (name, column) in enumerate(zip(map(tidy, names), columns, strict=True), 1):
            cells = column.texts if isinstance(column, Mixed) else column
            if name in table.columns:
                raise InputError(f"{origin.label} has two columns named {name!r}. Rename one.")
            if name or not _blank(cells).all():
                key, is_category = column_name(name, position), pa.types.is_dictionary(cells.type)
                table.columns[key] = as_text(cells) if is_category else cells
                if is_category:
                    categorical.add(key)
                if isinstance(column, Mixed):
                    table.typed[key] = column.typed
        return replace(table, categorical=frozenset(categorical))

    def without_layout(self) -> Self:
        """Without the empty rows and repeated headers of a table that was laid out for reading."""
        empty = headers = np.arange(len(self))
        for name, cells in self.columns.items():
            empty = empty[_blank(cells.take(empty))] if len(empty) else empty
            if len(headers) and not re.fullmatch(r"column \d+", name):
                headers = headers[_equal(cells.take(headers), name)]
        return self.without(
            np.union1d(empty, headers) if len(self.columns) > 1 and len(headers) < len(self) else empty
        )

    def __len__(self) -> int:
        return len(self.line_of)

    @cached_property
    def _by_fold(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(fold(name), []).append(name)
        return names

    def find(self, name: str) -> str | None:
        """The column that `name` means, in any letter case."""
        if tidy(name) in self.columns:
            return tidy(name)
        matches = self._by_fold.get(fold(name), [])
        if len(matches) > 1:
            raise InputError(f"{name!r} could mean the columns {listed(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def require(self, name: str, setting: str) -> str:
        if (found := self.find(name)) is None:
            problem = unknown("column", name, list(self.columns)[:200])
            raise InputError(f"{setting} names a column that {self.origins[0].label} lacks. {problem}")
        return found

    def require_readable(self, names: Iterable[str], except_in: Iterable[int] = ()) -> None:
        needed, unneeded = set(names), set(map(self.where, except_in))
        for name, place in self.uncalculated:
            if name in needed and place not in unneeded:
                raise InputError(
                    f"In {place}, {name!r} is a formula with no stored value, because no spreadsheet program "
                    "has calculated it. Open the workbook in one and save it, or name the column in drop."
                )

    @property
    def writer_of(self) -> Indices:
        """For each row, a number that it shares with the rows that are written in the same way."""
        return self.origin_of if self.clients_apart is None else self.clients_apart

    def where(self, row: int) -> str:
        return self.origins[int(self.origin_of[row])].place(self.line_of[row])

    def without(self, rows: Indices) -> Self:
        if not len(rows):
            return self
        kept = np.ones(len(self), bool)
        kept[rows] = False
        columns = {name: cells.filter(kept) for name, cells in self.columns.items()}
        typed = {name: rows[kept] for name, rows in self.typed.items()}
        apart = None if self.clients_apart is None else self.clients_apart[kept]
        origins, lines = self.origin_of[kept], self.line_of[kept]
        return replace(
            self, columns=columns, typed=typed, origin_of=origins, line_of=lines, clients_apart=apart
        )


def join(tables: Sequence[Table], optional: Iterable[str] = ()) -> Table:
    """The rows of all, under the first one's names. Only `optional` columns may be absent from some."""
    first, may_lack = tables[0], set(map(fold, optional))
    if len(tables) == 1:
        return first
    require_shape(sum(map(len, tables)), len(first.columns), "The data")
    for table in tables[1:]:
        for has, lacks in ((first, table), (table, first)):
            absent = [name for name in has.columns if fold(name) not in may_lack and lacks.find(name) is None]
            if absent:
                raise InputError(
                    f"{lacks.origins[0].label} lacks {listed(absent)}, which {has.origins[0].label} has. "
                    "Add that, or name it in drop."
                )
    columns, typed = {}, {}
    for name in first.columns:
        pieces = [table.columns.get(table.find(name) or "", pa.nulls(len(table))) for table in tables]
        numbers = [
            table.typed.get(table.find(name) or "", np.full(len(table), not is_text(piece)))
            for table, piece in zip(tables, pieces, strict=True)
        ]
        if any(rows.any() for rows in numbers):
            typed[name] = np.concatenate(numbers)
        if len({piece.type for piece in pieces}) > 1:
            pieces = [as_text(_spelled(piece)) for piece in pieces]
        columns[name] = pa.chunked_array(
            [chunk for piece in pieces for chunk in _chunks(piece)], pieces[0].type
        )
    firsts = np.cumsum([0, *(len(table.origins) for table in tables)])
    return Table(
        columns,
        [origin for table in tables for origin in table.origins],
        np.concatenate([table.origin_of + start for table, start in zip(tables, firsts, strict=False)]),
        np.concatenate([table.line_of for table in tables]),
        typed,
        frozenset(name for name in columns for table in tables if table.find(name) in table.categorical),
        [(first.find(name) or name, place) for table in tables for name, place in table.uncalculated],
    )


def require_shape(rows: int, columns: int, label: object) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{label} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}.")
    if rows * max(1, columns) > MOST_CELLS:
        raise InputError(f"{label} has more than {MOST_CELLS:,} cells, which is the limit.")


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def as_text(cells: Cells) -> Cells:
    return cells.cast(pa.large_string()).fill_null("")


def flags(condition: Cells) -> NDArray[np.bool_]:
    return np.asarray(condition.fill_null(False))


def _spelled(cells: Cells) -> Cells:
    """Durations with their unit, which Arrow's own text leaves out."""
    return pa.array(cells.to_pandas().astype("str")) if pa.types.is_duration(cells.type) else cells


def _chunks(cells: Cells) -> list[Cells]:
    return list(getattr(cells, "chunks", [cells]))


def _blank(cells: Cells) -> NDArray[np.bool_]:
    return flags(cells.is_null(nan_is_null=True)) | _equal(cells, "")


def _equal(cells: Cells, text: str) -> NDArray[np.bool_]:
    return (
        flags(pc.equal(pc.utf8_trim_whitespace(cells), text))
        if is_text(cells)
        else np.zeros(len(cells), bool)
    )
