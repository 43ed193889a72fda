"""Reading whatever lies at a path into records."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from widefed.data.files import images
from widefed.data.files.bundle import Bundle
from widefed.data.files.idx import read_idx_pair
from widefed.data.files.leaf import read_leaf
from widefed.data.files.npz import read_npz
from widefed.data.files.training import gather
from widefed.data.layout import Format, client_files, files_at, format_of, hive_tables, train_and_test
from widefed.data.preprocessing import TableInputs
from widefed.data.reading import Reading, names_in
from widefed.data.records import Records, listed
from widefed.data.tables.formats import Parts, TableSource
from widefed.data.tables.table import fold
from widefed.data.tables.training import Tables, read_tables
from widefed.errors import InputError

TABLE_SETTINGS = (
    "group",
    "drop",
    "categorical",
    "numeric",
    "missing",
    "decimal",
    "dates",
    "letter_case",
    "sheet",
)


def read_records(
    data: TableSource,
    test: TableSource | None,
    reading: Reading,
    built_in: bool,
    known: TableInputs | None = None,
    ignored: Sequence[str] = (),
    private: bool = False,
) -> Records:
    """A `test` replaces one that came with the data. `built_in` says that the model is widefed's.

    `known`, `ignored` and `private` are as for `read_tables`.
    """
    if isinstance(data, Path) and data.is_dir() and (pair := train_and_test(data)):
        data, test = pair[0], pair[1] if test is None else test
    kind = format_of(data)
    if test is not None and format_of(test) != kind:
        raise InputError(f"test must be in the same format as data ({kind}), and it is {format_of(test)}.")
    if isinstance(data, Path) and isinstance(test, Path):
        inside = kind == "images" and test.resolve().is_relative_to(data.resolve())
        if inside or data.samefile(test):
            raise InputError(f"The test set {test} is part of the training data. Keep it apart.")
    if kind == "table":
        train_tables, test_tables, unread = _find_tables(data, test)
        reading = _with_client_of_folders(train_tables.get(None), reading, ignored)
        return _noting(read_tables(train_tables, test_tables, reading, known, ignored, private), unread)
    assert isinstance(data, Path)
    assert test is None or isinstance(test, Path)
    for setting in (*TABLE_SETTINGS, *(() if kind == "npz" else ("target", "client_column"))):
        if getattr(reading, setting) is not None:
            raise InputError(f"{setting} applies to tables, and {data} is not one.")
    if kind == "images":
        form = images.common_form(list(images.image_files(_folder(data))), reading.image_size)
        train = [images.read_image_tree(data, form)]
        tests = [images.read_image_tree(_folder(test), form)] if test else []
    else:
        train, tests = (
            read_bundles(data, kind, reading, test),
            read_bundles(test, kind, reading) if test else [],
        )
    if tests:
        train = [bundle for bundle in train if not bundle.tested]
        tests = [bundle for bundle in tests if bundle.tested] or [
            replace(each, tested=True) for each in tests
        ]
    unread = [name for bundle in (*train, *tests) for name in bundle.unread]
    return _noting(gather([*train, *tests], reading, built_in), unread)


def _find_tables(data: TableSource, test: TableSource | None) -> tuple[Tables, Tables, list[str]]:
    """Those to train on, those to test on, and the names of other files."""
    train, tests, unread = _tables_at(data, test if isinstance(test, Path) else None)
    if not train:
        raise InputError(f"{data} holds no table to train on.")
    if test is not None:
        unmarked, marked, _ = _tables_at(test, None)
        tests = marked or unmarked
    return train, tests, unread


def _tables_at(source: TableSource, without: Path | None) -> tuple[Tables, Tables, list[str]]:
    if not (isinstance(source, Path) and source.is_dir()):
        return {None: source}, {}, []
    beside = files_at(source, "table")  # Such as a codebook.
    if len(beside) <= 1 and (splits := hive_tables(source)):
        beside = [file for file in beside if not (without and file.samefile(without))]
        parts = (file.resolve() for each in splits.values() for file in each.files)
        if without and any(file.is_relative_to(without.resolve()) for file in parts):
            raise InputError(f"The test set {without} is part of the training data. Keep it apart.")
        sides: list[Tables] = [{None: splits[side]} if side in splits else {} for side in ("train", "test")]
        unread = [
            file.relative_to(source).as_posix() for file in (*beside, *splits.get("val", Parts({})).files)
        ]
        return sides[0], sides[1], unread
    found = client_files(source, "table", without)
    by_client = [
        {name: Parts({file: {} for file in files}) for name, files in side.items()}
        for side in (found.train, found.test)
    ]
    return by_client[0], by_client[1], found.unread


def _with_client_of_folders(source: TableSource | None, reading: Reading, ignored: Sequence[str]) -> Reading:
    """Folders such as site=a name the clients, if they give one column and no setting has a use for it."""
    if reading.client_column or not isinstance(source, Parts):
        return reading
    keys = {key for values in source.files.values() for key in values}
    lists = reading.drop, reading.categorical, reading.numeric
    used = [reading.target, reading.group, *ignored, *(name for each in lists for name in names_in(each))]
    if len(keys) == 1 and fold(*keys) not in map(fold, used):
        return replace(reading, client_column=keys.pop())
    return reading


def _noting(records: Records, unread: list[str]) -> Records:
    return (
        replace(records, notes=[*records.notes, f"Not read: {listed(dict.fromkeys(unread))}."])
        if unread
        else records
    )


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is one image. Give a folder that holds a folder of images for each class.")
    return path


def read_bundles(path: Path, kind: Format, reading: Reading, without: Path | None = None) -> list[Bundle]:
    """The arrays in a file, or in a folder `without` one of its files."""
    files = [file for file in files_at(path, kind) if not (without and file.samefile(without))]
    if kind == "leaf":
        return [bundle for file in files for bundle in read_leaf(file)]
    if kind == "idx":
        return _read_idx(path, files)
    if not path.is_dir():
        return read_npz(path, reading)
    found = client_files(path, kind, without)
    return [
        replace(
            bundle,
            clients=np.full(len(bundle.inputs), name) if bundle.clients is None else bundle.clients,
            tested=bundle.tested or side is found.test,
            unread=[*bundle.unread, *found.unread],
        )
        for side in (found.train, found.test)
        for name, files in side.items()
        for file in files
        for bundle in read_npz(file, reading)
    ]


def _read_idx(path: Path, files: list[Path]) -> list[Bundle]:
    named = {file.name.removesuffix(".gz"): file for file in files}
    training = [file for name, file in named.items() if "train" in name] or list(named.values())
    if len(training) != 1:
        raise InputError(f"{path} holds several sets of images or none. Name one: {listed(named)}.")
    return read_idx_pair(training[0])
