"""A sweep's conclusions in words and as a table, for the page, the terminal and a paper."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rich.filesize import decimal

from widefed.config.settings import NONE
from widefed.report import run_text
from widefed.report.intervals import CONFIDENCE
from widefed.report.paper import Table
from widefed.studies.sweep.result import SweepResult

SELF_NAMED = ("algorithm", "aggregate", "compress", "faults", "privacy", "optimizer")


def label(sweep: SweepResult, row: Mapping[Any, Any]) -> str:
    return ", ".join(f"{key}={_value(sweep, key, row[key])}" for key in sweep.compared) or "all seeds"


def legend(sweep: SweepResult, row: Mapping[Any, Any]) -> str:
    """Without what only follows from the varied settings, or the keys of values that speak for themselves."""
    named = [(key, _value(sweep, key, row[key])) for key in sweep.compared if key in sweep.vary]
    return (
        ", ".join(value if key in SELF_NAMED and value != NONE else f"{key}={value}" for key, value in named)
        or "all seeds"
    )


def _value(sweep: SweepResult, key: str, value: Any) -> Any:
    """Shortened, unless that would make two alike."""
    distinct = {run_text.setting(key, each) for each in sweep.table[key]}
    return run_text.setting(key, value) if len(distinct) == sweep.table[key].nunique() else value


def _costs(sweep: SweepResult) -> dict[str, tuple[str, Callable[[float], str]]]:
    """By column, the heading and the wording of each cost that tells the settings apart."""
    table = sweep.table
    costs: dict[str, tuple[str, Callable[[float], str]]] = {}
    if (table["bytes_up"] != table["bytes_down"]).any() or "algorithm" in sweep.compared:
        costs["bytes_up"] = "Sent by clients", lambda size: decimal(round(size))
    costs |= {"simulated_seconds": ("Simulated time", run_text.duration), "epsilon": ("ε", run_text.epsilon)}
    return {name: each for name, each in costs.items() if table[name].notna().any()}


def paper_table(sweep: SweepResult) -> Table:
    table = sweep.table
    scored = [name for name in ("test_accuracy", "test_loss") if table[name].notna().any()] or ["train_loss"]
    scored += [name for name in ("validation_accuracy", "validation_loss") if table[name].notna().any()][:1]
    scored += [name for name in run_text.SHOWN_PERSONAL_SCORES if table[name].notna().any()][:1]
    costs = _costs(sweep)
    header = [*sweep.compared, "Seeds"]
    header += [run_text.heading(name) + " (%)" * name.endswith("accuracy") for name in scored]
    header += [heading for heading, _ in costs.values()]
    caption = f"Last-round scores: the mean over the seeds that finished, ± its {CONFIDENCE:.0%} interval."
    if sweep.target_accuracy:
        header.append(f"Rounds to {100 * sweep.target_accuracy:g}%")
        caption += " Rounds to the target test accuracy: the median over all seeds, or a dash if not reached."
    if scored[-1].startswith("personal"):
        caption += " Personal scores are those of each client's own model, where it has one, on its own rows."
    if table[[name for name in scored if not name.startswith("personal")]].isna().any(axis=None):
        caption += " A score is a dash if no seed finished, or if one's was not finite."
    if len(sweep.best):
        caption += " Bold is best on validation data."
    rows = []
    for row in table.to_dict("records"):
        seeds = row["seeds"] if row["finished"] == row["seeds"] else f"{row['finished']} of {row['seeds']}"
        cells = [*(_value(sweep, key, row[key]) for key in sweep.compared), seeds]
        cells += [_with_margin(name, row[name], row[f"{name}_margin"]) for name in scored]
        cells += [
            run_text.MISSING if math.isnan(row[name]) else say(row[name]) for name, (_, say) in costs.items()
        ]
        if sweep.target_accuracy:
            cells.append(
                run_text.MISSING if math.isnan(row["rounds_to_target"]) else f"{row['rounds_to_target']:g}"
            )
        rows.append(cells)
    return Table(caption, header, rows, len(sweep.compared), set(sweep.best.index))


def _with_margin(name: str, mean: float, margin: float) -> str:
    if math.isnan(mean):
        return run_text.MISSING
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
    notes += run_text.score_notes(sweep.results)
    if private := [
        result.summary["private"] for result in sweep.results if result and "private" in result.summary
    ]:
        notes.append(
            "Each ε covers one run's global model. It covers neither these tables nor a choice made from "
            "them, and releasing several models spends more."
            if all(private)
            else "Runs with seeded=true or without noise are not private, whatever their ε."
        )
    if any(result and result.summary["kept_local"] for result in sweep.results):
        notes.append(
            "Where layers stay on the clients, the global model has their first values, so go by the "
            "personal scores."
        )
    if implied := [key for key in sweep.compared if key not in sweep.vary]:
        notes.append(
            f"The runs also differ in {' and '.join(implied)}, by default. Set a value to hold it fixed."
        )
    return notes
