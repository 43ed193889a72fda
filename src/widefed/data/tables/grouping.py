"""Finding the column that says which of a table's rows belong together."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Groups, Indices
from widefed.data.reading import NO_GROUP, Reading, names_in
from widefed.data.records import NO_CLIENT, Targets, listed, quoted
from widefed.data.tables.cell_text import Words
from widefed.data.tables.columns import Column
from widefed.data.tables.identifiers import Naming, naming_of
from widefed.data.tables.table import Table, flags
from widefed.errors import InputError

# By a column's name, the fewest values with which it may be the group, and with which it clearly is. With
# fewer, a column such as ward_id names kinds of rows, not individuals.
FEWEST_GROUPS = {Naming.THING: (10, 20), Naming.INDIVIDUAL: (3, 10), Naming.INDIVIDUAL_ID: (2, 2)}
# Text under any other name is in doubt if it has so many values, of so few rows each, and decides the target.
FEWEST_UNNAMED_GROUPS, MOST_ROWS_OF_UNNAMED_GROUPS = 50, 15
# How far the targets of a value's rows agree, where they are related and where the value decides them.
RELATED, DECIDED = 0.3, 0.75
REMEDY = "Set group to the column whose rows belong together, or to none if the rows are independent."


@dataclass(frozen=True)
class Rows:
    """What is known of a table's rows before its other columns are read."""

    table: Table
    targets: Targets
    tested: NDArray[np.bool_]
    owners: Indices  # All 0 in a table without clients.
    sections: Indices  # A number for each pair of a file and a client.


class _Values:
    """A column's values as names. Spellings that may mean one name are merged, which never splits a group."""

    def __init__(self, rows: Rows, column: str, reading: Reading) -> None:
        words = Words.of(rows.table.columns[column])
        plain = pc.replace_substring_regex(pc.utf8_lower(words.texts), r"^0*(\d+)(?:\.0+)?$", r"\1")
        merged = plain.dictionary_encode()
        absent = words.missing(reading)
        self.column, self.naming, self._rows = column, naming_of(column), rows
        self.present = ~absent[words.codes]
        self.codes = np.asarray(merged.indices, np.int64)[words.codes]
        self.count = len(pd.unique(self.codes[self.present]))
        self._texts, shown = merged.dictionary, plain.filter(~absent)
        self.are_fractions = flags(pc.match_substring_regex(shown, r"^-?\d*[.,]\d+$")).sum() > len(shown) / 2
        self.are_words = not flags(pc.match_substring_regex(shown, r"\d")).any()

        self.are_digits = flags(pc.match_substring_regex(shown, r"^\d+$")).all()
        # A short name such as pid has other meanings.
        is_short = (
            self.naming is Naming.INDIVIDUAL_ID and len(column) <= 3 and column.lower() not in ("mrn", "ssn")
        )
        self.is_plainly_named = self.naming is Naming.INDIVIDUAL_ID and not is_short
        self.fewest, clear = FEWEST_GROUPS[Naming.INDIVIDUAL if is_short else max(self.naming, Naming.THING)]
        self.are_many = self.count >= clear

    def repeat(self, within: Indices | None = None) -> bool:
        keys = self.codes if within is None else self._paired_with(within)
        return len(pd.unique(keys[self.present])) < int(self.present.sum())

    def _paired_with(self, numbers: Indices) -> Indices:
        pairs: Indices = numbers * len(self._texts) + self.codes
        return pairs

    def vary_within(self, numbers: Indices) -> bool:
        pairs = self._paired_with(numbers)[self.present]
        return len(pd.unique(pairs)) > len(pd.unique(numbers[self.present]))

    def lie_within(self, other: "_Values") -> bool:
        """Whether rows that share one of these values share one of the other column's too."""
        return len(pd.unique(self._paired_with(other.codes)[self.present])) == self.count

    @cached_property
    def agreement(self) -> float:
        """1 − d/D, where d is the mean distance between the targets of two rows with one value.

        D is that between any two rows. Classes are 0 or 1 apart, and numbers by their squared difference.
        """
        targets, codes = self._rows.targets, self.codes[self.present]
        answers, sizes = targets.values[self.present], np.bincount(codes)
        related = _pairs(sizes)
        if related < 10:
            return 0.0
        if targets.classes is None:
            centred = answers - answers.mean()
            within = (sizes * np.bincount(codes, centred**2) - np.bincount(codes, centred) ** 2).sum()
            overall = len(answers) * (centred**2).sum()
        else:
            cells = np.unique(answers * len(sizes) + codes, return_counts=True)[1]
            within, overall = (
                related - _pairs(cells),
                math.comb(len(answers), 2) - _pairs(np.bincount(answers)),
            )
        return float(1 - (within / related) / (overall / math.comb(len(answers), 2))) if overall else 0.0

    def as_groups(self) -> Groups:
        """A row without a value is a group of its own."""
        lone = np.flatnonzero(~self.present)
        places = pd.Series(lone).groupby(self._rows.owners[lone]).cumcount()
        names = np.concatenate(
            [np.asarray(self._texts, object), [f" {place}" for place in places]], dtype=object
        )
        codes = self.codes.copy()
        codes[lone] = len(self._texts) + np.arange(len(lone))
        return Groups(self.column, names, codes)


