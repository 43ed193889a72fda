"""The implicit step against the explicit one: how close each stays to the flow, and how long it may be."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed import wide
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.plots import plot_means, plot_order
from widefed.research.flow.settings import Jko
from widefed.research.flow.statistics import fit_order_by_repeat
from widefed.research.flow.teachers import spread_teacher
from widefed.text import count

SCHEMES = {"JKO": wide.JKO, "descent": wide.Descent}
LONG_STEPS = 20
# A smaller rise in the risk may be rounding.
ROUNDING = 1e-12
MAX_RISK_DRAWN = 100


def run(settings: Jko, context: FlowContext) -> Findings:
    context.require_memory(100 * settings.repeats * settings.width * (settings.width + settings.teacher))
    total = len(SCHEMES) * (sum(settings.steps) + LONG_STEPS * len(settings.lrs))
    context.start_progress(f"Implicit and explicit steps, with {count(settings.repeats, 'repeat')}", total)
    risk = wide.TeacherRisk(spread_teacher(settings.teacher, settings.seed).to(context.device))
    start = wide.Network.random(
        settings.width, 2, repeats=settings.repeats, seed=settings.seed, device=context.device
    )
    accuracy, stability = (
        _accuracy(start, risk, settings, context),
        _stability(start, risk, settings, context),
    )
    orders = {
        name: fit_order_by_repeat(accuracy[accuracy["scheme"] == name], "value", "lr") for name in SCHEMES
    }
    rises = stability.query("measure == 'rises'").groupby(["scheme", "lr"])["value"].sum()
    excess = stability.query("scheme == 'JKO' and measure == 'violations'")["value"].sum()
    taken = LONG_STEPS * len(settings.lrs) * settings.repeats
    unstable = rises["descent"].index[rises["descent"] > 0]
    explicit = f"first raises it at the length {unstable.min():g}" if len(unstable) else "never raises it"
    sentences = [
        f"JKO raises the risk in {int(rises['JKO'].sum()) or 'none'} of {taken:,} steps of lengths up to "
        f"{max(settings.lrs):g}, and gradient descent {explicit}.",
        f"The distance to the flow has {orders['JKO'].against('step length')} for JKO, and "
        f"{orders['descent'].against('step length')} for descent. Theory gives 1 as the step shrinks.",
        f"Of the {taken:,} JKO steps, {taken - excess:,.0f} lower the risk by at least W₂²/(2γ). "
        f"At the length {max(settings.lrs):g}, {LONG_STEPS} steps take the median risk from "
        f"{significant(float(risk(start).quantile(0.5)))} to "
        f"{significant(_final_risks(stability)['JKO'].iloc[-1])}.",
    ]
    summary = {"orders": {name: order._asdict() for name, order in orders.items()}}
    results = pd.concat([accuracy, stability], ignore_index=True)
    return Findings(results, sentences, summary)


def _accuracy(start: wide.Network, risk: wide.Risk, settings: Jko, context: FlowContext) -> pd.DataFrame:
    """W₂ between each scheme's neurons and the flow's, at the same time."""
    flow = wide.Flow(settings.time, 1e-9).step(start, risk)
    tables = []
    for (name, scheme), steps in product(SCHEMES.items(), sorted(settings.steps)):
        lr = settings.time / steps
        end = wide.simulate(start, risk, scheme(lr), steps, record={}, on_step=context.advance).network
        distances = {"value": wide.wasserstein(end, flow)}
        tables.append(table_by_repeat(distances, scheme=name, lr=lr, step=steps, measure="distance"))
    return pd.concat(tables)


def _stability(start: wide.Network, risk: wide.Risk, settings: Jko, context: FlowContext) -> pd.DataFrame:
    """The risk after each long step, the steps that raise it, and those that break JKO's inequality."""
    tables = []
    for (name, scheme), lr in product(SCHEMES.items(), sorted(settings.lrs)):
        record: dict[str, Any] = {"risk": risk, "particles": lambda network: network.particles}
        path = wide.simulate(
            start, risk, scheme(lr), LONG_STEPS, record=record, every=1, on_step=context.advance
        )
        risks = path["risk"].cpu().nan_to_num(torch.inf, torch.inf)
        measures = [("risk", step, values) for step, values in enumerate(risks)]
        measures.append(("rises", LONG_STEPS, (risks.diff(dim=0) > ROUNDING).sum(0)))
        if name == "JKO":
            costs = wide.wasserstein(path["particles"][:-1], path["particles"][1:]).square() / (2 * lr)
            measures.append(("violations", LONG_STEPS, (risks.diff(dim=0) + costs > ROUNDING).sum(0)))
        for measure, step, values in measures:
            tables.append(table_by_repeat({"value": values}, scheme=name, lr=lr, step=step, measure=measure))
    return pd.concat(tables)


def _final_risks(stability: pd.DataFrame) -> pd.DataFrame:
    """The median over repeats, with a row for each step length and a column for each scheme."""
    last = stability[(stability["measure"] == "risk") & (stability["step"] == LONG_STEPS)]
    return last.groupby(["lr", "scheme"])["value"].median().unstack()


def sections(outcome: Outcome, settings: Jko) -> Iterator[Section]:
    is_distance = outcome.results["measure"] == "distance"
    accuracy, stability = outcome.results[is_distance], outcome.results[~is_distance]
    by_scheme = {name: accuracy[accuracy["scheme"] == name] for name in SCHEMES}
    yield Section(
        "Implicit and explicit steps",
        f"A student of {count(settings.width, 'neuron')} learns a teacher of {settings.teacher:,} in the "
        "plane. The JKO step is sought among measures of as many neurons, by L-BFGS from the present ones, "
        "so a long step may find only a local minimum. Bars are 95% intervals of the mean over repeats, "
        "and risks are medians.",
        {
            "stability": (f"The risk after {LONG_STEPS} steps", partial(_stability_figure, stability)),
            "accuracy": (
                f"The distance to the flow at time {settings.time:g}",
                partial(_accuracy_figure, by_scheme),
            ),
        },
        statements=[theorems.FLOW, theorems.JKO_STEP],
    )


def _accuracy_figure(tables: Mapping[str, pd.DataFrame]) -> Figure | None:
    if not all(table["value"].between(1e-30, 1e30).all() for table in tables.values()):
        return None
    figure, axes = new_axes("Step length γ", "W₂ distance", height=3.6)
    plot_means(axes, tables, "lr")
    plot_order(axes, 0.6 * tables["JKO"].groupby("lr")["value"].mean(), 1)
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure


def _stability_figure(stability: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Step length γ", "Risk", height=3.6)
    risks = _final_risks(stability).clip(lower=ROUNDING)
    for name, colour in zip(SCHEMES, COLOURS, strict=False):
        axes.plot(risks[name].where(risks[name] < MAX_RISK_DRAWN), "o-", ms=4, color=colour, label=name)
    if len(diverged := risks.index[risks["descent"] >= MAX_RISK_DRAWN]):
        top = np.full(len(diverged), 0.96)
        axes.plot(
            diverged, top, "x", color=COLOURS[1], transform=axes.get_xaxis_transform(), label="diverged"
        )
    first = stability.query("measure == 'risk' and step == 0")["value"].median()
    axes.axhline(first, color=GREY, linestyle=":", label="start")
    axes.margins(y=0.15)
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure
