"""A sweep's scores against the ε that its runs spent."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from widefed.config.settings import NONE
from widefed.parts import name_and_parameters
from widefed.report import figures, run_text
from widefed.report.figures import MAX_CURVES
from widefed.report.intervals import CONFIDENCE
from widefed.report.page import Section
from widefed.studies.sweep.conclusions import further_scores, measured, varied_settings
from widefed.studies.sweep.record import SweepRecord


def privacy_section(sweep: SweepRecord) -> Iterator[Section]:
    """Nothing, unless some runs differ only in their ε or their noise."""
    curves = _curves(sweep)
    scores = measured(sweep.table, ("test_accuracy", "test_loss", "validation_accuracy", "validation_loss"))
    if not scores or not any(rows["epsilon"].nunique() > 1 for rows in curves.values()):
        return
    shown, pictures = dict(list(curves.items())[:MAX_CURVES]), {}
    for column in (
        scores[:1] + further_scores(sweep) + measured(sweep.table, run_text.SHOWN_PERSONAL_SCORES)[:1]
    ):
        label = run_text.heading(column)
        pictures[f"{column}_by_epsilon"] = (
            f"{label} by ε",
            partial(figures.score_by_epsilon, shown, column, label),
        )
    text = (
        f"Each point is the mean over the seeds that finished, with its {CONFIDENCE:.0%} interval, at the "
        "mean ε that they spent. A lower ε is more private."
    )
    if len(curves) > MAX_CURVES:
        text += f" Only the first {MAX_CURVES} curves are drawn."
    yield Section("What privacy costs", text, pictures)


def _curves(sweep: SweepRecord) -> dict[str, pd.DataFrame]:
    """By name, the rows of the table that make up each curve. Rows without noise have an infinite ε."""
    rows = [row for row in sweep.table.to_dict("records") if row["finished"]]
    parts = [_other_parameters(row.get("privacy", sweep.settings.get("privacy", NONE)), row) for row in rows]
    private = [part for part in parts if part]
    curves = defaultdict(list)
    for row, part in zip(rows, parts, strict=True):
        names = [text for key, text in varied_settings(sweep, row).items() if not key.startswith("privacy")]
        names += [text for text in part if not all(text in other for other in private)]
        if not math.isfinite(row["epsilon"]):
            names.append("without noise" if part else "without privacy")
        name = ", ".join(names) or part[0]
        curves[name].append(row if part else row | {"epsilon": math.inf})
    return {name: pd.DataFrame(each).sort_values("epsilon") for name, each in curves.items()}


def _other_parameters(privacy: str, row: dict[Any, Any]) -> list[str]:
    """The mechanism's name, and those of its parameters that do not move a run along its curve."""
    name, parameters = name_and_parameters("privacy", privacy)
    parameters |= {key.removeprefix("privacy."): row[key] for key in row if key.startswith("privacy.")}
    others = [f"{key}={value}" for key, value in parameters.items() if key not in ("epsilon", "noise")]
    return [] if name == NONE else [name, *others]
