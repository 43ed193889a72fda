"""A sweep's conclusions in words and as a table, for the page, the terminal and a paper."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from rich.filesize import decimal

from widefed.config.settings import NONE, STAGE_SETTINGS
from widefed.federated.metrics import entries_of, metric_names
from widefed.report import run_text
from widefed.report.intervals import CONFIDENCE
from widefed.report.table import Table
from widefed.studies.sweep.record import SweepRecord

# A legend shows only the value of these settings, because it is a name such as "fedprox".
NAMED_BY_VALUE = ("algorithm", "aggregate", "optimizer", *STAGE_SETTINGS)
LEFT_OUT = {"diverged": "diverged", "unfinished": "are unfinished", "extended": "were extended on their own"}


def measured(table: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """The columns that have a value in some row."""
    return [name for name in columns if name in table and table[name].notna().any()]


def further_scores(sweep: SweepRecord, sets: Iterable[str] = ("test", "validation")) -> list[str]:
    """For each of the sweep's `metrics`, its column on the first of these sets that was scored."""
    columns = ([f"{rows}_{name}" for rows in sets] for name in metric_names(sweep.settings))
    return [column for each in columns for column in measured(sweep.table, each)[:1]]


def legend(sweep: SweepRecord, row: Mapping[Any, Any]) -> str:
    """The name of a row's curve. It leaves out the defaults that only follow from the varied settings."""
    return ", ".join(varied_settings(sweep, row).values()) or "all seeds"


def varied_settings(sweep: SweepRecord, row: Mapping[Any, Any]) -> dict[str, str]:
    """How a legend names each of a row's varied settings."""
    values = {key: _setting(sweep, row, key) for key in sweep.compared if key in sweep.vary}
    return {
        key: text if key in NAMED_BY_VALUE and text != NONE else f"{key}={text}"
        for key, text in values.items()
    }


def _setting(sweep: SweepRecord, row: Mapping[Any, Any], key: str) -> Any:
    """The row's value of a setting, shortened unless that would make two values look the same."""
    distinct = {run_text.setting(key, each) for each in sweep.table[key]}
    return run_text.setting(key, row[key]) if len(distinct) == sweep.table[key].nunique() else row[key]


def _costs(sweep: SweepRecord) -> dict[str, tuple[str, Callable[[float], str]]]:
    """By column, the heading and the formatter of each cost that tells the settings apart."""
    table = sweep.table
    costs: dict[str, tuple[str, Callable[[float], str]]] = {}
    if (table["bytes_up"] != table["bytes_down"]).any() or "algorithm" in sweep.compared:
        costs["bytes_up"] = "Sent by clients", lambda size: decimal(round(size))
    costs |= {"simulated_seconds": ("Simulated time", run_text.duration), "epsilon": ("ε", run_text.epsilon)}
    costs = {name: costs[name] for name in measured(table, costs)}
    if sweep.target_accuracy:
        costs["rounds_to_target"] = f"Rounds to {100 * sweep.target_accuracy:g}%", "{:g}".format
    return costs


def _scored_round(sweep: SweepRecord) -> str:
    if "best_round" not in sweep.runs:
        return "last round"
    best = "best round on its validation rows"
    return (
        f"last round, or unless keep is last from its {best}"
        if "last" in sweep.vary.get("keep", ())
        else best
    )


