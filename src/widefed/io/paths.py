"""Settings that name files. They are made absolute, so that a run resumes and repeats from anywhere."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from widefed.algorithms.topologies import TOPOLOGIES
from widefed.config.settings import CODE_KEYS, FROM_PYTHON
from widefed.data.assignment import is_partition_file
from widefed.data.named import NAMED_SETS
from widefed.data.problems import is_problem_name
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.models.imported import file_of, import_paths
from widefed.models.pretrained import is_pretrained
from widefed.parts import OWN_PART, name_and_parameters, spell_part

# Gossip's topology may be a file. This is its key in a sweep, and its value within an algorithm's spelling.
TOPOLOGY, TOPOLOGY_PARAMETER = "algorithm.topology", re.compile(r"(?<=[:, ]topology=)[^,]+")


def anchored(values: Mapping[str, Any], home: Path | None = None) -> dict[str, Any]:
    """A relative path is looked for in `home`, the folder of a settings file, and then in the current one."""
    return {key: anchor(key, value, home) for key, value in values.items()}


def anchor(key: str, value: Any, home: Path | None = None) -> Any:
    if isinstance(value, os.PathLike):
        return _absolute(Path(value), home)
    if key in ("model", "data") and isinstance(value, Mapping) and "name" in value:
        value = spell_part(*name_and_parameters(key, value))  # These two are stored as text.
    if key == "algorithm" and isinstance(value, Mapping) and "name" in value:
        edges = {"topology": anchor(TOPOLOGY, value["topology"], home)} if "topology" in value else {}
        return {**value, "name": anchor(key, value["name"], home), **edges}
    if key == "algorithm" and isinstance(value, str):
        value = TOPOLOGY_PARAMETER.sub(lambda found: anchor(TOPOLOGY, found[0].strip(), home), value)
    if not isinstance(value, str) or value == "" or value.startswith(FROM_PYTHON):
        return value
    if key == "algorithm" and (file := _file_of_algorithm(value)):
        return _absolute(file, home) + value[value.rindex(".py:") + len(".py") :]
    if key == "model" and is_pretrained(value):
        source, _, place = value.partition(":")
        config = Path(_absolute(Path(place) / "config.json", home))  # Any other name is the Hub's.
        return f"{source}:{config.parent}" if config.is_absolute() else value
    if key in CODE_KEYS and (file := file_of(value)):
        return f"{_absolute(file, home)}:{value.rpartition(':')[2]}"
    is_path = (
        key in ("test", "public")
        or (key == "data" and value not in NAMED_SETS and not is_problem_name(value))
        or (key == "partition" and is_partition_file(value))
        or (key == TOPOLOGY and value not in TOPOLOGIES)
    )
    return _absolute(Path(value), home) if is_path else value


def _file_of_algorithm(spelling: str) -> Path | None:
    own = OWN_PART.fullmatch(spelling)
    return file_of(own[1]) if own else None


def code_file(key: str, value: object) -> Path | None:
    """The file that holds the code which a setting names."""
    return (_file_of_algorithm if key == "algorithm" else file_of)(str(value))


def _absolute(path: Path, home: Path | None) -> str:
    """A path that does not exist stays as it was written, for the message about it."""
    places = [folder / os.path.expanduser(path) for folder in (home, Path.cwd()) if folder]  # noqa: PTH111
    # Links are kept, because a file's own name tells its format and its client.
    return next((os.path.abspath(place) for place in places if os.path.exists(place)), str(path))  # noqa: PTH100, PTH110


def require_code_outside(folder: Path, settings: Mapping[str, Any]) -> None:
    """A run starts in an empty folder, so code that lies in one did not come from widefed.

    That holds for the folder of the sweep or comparison around a run, too.
    """
    folder = folder.resolve()
    study = folder.parent.parent
    if folder.parent.name == "runs" and (files.holds_a_sweep(study) or files.holds_a_comparison(study)):
        folder = study
    for key in CODE_KEYS:
        if is_pretrained(value := settings.get(key)):
            continue
        name = str(value.get("name") if isinstance(value, Mapping) else value)
        own = OWN_PART.fullmatch(name) if key == "algorithm" else None
        reference = own[1] if own else name
        for place in import_paths(reference):
            # A link in the folder is the folder's choice of code, wherever it leads.
            spellings = place.resolve(), place.absolute().parent.resolve()
            relative = file_of(reference) and not place.is_absolute()
            if relative or any(each.is_relative_to(folder) for each in spellings):
                raise InputError(
                    f"{folder} names code of its own, {place}, as its {key}. widefed does not run that."
                )
