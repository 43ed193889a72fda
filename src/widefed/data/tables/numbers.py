"""Numbers as people write them. Only a cell such as 1,234 or 1.234 can be read in two ways."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.reading import ReadOptions, names_in
from widefed.data.tables.questions import OpenQuestions, Question
from widefed.data.tables.table import Cells, Table, as_mask, as_text, cells_at, chunks_of, is_text, matches
from widefed.data.tables.text_column import Parsed, TextColumn, first_clue, uncontradicted
from widefed.text import quoted

# For each convention, its decimal mark and the mark between thousands.
MARKS = {"point": (".", ","), "comma": (",", ".")}
POINT, COMMA = 1, -1
SIGNS = {"point": POINT, "comma": COMMA, None: 0}
CURRENCY = r"(?:\p{Sc}|USD|EUR|GBP|CHF)"
SAMPLE_ROWS = 500
CELLS_AT_ONCE = 200_000
# Most words, codes, dates and times. No removal of symbols makes a number of such a text.
NOT_A_NUMBER = r"[a-df-z]|^[A-Z]\d|\d[-:/]\d"
# A point must then fail to cast, because it separates thousands.
COMMA_TO_POINT = bytes.maketrans(b",.", b".!")


def _pattern(convention: str) -> str:
    decimal, group = MARKS[convention]
    grouped = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return rf"^[+-]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?$"


class NumberReader:
    """The columns of a table share one reader, because one column can show how another is written."""

    def __init__(self, table: Table, reading: ReadOptions, usual: str | None = None) -> None:
        """`usual` is the convention of other rows, for a table that does not show its own."""
        self._table, self._reading, self._usual = table, reading, usual
        self._semicolons = np.array([origin.semicolons for origin in table.origins])

    def cast(self, name: str) -> Parsed | None:
        """The fast path: the column, if Arrow can cast all of it to numbers as it stands."""
        cells = self._table.columns[name]
        convention = self._table_convention if is_text(cells) else "point"
        if convention is None or (convention == "comma" and name in self._table.typed):
            return None
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if is_text(cells) and len(cells) > 10 * SAMPLE_ROWS:
                self._cast(cells[:SAMPLE_ROWS], convention)  # A failing cast is slow, so a few rows go first.
            values = self._cast(cells, convention)
            if not np.isinf(values).any():
                return Parsed(self._without_markers(values), np.zeros(len(values), bool), convention)
        return None

    def _cast(self, cells: Cells, convention: str) -> NDArray[np.float64]:
        if is_text(cells):
            if convention == "comma":
                cells = pa.chunked_array(map(_with_points, chunks_of(cells)), cells.type)
            absent = pc.is_in(cells, pa.array(["", "?", "NA"], cells.type))
            cells = pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells
        return np.asarray(cells.cast(pa.float64(), safe=False))  # A null becomes NaN.

    @cached_property
    def _markers(self) -> NDArray[np.float64]:
        return _values(pa.array(names_in(self._reading.missing), pa.large_string()), "point")

    def _without_markers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """A number such as -999 can stand for a missing one, however it is spelled."""
        return np.where(np.isin(values, self._markers), np.nan, values) if self._reading.missing else values

    def parse(self, name: str, text: TextColumn, fitted: str | None = None) -> Parsed:
        """The slow path. `fitted` is the convention seen in training, for a file that does not show one."""
        absent = text.missing(self._reading, quantity=True)
        if (absent | matches(text.distinct, NOT_A_NUMBER)).all():
            return Parsed.without_values(text, self._reading, self._reading.decimal)
        texts, factors = _strip_symbols(text.distinct)
        distinct = [np.where(absent, np.nan, factors * _values(texts, convention)) for convention in MARKS]
        if np.isnan(distinct).all():
            return Parsed.without_values(text, self._reading, self._reading.decimal)
        by_point, by_comma = (values[text.codes] for values in distinct)
        typed = self._table.typed.get(name, np.zeros(len(by_point), bool))
        ambiguous = (by_point != by_comma) & ~np.isnan(by_point + by_comma) & ~typed
        # A cell that is a number under only one convention shows that convention.
        signs = np.where(typed, 0, np.isnan(by_comma).astype(np.int8) - np.isnan(by_point))
        if self._reading.decimal:
            signs[:] = SIGNS[self._reading.decimal]
        elif ambiguous.any():
            signs = np.where(ambiguous, self._infer_signs(text, signs, fitted), signs)
            if len(rows := np.flatnonzero(ambiguous & (signs == 0))):
                message = (
                    f"In {self._table.where(rows[0])}, {name!r} holds {quoted(text.at(rows[0]))}, "
                    "whose mark could separate decimals or thousands. Set decimal to point or to comma."
                )
                guess = "comma" if self._semicolons[self._table.origin_of[rows[0]]] else "point"
                raise OpenQuestions(Question(message, name, "decimal", (guess,)))
        values = np.where((signs == COMMA) & ~typed, by_comma, by_point)
        convention = {POINT: "point", COMMA: "comma"}.get(_unanimous(signs))
        return Parsed(self._without_markers(values), np.isnan(values) & ~absent[text.codes], convention)

    def _infer_signs(self, text: TextColumn, shown: NDArray[np.int8], fitted: str | None) -> Indices:
        """Each row's convention: that of its column in its scope, else its scope's, else the usual one."""
        scopes = self._table.scope_of
        clues = [_by_scope(shown, scopes, scopes.max() + 1)[scopes], self._scope_signs[scopes]]
        has_point = as_mask(pc.match_substring(text.distinct, "."))[text.codes]
        default = np.where(has_point & ~self._semicolons[self._table.origin_of], POINT, 0)
        from_elsewhere = SIGNS[fitted or self._usual]
        if self._reading.protects_examples:
            return first_clue(*clues, uncontradicted(first_clue(from_elsewhere, default), shown))
        if self._reading.rows_are_secret:
            return first_clue(*clues, from_elsewhere, default)
        return first_clue(*clues, _unanimous(shown), default, from_elsewhere)

    @cached_property
    def _scope_signs(self) -> NDArray[np.int8]:
        """For each scope, the convention that its first rows show in all their columns, or 0."""
        table, reading = self._table, self._reading
        rows = _first_of_each(table.scope_of)
        scopes = table.scope_of[rows]
        shown = [np.zeros(len(rows), np.int8)]
        not_numbers = {table.find(name or "") for name in (reading.client_column, reading.group)}
        not_numbers |= table.named_in(reading.drop, reading.categorical)
        names = [name for name, cells in table.columns.items() if is_text(cells) and name not in not_numbers]
        for name, (point, comma, filled) in zip(names, self._classified(names, rows), strict=True):
            untyped = ~table.typed[name][rows] if name in table.typed else True
            # A stray number in a column that is mostly text shows nothing.
            votes = 2 * (point | comma) - filled
            balance = np.bincount(scopes, votes)[scopes] if reading.rows_are_secret else votes.sum()
            shown.append((point.astype(np.int8) - comma) * (untyped & (balance >= 0)))
        count = max(len(table.origins), scopes.max(initial=0) + 1)
        return _by_scope(np.concatenate(shown), np.tile(scopes, len(shown)), count)

    def _classified(self, names: list[str], rows: Indices) -> Iterator[NDArray[np.bool_]]:
        """For each column, which of these rows are numbers with a point, numbers with a comma, and not empty.

        Many columns are matched at once, because compiling a pattern takes longer than matching a sample.
        """
        step = max(1, CELLS_AT_ONCE // max(1, len(rows)))
        for first in range(0, len(names), step):
            samples = [cells_at(self._table.columns[name], rows) for name in names[first : first + step]]
            chunks = [chunk for sample in samples for chunk in chunks_of(as_text(sample))]
            cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.large_string()).combine_chunks())
            masks = [*(matches(cells, _pattern(each)) for each in MARKS), as_mask(pc.not_equal(cells, ""))]
            yield from np.reshape(masks, (len(masks), len(samples), len(rows))).swapaxes(0, 1)

    @cached_property
    def _table_convention(self) -> str | None:
        if self._reading.decimal or self._reading.rows_are_secret:
            return self._reading.decimal
        signs = self._scope_signs
        if ((signs == POINT) | ((signs == 0) & ~self._semicolons)).all():
            return "point"
        return "comma" if (signs == COMMA).all() else None


def _with_points(chunk: Cells) -> Cells:
    """Translating a chunk's bytes is several times as fast as replacing within its cells."""
    if not len(chunk):
        return chunk
    valid, offsets, characters = chunk.buffers()
    translated = pa.py_buffer(characters.to_pybytes().translate(COMMA_TO_POINT))
    return pa.Array.from_buffers(chunk.type, len(chunk), [valid, offsets, translated], offset=chunk.offset)


