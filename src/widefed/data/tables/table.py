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
from widefed.data.reading import names_in
from widefed.errors import InputError, unknown
from widefed.text import listed

MAX_COLUMNS = 5_000
MAX_CELLS = 500_000_000
UNNAMED = r"column \d+"  # What `column_name` calls a column without a header.
# Three words, or six characters of a script that is written without spaces.
SEVERAL_WORDS = r"(?s)\pL.*\s\pL.*\s\pL|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}ー]{6}"

Cells = Any  # An Arrow array, of text as it was written or of values to which the file gave a type.


def tidy(name: object) -> str:
    """Without stray or invisible spaces, and with each accented letter spelled one way."""
    text = "" if name is None else unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("\ufeff", "").replace("\u200b", "").split())


def column_name(header: object, position: int) -> str:
    """`position` counts from 1."""
    return tidy(header) or f"column {position}"


def name_key(name: object) -> str:
    """The name in a form that ignores letter case, spacing and Unicode variants."""
    if isinstance(name, str) and name.isascii():  # The search for a header asks this of many cells.
        return " ".join(name.split()).lower()
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


@dataclass(frozen=True)
class Origin:
    label: str
    semicolons: bool = False  # Such a file is likely to have decimal commas.

    def where(self, line: int) -> str:
        return f"row {line:,} of {self.label}"


@dataclass(frozen=True)
class MixedColumn:
    """A column that holds both typed numbers and other values, all converted to text."""

    texts: Cells
    typed: NDArray[np.bool_]  # For each row, whether it was a number.


def python_cells(values: Sequence[Any]) -> Cells | MixedColumn:
    """None is an empty cell."""
    typed = [isinstance(value, float) or (type(value) is int and abs(value) < 2**53) for value in values]
    if all(is_number or value is None for value, is_number in zip(values, typed, strict=True)):
        return pa.array(values, pa.float64())
    spelled = (value.isoformat() if isinstance(value, datetime.date) else value for value in values)
    texts = ["" if value is None else str(value) for value in spelled]
    return MixedColumn(pa.array(texts, pa.large_string()), np.array(typed, bool))


@dataclass(frozen=True)
class Table:
    columns: dict[str, Cells]
    origins: list[Origin]
    origin_of: Indices  # For each row, an index into `origins`.
    # The rows of one scope show each other's decimal mark and order of dates. By default it is the file.
    scope_of: Indices
    line_of: Indices  # For each row, its number as a spreadsheet shows it.
    # In a column of text, the rows that were typed numbers. Their decimal mark is a point.
    typed: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    categorical: set[str] = field(default_factory=set)  # The columns that the file types as categories.
    uncalculated: Sequence[tuple[str, str]] = ()  # The column and the `where` of each formula with no value.

    @classmethod
    def of(
        cls, names: Sequence[object], columns: Sequence[Cells | MixedColumn], origin: Origin, lines: Indices
    ) -> Self:
        """One file's table, without its empty unnamed columns."""
        zeros = np.zeros(len(lines), np.int64)
        table = cls({}, [origin], zeros, zeros, lines)
        for position, (name, column) in enumerate(zip(map(tidy, names), columns, strict=True), 1):
            cells = column.texts if isinstance(column, MixedColumn) else column
            if name in table.columns:
                raise InputError(f"{origin.label} has two columns named {name!r}. Rename one.")
            if name or not _blank(cells).all():
                key = column_name(name, position)
                if pa.types.is_dictionary(cells.type):
                    cells = as_text(cells)
                    table.categorical.add(key)
                table.columns[key] = cells
                if isinstance(column, MixedColumn):
                    table.typed[key] = column.typed
        return table

    def without_layout(self) -> Self:
        """Without the empty rows and repeated headers of a table that was laid out for reading."""
        empty = headers = np.arange(len(self))
        for name, cells in self.columns.items():
            empty = empty[_blank(cells_at(cells, empty))] if len(empty) else empty
            if len(headers) and not re.fullmatch(UNNAMED, name):
                headers = headers[_equal(cells_at(cells, headers), name)]
        repeats_header = len(self.columns) > 1 and len(headers) < len(self)
        return self.without(np.union1d(empty, headers) if repeats_header else empty)

    def __len__(self) -> int:
        return len(self.line_of)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(name_key(name), []).append(name)
        return names

    def find(self, name: str) -> str | None:
        """The column that `name` means, in any letter case."""
        if tidy(name) in self.columns:
            return tidy(name)
        found = self._by_key.get(name_key(name), [])
        if len(found) > 1:
            raise InputError(f"{name!r} could mean the columns {listed(found)}. Spell it exactly.")
        return found[0] if found else None

    def named_in(self, *settings: str | None) -> set[str]:
        """The columns that these settings list."""
        return {column for name in names_in(*settings) if (column := self.find(name))}

    def require(self, name: str, setting: str) -> str:
        if (found := self.find(name)) is None:
            problem = unknown("column", name, list(self.columns)[:200])
            raise InputError(f"{setting} names a column that {self.origins[0].label} lacks. {problem}")
        return found

    def require_calculated(self, names: Iterable[str], except_in: Iterable[int] = ()) -> None:
        needed, unneeded = set(names), set(map(self.where, except_in))
        for name, place in self.uncalculated:
            if name in needed and place not in unneeded:
                raise InputError(
                    f"In {place}, {name!r} is a formula with no stored value, because no spreadsheet program "
                    "has calculated it. Open the workbook in one and save it, or name the column in drop."
                )

    def where(self, row: int) -> str:
        return self.origins[int(self.origin_of[row])].where(self.line_of[row])

    def where_first(self, mask: NDArray[np.bool_]) -> str:
        return self.where(int(mask.argmax()))

    def with_constant(self, name: str, value: str) -> Self:
        """The table with a column of one value, unless it already has a column of that name."""
        if self.find(name):
            return self
        return replace(self, columns=self.columns | {name: as_text(pa.repeat(value, len(self)))})

    def without(self, rows: Indices) -> Self:
        if not len(rows):
            return self
        kept = np.ones(len(self), bool)
        kept[rows] = False
        columns = {name: cells.filter(kept) for name, cells in self.columns.items()}
        typed = {name: rows[kept] for name, rows in self.typed.items()}
        origins, scopes, lines = self.origin_of[kept], self.scope_of[kept], self.line_of[kept]
        return replace(self, columns=columns, typed=typed, origin_of=origins, scope_of=scopes, line_of=lines)