def _pairs(sizes: Indices) -> int:
    return int((sizes * (sizes - 1) // 2).sum())


def find_groups(
    rows: Rows, columns: Collection[str], dropped: Collection[str], reading: Reading
) -> tuple[Groups | None, list[str]]:
    """The groups, and the other `columns` that only name parts of them, as a visit's number does."""
    if reading.group == NO_GROUP:
        return None, []
    table = rows.table
    inputs = set(map(table.find, (*names_in(reading.categorical), *names_in(reading.numeric))))
    named = [
        _Values(rows, column, reading)
        for column in columns
        if naming_of(column) >= (Naming.INDIVIDUAL if column in dropped else Naming.THING)
    ]
    named = [each for each in named if each.column not in inputs or each.is_plainly_named]
    chosen: _Values | None
    if reading.group is not None:
        column = table.require(reading.group, "group")
        if column not in columns:
            raise InputError(f"{column!r} is the group, so it cannot also be the target or client_column.")
        chosen = _Values(rows, column, reading)
    else:
        chosen = _choose([each for each in named if _may_group(each, rows)], dropped)
        if table.clients_apart is not None:
            chosen = _by_name_alone(named, chosen)
    if chosen is None:
        return None, []
    groups = chosen.as_groups()
    _require_test_set_apart(groups, rows)
    parts = [each for each in named if each.column not in (chosen.column, *dropped, *inputs) and each.count]
    return groups, [each.column for each in parts if each.lie_within(chosen)]


def require_no_unnamed_group(rows: Rows, inputs: Iterable[Column], reading: Reading) -> None:
    """For a table without a group, where text such as a barcode may name people under any name."""
    declared = set(map(rows.table.find, names_in(reading.categorical)))
    fewest = max(FEWEST_UNNAMED_GROUPS, len(rows.table) / MOST_ROWS_OF_UNNAMED_GROUPS)
    for column in inputs:
        if len(column.levels or ()) >= fewest and column.name not in declared:
            values = _Values(rows, column.name, reading)
            if not values.are_digits and values.vary_within(rows.owners) and values.agreement >= DECIDED:
                raise InputError(
                    f"{column.name!r} has {values.count:,} values of a few rows each, and those rows share "
                    f"their target, as one person's would. {REMEDY}"
                )


def _may_group(values: _Values, rows: Rows) -> bool:
    if not values.repeat() or not values.vary_within(rows.owners):
        return False
    if values.is_plainly_named:
        return True
    if values.are_fractions:
        return False
    name = values.column.lower()
    # Each file or client may count its rows from 1, people may share a name, and a subject may be a school's.
    is_count = (
        values.are_digits and not values.repeat(rows.sections) and values.naming is not Naming.INDIVIDUAL
    )
    if is_count or name in ("name", "full name", "full_name") or (name == "subject" and values.are_words):
        return values.are_many and values.agreement >= RELATED
    is_enough = values.are_many if values.are_words else values.count >= values.fewest
    return is_enough or (values.count > 2 and values.agreement >= DECIDED)


def _choose(candidates: list[_Values], dropped: Collection[str]) -> _Values | None:
    """A person's identifier goes before a thing's, and one that holds all others before those."""

    def rank(values: _Values) -> tuple[bool, bool]:
        return values.naming >= Naming.INDIVIDUAL, values.column not in dropped

    if not candidates:
        return None
    if any(each.are_many for each in candidates):
        candidates = [each for each in candidates if each.are_many or each.agreement >= DECIDED]
    best = max(map(rank, candidates))
    rivals = [
        each
        for each in candidates
        if rank(each) == best or (each.column not in dropped and each.agreement >= DECIDED)
    ]
    for each in rivals:
        # A thing that holds several others, as a hospital does its wards, may or may not be the group.
        fits = (
            other.lie_within(each) and (each.count == other.count or each.naming > other.naming)
            for other in rivals
        )
        if rank(each) == best and each.are_many and all(fits):
            return each
    names = listed(each.column for each in rivals)
    raise InputError(
        f"Values repeat in {names}, so rows may belong together, but it is unclear how. {REMEDY}"
    )


def _by_name_alone(named: list[_Values], chosen: _Values | None) -> _Values | None:
    """Under privacy, one client's values must not decide how the others' rows are held out."""
    first = next((each for each in named if each.naming is Naming.INDIVIDUAL_ID), None)
    if chosen and chosen is not first:
        raise InputError(
            f"Values repeat in {chosen.column!r}, and under privacy the clients' rows cannot make it the "
            f"group. {REMEDY}"
        )
    return first


def _require_test_set_apart(groups: Groups, rows: Rows) -> None:
    """A name that only different clients share is taken as each one's own numbering."""
    tested, codes = rows.tested, groups.of_rows
    pairs = rows.owners * len(groups.names) + codes
    shared = tested & np.where(
        rows.owners == NO_CLIENT, np.isin(codes, codes[~tested]), np.isin(pairs, pairs[~tested])
    )
    if shared.any():
        row = int(shared.argmax())
        text = Words.of(rows.table.columns[groups.column][row : row + 1]).text_at(0)
        raise InputError(
            f"{len(np.unique(codes[shared])):,} values of {groups.column!r} are in both the training and the "
            f"test set, first {quoted(text)} in {rows.table.where(row)}. That would flatter the scores. Keep "
            "each on one side, or set group to none if that is the test you mean."
        )
