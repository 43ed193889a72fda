"""Whether a job's folder holds that job, whole. No verdict may rest on less."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from widefed.config.settings import ADJUSTABLE, Settings, read_settings, short_name
from widefed.config.toml import as_table
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.result import Result, read_result
from widefed.research.flow.result import RESULTS_TABLE, read_flow
from widefed.research.flow.settings import read_flow_settings
from widefed.research.reproduce.jobs import CLIENT_CURVES, KAPPA, Job
from widefed.setup.factory import Factory
from widefed.setup.partitioning import read_partition
from widefed.setup.resolve import resolve_config, resolved_settings
from widefed.studies.sweep.folder import read_sweep, split_plan
from widefed.studies.sweep.grid import Grid


class OtherSettings(InputError):
    """The folder holds something else than its job."""


def is_whole(job: Job, folder: Path) -> bool:
    """False where resuming the job could complete or mend it."""
    try:
        if job.flow:
            return _flow_is_whole(job, job.flow, folder)
        return _sweep_is_whole(job, folder) if job.command == "sweep" else _run_is_whole(job, folder)
    except OtherSettings:
        raise
    except InputError:
        return False


def read_table(path: Path, *columns: str) -> pd.DataFrame:
    """These columns of a table of numbers."""
    try:
        return pd.read_csv(path, usecols=list(columns), dtype=float)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}).") from None


def _run_is_whole(job: Job, folder: Path) -> bool:
    result = read_result(folder)
    _require_same(_spelled_out(read_settings(job.settings)), result.settings, folder)
    if job.follows_clients:
        curves = read_table(folder / CLIENT_CURVES, "client", "round", "loss", "accuracy")
        if curves["round"].nunique() != len(result.metrics):
            return False
    return _has_ended(result, job.settings["rounds"])


def _sweep_is_whole(job: Job, folder: Path) -> bool:
    grid, sweep = Grid.read(*split_plan(dict(job.settings), job.name)[:2]), read_sweep(folder)
    _require_same({"vary": grid.vary}, {"vary": sweep.vary}, folder)
    _require_same(
        {"target_accuracy": job.settings.get("target_accuracy", sweep.target_accuracy)}, vars(sweep), folder
    )
    for point, result in zip(grid.points(), sweep.results, strict=True):
        if result is None:
            return False
        _require_same(_spelled_out(grid.settings_at(point)), result.settings, folder)
        if not (result.folder and (result.folder / files.MODEL).is_file()):
            return False
    if job.measures_kappa and len(read_table(folder / KAPPA, "seed", "kappa")) != len(sweep.results):
        return False
    answered = job.until and job.until(sweep.runs["rounds_to_target"].notna())
    rounds = sweep.settings["rounds"] if answered else job.settings["rounds"]
    return all(result and _has_ended(result, rounds) for result in sweep.results)


def _flow_is_whole(job: Job, experiment: str, folder: Path) -> bool:
    expected, found = read_flow_settings(experiment, job.settings).model_dump(), read_flow(folder)
    _require_same(expected, found.summary.get("settings", {}), folder)
    rows = read_table(folder / RESULTS_TABLE, "width", "risk", "repeat" if "repeats" in expected else "step")
    complete = (
        len(rows) == len(expected["widths"]) * expected["repeats"]
        if "repeats" in expected
        else rows["step"].agg(["min", "max"]).tolist() == [0, expected["steps"]]
    )
    return bool(complete) and (folder / files.REPORT).is_file()


def _has_ended(result: Result, rounds: int) -> bool:
    status = result.summary["status"]
    return bool(status == "diverged" or (status == "finished" and len(result.metrics) >= rounds))


def _spelled_out(settings: Settings) -> dict[str, Any]:
    """As a run records them, without what only its data decide."""
    partition = settings.partition and str(read_partition(settings))
    return as_table(
        resolved_settings(settings, resolve_config(settings, Factory({}))).changed(partition=partition)
    )


def _require_same(expected: Mapping[str, Any], found: Mapping[str, Any], folder: Path) -> None:
    for key, value in expected.items():
        held = short_name(str(found.get(key))) if key == "data" else found.get(key)
        if key not in ADJUSTABLE and held != value:
            raise OtherSettings(
                f"{folder} is not the published job: its {key} is {held!r}, not {value!r}. Move it away."
            )
