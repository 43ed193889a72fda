"""The theorems' bounds on a page: term by term, beside what was observed, with their assumptions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from widefed.convergence.assumptions import Theorem
from widefed.convergence.verdict import BOUND_TITLES, Verdict, is_vacuous
from widefed.report import theorems
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Drawing, Section
from widefed.report.statements import Statement
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.report.table import Table
from widefed.text import count
from widefed.theory import Bound

# A term has the same colour in every figure. The drift lemma's terms match those that it adds to the theorem.
TERM_COLOURS = {"start": 2, "noise": 5, "drift from noise": 4, "drift from heterogeneity": 1, "sampling": 3}
VACUOUS_BOUND_NOTE = (
    "A bound says nothing, and is not drawn, where it is above the value at the start of training, or for "
    "drift above D²."
)
HOLDS = {True: "yes", False: "no", None: "unknown"}


def terms_figure(
    xlabel: str,
    ylabel: str,
    x: Sequence[float],
    bounds: Sequence[Bound],
    start: float,
    observed: "pd.Series[float] | None" = None,
) -> Figure | None:
    """Plot each bound and its terms against `x`. A bound above `start` is vacuous, and is left out."""
    figure, axes = new_axes(xlabel, ylabel, height=3.6)
    if observed is not None and (shown := observed.where(observed.between(1e-300, 1e30))).notna().any():
        marker = "o" if len(shown) < 4 else None
        axes.plot(shown.index, shown, color=COLOURS[0], linewidth=2.4, label="observed", marker=marker)
    table = pd.DataFrame([{"bound": float(bound), **bound.terms} for bound in bounds], dtype=float)
    table.loc[[is_vacuous(bound, start) for bound in bounds]] = math.nan
    for name, values in table.items():
        if values.between(0, math.inf, inclusive="neither").any():
            colour, dashes = ("black", "-") if name == "bound" else (COLOURS[TERM_COLOURS[str(name)]], "--")
            axes.plot(x, values.replace(0, math.nan), dashes, color=colour, label=name, linewidth=1.3)
    if not axes.lines:
        return None
    log_axis(axes, "y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    add_legend(figure)
    return figure


def vacuous_sentence(theorem: Theorem, bound: float, start: float) -> str:
    quantity = "gap" if theorem == "convex" else "‖∇F‖²"
    allowed = f"a mean {quantity} of {significant(bound)}" if math.isfinite(bound) else f"any {quantity}"
    title = BOUND_TITLES[theorem]
    return f"{title} says nothing here: it allows {allowed}, and training starts at {significant(start)}."


def _status_sentence(verdict: Verdict, theorem: Theorem, rounds: int, start: float) -> str:
    bound = verdict.convex(rounds) if theorem == "convex" else verdict.nonconvex(rounds)
    vacuous = vacuous_sentence(theorem, bound, start) if is_vacuous(bound, start) else None
    if verdict.status_of(theorem) == "guarantee":
        if vacuous:
            return f"{vacuous} It is a guarantee here, since all its assumptions hold, but an empty one."
        return (
            f"{BOUND_TITLES[theorem]} is a guarantee here, on average over seeds: all its assumptions hold."
        )
    needed = [each for each in verdict.assumptions if theorem in each.needed_by]
    counts = []
    if failing := sum(each.holds is False for each in needed):
        counts.append("1 fails" if failing == 1 else f"{failing} fail")
    if unknown := sum(each.holds is None for each in needed):
        counts.append(f"{unknown} cannot be checked")
    unmet = " and ".join(counts)
    if vacuous:
        return f"{vacuous} Of its assumptions, {unmet}."
    return f"{BOUND_TITLES[theorem]} is an estimate here, not a guarantee: of its assumptions, {unmet}."


def assumptions_section(verdict: Verdict, rounds: int, starts: Mapping[str, float]) -> Section:
    rows = []
    for each in verdict.assumptions:
        needed_by = "both" if len(each.needed_by) > 1 else BOUND_TITLES[each.needed_by[0]].split()[1]
        rows.append([each.name, needed_by, HOLDS[each.holds], each.why])
    text = [_status_sentence(verdict, theorem, rounds, starts[theorem]) for theorem in BOUND_TITLES]
    table = Table("", ["Assumption", "Bound", "Holds", "Why"], rows, 4, has_sentences=True)
    return Section("Assumptions", text, table=table, wide=True)


def constants_in_words(verdict: Verdict) -> dict[str, str]:
    constants = verdict.constants
    kappa = f"κ (β² = {constants.beta**2:.3g})"
    values = {"L": constants.L, "σ": constants.sigma, "ζ": constants.zeta, kappa: constants.kappa}
    return {name: deserved(value, verdict) for name, value in values.items()}


def deserved(value: float, verdict: Verdict) -> str:
    """A constant, or a bound made of them. Constants that were measured on a sample deserve two digits."""
    return significant(value, 3 if verdict.constants.exact else 2)


def nonconvex_statement(verdict: Verdict) -> Statement:
    return theorems.SAMPLED if verdict.is_sampled else theorems.NONCONVEX


def _observed(metrics: pd.DataFrame, verdict: Verdict) -> dict[str, "pd.Series[float]"]:
    """By round, the quantity that each bound is about."""
    watched = metrics.set_index("round")
    return {
        "drift": watched["largest_drift"],
        "convex": (watched["shadow_loss"] - verdict.constants.least_loss).expanding().mean(),
        "nonconvex": (watched["gradient_norm"] ** 2).expanding().mean(),
    }


def watched_finding(metrics: pd.DataFrame, verdict: Verdict) -> str:
    """The run beside the bound that says most about it: a guarantee before an estimate."""
    rounds, starts = len(metrics), verdict.starts(metrics["gradient_norm"].iloc[0])
    observed = {name: significant(values.iloc[-1]) for name, values in _observed(metrics, verdict).items()}
    gap = f"Over {count(rounds, 'round')}, the shadow sequence's mean gap is {observed['convex']}"
    norm = f"Over {count(rounds, 'round')}, the mean of ‖∇F‖² is {observed['nonconvex']}"
    cases: dict[Theorem, tuple[str, str, Bound]] = {
        "convex": (gap, "Theorem 4.2.5", verdict.convex(rounds)),
        "nonconvex": (norm, "the non-convex bound", verdict.nonconvex(rounds)),
    }
    for theorem in sorted(cases, key=lambda each: bool(verdict.unmet(each))):
        measured, source, bound = cases[theorem]
        if is_vacuous(bound, starts[theorem]):
            continue
        if verdict.unmet(theorem):
            return f"{measured}, and {source}, whose assumptions are not all met, gives {significant(bound)}."
        return f"{measured}, and {source} bounds its expectation by {significant(bound)}."
    return f"{gap}, and at these settings neither bound promises any progress."


def watched_sections(metrics: pd.DataFrame, verdict: Verdict) -> Iterator[Section]:
    """The sections for a run with `watch`: what it measured in each round, beside the bounds."""
    constants = verdict.constants
    observed = _observed(metrics, verdict)
    rounds = np.unique(np.linspace(1, len(metrics), 200).round()).tolist()
    starts = verdict.starts(metrics["gradient_norm"].iloc[0])
    lemma = verdict.drift()
    drift = Bound({f"drift from {name}": term for name, term in lemma.terms.items()}, lemma.conditions)
    bounds = {
        "drift": [drift for _ in rounds],
        "convex": [verdict.convex(each) for each in rounds],
        "nonconvex": [verdict.nonconvex(each) for each in rounds],
    }

    def panel(kind: str, subject: str, source: str, ylabel: str) -> tuple[str, Drawing]:
        figure = partial(terms_figure, "Round", ylabel, rounds, bounds[kind], starts[kind], observed[kind])
        if is_vacuous(bounds[kind][-1], starts[kind]):
            return f"{subject}, of which {source} says nothing here", figure
        return f"{subject}, and {source}", figure

    figures = {
        "drift": panel("drift", "Client drift", "Lemma 4.2.4", "Largest mean squared distance"),
        "shadow": panel("convex", "The shadow sequence", "Theorem 4.2.5", "Mean gap so far"),
        "gradient": panel("nonconvex", "The global gradient", "the non-convex bound", "Mean ‖∇F‖² so far"),
    }
    values = ", ".join(f"{name} = {value}" for name, value in constants_in_words(verdict).items())
    origin = (
        "are known for this problem."
        if constants.exact
        else "are the larger of those measured at the first and the last model. "
        f"D = {significant(constants.distance)} is how far training moved, and F* is taken as "
        f"{significant(constants.least_loss)}."
    )
    yield Section(
        "The run against its bounds",
        f"The constants {values} {origin} {VACUOUS_BOUND_NOTE}",
        figures,
        statements=[theorems.CONVEX, theorems.DRIFT, nonconvex_statement(verdict)],
    )
    yield assumptions_section(verdict, len(metrics), starts)
