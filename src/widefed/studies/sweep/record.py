"""What a sweep shows: a row for each run, a row for each setting over its seeds, and perhaps a best."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from widefed.errors import InputError
from widefed.federated.metrics import HELD_OUT_SCORES, PERSONAL_SCORES, score_columns
from widefed.io.result import RarelyNone, RunRecord
from widefed.io.summary import final_scores, spent_epsilon
from widefed.report.intervals import mean_and_margin
from widefed.report.result import Result
from widefed.studies.sweep.grid import Grid

# These decide what the validation rows are or how they are scored, so no best is chosen across them.
PROBLEM_SETTINGS = (
    *("data", "partition", "partition_seed", "clients", "validation", "loss"),
    *("test_share", "test_clients", "target", "client_column", "task", "missing"),
    # These are constraints on training, and a run without them would always be best.
    *("privacy", "faults", "client_dropout", "straggler_share", "speed", "bandwidth", "work_factor"),
)
DEPENDENT_DEFAULTS = ("optimizer", "lr", "weight_decay", "batch_size", "server_lr", "weighting")
DEFAULT_TARGET_SHARE = 0.97
CHOSEN_BY = ["validation_accuracy", "validation_loss"]
SCORES = (*HELD_OUT_SCORES, "train_loss", *PERSONAL_SCORES)
# What a run has spent by its last round.
COSTS = ("bytes_up", "bytes_down", "simulated_seconds", "epsilon")


@dataclass(frozen=True)
class SweepRecord:
    """A sweep's tables and runs. Users get a `widefed.SweepResult`, which adds the parts of the report."""

    runs: pd.DataFrame = field(repr=False)
    table: pd.DataFrame
    results: Sequence[Result | RarelyNone] = field(repr=False)  # None for a run that has not started.
    settings: Mapping[str, Any] = field(repr=False)
    vary: Mapping[str, Sequence[Any]] = field(repr=False)
    compared: Sequence[str] = field(repr=False)  # The settings that tell the rows of `table` apart.
    target_accuracy: float | None
    folder: Path | None

    @property
    def best(self) -> pd.DataFrame:
        """The rows of `table` that validation data choose: one for each problem, and none without them."""
        return self.table[self.table["best"]]

    def members(self) -> list[list[int]]:
        """For each row of `table`, the positions of its runs."""
        return _members(self.runs, list(self.compared))


