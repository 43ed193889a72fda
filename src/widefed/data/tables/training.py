"""Tables to train on: which column is the target, which names the client, and what the others are."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.preprocessing import TableInputs
from widefed.data.reading import Reading, names_in
from widefed.data.records import NO_CLIENT, Records, Targets, listed, natural_order
from widefed.data.tables.applying import read_known_columns, usual_convention
from widefed.data.tables.cell_text import Words
from widefed.data.tables.columns import ColumnReader
from widefed.data.tables.encoding import TableFeatures
from widefed.data.tables.formats import TableSource, open_table
from widefed.data.tables.grouping import Rows, find_groups, require_no_unnamed_group
from widefed.data.tables.identifiers import holds_row_names, numbers_its_rows
from widefed.data.tables.numbers import NumberReader
from widefed.data.tables.table import Table, flags, is_text, join
from widefed.data.tasks import names_classes, require_classes, spell_number
from widefed.errors import InputError

# Each table under its client's name, or one table under None.
Tables = Mapping[str | None, TableSource]
TOTAL = r"^\s*(grand )?(totals?|sum|mean|average):?\s*$"


def read_tables(
    train: Tables,
    test: Tables,
    reading: Reading,
    known: TableInputs | None = None,
    ignored: Sequence[str] = (),
    private: bool = False,
) -> Records:
    """With `known`, the inputs are those columns, with nothing inferred. Columns `ignored` may be absent.

    If `private`, no client's rows have a say in how another's are read.
    """
    wanted = [name for name in (reading.target, reading.client_column) if name]
    sources = [*train.items(), *test.items()]
    opened = [open_table(source, wanted, reading) for _, source in sources]
    if reading.target is None:
        raise InputError(f"Set target to the column to predict: one of {listed(opened[0].columns, 40)}.")
    for each in opened:
        each.require(reading.target, "target")
    dropped = names_in(reading.drop)
    for name in dropped:
        next((each for each in opened if each.find(name)), opened[0]).require(name, "drop")
    if reading.client_column:
        _add_client_column(opened, [name for name, _ in sources], len(train), reading.client_column)
    # A test set without the group cannot show an overlap, and needs the column for nothing else.
    group_is_optional = reading.group and all(each.find(reading.group) for each in opened[: len(train)])
    optional = [*dropped, reading.client_column, group_is_optional and reading.group]
    whole = join(opened, optional=[name for name in optional if name])
    target = whole.require(reading.target, "target")
    client = reading.client_column and whole.require(reading.client_column, "client_column")
    if target == client or target in map(whole.find, dropped):
        raise InputError(f"{target!r} is the target, so it cannot also be client_column or be dropped.")

    unused = {name for name in map(whole.find, (*dropped, *ignored)) if name}
    source_of_file = np.repeat(np.arange(len(opened)), [len(each.origins) for each in opened])
    if private:
        whole = replace(whole, clients_apart=_clients_apart(whole, client, sources[0][0] is not None))
    decimal = usual_convention(known, "number") if known else None
    totals = _totals(whole, known)
    whole.require_readable((name for name in whole.columns if name not in unused), except_in=totals)
    unanswered = _unanswered(whole, target, reading, decimal)
    left_out = np.union1d(np.flatnonzero(unanswered), totals)
    table, notes = whole.without(left_out), []
    if len(totals):
        notes.append(f"Rows left out as totals: {len(totals):,}, first {whole.where(totals[0])}.")
    if unanswered.any():
        notes.append(f"Rows left out for having no {target!r}: {unanswered.sum():,}.")
    source_of = source_of_file[table.origin_of]
    tested = source_of >= len(train)
    for rows, first in ((~tested, 0), (tested, len(train))):
        if first < len(sources) and not rows.any():
            raise InputError(f"{opened[first].origins[0].label} has no rows with a value for {target!r}.")
    clients, owners = (
        _clients_by_column(table, client, tested, reading)
        if client
        else _clients_by_file(source_of, [name for name, _ in sources])
    )
    reader = ColumnReader(table, reading, decimal)
    # Where the classes are known from elsewhere, these rows may all be of one.
    targets = _read_targets(table, reader, target, reading, fewest_classes=1 if known else 2)
    by_client = np.zeros(len(table), np.int64) if owners is None else owners
    sections = np.unique(source_of * (len(table) + 2) + by_client, return_inverse=True)[1]
    known_rows = Rows(table, targets, tested, by_client, sections)
    others = [name for name in table.columns if name not in (target, client)]
    groups, parts_of_groups = find_groups(known_rows, others, unused, reading)
    group = groups.column if groups else None
    kept = set(map(table.find, (*names_in(reading.categorical), *names_in(reading.numeric))))
    names = [name for name in others if name not in unused and (name != group or name in kept)]
    features, remarks = (
        read_known_columns(table, known, reading, "public")
        if known
        else _read_features(known_rows, reader, names, parts_of_groups, reading)
    )
    if known and (unknown := set(names) - {table.find(each.name) for each in known.columns}):
        remarks.append(f"Left out because public has no values for them: {listed(sorted(unknown), 40)}.")
    if groups:
        count = len(np.unique(groups.of_rows))
        remarks.append(f"Group: {group!r}, whose {count:,} groups are each held out whole or not at all.")
    elif not known and reading.group is None:
        require_no_unnamed_group(known_rows, features.columns, reading)
    features = replace(features, group=group)
    return Records(features, targets, tested, clients, owners, [*remarks, *notes], left_out, groups)


def _add_client_column(tables: list[Table], names: list[str | None], training: int, column: str) -> None:
    """A client's own file need not name it, and a test set need not name any."""
    if not any(table.find(column) for table in tables):
        tables[0].require(column, "client_column")
    for position, (table, name) in enumerate(zip(tables, names, strict=True)):
        if name is not None and not table.find(column):
            tables[position] = replace(table, columns=table.columns | {column: pa.repeat(name, len(table))})
        elif position < training:
            table.require(column, "client_column")


