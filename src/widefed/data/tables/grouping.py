"""Finding the column that says which of a table's rows belong together."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Groups, Indices
from widefed.data.reading import NO_GROUP, ReadOptions
from widefed.data.records import NO_CLIENT, Targets
from widefed.data.tables.columns import Column
from widefed.data.tables.identifiers import NameHint, name_hint, names_time
from widefed.data.tables.questions import OpenQuestions, Question
from widefed.data.tables.table import Table, matches
from widefed.data.tables.text_column import TextColumn
from widefed.data.tables.texts import free_text_advice
from widefed.errors import InputError
from widefed.text import listed, quoted

# For each kind of name, the fewest distinct values with which a column may be the group, and with which it
# clearly is. With fewer, a column such as ward_id names kinds of rows, not individuals.
MIN_GROUPS = {NameHint.THING: (10, 20), NameHint.INDIVIDUAL: (3, 10), NameHint.INDIVIDUAL_ID: (2, 2)}
# Text under any other name may be the group if it has this many values, with at most this many rows each.
MIN_UNNAMED_GROUPS, MAX_UNNAMED_GROUP_SIZE = 50, 15
# A column that is found by its values alone must leave each client some groups to hold out.
MIN_GROUPS_PER_CLIENT = 3
# The `_agreement` at which the targets of a value's rows are related, and at which the value decides them.
RELATED, DECIDED = 0.3, 0.75
# Below this, with enough pairs of rows to measure it, the targets of a value's rows are unrelated.
UNRELATED, ENOUGH_PAIRS = 0.05, 1_000
REMEDY = "Set group to the column whose rows belong together, or to none if the rows are independent."


@dataclass(frozen=True)
class LabelledTable:
    """A table whose targets and clients have been read, and whose other columns have not."""

    table: Table
    targets: Targets
    is_test: NDArray[np.bool_]
    owners: Indices  # Each row's client. They are all 0 in a table without clients.
    sections: Indices  # For each row, a number for its pair of a file and a client.


class _Candidate:
    """A column that may be the group. Spellings of one value are merged, since that never splits a group."""

    def __init__(self, rows: LabelledTable, column: str, reading: ReadOptions) -> None:
        self.column, self._rows = column, rows
        text = TextColumn.of(rows.table.columns[column])
        canonical = pc.replace_substring_regex(text.lower_case, r"^0*(\d+)(?:\.0+)?$", r"\1")
        merged = canonical.dictionary_encode()
        absent = text.missing(reading)
        self._names = merged.dictionary
        self.present = ~absent[text.codes]
        self.codes = np.asarray(merged.indices, np.int64)[text.codes]
        self.count = int(np.count_nonzero(np.bincount(self.codes[self.present])))
        self._values = canonical.filter(~absent)

        self.hint = name_hint(column)
        is_short = len(column) <= 3 and column.lower() not in ("mrn", "ssn")  # pid has other meanings too.
        self.is_clearly_named = self.hint is NameHint.INDIVIDUAL_ID and not is_short
        strongest = NameHint.INDIVIDUAL_ID if self.is_clearly_named else NameHint.INDIVIDUAL
        self.min_count, clear_count = MIN_GROUPS[min(max(self.hint, NameHint.THING), strongest)]
        self.has_many = self.count >= clear_count

    @cached_property
    def has_fractions(self) -> bool:
        return bool(matches(self._values, r"^-?\d*[.,]\d+$").sum() > len(self._values) / 2)

    @cached_property
    def has_no_digits(self) -> bool:
        return not matches(self._values, r"\d").any()

    @cached_property
    def has_only_digits(self) -> bool:
        return bool(matches(self._values, r"^\d+$").all())

    def _distinct(self, keys: Indices) -> int:
        return len(pd.unique(keys[self.present]))

    def _distinct_pairs(self, others: Indices) -> int:
        return self._distinct(others * len(self._names) + self.codes)

    def repeats(self, within: Indices | None = None) -> bool:
        return (self.count if within is None else self._distinct_pairs(within)) < int(self.present.sum())

    @cached_property
    def is_each_clients_count(self) -> bool:
        """Whether each client numbers its own people, so that the rows of one value are strangers."""
        if self.hint is not NameHint.INDIVIDUAL or not self.has_only_digits:
            return False
        rows = int(self.present.sum())
        repeats_within = rows - self._distinct_pairs(self._rows.sections)
        return (
            repeats_within <= 0.01 * (rows - self.count)
            and _pairs(np.bincount(self.codes[self.present])) >= ENOUGH_PAIRS
            and self.agreement < UNRELATED
        )

    def varies_within(self, others: Indices) -> bool:
        return self._distinct_pairs(others) > self._distinct(others)

    def is_nested_in(self, other: "_Candidate") -> bool:
        """Whether rows that share one of this column's values share one of the other's too."""
        return self._distinct_pairs(other.codes) == self.count

    @cached_property
    def agreement(self) -> float:
        return _agreement(self._rows.targets, self.codes, self.present)

    def as_groups(self) -> Groups:
        """A row without a value is a group of its own, named by its position among its client's such rows."""
        lone = np.flatnonzero(~self.present)
        lone_names = [f" {n}" for n in pd.Series(lone).groupby(self._rows.owners[lone]).cumcount()]
        names = np.concatenate([np.asarray(self._names, object), lone_names], dtype=object)
        codes = self.codes.copy()
        codes[lone] = len(self._names) + np.arange(len(lone))
        return Groups(self.column, names, codes)


