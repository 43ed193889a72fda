"""Checking that a job's folder holds that job, finished and undamaged. Only then is it judged."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from widefed.config.settings import ADJUSTABLE, Settings, read_settings, short_name
from widefed.config.toml import as_table, read_toml
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.result import RunRecord, read_result
from widefed.io.tables import read_csv
from widefed.research.flow.result import RESULTS_TABLE
from widefed.research.flow.settings import read_flow_settings
from widefed.research.reproduce.jobs import CLIENT_CURVES, CURVES, CURVES_SETTINGS, KAPPA, Job
from widefed.setup.factory import Factory
from widefed.setup.partitioning import read_partition
from widefed.setup.resolve import resolve_config, resolved_settings
from widefed.studies.sweep.folder import read_sweep, split_plan
from widefed.studies.sweep.grid import Grid

# The columns of each table that a verdict or a figure needs.
COLUMNS = {
    CLIENT_CURVES: ["client", "round", "loss", "accuracy"],
    CURVES: ["lr", "round", "gradient"],
    KAPPA: ["seed", "kappa"],
    RESULTS_TABLE: ["width", "risk"],
}


class WrongJob(InputError):
    """The folder holds a run with other settings than its job's."""


def is_complete(job: Job, folder: Path) -> bool:
    """False if the job is unfinished or damaged, so that resuming it could help."""
    try:
        if job.curves:
            return _curves_are_complete(job, folder)
        if job.flow:
            return _flow_is_complete(job, job.flow, folder)
        return _sweep_is_complete(job, folder) if job.command == "sweep" else _run_is_complete(job, folder)
    except WrongJob:
        raise
    except InputError:
        return False


def read_job_table(folder: Path, name: str, *more_columns: str) -> pd.DataFrame:
    return read_csv(folder / name, [*COLUMNS[name], *more_columns])


def _run_is_complete(job: Job, folder: Path) -> bool:
    result = read_result(folder)
    _require_same(_resolved(read_settings(job.settings)), result.settings, folder)
    if job.scores_clients and read_job_table(folder, CLIENT_CURVES)["round"].nunique() != len(result.metrics):
        return False
    return _has_ended(result, job.settings["rounds"])


def _sweep_is_complete(job: Job, folder: Path) -> bool:
    base, vary, target = split_plan(dict(job.settings), job.name)
    grid = Grid.read(base, vary)
    sweep = read_sweep(folder)
    _require_same(
        {"vary": grid.vary, "target_accuracy": target or sweep.target_accuracy}, vars(sweep), folder
    )
    for point, result in zip(grid.points(), sweep.results, strict=True):
        if result is None:
            return False
        _require_same(_resolved(grid.settings_at(point)), result.settings, folder)
        if not (result.folder and (result.folder / files.MODEL).is_file()):
            return False
    if job.measures_kappa and len(read_job_table(folder, KAPPA)) != len(sweep.results):
        return False
    stopped_early = job.stop_when and job.has_enough(sweep.runs["rounds_to_target"].count())
    rounds = sweep.settings["rounds"] if stopped_early else job.settings["rounds"]
    return all(result and _has_ended(result, rounds) for result in sweep.results)


def _curves_are_complete(job: Job, folder: Path) -> bool:
    _require_same(job.settings, read_toml(folder / CURVES_SETTINGS), folder)
    return bool(len(read_job_table(folder, CURVES)) == job.runs * job.settings["rounds"])


def _flow_is_complete(job: Job, experiment: str, folder: Path) -> bool:
    expected = read_flow_settings(experiment, job.settings).model_dump()
    _require_same(expected, files.read_record(folder / files.FLOW).get("settings", {}), folder)
    if not (folder / files.REPORT).is_file():
        return False
    if "repeats" in expected:
        rows = read_job_table(folder, RESULTS_TABLE, "repeat")
        return bool(len(rows) == len(expected["widths"]) * expected["repeats"])
    steps = read_job_table(folder, RESULTS_TABLE, "step")["step"]
    return [steps.min(), steps.max()] == [0, expected["steps"]]


def _has_ended(result: RunRecord, rounds: int) -> bool:
    status = result.summary["status"]
    return bool(status == "diverged" or (status == "finished" and len(result.metrics) >= rounds))


def _resolved(settings: Settings) -> dict[str, Any]:
    """The settings as a run records them, without those that only its data decide."""
    partition = settings.partition and str(read_partition(settings))
    resolved = resolved_settings(settings, resolve_config(settings, Factory({})))
    return as_table(resolved.changed(partition=partition))


def _require_same(expected: Mapping[str, Any], found: Mapping[str, Any], folder: Path) -> None:
    for key, value in expected.items():
        actual = short_name(str(found.get(key))) if key == "data" else found.get(key)
        if key not in ADJUSTABLE and actual != value:
            raise WrongJob(
                f"{folder} is not the published job: its {key} is {actual!r}, not {value!r}. Move it away."
            )