def _clients_apart(table: Table, client: str | None, file_for_each: bool) -> Indices:
    """Rows that are yet to be partitioned could each go to any client."""
    if not client:
        return table.origin_of if file_for_each else np.arange(len(table))
    pairs = table.origin_of * len(table) + Words.of(table.columns[client]).codes
    return np.unique(pairs, return_inverse=True)[1]


def _totals(table: Table, known: TableInputs | None) -> Indices:
    """Each file's last row, if its first cell calls it a total and no other row's does."""
    name, first = next(iter(table.columns.items()))
    categories = [table.find(each.name) for each in known.columns if each.kind == "category"] if known else []
    # Under privacy, whether Average is a category must not depend on the other clients' rows.
    if not len(table) or not is_text(first) or (table.clients_apart is not None and name in categories):
        return np.empty(0, np.int64)
    called = np.flatnonzero(flags(pc.match_substring_regex(first, TOTAL, ignore_case=True)))
    last = np.flatnonzero(np.diff(table.origin_of, append=-1))
    return called if np.isin(called, last).all() else called[:0]


def _unanswered(table: Table, target: str, reading: Reading, decimal: str | None) -> NDArray[np.bool_]:
    numbers = NumberReader(table, reading, decimal)
    if _is_categorical(table, target, reading):  # Then NA is a label like any other.
        words = Words.of(table.columns[target])
        return words.among(["", *names_in(reading.missing)])[words.codes]
    if plain := numbers.plain(target):
        return np.isnan(plain.values)
    words = Words.of(table.columns[target])
    attempt = numbers.careful(target, words)
    # A dash is no value among numbers, and a label beside a plus.
    if not attempt.odd.any() and len(np.unique(attempt.values[~np.isnan(attempt.values)])) > 1:
        return np.isnan(attempt.values)
    return words.missing(reading)[words.codes]


def _is_categorical(table: Table, name: str, reading: Reading) -> bool:
    return name in map(table.find, names_in(reading.categorical))


