"""What the shell offers for a setting that takes names or paths. This runs at a TAB, so without PyTorch."""

import re
from contextlib import suppress
from pathlib import Path
from typing import get_args

from widefed.config.choices import BUILT_IN_NAMES
from widefed.config.settings import CODE_KEYS, PATH_SETTINGS

# What joins several names in one value.
JOINED_BY = {"algorithm": "+", "augment": "+", "metrics": ",", "log": ","}
DEFINITION = re.compile(r"^(?:def|class) ([a-zA-Z]\w*)", re.MULTILINE)


def values_of(setting: str, typed: str) -> list[str]:
    """The values that begin with `typed`."""
    typed = re.sub(r"""^['"]|\\(?=\W)""", "", typed)  # The shell passes the word with its quoting.
    earlier = "".join(typed.rpartition(JOINED_BY[setting])[:2]) if setting in JOINED_BY else ""
    names = [earlier + name for name in get_args(BUILT_IN_NAMES.get(setting))]
    values = [name for name in names if name.startswith(typed)]
    # Where a path is the exception, it would only crowd the list of all names.
    if setting in PATH_SETTINGS and (typed or setting not in (*CODE_KEYS, "partition")):
        values += _paths(setting, typed)
    # A shell ends the word after a lone match, but the path may go on into the folder.
    if len(values) == 1 and values[0].endswith("/") and values[0] != typed:
        values += _paths(setting, values[0])
    return values


def _paths(setting: str, typed: str) -> list[str]:
    """Folders and files, or for code each file's functions and classes. Nothing is imported."""
    folder, slash, start = typed.rpartition("/")
    values = []
    with suppress(OSError, RuntimeError):  # The folder, or the user after a ~, may not exist.
        for path in sorted(Path(folder + slash).expanduser().iterdir()):
            is_hidden = path.name.startswith((".", "__")) and not start
            if not is_hidden and path.name.startswith(start.partition(":")[0]):
                values += [folder + slash + name for name in _spellings(setting, path)]
    return [value for value in values if value.startswith(typed)]


def _spellings(setting: str, path: Path) -> list[str]:
    if path.is_dir():
        return [f"{path.name}/"]
    if setting not in CODE_KEYS:
        return [path.name]
    source = (
        path.read_text(encoding="utf-8", errors="replace") if path.suffix == ".py" and path.is_file() else ""
    )
    return [f"{path.name}:{name}" for name in DEFINITION.findall(source)]
