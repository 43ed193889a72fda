"""Safran and Shamir's experiment: the teacher is e₁…e_k, every output weight is +1, and only w descends."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from widefed import wide
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.style import COLOURS, new_axes
from widefed.research.flow.common import CONFIDENCE, SUCCESS, Findings, Lab, share_interval
from widefed.research.flow.settings import SpuriousMinima

# Safran and Shamir 2018, from their result files: the share of runs that end in a spurious minimum, by
# teacher and width.
PUBLISHED = {(8, 8): 0.126, (10, 10): 0.346, (10, 11): 0.001}
STALLED_GRADIENT, STEPS_BETWEEN_CHECKS = 1e-9, 100


def run(settings: SpuriousMinima, lab: Lab) -> Findings:
    cases = [(k, m) for k in settings.teacher for m in settings.widths or (k, k + 1)]
    lab.require_room(max(12 * settings.repeats * (k + m) * k for k, m in cases))
    lab.begin(
        f"{settings.repeats:,} runs in each of {len(cases):,} cases", len(cases) * settings.repeats, "Run"
    )
    results = pd.concat([_descend(k, m, settings, lab) for k, m in cases], ignore_index=True)
    rows, sentences = [], []
    for k, m in cases:
        outcomes = results.loc[(results["teacher"] == k) & (results["width"] == m), "outcome"]
        count, settled = (
            int((outcomes == "stalled").sum()),
            outcomes.isin(["stalled", "solved"]).mean() >= 0.9,
        )
        (low, high), published = share_interval(count, settings.repeats), PUBLISHED.get((k, m), math.nan)
        rows.append(
            {
                "teacher": k,
                "width": m,
                "share": count / settings.repeats,
                "low": low,
                "high": high,
                "published": published,
            }
        )
        sentence = (
            f"With a teacher of {k} and a width of {m}, {count / settings.repeats:.1%} of runs stall "
            f"({CONFIDENCE:.0%} interval {low:.1%} to {high:.1%})."
        )
        place = "within" if low <= published <= high else "outside"
        if not settled:
            sentence = f"With a teacher of {k} and a width of {m}, too few runs ended to say how many stall."
        elif math.isfinite(published):
            sentence += f" The published {published:.1%} is {place} it."
        sentences.append(sentence)
    cautions = [
        f"Runs that {fate}, which count as neither stalled nor solved: {count:,}. {remedy}."
        for outcome, fate, remedy in (
            ("unfinished", "were still moving at the last step", "Raise steps, or lower lr"),
            ("diverged", "diverged", "Lower lr"),
        )
        if (count := int((results["outcome"] == outcome).sum()))
    ]
    return Findings(results, sentences, lambda: _sections(pd.DataFrame(rows)), {"by_case": rows}, cautions)


def _descend(k: int, m: int, settings: SpuriousMinima, lab: Lab) -> pd.DataFrame:
    """A run leaves the batch when it stalls, or when its falling risk is well below the threshold."""
    axes = torch.eye(k, dtype=torch.float64, device=lab.device)
    risk, descent = (
        wide.TeacherRisk(wide.Network(axes.diag(), axes, "sum")),
        wide.Descent(settings.lr, output_lr=0),
    )
    drawn = wide.Network.random(
        m, k, repeats=settings.repeats, start="normal", seed=settings.seed, device=lab.device
    )
    network = replace(drawn, a=torch.ones_like(drawn.a), w=drawn.w / math.sqrt(k), scaling="sum")
    table = pd.DataFrame(
        {
            "teacher": k,
            "width": m,
            "repeat": range(settings.repeats),
            "risk": math.nan,
            "steps": 0,
            "outcome": "unfinished",
        }
    )
    going: Any = np.arange(settings.repeats)
    taken = 0
    while len(going) and taken < settings.steps:
        steps = min(STEPS_BETWEEN_CHECKS, settings.steps - taken)
        network, taken = wide.simulate(network, risk, descent, steps, record={}).network, taken + steps
        risks, slopes = (
            each.cpu().numpy()
            for each in (risk(network), risk.field(network, network.w)[1].norm(dim=(-2, -1)))
        )
        stalled = slopes <= STALLED_GRADIENT
        ended = stalled | (risks < SUCCESS / 10) | ~np.isfinite(risks)
        table.loc[going, "risk"], table.loc[going, "steps"] = (
            np.where(np.isfinite(risks), risks, np.nan),
            taken,
        )
        table.loc[going, "outcome"] = np.select(
            [~np.isfinite(risks), risks < SUCCESS, stalled], ["diverged", "solved", "stalled"], "unfinished"
        )
        network, going = network[torch.from_numpy(~ended)], going[~ended]
        lab.tick(int(ended.sum()))
    lab.tick(len(going))
    return table


def _sections(table: pd.DataFrame) -> Iterator[Section]:
    rows = [
        [
            row["teacher"],
            row["width"],
            f"{row['share']:.1%}",
            f"{row['low']:.1%} to {row['high']:.1%}",
            "–" if math.isnan(row["published"]) else f"{row['published']:.1%}",
        ]
        for row in table.to_dict("records")
    ]
    yield Section(
        "Spurious minima",
        f"A run stalls if its gradient falls to {STALLED_GRADIENT:g} while its risk is at least {SUCCESS:g}.",
        {"stalled": ("Share of runs that stall", _shares(table))},
        Table("", ["Teacher", "Width", "Stalled", f"{CONFIDENCE:.0%} interval", "Published"], rows, 0),
    )


def _shares(table: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Teacher's neurons, and student's", "Stalled", height=3.5)
    spans = [table["share"] - table["low"], table["high"] - table["share"]]
    axes.errorbar(
        table.index,
        table["share"],
        spans,
        color=COLOURS[0],
        marker="o",
        linestyle="",
        capsize=3,
        label=f"ours, with {CONFIDENCE:.0%} interval",
    )
    if table["published"].notna().any():
        axes.plot(table.index, table["published"], "x", color=COLOURS[1], markersize=9, label="published")
    axes.set_xticks(
        table.index,
        [f"{k}, {m}" for k, m in zip(table["teacher"], table["width"], strict=True)],
        rotation=45 * (len(table) > 8),
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