def _clients_by_column(
    table: Table, name: str, tested: NDArray[np.bool_], reading: Reading
) -> tuple[list[str], Indices]:
    """Names are text: 007 is not 7, and NA may be North America."""
    words = Words.of(table.columns[name])
    blank = words.among(["", "nan"])
    unnamed = blank[words.codes]
    if (rows := np.flatnonzero(unnamed & ~tested)).size:
        raise InputError(f"{name!r} is empty in {table.where(rows[0])}. Every training row needs a client.")
    clients, owners = words.levels(name, reading.letter_case, blank)
    return clients, np.where(unnamed, NO_CLIENT, owners)


def _clients_by_file(source_of: Indices, names: list[str | None]) -> tuple[list[str] | None, Indices | None]:
    if names[0] is None:
        return None, None
    clients = natural_order({name for name in names if name is not None})
    places: dict[str | None, int] = {name: place for place, name in enumerate(clients)}
    return clients, np.array([places.get(name, NO_CLIENT) for name in names])[source_of]


def _read_targets(
    table: Table, reader: ColumnReader, name: str, reading: Reading, fewest_classes: int
) -> Targets:
    column = None if _is_categorical(table, name, reading) else reader.numeric_target(name)
    if column and np.isnan(column.values).any():
        raise InputError(f"{name!r} is no number in {table.where(int(np.isnan(column.values).argmax()))}.")
    if column and column.kind == "duration":
        return Targets(name, column.values, None)
    task = reading.task or ("classification" if reader.holds_codes(name) else None)
    if column and not names_classes(column.values, task):
        return Targets(name, column.values, None)
    words = Words.of(table.columns[name])
    if column:
        distinct, first_rows, codes = np.unique(column.values, return_index=True, return_inverse=True)
        # 1.0 is 1, but 01 and 1, or 250.1 and 250.10, are different codes.
        texts = words.texts.to_pylist()
        if len({re.sub(r"\.0+$", "", text.replace(",", ".")) for text in texts}) == len(distinct):
            require_classes(len(distinct), name, fewest_classes)
            labels = map(_label, (texts[code] for code in words.codes[first_rows]), distinct)
            return Targets(name, codes, list(labels))
    require_classes(len(words.texts), name, fewest_classes)
    classes, codes = words.levels(name, reading.letter_case, words.among([]))
    require_classes(len(classes), name, fewest_classes)
    return Targets(name, codes, classes)


def _label(text: str, number: float) -> str:
    """As the table writes it, but 1 for 1.0. The zeros of 1,000 are no decimals."""
    return spell_number(number) if re.fullmatch(rf"{spell_number(number)}[.,]0+", text) else text


def _read_features(
    rows: Rows, reader: ColumnReader, names: list[str], parts_of_groups: list[str], reading: Reading
) -> tuple[TableFeatures, list[str]]:
    table, first = rows.table, next(iter(rows.table.columns))
    categorical = {table.require(name, "categorical") for name in names_in(reading.categorical)}
    numeric = {table.require(name, "numeric") for name in names_in(reading.numeric)}
    if both := categorical & numeric:
        raise InputError(f"{listed(both)} cannot be both categorical and numeric.")
    kept, identifiers, empty = [], [], []
    for name in names:
        if name in categorical:
            kept.append(reader.categories(name))
        elif name in numeric:
            kept.append(reader.read_as(name, "number"))
        elif name in parts_of_groups or holds_row_names(name):
            identifiers.append(name)
        elif (column := reader.infer(name)).kind == "empty":
            empty.append(name)
        elif column.kind == "identifier" or (
            column.kind == "number"
            and numbers_its_rows(name, column.values, rows.sections, rows.targets, name == first)
        ):
            identifiers.append(name)
        else:
            kept.append(column)
    notes = [f"Left out as row identifiers: {listed(identifiers, 40)}."] * bool(identifiers)
    notes += [f"Left out as empty: {listed(empty, 40)}."] * bool(empty)
    if not kept:
        remedy = "To keep a column, name it in numeric or categorical."
        raise InputError(
            " ".join([f"{table.origins[0].label} has no column to predict from.", *notes, remedy])
        )
    kinds = Counter(column.kind for column in kept)
    by_kind = [f"{kind} {listed((c.name for c in kept if c.kind == kind), 30)}" for kind in kinds]
    return TableFeatures(kept, identifiers, reading), [f"Columns: {'; '.join(by_kind)}.", *notes]
