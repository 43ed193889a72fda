"""Numbers as people write them. Only a cell such as 1,234 or 1.234 can be read in two ways."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.reading import Reading, names_in
from widefed.data.records import quoted
from widefed.data.tables.cell_text import Quantities, Words
from widefed.data.tables.table import Cells, Table, flags, is_text
from widefed.errors import InputError

# For each convention, its decimal mark and the mark between thousands.
MARKS = {"point": (".", ","), "comma": (",", ".")}
POINT, COMMA = 1, -1
CURRENCY = r"(?:\p{Sc}|USD|EUR|GBP|CHF)"
ROWS_SAMPLED = 500


def _pattern(convention: str) -> str:
    decimal, group = MARKS[convention]
    grouped = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return rf"^[+-]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?$"


class NumberReader:
    """The columns of a table share one reader, because one column can show how another is written."""

    def __init__(self, table: Table, reading: Reading, usual: str | None = None) -> None:
        """`usual` is the convention of other rows, for a table that does not show its own."""
        self._table, self._reading, self._usual = table, reading, usual

    def plain(self, name: str) -> Quantities | None:
        """The column, if it holds only numbers that need no second look. This is the fast way."""
        cells = self._table.columns[name]
        convention = self._table_convention if is_text(cells) else "point"
        if convention is None or (convention == "comma" and name in self._table.typed):
            return None
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            for part in (cells[:ROWS_SAMPLED], cells):  # A failing cast is slow, so a few rows go first.
                values = self._cast(part, convention)
            if not np.isinf(values).any():
                return Quantities(self._without_marked(values), np.zeros(len(values), bool), convention)
        return None

    def _cast(self, cells: Cells, convention: str) -> NDArray[np.float64]:
        if is_text(cells):
            if convention == "comma":
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "!"), ",", ".")
            absent = pc.is_in(cells, pa.array(["", "?", "NA"], cells.type))
            cells = pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells
        return np.asarray(cells.cast(pa.float64(), safe=False).fill_null(np.nan))

    def _without_marked(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """A number such as -999 can stand for a missing one, however it is spelled."""
        markers = _values(pa.array(names_in(self._reading.missing), pa.large_string()), "point")
        return np.where(np.isin(values, markers), np.nan, values) if len(markers) else values

    def careful(self, name: str, words: Words, remembered: str | None = None) -> Quantities:
        """`remembered` is the convention that training met, for a file that does not show its own."""
        texts, factors = _bare(words.texts)
        by_point, by_comma = (factors * _values(texts, convention) for convention in MARKS)
        absent = words.missing(self._reading, quantity=True)
        by_point[absent] = by_comma[absent] = np.nan
        shown = (np.isnan(by_comma).astype(np.int8) - np.isnan(by_point))[words.codes]
        typed = self._table.typed.get(name, np.zeros(len(shown), bool))
        shown[typed] = 0
        if self._reading.decimal:
            sides = np.full(len(shown), POINT if self._reading.decimal == "point" else COMMA)
        else:
            unsure = (by_point != by_comma) & ~np.isnan(by_point + by_comma)
            sides = self._settle(name, words, shown, unsure[words.codes] & ~typed, remembered)
        values = np.where((sides == COMMA) & ~typed, by_comma[words.codes], by_point[words.codes])
        met = {POINT: "point", COMMA: "comma"}.get(_one_sided(sides))
        return Quantities(self._without_marked(values), np.isnan(values) & ~absent[words.codes], met)

    def _settle(
        self,
        name: str,
        words: Words,
        shown: NDArray[np.int8],
        unsure: NDArray[np.bool_],
        remembered: str | None,
    ) -> NDArray[np.int8]:
        """Each row's convention: its own, else its column's in its file, else its file's, else the usual."""
        table = self._table
        if not unsure.any():
            return shown
        with_point = flags(pc.match_substring(words.texts, "."))[words.codes]
        semicolons = np.array([origin.semicolons for origin in table.origins])[table.origin_of]
        writers, elsewhere = (
            table.writer_of,
            {"point": POINT, "comma": COMMA, None: 0}[remembered or self._usual],
        )
        usual = np.where(with_point & ~semicolons, POINT, 0)
        clues = (
            _by_writer(shown, writers, writers.max() + 1)[writers],
            self._sides_of_writers[writers],
            *((_one_sided(shown), usual, elsewhere) if table.clients_apart is None else (elsewhere, usual)),
        )
        sides = shown
        for clue in clues:
            sides = np.where(unsure & (sides == 0), clue, sides)
        if (open_rows := np.flatnonzero(unsure & (sides == 0))).size:
            raise InputError(
                f"In {table.where(open_rows[0])}, {name!r} holds {quoted(words.text_at(open_rows[0]))}, "
                "whose mark could set off decimals or thousands. Set decimal to point or to comma."
            )
        return sides

    @cached_property
    def _sides_of_writers(self) -> NDArray[np.int8]:
        """For each file, or under privacy each client, the convention that its first rows show, or 0."""
        table = self._table
        rows = np.flatnonzero(pd.Series(table.writer_of).groupby(table.writer_of).cumcount() < ROWS_SAMPLED)
        writers = table.writer_of[rows]
        shown = [np.zeros(len(rows), np.int8)]
        reading = self._reading
        not_numbers = set(
            map(
                table.find,
                [
                    *names_in(reading.drop),
                    *names_in(reading.categorical),
                    reading.client_column or "",
                    reading.group or "",
                ],
            )
        )
        for name, cells in table.columns.items():
            if is_text(cells) and name not in not_numbers:
                sample = pc.utf8_trim_whitespace(cells.take(rows))
                point, comma = (flags(pc.match_substring_regex(sample, _pattern(each))) for each in MARKS)
                written = ~table.typed[name][rows] if name in table.typed else True
                # A stray number in a column of text shows nothing.
                votes = 2 * (point | comma) - flags(pc.not_equal(sample, ""))
                progress = (
                    votes.sum() if table.clients_apart is None else np.bincount(writers, votes)[writers]
                )
                shown.append((point.astype(np.int8) - comma) * (written & (progress >= 0)))
        count = max(len(table.origins), writers.max(initial=0) + 1)
        return _by_writer(np.concatenate(shown), np.tile(writers, len(shown)), count)

    @cached_property
    def _table_convention(self) -> str | None:
        if self._reading.decimal or self._table.clients_apart is not None:
            return self._reading.decimal
        sides, semicolons = (
            self._sides_of_writers,
            np.array([each.semicolons for each in self._table.origins]),
        )
        if ((sides == POINT) | ((sides == 0) & ~semicolons)).all():
            return "point"
        return "comma" if (sides == COMMA).all() else None


