"""The format of what is at a path, and which entries of a folder are clients and which are the test set."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from widefed.data.files import images
from widefed.data.files.array_set import visible
from widefed.data.files.idx import IMAGES_NAME
from widefed.data.tables.formats import TableParts, TableSource
from widefed.data.tables.table import tidy
from widefed.errors import InputError
from widefed.text import listed

Format = Literal["table", "npz", "leaf", "idx", "images"]
FilesByClient = dict[str, list[Path]]

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm"), "table"),
    **dict.fromkeys(images.SUFFIXES, "images"),
    ".npz": "npz",
    ".json": "leaf",
}
# A table may also have one of these suffixes, but in a folder such files are more often notes.
PLAIN_TEXT = (".txt", ".dat", ".data")
_SPLIT = "(train|test|val)(?:ing|id|idation)?"
SPLIT = re.compile(_SPLIT, re.IGNORECASE)
NAME_WITH_SPLIT = re.compile(rf"{_SPLIT}(?:[_.-](.+))?|(.+)[ _.-]{_SPLIT}", re.IGNORECASE)
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_HIVE_DEPTH = 8


def format_of(source: TableSource) -> Format:
    if not isinstance(source, Path):
        return "table"
    if not source.exists():
        raise InputError(f"There is no file or folder {source}.")
    if not source.is_dir():
        if kind := file_format(source) or ("table" if source.suffix.lower() in PLAIN_TEXT else None):
            return kind
        raise InputError(f"{source} has an unknown format. widefed reads {', '.join(FORMATS)} and IDX files.")
    kinds = _formats_in(source)
    if not kinds and next(_hive_files(source), None):
        return "table"
    if not kinds - {"leaf"} and next(images.image_files(source), None):
        return "images"
    kinds = kinds or {kind for entry in visible(source) if entry.is_dir() for kind in _formats_in(entry)}
    if not kinds:
        raise InputError(f"{source} holds no tables, arrays or images that widefed reads.")
    kinds = kinds - {"leaf"} or kinds  # Beside other data, a JSON file only describes them.
    if len(kinds) > 1:
        raise InputError(f"{source} holds files of several formats: {listed(sorted(kinds))}. Name one file.")
    return kinds.pop()


def file_format(path: Path) -> Format | None:
    if IMAGES_NAME.search(path.name):
        return "idx"
    unpacked = path.with_suffix("") if path.name.lower().endswith((".csv.gz", ".tsv.gz")) else path
    return FORMATS.get(unpacked.suffix.lower())


def _formats_in(folder: Path) -> set[Format]:
    return {kind for entry in visible(folder) if entry.is_file() and (kind := file_format(entry))}


def files_at(path: Path, kind: Format, without: Path | None = None) -> list[Path]:
    """The file itself, or the folder's files of this format. The file `without` is left out."""
    if not path.is_dir():
        return [path]
    files = (entry for entry in visible(path) if entry.is_file() and file_format(entry) == kind)
    return [file for file in files if not (without and file.samefile(without))]


def _hive_files(folder: Path, depth: int = MAX_HIVE_DEPTH) -> Iterator[tuple[Path, dict[str, str]]]:
    """Each table under folders such as site=a, with the column values that its folders give it."""
    for entry in visible(folder) if depth else ():
        key, equals, value = entry.name.partition("=")
        if key and equals and entry.is_dir():
            own = {tidy(unquote(key)): "" if value == HIVE_NULL else unquote(value)}
            # A name that starts with _ is the writing program's own metadata.
            yield from ((file, own) for file in files_at(entry, "table") if not file.name.startswith("_"))
            yield from ((file, own | values) for file, values in _hive_files(entry, depth - 1))


def hive_tables(folder: Path) -> dict[str, TableParts]:
    """A Hive-partitioned table by its split, which a file's name or a folder such as split=test gives."""
    files = dict(_hive_files(folder))
    first_in: dict[Path, Path] = {}
    for file in files:
        first = first_in.setdefault(file.parent, file)
        if first != file and not _are_parts(first, file, r"[\w.=-]+"):
            raise InputError(f"{first} and {file} may be copies of one table. Keep one.")
    rows = list(files.values())
    keys = rows[0] if rows else ()
    split_key = next((key for key in keys if all(SPLIT.fullmatch(row.get(key, "")) for row in rows)), None)
    splits: dict[str, TableParts] = {}
    for file, values in files.items():
        named = SPLIT.fullmatch(values[split_key]) if split_key else None
        split = named[1].lower() if named else _split_and_name(file)[0] or "train"
        splits.setdefault(split, {})[file] = {key: value for key, value in values.items() if key != split_key}
    return splits


def _split_and_name(path: Path) -> tuple[str | None, str]:
    """The split that a name such as north_test.csv declares, and the rest of the name."""
    stem = tidy(path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem)
    match = NAME_WITH_SPLIT.fullmatch(stem)
    return ((match[1] or match[4]).lower(), match[2] or match[3] or "") if match else (None, stem)


def train_and_test(folder: Path) -> tuple[Path, Path | None] | None:
    """The folder's one entry for training and its one for testing, if that is how it is divided."""
    entries = (e for e in visible(folder) if e.is_dir() or file_format(e) not in (None, "idx", "images"))
    splits = {entry: _split_and_name(entry)[0] for entry in entries}
    train, test = ([entry for entry in splits if splits[entry] == split] for split in ("train", "test"))
    if len(train) != 1 or len(test) > 1:
        return None
    kind = train[0].is_dir(), file_format(train[0])
    alike = (entry for entry in splits if (entry.is_dir(), file_format(entry)) == kind)
    others = [entry.name for entry in alike if splits[entry] is None]
    if others and test:
        raise InputError(
            f"{folder} holds {listed(others)} beside a training and a test set. Name those as data and test."
        )
    # Without a test set beside it, a folder named train can be a class of vehicle.
    return None if others else (train[0], test[0] if test else None)


def client_files(
    folder: Path, kind: Format, without: Path | None = None
) -> tuple[FilesByClient, FilesByClient, list[str]]:
    """Each client's training files, each client's test files, and the names of the other entries.

    A client is north.csv, or north_train.csv and north_test.csv, or a folder north with those or with parts.
    """
    entries = [each for each in visible(folder) if not (without and each.exists() and each.samefile(without))]
    named = {file: _split_and_name(file) for file in files_at(folder, kind, without)}
    if not named:
        files = (file for entry in entries if entry.is_dir() for file in files_at(entry, kind))
        named = {file: (_split_and_name(file)[0], tidy(file.parent.name)) for file in files}
    train: FilesByClient = {}
    test: FilesByClient = {}
    used = set()
    for file, (split, name) in named.items():
        if split != "val":
            own = (test if split == "test" else train).setdefault(name, [])
            if own and not _are_parts(own[0], file):
                raise InputError(f"{own[0]} and {file} are both the client {name!r}. Keep one.")
            own.append(file)
            used |= {file, file.parent}
    if nameless := train.get("") or test.get(""):
        raise InputError(f"{nameless[0]} is among the clients' files. Rename it, or give it as test.")
    return train, test, [entry.name for entry in entries if entry not in used]


def _are_parts(first: Path, second: Path, names: str = r"(?:part|data)[-_.]?\d[\w.-]*") -> bool:
    """Whether they are named as Spark, Dask, Arrow and DuckDB name the files of one table."""
    numbered = all(re.fullmatch(names, each.name) for each in (first, second))
    return numbered and first.parent == second.parent and first.suffix == second.suffix
