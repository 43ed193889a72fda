"""A sweep's folder. Under `runs/` it holds an ordinary run folder for each point of the grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from widefed.config.settings import ADJUSTABLE
from widefed.config.toml import read_config, read_toml
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.migration import columns_as_started
from widefed.io.result import read_result
from widefed.studies.folder import run_folder
from widefed.studies.sweep.grid import Grid, dotted
from widefed.studies.sweep.record import SweepRecord, read_target, summarise_sweep


def split_plan(values: dict[str, Any], path: object) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """A settings file's base settings, [vary] table and target accuracy."""
    vary, target = values.pop("vary", {}), values.pop("target_accuracy", None)
    if not isinstance(vary, dict):
        raise InputError(f"In {path}, vary must be a table, as in [vary] followed by lr = [0.01, 0.1].")
    return values, dotted(vary), read_target(target)


def write_plan(folder: Path, grid: Grid, target_accuracy: float | None) -> None:
    """sweep.json is written first, so that a folder with anything in it can resume."""
    target = {} if target_accuracy is None else {"target_accuracy": target_accuracy}
    record = {"format": files.FORMAT, "base": grid.base, "vary": grid.vary, **target}
    files.write_json(folder / files.SWEEP, record)
    files.write_whole(folder / files.CONFIG, tomli_w.dumps({**grid.base, **target, "vary": grid.vary}))


def read_plan(folder: Path) -> tuple[Grid, float | None]:
    path = folder / files.SWEEP
    record = files.read_record(path)
    if not isinstance(record.get("base"), dict) or "vary" not in record:
        raise InputError(f"{path} is damaged: it lacks the base settings or the grid.")
    return Grid.read(record["base"], record["vary"]), record.get("target_accuracy")


def read_sweep(folder: Path, target_accuracy: float | None = None) -> SweepRecord:
    """The tables of a sweep, finished or not, without its models."""
    grid, target = read_plan(folder)
    folders = (run_folder(folder, position) for position in range(len(grid.points())))
    # A run has started once it has metrics.csv, the last of the files that it writes at the start.
    results = [read_result(each) if (each / files.METRICS).exists() else None for each in folders]
    return summarise_sweep(grid, results, target if target_accuracy is None else target_accuracy, folder)


def plan_to_resume(folder: Path, changes: Mapping[str, Any]) -> tuple[Grid, float | None]:
    """The recorded plan, with `changes` and any permitted edits of config.toml."""
    grid, target = read_plan(folder)
    config = folder / files.CONFIG
    if config.exists():
        base, vary, target = split_plan(read_toml(config), config)
        edited = Grid.read(base, vary)
        changed = {key for key, _ in grid.base.items() ^ edited.base.items()}
        if changed.difference(ADJUSTABLE) or list(grid.vary.items()) != list(edited.vary.items()):
            raise InputError(
                f"{config} was edited. Delete it to resume the sweep as it started, "
                "or start a new sweep from that file."
            )
        grid = edited
    given = {key: value for key, value in changes.items() if value is not None}
    if varied := given.keys() & grid.vary.keys():
        raise InputError(f"This sweep varies {min(varied)}, so resume cannot set it.")
    return Grid.read(grid.base | given, grid.vary), target


def with_columns_as_started(folder: Path, grid: Grid, objects: Mapping[str, Any]) -> Grid:
    """The grid, changed so that a table's columns are read as the sweep's first run read them."""
    first = run_folder(folder, 0)
    if not (first / files.CONFIG).is_file():
        return grid
    changes = columns_as_started(first, read_config(first / files.CONFIG), objects)
    return Grid.read(grid.base | changes, grid.vary) if changes else grid