def join(tables: Sequence[Table], optional: Iterable[str] = ()) -> Table:
    """All the tables' rows, under the first one's names. A table may lack only the `optional` columns."""
    first = tables[0]
    if len(tables) == 1:
        return first
    require_shape(sum(map(len, tables)), len(first.columns), "The data")
    may_lack = set(map(name_key, optional))
    for table in tables[1:]:
        for has, lacks in ((first, table), (table, first)):
            absent = [
                name for name in has.columns if name_key(name) not in may_lack and lacks.find(name) is None
            ]
            if absent:
                raise InputError(
                    f"{lacks.origins[0].label} lacks {listed(absent)}, which {has.origins[0].label} has. "
                    "Add the column, or name it in drop."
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
            pieces = [as_text(_with_units(piece)) for piece in pieces]
        chunks = [chunk for piece in pieces for chunk in chunks_of(piece)]
        columns[name] = pa.chunked_array(chunks, pieces[0].type)
    starts = np.cumsum([0, *(len(table.origins) for table in tables)])
    origin_of = np.concatenate([each.origin_of + start for each, start in zip(tables, starts, strict=False)])
    return Table(
        columns,
        [origin for table in tables for origin in table.origins],
        origin_of,
        origin_of,
        np.concatenate([table.line_of for table in tables]),
        typed,
        {name for name in columns for table in tables if table.find(name) in table.categorical},
        [(first.find(name) or name, place) for table in tables for name, place in table.uncalculated],
    )


def require_shape(rows: int, columns: int, label: object) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{label} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if rows * max(1, columns) > MAX_CELLS:
        raise InputError(f"{label} has more than {MAX_CELLS:,} cells, which is the limit.")


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def is_free_text(cells: Cells) -> bool:
    """Whether most of a column's cells that are not empty hold several words."""
    return mostly_match(cells, SEVERAL_WORDS)


def mostly_match(cells: Cells, pattern: str) -> bool:
    return is_text(cells) and 2 * int(matches(cells, pattern).sum()) > int((~_blank(cells)).sum())


def as_text(cells: Cells) -> Cells:
    texts = cells.cast(pa.large_string())
    return texts.fill_null("") if texts.null_count else texts


def cells_at(cells: Cells, rows: Indices) -> Cells:
    """`rows` must be increasing. Arrow's own `take` would first copy the whole column into one chunk."""
    if not len(rows):
        return cells[:0]
    span = cells[rows[0] : rows[-1] + 1]
    if len(span) == len(rows):
        return span
    chosen = np.zeros(len(span), bool)
    chosen[rows - rows[0]] = True
    return span.filter(chosen)


def chunks_of(cells: Cells) -> list[Cells]:
    return list(getattr(cells, "chunks", [cells]))


def matches(cells: Cells, pattern: str) -> NDArray[np.bool_]:
    return as_mask(pc.match_substring_regex(cells, pattern))


def as_mask(condition: Cells) -> NDArray[np.bool_]:
    return np.asarray(condition.fill_null(False) if condition.null_count else condition)


def _with_units(cells: Cells) -> Cells:
    """Durations with their unit, which Arrow's own text leaves out."""
    return pa.array(cells.to_pandas().astype("string")) if pa.types.is_duration(cells.type) else cells


def _blank(cells: Cells) -> NDArray[np.bool_]:
    return as_mask(cells.is_null(nan_is_null=True)) | _equal(cells, "")


def _equal(cells: Cells, text: str) -> NDArray[np.bool_]:
    if not is_text(cells):
        return np.zeros(len(cells), bool)
    return as_mask(pc.equal(pc.utf8_trim_whitespace(cells), text))
