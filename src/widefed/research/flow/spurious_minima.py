"""Safran and Shamir's experiment: the teacher is e₁…e_k, every output weight is +1, and only w is trained."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed import wide
from widefed.report.digits import to_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import new_axes
from widefed.report.table import Table
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.plots import plot_shares
from widefed.research.flow.settings import SpuriousMinima
from widefed.research.flow.statistics import CONFIDENCE, SUCCESS_RISK, share_with_interval
from widefed.text import count

# Safran and Shamir 2018, from their result files: the share of runs that end in a spurious minimum, by
# teacher and width.
PUBLISHED = {(8, 8): 0.126, (10, 10): 0.346, (10, 11): 0.001}
STALLED_GRADIENT_NORM = 1e-9
STEPS_BETWEEN_CHECKS = 100


def run(settings: SpuriousMinima, context: FlowContext) -> Findings:
    repeats = settings.repeats
    cases = [(k, m) for k in settings.teacher for m in settings.widths or (k, k + 1)]
    context.require_memory(max(12 * repeats * (k + m) * k for k, m in cases))
    context.start_progress(
        f"{count(len(cases), 'case')}, with {count(repeats, 'run')} each", len(cases) * repeats, "Run"
    )
    tables = [_train(k, m, settings, context) for k, m in cases]
    rows, sentences = [], []
    for (k, m), table in zip(cases, tables, strict=True):
        stalled = share_with_interval(int((table["outcome"] == "stalled").sum()), repeats)
        published = PUBLISHED.get((k, m), math.nan)
        rows.append({"teacher": k, "width": m, **stalled, "published": published})
        share, low, high = _percentages(stalled)
        finding = f"{share} of runs stall ({CONFIDENCE:.0%} interval {low} to {high})"
        if table["outcome"].isin(["stalled", "solved"]).mean() < 0.9:
            finding = "too few runs ended to say how many stall"
        elif math.isfinite(published):
            place = "within" if stalled["low"] <= published <= stalled["high"] else "outside"
            finding += f", and the published {published:.1%} is {place} that interval"
        sentences.append(f"With a teacher of {k} and a width of {m}, {finding}.")
    results = pd.concat(tables, ignore_index=True)
    cautions = [
        f"Runs that {description}, which count as neither stalled nor solved: {runs:,}. {remedy}."
        for outcome, description, remedy in (
            ("unfinished", "were still moving at the last step", "Raise steps, or lower lr"),
            ("diverged", "diverged", "Lower lr"),
        )
        if (runs := (results["outcome"] == outcome).sum())
    ]
    return Findings(results, sentences, {"by_case": rows}, cautions)


def _percentages(row: Mapping[Any, float]) -> list[str]:
    """The share and its interval's ends, with the digits that the interval deserves."""
    margin = (row["high"] - row["low"]) / 2
    return [to_margin(100 * row[name], 100 * margin) + "%" for name in ("share", "low", "high")]


def _train(k: int, m: int, settings: SpuriousMinima, context: FlowContext) -> pd.DataFrame:
    """A run leaves the batch when it stalls, or when its risk falls well below the threshold."""
    identity = torch.eye(k, dtype=torch.float64, device=context.device)
    risk = wide.TeacherRisk(wide.Network(identity.diag(), identity, "sum"))
    descent = wide.Descent(settings.lr, output_lr=0)
    start = wide.Network.random(
        m, k, repeats=settings.repeats, start="normal", seed=settings.seed, device=context.device
    )
    network = replace(start, a=torch.ones_like(start.a), w=start.w / math.sqrt(k), scaling="sum")
    active: Any = np.arange(settings.repeats)
    table = pd.DataFrame({"teacher": k, "width": m, "repeat": active, "risk": math.nan, "steps": 0})
    table["outcome"] = "unfinished"
    steps_done = 0
    while len(active) and steps_done < settings.steps:
        steps = min(STEPS_BETWEEN_CHECKS, settings.steps - steps_done)
        network = wide.simulate(network, risk, descent, steps, record={}).network
        steps_done += steps
        risks = risk(network).cpu().numpy()
        diverged = ~np.isfinite(risks)
        stalled = risk.field(network, network.w)[1].norm(dim=(-2, -1)).cpu().numpy() <= STALLED_GRADIENT_NORM
        table.loc[active, "risk"] = np.where(diverged, np.nan, risks)
        table.loc[active, "steps"] = steps_done
        table.loc[active, "outcome"] = np.select(
            [diverged, risks < SUCCESS_RISK, stalled], ["diverged", "solved", "stalled"], "unfinished"
        )
        ended = diverged | stalled | (risks < SUCCESS_RISK / 10)
        network, active = network[torch.from_numpy(~ended)], active[~ended]
        context.advance(int(ended.sum()))
    context.advance(len(active))
    return table


def _figure(table: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Teacher's width, and student's", "Stalled", height=3.5)
    plot_shares(axes, table.index, table, table["published"])
    ticks = [f"{k}, {m}" for k, m in zip(table["teacher"], table["width"], strict=True)]
    axes.set_xticks(table.index, ticks, rotation=45 if len(ticks) > 8 else 0)
    add_legend(figure)
    return figure


def sections(outcome: Outcome, _settings: SpuriousMinima) -> Iterator[Section]:
    table = pd.DataFrame(outcome.summary["by_case"])
    rows = [
        [
            row["teacher"],
            row["width"],
            _percentages(row)[0],
            " to ".join(_percentages(row)[1:]),
            "–" if math.isnan(row["published"]) else f"{row['published']:.1%}",
        ]
        for row in table.to_dict("records")
    ]
    yield Section(
        "Spurious minima",
        f"A run stalls if its gradient's norm falls to {STALLED_GRADIENT_NORM:g} while its risk is at least "
        f"{SUCCESS_RISK:g}.",
        {"stalled": ("Share of runs that stall", partial(_figure, table))},
        Table("", ["Teacher", "Width", "Stalled", f"{CONFIDENCE:.0%} interval", "Published"], rows, 0),
        statements=[theorems.EXACT_RISK],
    )