def paper_table(sweep: SweepRecord) -> Table:
    table, costs = sweep.table, _costs(sweep)
    scores = measured(table, ("test_accuracy", "test_loss")) or ["train_loss"]
    scores += further_scores(sweep)
    scores += measured(table, ("validation_accuracy", "validation_loss"))[:1]
    if any(result and not run_text.is_tested_on_unseen(result) for result in sweep.results):
        scores += measured(table, ("unseen_accuracy", "unseen_loss"))[:1] + further_scores(sweep, ["unseen"])
    personal = measured(table, run_text.SHOWN_PERSONAL_SCORES)[:1]
    personal += further_scores(sweep, ["personal_test", "personal_validation"])
    caption = f"Scores are the mean over the seeds that finished, ± its {CONFIDENCE:.0%} interval."
    caption += f" They are from each run's {_scored_round(sweep)}."
    if "f1" in entries_of(sweep.settings.get("metrics")):
        caption += " F1 is the macro average over the classes."
    if measured(table, ["unseen_loss"]):
        rows_used = "Unseen" if any(name.startswith("unseen_") for name in scores) else "Test"
        caption += f" {rows_used} scores are on the clients that never trained."
    if sweep.target_accuracy:
        caption += (
            " Rounds to the target test accuracy are the median over all seeds; a dash means not reached."
        )
    if personal:
        caption += " Personal scores are those of each client's own model, where it has one, on its own rows."
    if table[scores].isna().any(axis=None):
        caption += " A score is a dash if no seed finished, or if a seed's score was not finite."
    if len(sweep.best):
        caption += " Bold marks the best on validation data."
    scores += personal
    header = [*sweep.compared, "Seeds"]
    header += [run_text.heading(name) + (" (%)" if name.endswith("accuracy") else "") for name in scores]
    header += [heading for heading, _ in costs.values()]
    rows = []
    for row in table.to_dict("records"):
        seeds = row["seeds"] if row["finished"] == row["seeds"] else f"{row['finished']} of {row['seeds']}"
        cells = [*(_setting(sweep, row, key) for key in sweep.compared), seeds]
        cells += [score_text(row, name).removesuffix("%") for name in scores]
        for name, (_, formatter) in costs.items():
            cells.append(run_text.MISSING if math.isnan(row[name]) else formatter(row[name]))
        rows.append(cells)
    return Table(caption, header, rows, len(sweep.compared), set(sweep.best.index))


def score_text(row: Mapping[Any, Any], column: str) -> str:
    return run_text.mean_over_seeds(column, row[column], row[f"{column}_margin"])


def verdict(sweep: SweepRecord) -> str:
    if best := sweep.best.to_dict("records"):
        names = (", ".join(f"{key}={_setting(sweep, row, key)}" for key in sweep.compared) for row in best)
        scope = ", for each problem" if len(best) > 1 else ""
        return f"Best on validation data{scope}: {'; '.join(names)}."
    validates = sweep.settings.get("validation") or "validation" in sweep.vary
    if len(sweep.table) > 1 and not (validates or measured(sweep.table, ["validation_loss"])):
        return "No setting is named best, because that would be choosing on test data. Set validation."
    return ""


def cautions(sweep: SweepRecord) -> list[str]:
    runs, notes = sweep.runs, []
    summaries = [result.summary for result in sweep.results if result]
    for status, phrase in LEFT_OUT.items():
        if number := (runs["status"] == status).sum():
            notes.append(f"{number:,} of {len(runs):,} runs {phrase}, and are left out of the means.")
    if number := ((runs["status"] == "finished") & (runs["rejected_updates"] > 0)).sum():
        notes.append(f"{number:,} of the finished runs rejected updates that were NaN or infinite.")
    if number := sum(summary.get("stopped_by") == "patience" for summary in summaries):
        notes.append(f"{number:,} of {len(runs):,} runs ran out of patience, and stopped early.")
    if number := sum(
        bool(summary.get("exhausted_clients")) or summary.get("stopped_by") == "budget"
        for summary in summaries
    ):
        notes.append(
            f"In {number:,} of {len(runs):,} runs, clients spent their privacy budget and stopped early."
        )
    notes += run_text.score_notes(sweep.results)
    private = [summary["private"] for summary in summaries if "private" in summary]
    if not all(private):
        notes.append("Runs with seeded=true or without noise are not private, whatever their ε.")
    elif private:
        notes.append(
            "Each ε covers one run's global model. It covers neither these tables nor a choice made from "
            "them, and releasing several models spends more."
        )
    if any(summary["kept_local"] for summary in summaries):
        notes.append(
            "The global model never trains the layers that stay on clients, so use the personal scores."
        )
    if implied := " and ".join(key for key in sweep.compared if key not in sweep.vary):
        notes.append(f"The runs also differ in their default {implied}. Set a value to hold it fixed.")
    return notes
