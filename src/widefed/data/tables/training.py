"""Reading the tables to train on: the target, the clients, the groups and the input columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.data.federation import Indices, offsets_of
from widefed.data.partitions import stable_order
from widefed.data.preprocessing import ColumnInputs, TableInputs, TextInputs
from widefed.data.reading import ReadOptions, names_in
from widefed.data.records import NO_CLIENT, Records, Targets, natural_codes
from widefed.data.tables.columns import MAX_CATEGORIES, Column, ColumnReader
from widefed.data.tables.encoding import TableFeatures
from widefed.data.tables.formats import TableSource, open_table
from widefed.data.tables.grouping import LabelledTable, find_groups, find_unnamed_group
from widefed.data.tables.identifiers import holds_row_names, is_row_number
from widefed.data.tables.known_columns import read_known_columns, usual_convention
from widefed.data.tables.numbers import NumberReader
from widefed.data.tables.questions import map_asking_all, read_asking_all
from widefed.data.tables.table import UNNAMED, Table, cells_at, is_text, join, matches
from widefed.data.tables.text_column import TextColumn
from widefed.data.tables.texts import TextFeatures, find_text_columns, free_text_advice, text_features
from widefed.data.tasks import are_class_labels, format_label, missing_target, require_classes
from widefed.errors import InputError
from widefed.text import listed

# Each table under its client's name, or one table under None.
Tables = Mapping[str | None, TableSource]
NO_CLIENT_NAMES = ("", "nan")  # Names are text: 007 is not 7, and NA may be North America.
LEFT_OUT = {
    "identifier": "as row identifiers",
    "empty": "as empty",
    "too varied": f"because the limit is {MAX_CATEGORIES:,} categories",
}
TOTAL = r"(?i)^\s*(grand )?(totals?|sum|mean|average):?\s*$"


def read_tables(
    train: Tables,
    test: Tables,
    reading: ReadOptions,
    known: ColumnInputs | None = None,
    ignored: Sequence[str] = (),
) -> Records:
    """With `known`, the inputs are those columns and nothing is inferred. `ignored` columns may be absent."""
    wanted = [name for name in (reading.target, reading.client_column) if name]
    opened = [open_table(source, wanted, reading) for source in (*train.values(), *test.values())]
    return read_asking_all(
        lambda options: _records(opened, [*train, *test], len(train), options, known, ignored), reading
    )


def _records(
    opened: list[Table],
    file_clients: list[str | None],
    training: int,
    reading: ReadOptions,
    known: ColumnInputs | None,
    ignored: Sequence[str],
) -> Records:
    """The first `training` tables train."""
    whole, target, client = _join_tables(opened, file_clients, training, reading)
    unused = {name for name in map(whole.find, (*names_in(reading.drop), *ignored)) if name}
    others = [name for name in whole.columns if name not in (target, client)]
    if isinstance(known, TextInputs):
        texts = [whole.require(name, "The text of public") for name in known.columns]
    else:
        available = [name for name in others if name not in unused]
        texts = find_text_columns(whole, available, reading) if reading.tokeniser else []
    known_table = known if isinstance(known, TableInputs) else None
    decimal = usual_convention(known_table, "number") if known_table else None

    totals = _total_rows(whole, known_table, texts, reading)
    whole.require_calculated(whole.columns.keys() - unused, except_in=totals)
    reader = ColumnReader(whole, reading, decimal)
    no_target = _rows_without_target(whole, reader.numbers, target, reading)
    sources = np.repeat(np.arange(len(opened)), [len(each.origins) for each in opened])
    trains = sources[whole.origin_of] < training
    trains[totals] = False
    if reading.protects_examples and (bad := no_target & trains).any():
        raise missing_target(target, int(bad.sum()), whole.where_first(bad))
    client_names = TextColumn.of(whole.columns[client]) if client else None
    no_client = np.zeros(len(whole), bool)
    if client and client_names:
        no_client = _rows_without_client(whole, client, client_names, trains & ~no_target, reading)
    left_out = np.union1d(np.flatnonzero(no_target | no_client), totals)
    table = whole.without(left_out)
    source_of = sources[table.origin_of]
    is_test = source_of >= training
    if is_test.all() or (len(opened) > training and not is_test.any()):
        label = opened[0 if is_test.all() else training].origins[0].label
        raise InputError(f"{label} has no rows with a value for {target!r}.")

    clients = owners = None
    if client and client_names:
        client_names = client_names if table is whole else TextColumn.of(table.columns[client])
        clients, owners = _clients_by_column(client, client_names, reading)
    elif file_clients[0] is not None:
        clients, codes = natural_codes(file_clients)
        owners = codes[source_of]
    reader = reader if table is whole else ColumnReader(table, reading, decimal)
    # If the classes are known from elsewhere, these rows may all have the same one.
    targets = _read_targets(table, reader, target, reading, min_classes=1 if known else 2)
    client_of = np.zeros(len(table), np.int64) if owners is None else owners
    sections = pd.factorize(source_of * (len(table) + 2) + client_of, sort=True)[0]
    rows = LabelledTable(table, targets, is_test, client_of, sections)

    # A text is the group only if the user says so, whatever its column's name.
    others = [name for name in others if name not in texts or name == table.find(reading.group or "")]
    groups, nested_ids = find_groups(rows, others, unused, reading)
    group = groups.column if groups else None
    kept = table.named_in(reading.categorical, reading.numeric)
    names = [name for name in others if name not in unused and (name != group or name in kept)]
    features: TableFeatures | TextFeatures
    if texts:
        features, notes = text_features(table, texts, names, is_test, reading)
    elif known_table:
        features, notes = read_known_columns(table, known_table, reading, "public")
        unknown = set(names) - {column.name for column in features.columns}
        if reading.protects_examples:  # A column without a name is there only if some cell fills it.
            notes, unknown = [], {name for name in unknown if not re.fullmatch(UNNAMED, name)}
        if unknown:
            notes.append(f"Left out because public has no values for them: {listed(sorted(unknown), 40)}.")
    else:
        columns = _infer_columns(rows, reader, names, nested_ids, reading)
        if not groups and reading.group is None and (group := find_unnamed_group(rows, columns, reading)):
            # This is what a resumed run does, since it is given the group.
            groups, nested_ids = find_groups(rows, others, unused, replace(reading, group=group))
            columns = [_identifier(c.name) if c.name in nested_ids else c for c in columns if c.name != group]
        features, notes = _features(table, columns, reading)
    if groups:
        count = len(np.unique(groups.of_rows))
        notes.append(f"Group: {group!r}, whose {count:,} groups are each held out whole or not at all.")
    if len(totals) and not reading.protects_examples:
        notes.append(f"Rows left out as totals: {len(totals):,}, first {whole.where(totals[0])}.")
    if no_target.any() and not reading.protects_examples:
        notes.append(f"Rows left out for having no {target!r}: {no_target.sum():,}.")
    if no_client.any():
        first = whole.where_first(no_client)
        notes.append(f"Rows left out for having no {client!r}: {no_client.sum():,}, first {first}.")
    if not (known or reading.task) and _may_be_quantities(targets) and not reader.holds_codes(target):
        notes.append(f"If {target!r} is a count or a score, set task to regression, which uses its order.")
    copied = None if group in texts else group  # To the predictions.
    return Records(
        replace(features, group=copied), targets, is_test, clients, owners, notes, left_out, groups
    )


def _join_tables(
    tables: list[Table], file_clients: list[str | None], training: int, reading: ReadOptions
) -> tuple[Table, str, str | None]:
    """All rows as one table, its target column and its client column. The first `training` tables train."""
    if reading.target is None:
        raise InputError(f"Set target to the column to predict: one of {listed(tables[0].columns, 40)}.")
    for table in tables:
        table.require(reading.target, "target")
    dropped, column, group = names_in(reading.drop), reading.client_column, reading.group
    for name, setting in [*((name, "drop") for name in dropped), (column, "client_column")]:
        if name and not any(table.find(name) for table in tables):
            tables[0].require(name, setting)
    optional = [*dropped]
    if column:  # A client's own file need not name the client, and a test set need not name any.
        pairs = zip(tables, file_clients, strict=True)
        tables = [table if name is None else table.with_constant(column, name) for table, name in pairs]
        for table in tables[:training]:
            table.require(column, "client_column")
        optional.append(column)
    if group and all(table.find(group) for table in tables[:training]):
        optional.append(group)  # A test set needs the group only to be checked for an overlap.
    whole = join(tables, optional)
    target = whole.require(reading.target, "target")
    client = whole.require(column, "client_column") if column else None
    if target == client or target in whole.named_in(reading.drop):
        raise InputError(f"{target!r} is the target, so it cannot also be client_column or be dropped.")
    may_go_to_any_client = reading.rows_are_secret and not client and file_clients[0] is None
    if reading.protects_examples or may_go_to_any_client:
        whole = replace(whole, scope_of=np.arange(len(whole)))
    elif reading.rows_are_secret and client:
        keys = whole.origin_of * len(whole) + TextColumn.of(whole.columns[client]).codes
        whole = replace(whole, scope_of=np.unique(keys, return_inverse=True)[1])
    return whole, target, client


def _total_rows(table: Table, known: TableInputs | None, texts: list[str], reading: ReadOptions) -> Indices:
    """Each file's last row, if its first cell calls it a total and no other row's does."""
    name, cells = next(iter(table.columns.items()))
    categories = [table.find(each.name) for each in known.columns if each.kind == "category"] if known else []
    # Whether "Average" is a category must not depend on other clients' secret rows.
    if (
        not len(table)
        or not is_text(cells)
        or name in texts
        or (reading.rows_are_secret and name in categories)
    ):
        return np.empty(0, np.int64)
    last_rows = np.flatnonzero(np.diff(table.origin_of, append=-1))
    totals = last_rows[matches(cells_at(cells, last_rows), TOTAL)]
    if reading.protects_examples:  # The other rows have no say.
        return totals
    return totals if len(totals) and matches(cells, TOTAL).sum() == len(totals) else totals[:0]


def _rows_without_target(
    table: Table, numbers: NumberReader, name: str, reading: ReadOptions
) -> NDArray[np.bool_]:
    is_categorical = name in table.named_in(reading.categorical)
    if reading.protects_examples and not is_categorical:  # Each cell speaks for itself.
        text = TextColumn.of(table.columns[name])
        if reading.task == "classification":
            return text.missing(reading)[text.codes]
        each = numbers.parse(name, text)
        return np.isnan(each.values) & ~each.invalid
    if not is_categorical and (parsed := numbers.cast(name)):
        return np.isnan(parsed.values)
    text = TextColumn.of(table.columns[name])
    if is_categorical:  # Then NA is a label like any other.
        return text.among(["", *names_in(reading.missing)])[text.codes]
    parsed = numbers.parse(name, text)
    # A dash is a missing value among numbers, but a label beside a plus.
    if not parsed.invalid.any() and len(np.unique(parsed.values[~np.isnan(parsed.values)])) > 1:
        return np.isnan(parsed.values)
    return text.missing(reading)[text.codes]


def _rows_without_client(
    table: Table, name: str, text: TextColumn, trains: NDArray[np.bool_], reading: ReadOptions
) -> NDArray[np.bool_]:
    """Those among the rows that would train. A test row needs no client."""
    blank: NDArray[np.bool_] = text.among(NO_CLIENT_NAMES)[text.codes] & trains
    # A table that is laid out for reading names each client only in its first row.
    if blank.any() and (
        reading.protects_examples or np.bincount(text.codes[trains & ~blank]).max(initial=0) < 2
    ):
        raise InputError(
            f"{name!r} is empty in {table.where_first(blank)}. Every training row needs a client."
        )
    return blank


def _clients_by_column(name: str, text: TextColumn, reading: ReadOptions) -> tuple[list[str], Indices]:
    blank = text.among(NO_CLIENT_NAMES)
    clients, owners = text.levels(name, reading.letter_case, blank)
    return clients, np.where(blank[text.codes], NO_CLIENT, owners)


def _read_targets(
    table: Table, reader: ColumnReader, name: str, reading: ReadOptions, min_classes: int
) -> Targets:
    column = None if name in table.named_in(reading.categorical) else reader.numeric_target(name)
    if column and np.isnan(column.values).any():
        raise InputError(f"{name!r} is not a number in {table.where_first(np.isnan(column.values))}.")
    if column and column.kind == "duration":
        return Targets(name, column.values, None)
    task = reading.task or ("classification" if reader.holds_codes(name) else None)
    if column and not are_class_labels(column.values, task):
        return Targets(name, column.values, None)
    text = TextColumn.of(table.columns[name])
    if column:
        codes, distinct = pd.factorize(column.values, sort=True)
        # 1.0 is 1, but 01 and 1, or 250.1 and 250.10, are different codes.
        spellings = text.distinct.to_pylist()
        if len({re.sub(r"\.0+$", "", each.replace(",", ".")) for each in spellings}) == len(distinct):
            require_classes(len(distinct), name, min_classes)
            first_rows = stable_order(codes)[offsets_of(np.bincount(codes))[:-1]]
            labels = map(_label, (spellings[code] for code in text.codes[first_rows]), distinct)
            return Targets(name, codes, list(labels))
    require_classes(len(text.distinct), name, min_classes)
    classes, codes = text.levels(name, reading.letter_case, text.among([]))
    require_classes(len(classes), name, min_classes)
    return Targets(name, codes, classes)


def _label(text: str, number: float) -> str:
    """As the table writes it, but 1 for 1.0. The zeros of 1,000 are not decimals."""
    return format_label(number) if re.fullmatch(rf"{format_label(number)}[.,]0+", text) else text


def _may_be_quantities(targets: Targets) -> bool:
    classes = targets.classes or []
    return len(classes) > 2 and all(re.fullmatch(r"-?\d+", label) for label in classes)


def _identifier(name: str) -> Column:
    return Column(name, "identifier", np.empty(0))


def _infer_columns(
    rows: LabelledTable, reader: ColumnReader, names: list[str], nested_ids: list[str], reading: ReadOptions
) -> list[Column]:
    table, first = rows.table, next(iter(rows.table.columns))
    categorical = {table.require(name, "categorical") for name in names_in(reading.categorical)}
    numeric = {table.require(name, "numeric") for name in names_in(reading.numeric)}
    if both := categorical & numeric:
        raise InputError(f"{listed(both)} cannot be both categorical and numeric.")

    def read(name: str) -> Column:
        if name in categorical:
            return reader.categories(name)
        if name in numeric:
            return reader.read_as(name, "number")
        if name in nested_ids or holds_row_names(name):
            return _identifier(name)
        column = reader.infer(name)
        if column.kind == "identifier" or (
            column.kind == "number"
            and is_row_number(name, column.values, rows.sections, rows.targets, name == first)
        ):
            return _identifier(name)
        return column

    return map_asking_all(read, names, len(table))


def _features(table: Table, columns: list[Column], reading: ReadOptions) -> tuple[TableFeatures, list[str]]:
    kept = [column for column in columns if column.kind not in LEFT_OUT]
    notes = [
        f"Left out {reason}: {listed(names, 40)}."
        for kind, reason in LEFT_OUT.items()
        if (names := [column.name for column in columns if column.kind == kind])
    ]
    identifiers = [column.name for column in columns if column.kind in ("identifier", "too varied")]
    if advice := free_text_advice(table, identifiers):
        notes.append(advice)
    if not kept:
        remedy = advice or " ".join([*notes, "To keep a column, name it in numeric or categorical."])
        raise InputError(f"{table.origins[0].label} has no column to predict from. {remedy}")
    kinds = dict.fromkeys(column.kind for column in kept)
    by_kind = [f"{kind} {listed((c.name for c in kept if c.kind == kind), 30)}" for kind in kinds]
    return TableFeatures(kept, identifiers, reading), [f"Columns: {'; '.join(by_kind)}.", *notes]