def read_target(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 < float(value) <= 1:
            return float(value)
    raise InputError(f"target_accuracy should be above 0 and at most 1, such as 0.95 (got {value!r}).")


def summarise_sweep(
    grid: Grid, records: Sequence[RunRecord | None], target: float | None, folder: Path | None
) -> SweepRecord:
    results = [Result.of(each) if each else None for each in records]
    target = read_target(target) or _default_target(results)
    points = grid.points()
    resolved = _dependent_defaults(points, results)
    # A default can follow a varied setting. It is shown, so that its effect is not blamed on that setting.
    differing = [key for key in DEPENDENT_DEFAULTS if len({each[key] for each in resolved if each}) > 1]
    implied = [key for key in differing if key not in {each.partition(".")[0] for each in grid.vary}]
    planned = [grid.settings_at(point) for point in points]
    scores = list(dict.fromkeys([*SCORES, *(name for each in planned for name in score_columns(dict(each)))]))
    runs = pd.DataFrame(
        {
            "run": position + 1,
            **point,
            **{key: defaults.get(key, "") for key in implied},
            **_outcome(result, planned[position].rounds, target, scores),
        }
        for position, (point, defaults, result) in enumerate(zip(points, resolved, results, strict=True))
    )
    runs["rounds_to_target"] = runs["rounds_to_target"].astype("Int64")
    if any(each.keep != "last" for each in planned):
        runs["best_round"] = pd.Series(
            [each.summary.get("best_round") if each else None for each in results], dtype="Int64"
        )
    compared = [key for key in (*grid.vary, *implied) if key != "seed"]
    table = pd.DataFrame(_over_seeds(runs.iloc[rows], compared, scores) for rows in _members(runs, compared))
    table["best"] = _choose_best(table, compared)
    return SweepRecord(runs, table, results, grid.base, grid.vary, compared, target, folder)


def _dependent_defaults(
    points: Sequence[Mapping[str, Any]], results: Sequence[Result | None]
) -> list[dict[str, Any]]:
    """Each run's `DEPENDENT_DEFAULTS`. One that has not started takes them from another seed, if it can."""
    keys = [str({key: value for key, value in point.items() if key != "seed"}) for point in points]
    known = {key: result.settings for key, result in zip(keys, results, strict=True) if result}
    return [{name: known[key][name] for name in DEPENDENT_DEFAULTS} if key in known else {} for key in keys]


def _members(runs: pd.DataFrame, compared: list[str]) -> list[list[int]]:
    if not compared:
        return [list(runs.index)]
    return [list(group.index) for _, group in runs.groupby(compared, sort=False)]


def _default_target(results: Sequence[Result | None]) -> float | None:
    """A whole percent a little below the highest accuracy of any run."""
    peak = pd.Series([each.metrics["test_accuracy"].max() for each in results if each], dtype=float).max()
    return None if math.isnan(peak) else math.floor(100 * DEFAULT_TARGET_SHARE * peak) / 100 or None


def _outcome(result: Result | None, rounds: int, target: float | None, scores: list[str]) -> dict[str, Any]:
    """Only a finished run has scores: the last finite model of a diverged run is not its result."""
    outcome: dict[str, Any] = dict.fromkeys((*scores, *COSTS), math.nan)
    if result is None:
        outcome |= {"status": "unfinished", "rounds_done": 0, "rounds_to_target": None}
        return outcome | {"rejected_updates": 0, "train_seconds": 0.0}
    metrics, status = result.metrics, result.summary["status"]
    stopped_early = result.summary.get("stopped_early") and 0 < len(metrics) < rounds
    if status == "finished" and len(metrics) != rounds and not stopped_early:
        # The sweep, or this run alone, was extended.
        status = "unfinished" if len(metrics) < rounds else "extended"
    if status == "finished":
        outcome |= final_scores(result) | {name: float(metrics[name].iloc[-1]) for name in COSTS}
        outcome |= {name: int(metrics[name].sum()) for name in ("bytes_up", "bytes_down")}
        outcome["epsilon"] = spent_epsilon(result)
    reaching = metrics.loc[metrics["test_accuracy"] >= (target or math.inf), "round"]
    return outcome | {
        "status": status,
        "rounds_done": len(metrics),
        "rounds_to_target": reaching.min() if len(reaching) else None,
        "rejected_updates": metrics["rejected"].sum(),
        "train_seconds": metrics["train_seconds"].sum(),
    }


def _over_seeds(runs: pd.DataFrame, compared: list[str], scores: list[str]) -> dict[str, Any]:
    row = {key: runs[key].iloc[0] for key in compared}
    row["seeds"] = len(runs)
    row |= {status: (runs["status"] == status).sum() for status in ("finished", "diverged")}
    means, margins = mean_and_margin(runs.loc[runs["status"] == "finished", scores].T)
    for name in scores:
        row |= {name: means[name], f"{name}_margin": margins[name]}
    row |= {name: runs[name].mean() for name in COSTS}
    # A run that never reaches the target counts as slower than any that does.
    median = runs["rounds_to_target"].astype(float).fillna(math.inf).median()
    return row | {"rounds_to_target": median if math.isfinite(median) else math.nan}


def validation_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Of runs or of settings. One that personalises is judged by its personal models, on the same rows."""
    personal = table[[f"personal_{name}" for name in CHOSEN_BY]].notna().any(axis=1)
    return pd.DataFrame({name: table[name].mask(personal, table[f"personal_{name}"]) for name in CHOSEN_BY})


def _choose_best(table: pd.DataFrame, compared: list[str]) -> "pd.Series[bool]":
    """By mean validation accuracy and then loss, among settings whose every seed finished."""
    table = table.drop(columns=CHOSEN_BY).join(validation_scores(table))
    best = pd.Series(False, table.index)
    problem = [key for key in compared if key.partition(".")[0] in PROBLEM_SETTINGS]
    for rows in [group for _, group in table.groupby(problem)] if problem else [table]:
        ended = (rows["finished"] + rows["diverged"] == rows["seeds"]).all()
        eligible = rows[(rows["finished"] == rows["seeds"]) & rows["validation_loss"].notna()]
        if ended and len(rows) > 1 and len(eligible):
            best[eligible.sort_values(CHOSEN_BY, ascending=[False, True]).index[0]] = True
    return best
