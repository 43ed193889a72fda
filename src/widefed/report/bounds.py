"""The theorems' bounds on a page: term by term, beside what was observed, with their assumptions."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.runs.constants.assumptions import Theorem
from widefed.runs.constants.verdict import Verdict
from widefed.theory import Bound

# A term keeps its colour from figure to figure. The drift lemma's are those that it adds to the theorem.
TERM_COLOURS = {"start": 2, "noise": 5, "drift from noise": 4, "drift from heterogeneity": 1}
NAMES: dict[Theorem, str] = {"convex": "The convex bound", "nonconvex": "The non-convex bound"}
HOLDS = {True: "yes", False: "no", None: "unknown"}


def terms_figure(
    xlabel: str,
    ylabel: str,
    places: Sequence[float],
    bounds: Sequence[Bound],
    observed: "pd.Series[float] | None" = None,
) -> Figure | None:
    """Each bound's sum and its terms, at its place."""
    lines: dict[str, tuple[list[float], dict[str, Any]]] = {
        "bound": ([float(each) for each in bounds], {"color": "black"})
    }
    for name in bounds[0].terms:
        lines[name] = (
            [each.terms[name] for each in bounds],
            {"color": COLOURS[TERM_COLOURS[name]], "linestyle": "--"},
        )
    drawn = {name: line for name, line in lines.items() if any(0 < value < math.inf for value in line[0])}
    figure, axes = new_axes(xlabel, ylabel, height=3.6)
    if observed is not None and observed.between(1e-300, 1e30).any():
        axes.plot(
            observed.index,
            observed.where(observed.between(1e-300, 1e30)),
            color=COLOURS[0],
            linewidth=2.4,
            label="observed",
            marker="o" if len(observed) < 4 else None,
        )
    for name, (values, style) in drawn.items():
        axes.plot(places, [value or math.nan for value in values], label=name, linewidth=1.3, **style)
    if not axes.lines:
        return None
    log_axis(axes, "y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=3, fontsize=9)
    return figure


def standing_sentence(verdict: Verdict, theorem: Theorem) -> str:
    if verdict.standing_of(theorem) == "guarantee":
        return f"{NAMES[theorem]} is a guarantee here, on average over seeds: all its assumptions hold."
    needed = [each for each in verdict.assumptions if theorem in each.needed_by]
    failing, unknown = (sum(each.holds is state for each in needed) for state in (False, None))
    counts = [f"{failing} fail{'s' * (failing == 1)}"] * bool(failing) + [
        f"{unknown} cannot be checked"
    ] * bool(unknown)
    return (
        f"{NAMES[theorem]} is an estimate here, not a guarantee: of its assumptions, {' and '.join(counts)}."
    )


def assumptions_section(verdict: Verdict) -> Section:
    rows = [
        [
            each.name,
            "both" if len(each.needed_by) > 1 else NAMES[each.needed_by[0]].split()[1],
            HOLDS[each.holds],
            each.why,
        ]
        for each in verdict.assumptions
    ]
    text = [standing_sentence(verdict, theorem) for theorem in NAMES]
    return Section(
        "Assumptions", text, table=Table("", ["Assumption", "Bound", "Holds", "Why"], rows, 4), wide=True
    )


def constants_in_words(verdict: Verdict) -> dict[str, str]:
    constants = verdict.constants
    values = {
        "L": constants.L,
        "σ": constants.sigma,
        "ζ": constants.zeta,
        f"κ (β² = {constants.beta**2:.3g})": constants.kappa,
    }
    return {name: f"{value:.3g}".replace("inf", "∞") for name, value in values.items()}


def watched_sections(metrics: pd.DataFrame, verdict: Verdict) -> Iterator[Section]:
    constants, watched = verdict.constants, metrics.set_index("round")
    rounds = np.unique(np.linspace(1, len(metrics), 200).round()).tolist()
    drift = verdict.drift()
    drift = Bound({f"drift from {name}": term for name, term in drift.terms.items()}, drift.conditions)
    pictures: dict[str, tuple[str, str, Callable[[float], Bound], pd.Series[float]]] = {
        "drift": (
            "Client drift, and Lemma 4.2.4",
            "Largest mean squared distance",
            lambda _: drift,
            watched["largest_drift"],
        ),
        "shadow": (
            "The shadow sequence, and Theorem 4.2.5",
            "Mean gap so far",
            verdict.convex,
            (watched["shadow_loss"] - constants.least_loss).expanding().mean(),
        ),
        "gradient": (
            "The global gradient, and the non-convex bound",
            "Mean ‖∇F‖² so far",
            verdict.nonconvex,
            (watched["gradient_norm"] ** 2).expanding().mean(),
        ),
    }
    values = ", ".join(f"{name} = {value}" for name, value in constants_in_words(verdict).items())
    origin = (
        "are known for this problem."
        if constants.exact
        else "are the larger of those measured at the first and the last model. "
        f"D = {constants.distance:.3g} is how far training moved, and F* is taken as "
        f"{constants.least_loss:.3g}."
    )
    yield Section(
        "The run against its bounds",
        f"The constants {values} {origin} A term that is 0 or infinite is not drawn.",
        {
            name: (caption, terms_figure("Round", ylabel, rounds, [bound(each) for each in rounds], observed))
            for name, (caption, ylabel, bound, observed) in pictures.items()
        },
    )
    yield assumptions_section(verdict)
