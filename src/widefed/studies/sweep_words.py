"""A sweep's conclusions in words and as a table, for the page, the terminal and a paper."""

import math
from collections.abc import Mapping
from typing import Any

from widefed.report import words
from widefed.report.intervals import CONFIDENCE
from widefed.report.paper import Table
from widefed.studies.sweep_result import SweepResult


def label(sweep: SweepResult, row: Mapping[Any, Any]) -> str:
    return ", ".join(f"{key}={row[key]}" for key in sweep.compared) or "all seeds"


def paper_table(sweep: SweepResult) -> Table:
    table = sweep.table
    scored = [name for name in ("test_accuracy", "test_loss") if table[name].notna().any()] or ["train_loss"]
    scored += [name for name in ("validation_accuracy", "validation_loss") if table[name].notna().any()][:1]
    header = [*sweep.compared, "Seeds"]
    header += [words.heading(name) + " (%)" * name.endswith("accuracy") for name in scored]
    caption = f"Last-round scores: the mean over the seeds that finished, ± its {CONFIDENCE:.0%} interval."
    if sweep.target_accuracy:
        header.append(f"Rounds to {100 * sweep.target_accuracy:g}%")
        caption += " Rounds to the target test accuracy: the median over all seeds, or a dash if not reached."
    if table[scored].isna().any(axis=None):
        caption += " A score is a dash if no seed finished, or if one's was not finite."
    if len(sweep.best):
        caption += " Bold is best on validation data."
    rows = []
    for row in table.to_dict("records"):
        seeds = row["seeds"] if row["finished"] == row["seeds"] else f"{row['finished']} of {row['seeds']}"
        cells = [*(row[key] for key in sweep.compared), seeds]
        cells += [_with_margin(name, row[name], row[f"{name}_margin"]) for name in scored]
        if sweep.target_accuracy:
            cells.append(
                words.MISSING if math.isnan(row["rounds_to_target"]) else f"{row['rounds_to_target']:g}"
            )
        rows.append(cells)
    return Table(caption, header, rows, len(sweep.compared), set(sweep.best.index))


def _with_margin(name: str, mean: float, margin: float) -> str:
    if math.isnan(mean):
        return words.MISSING
    if name.endswith("accuracy"):
        return f"{100 * mean:.2f}" + (f" ± {100 * margin:.2f}" if math.isfinite(margin) else "")
    return f"{mean:.4g}" + (f" ± {margin:.2g}" if math.isfinite(margin) else "")


def verdict(sweep: SweepResult) -> str:
    if len(sweep.best):
        chosen = "; ".join(label(sweep, row) for row in sweep.best.to_dict("records"))
        return f"Best on validation data{', for each problem' * (len(sweep.best) > 1)}: {chosen}."
    if len(sweep.table) > 1 and not sweep.settings.get("validation") and "validation" not in sweep.vary:
        return "No setting is named best, as that would be choosing on test data. Set validation to get one."
    return ""


def cautions(sweep: SweepResult) -> list[str]:
    runs, notes = sweep.runs, []
    for status, phrase in (
        ("diverged", "diverged"),
        ("unfinished", "are unfinished"),
        ("extended", "were extended on their own"),
    ):
        if count := (runs["status"] == status).sum():
            notes.append(f"{count:,} of {len(runs):,} runs {phrase}, and are left out of the means.")
    if count := ((runs["status"] == "finished") & (runs["rejected_updates"] > 0)).sum():
        notes.append(f"Finished runs that rejected updates which were not finite: {count:,}.")
    if implied := [key for key in sweep.compared if key not in sweep.vary]:
        notes.append(
            f"The runs also differ in {' and '.join(implied)}, by default. Set a value to hold it fixed."
        )
    return notes