def _by_writer(shown: NDArray[np.int8], writers: NDArray[np.int64], count: int) -> NDArray[np.int8]:
    point, comma = (np.bincount(writers[shown == side], minlength=count) > 0 for side in (POINT, COMMA))
    sides: NDArray[np.int8] = point.astype(np.int8) - comma
    return sides


def _one_sided(shown: NDArray[np.int8]) -> int:
    return int((shown == POINT).any()) - int((shown == COMMA).any())


def _bare(texts: Cells) -> tuple[Cells, NDArray[np.float64]]:
    """The texts without a percent sign, accountants' brackets or their one currency, and what those mean."""
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), r"^'|^=\"(.*)\"$", r"\1")
    texts = pc.replace_substring_regex(texts, "[−–]", "-")
    currencies = pc.extract_regex(texts, f"(?P<sign>{CURRENCY})").drop_null().field("sign").unique()
    if len(currencies) == 1:
        texts = pc.replace_substring_regex(texts, rf"^([-+(]?) ?{CURRENCY} ?| ?{CURRENCY}(\)?)$", r"\1\2")
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$|^([\d., ]+)-$", r"-\1\2")
    percent = flags(pc.ends_with(texts, "%"))
    return pc.replace_substring_regex(texts, " ?%$", ""), np.where(percent, 0.01, 1.0)


def _values(texts: Cells, convention: str) -> NDArray[np.float64]:
    """NaN for a text that is no finite number under this convention."""
    decimal, group = MARKS[convention]
    digits = pc.replace_substring(pc.replace_substring_regex(texts, f"[{group} '’]", ""), decimal, ".")
    numbers = pc.if_else(pc.match_substring_regex(texts, _pattern(convention)), digits, None)
    values = np.asarray(numbers.cast(pa.float64()).fill_null(np.nan))
    return np.where(np.isinf(values), np.nan, values)