def _first_of_each(scopes: Indices) -> Indices:
    """The first `SAMPLE_ROWS` rows of each scope."""
    if not scopes.any():
        return np.arange(min(len(scopes), SAMPLE_ROWS))
    return np.flatnonzero(pd.Series(scopes).groupby(scopes).cumcount() < SAMPLE_ROWS)


def _by_scope(shown: NDArray[np.int8], scopes: Indices, count: int) -> NDArray[np.int8]:
    point, comma = (np.bincount(scopes[shown == sign], minlength=count) > 0 for sign in (POINT, COMMA))
    return np.asarray(point.astype(np.int8) - comma)


def _unanimous(signs: NDArray[np.int8]) -> int:
    """The one convention among these, or 0 if there are both or none."""
    return int((signs == POINT).any()) - int((signs == COMMA).any())


def _strip_symbols(texts: Cells) -> tuple[Cells, NDArray[np.float64]]:
    """Remove percent signs, accountants' brackets and a single currency. Also give each text's factor."""
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKD"), r"^'|^=\"(.*)\"$", r"\1")
    texts = pc.replace_substring_regex(texts, "[−–]", "-")
    currencies = pc.extract_regex(texts, f"(?P<sign>{CURRENCY})").drop_null().field("sign").unique()
    if len(currencies) == 1:
        texts = pc.replace_substring_regex(texts, rf"^([-+(]?) ?{CURRENCY} ?| ?{CURRENCY}(\)?)$", r"\1\2")
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$|^([\d., ]+)-$", r"-\1\2")
    percent = as_mask(pc.ends_with(texts, "%"))
    return pc.replace_substring_regex(texts, " ?%$", ""), np.where(percent, 0.01, 1.0)


def _values(texts: Cells, convention: str) -> NDArray[np.float64]:
    """NaN for a text that is not a finite number under this convention."""
    decimal, group = MARKS[convention]
    digits = pc.replace_substring(pc.replace_substring_regex(texts, f"[{group} '’]", ""), decimal, ".")
    numbers = pc.if_else(pc.match_substring_regex(texts, _pattern(convention)), digits, None)
    values = np.asarray(numbers.cast(pa.float64()).fill_null(np.nan))
    return np.where(np.isinf(values), np.nan, values)