def _agreement(labels: Targets, values: Indices, rows: NDArray[np.bool_] | slice = slice(None)) -> float:
    """1 − d/D, where d is the mean distance between the targets of two of these rows with one value.

    D is that between any two rows. Classes are 0 or 1 apart, and numbers by their squared difference.
    """
    targets, codes = labels.values[rows], values[rows]
    sizes = np.bincount(codes)
    related_pairs, all_pairs = _pairs(sizes), math.comb(len(targets), 2)
    if related_pairs < 10:
        return 0.0
    if labels.classes is None:
        centred = targets - targets.mean()
        within = (sizes * np.bincount(codes, centred**2) - np.bincount(codes, centred) ** 2).sum()
        overall = len(targets) * (centred**2).sum()
    else:
        within = related_pairs - _pairs(np.unique(targets * len(sizes) + codes, return_counts=True)[1])
        overall = all_pairs - _pairs(np.bincount(targets))
    return float(1 - (within / related_pairs) / (overall / all_pairs)) if overall else 0.0


def _pairs(sizes: Indices) -> int:
    return int((sizes * (sizes - 1) // 2).sum())


def find_groups(
    rows: LabelledTable, columns: Collection[str], dropped: Collection[str], reading: ReadOptions
) -> tuple[Groups | None, list[str]]:
    """The groups, and the other `columns` that identify only rows or parts of groups, as visit_id does."""
    if reading.group == NO_GROUP:
        return None, []
    table = rows.table
    inputs = table.named_in(reading.categorical, reading.numeric)
    named = [
        _Candidate(rows, column, reading)
        for column in columns
        if name_hint(column) >= (NameHint.INDIVIDUAL if column in dropped else NameHint.THING)
    ]
    named = [each for each in named if each.column not in inputs or each.is_clearly_named]
    counts = [] if reading.rows_are_secret else [each for each in named if each.is_each_clients_count]
    named = [each for each in named if each not in counts]
    identifiers = [each.column for each in counts]
    chosen: _Candidate | None
    if reading.group is not None:
        column = table.require(reading.group, "group")
        if column not in columns:
            raise InputError(f"{column!r} is the group, so it cannot also be the target or client_column.")
        chosen = _Candidate(rows, column, reading)
    else:
        chosen = _choose([each for each in named if _may_group(each, rows)], dropped)
        if reading.rows_are_secret:
            chosen = _by_name_alone(named, chosen)
    if chosen is None:
        return None, identifiers
    if reading.protects_examples and (bad := ~chosen.present & ~rows.is_test).any():
        raise InputError(
            f"{chosen.column!r} is missing in {table.where_first(bad)}, so dp-sgd cannot protect that row "
            "with the rest of its group. Fill it in, with a new value if the row belongs to no other."
        )
    groups = chosen.as_groups()
    _require_test_set_apart(groups, rows)
    parts = [each for each in named if each.column not in (chosen.column, *dropped, *inputs) and each.count]
    return groups, [*identifiers, *(each.column for each in parts if each.is_nested_in(chosen))]


def find_unnamed_group(rows: LabelledTable, columns: Sequence[Column], reading: ReadOptions) -> str | None:
    """A column that behaves like a person's identifier, whatever its name. If that is unclear, it asks."""
    declared = rows.table.named_in(reading.categorical, reading.numeric)
    columns = [column for column in columns if column.name not in declared]
    min_count = max(MIN_UNNAMED_GROUPS, len(rows.table) / MAX_UNNAMED_GROUP_SIZE)
    if (clients := int(np.count_nonzero(np.bincount(rows.owners[~rows.is_test])))) > 1:
        fewest = max(min_count, MIN_GROUPS_PER_CLIENT * clients)
        counts = {column.name: _individuals_listed_by(column, rows, fewest) for column in columns}
        if found := [name for name, count in counts.items() if count]:
            return min(found, key=counts.__getitem__)  # Families, rather than their children.
    for column in columns:
        if (is_left_out := column.kind == "too varied") or len(column.levels or ()) >= min_count:
            candidate = _Candidate(rows, column.name, reading)
            limit = RELATED if is_left_out else DECIDED
            if (
                (is_left_out or not candidate.has_only_digits)
                and candidate.varies_within(rows.owners)
                and candidate.agreement >= limit
            ):
                share = "share their target" if candidate.agreement >= DECIDED else "have related targets"
                raise _group_question(
                    f"{column.name!r} has {candidate.count:,} values of a few rows each, and those rows "
                    f"{share}, as one person's would.",
                    column.name,
                    free_text_advice(rows.table, [column.name]),
                )
    return None


def _individuals_listed_by(column: Column, rows: LabelledTable, fewest: float) -> int:
    """How many, if each value fills one run of one client's rows and these have related targets. Else 0."""
    values = column.values
    if column.kind not in ("number", "category", "too varied"):
        return 0
    starts = np.append(True, values[1:] != values[:-1])
    count = int(np.count_nonzero(starts))
    if not fewest <= count <= 0.9 * len(values) or len(pd.unique(values[starts][:1000])) < min(count, 1000):
        return 0
    names, sections, runs = values[starts], rows.sections[starts], starts.cumsum() - 1
    if len(pd.unique(names)) < count or (sections[runs] != rows.sections).any() or names_time(column.name):
        return 0
    # A quantity that a family's rows share, such as its income, does not rise through each client's rows.
    rises = np.diff(names)[np.diff(sections) == 0] > 0
    if column.kind == "number" and ((names % 1 != 0).any() or rises.sum() < 0.9 * len(rises)):
        return 0
    # In a table that is sorted by a quantity, the rows of two adjacent values are as alike as those of one.
    in_twos = pd.factorize(rows.sections * count + runs // 2)[0]
    own, merged = (_agreement(rows.targets, codes) for codes in (runs, in_twos))
    return count if own >= RELATED and 1 - own < 0.8 * (1 - merged) else 0


def _may_group(candidate: _Candidate, rows: LabelledTable) -> bool:
    if not candidate.repeats() or not candidate.varies_within(rows.owners):
        return False
    if candidate.is_clearly_named:
        return True
    if candidate.has_fractions:
        return False
    name = candidate.column.lower()
    # Each file or client may count its rows from 1, people may share a name, and a subject may be a course.
    is_count = candidate.has_only_digits and not candidate.repeats(rows.sections)
    is_word = name in ("name", "full name", "full_name") or (name == "subject" and candidate.has_no_digits)
    if is_word or (is_count and candidate.hint is not NameHint.INDIVIDUAL):
        return candidate.has_many and candidate.agreement >= RELATED
    is_enough = candidate.has_many if candidate.has_no_digits else candidate.count >= candidate.min_count
    return is_enough or (candidate.count > 2 and candidate.agreement >= DECIDED)


def _choose(candidates: list[_Candidate], dropped: Collection[str]) -> _Candidate | None:
    """Prefer a person's identifier to a thing's, and then one in which all the others are nested."""

    def rank(candidate: _Candidate) -> tuple[bool, bool]:
        return candidate.hint >= NameHint.INDIVIDUAL, candidate.column not in dropped

    if not candidates:
        return None
    if any(each.has_many for each in candidates):
        candidates = [each for each in candidates if each.has_many or each.agreement >= DECIDED]
    best = max(map(rank, candidates))
    rivals = [
        each
        for each in candidates
        if rank(each) == best or (each.column not in dropped and each.agreement >= DECIDED)
    ]
    for each in rivals:
        # A thing that holds several others, as a hospital does its wards, may or may not be the group.
        fits = (
            other.is_nested_in(each) and (each.count == other.count or each.hint > other.hint)
            for other in rivals
        )
        if rank(each) == best and each.has_many and all(fits):
            return each
    names = listed(each.column for each in rivals)
    problem = f"Values repeat in {names}, and it is unclear which rows belong together."
    raise _group_question(
        problem, max(rivals, key=lambda each: (each.agreement >= RELATED, each.count)).column
    )


def _group_question(problem: str, guess: str, advice: str = "") -> OpenQuestions:
    return OpenQuestions(Question(f"{problem} {REMEDY} {advice}".rstrip(), guess, "group", (guess,)))


def _by_name_alone(named: list[_Candidate], chosen: _Candidate | None) -> _Candidate | None:
    """If rows are secret, one client's values must not decide how the others' rows are held out."""
    first = next((each for each in named if each.hint is NameHint.INDIVIDUAL_ID), None)
    if chosen and chosen is not first:
        raise _group_question(
            f"Values repeat in {chosen.column!r}, but under privacy the group cannot be inferred from the "
            "clients' rows.",
            chosen.column,
        )
    return first


def _require_test_set_apart(groups: Groups, rows: LabelledTable) -> None:
    """A value that only different clients share is taken to come from each one's own numbering."""
    codes = groups.of_rows
    pairs = rows.owners * len(groups.names) + codes
    at_any_client, at_own_client = (np.isin(keys, keys[~rows.is_test]) for keys in (codes, pairs))
    shared = rows.is_test & np.where(rows.owners == NO_CLIENT, at_any_client, at_own_client)
    if shared.any():
        row = int(shared.argmax())
        text = TextColumn.of(rows.table.columns[groups.column][row : row + 1]).at(0)
        message = (
            f"{len(np.unique(codes[shared])):,} values of {groups.column!r} are in both the training and the "
            f"test set, first {quoted(text)} in {rows.table.where(row)}. That would inflate the scores. Keep "
            "each on one side, or set group to none if that is the test you mean."
        )
        raise OpenQuestions(Question(message, groups.column, "group", (NO_GROUP,), is_suggested=False))
