"""The theorems' bounds on a page: term by term, beside what was observed, with their assumptions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from widefed.convergence.assumptions import Theorem
from widefed.convergence.verdict import NAMES, Verdict, is_vacuous, says_nothing
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.theory import Bound

# A term keeps its colour from figure to figure. The drift lemma's are those that it adds to the theorem.
TERM_COLOURS = {"start": 2, "noise": 5, "drift from noise": 4, "drift from heterogeneity": 1}
WHERE_DRAWN = (
    "A bound says nothing, and is not drawn, where it is above the value at the start of training, or for "
    "drift above D²."
)
HOLDS = {True: "yes", False: "no", None: "unknown"}


def terms_figure(
    xlabel: str,
    ylabel: str,
    places: Sequence[float],
    bounds: Sequence[Bound],
    start: float,
    observed: "pd.Series[float] | None" = None,
) -> Figure | None:
    """Each bound's sum and its terms, at its place. One that is vacuous beside `start` is left out."""
    bounds = [
        Bound(dict.fromkeys(each.terms, math.nan), each.conditions) if is_vacuous(each, start) else each
        for each in bounds
    ]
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


def standing_sentence(verdict: Verdict, theorem: Theorem, rounds: int, start: float) -> str:
    bound = verdict.convex(rounds) if theorem == "convex" else verdict.nonconvex(rounds)
    vacuous = says_nothing(theorem, bound, start) if is_vacuous(bound, start) else None
    if verdict.status_of(theorem) == "guarantee":
        if vacuous:
            return f"{vacuous} It is a guarantee here, since all its assumptions hold, but an empty one."
        return f"{NAMES[theorem]} is a guarantee here, on average over seeds: all its assumptions hold."
    needed = [each for each in verdict.assumptions if theorem in each.needed_by]
    failing, unknown = (sum(each.holds is state for each in needed) for state in (False, None))
    counts = [f"{failing} fail{'s' * (failing == 1)}"] * bool(failing) + [
        f"{unknown} cannot be checked"
    ] * bool(unknown)
    if vacuous:
        return f"{vacuous} Of its assumptions, {' and '.join(counts)}."
    return (
        f"{NAMES[theorem]} is an estimate here, not a guarantee: of its assumptions, {' and '.join(counts)}."
    )


def assumptions_section(verdict: Verdict, rounds: int, starts: Mapping[str, float]) -> Section:
    rows = [
        [
            each.name,
            "both" if len(each.needed_by) > 1 else NAMES[each.needed_by[0]].split()[1],
            HOLDS[each.holds],
            each.why,
        ]
        for each in verdict.assumptions
    ]
    text = [standing_sentence(verdict, theorem, rounds, starts[theorem]) for theorem in NAMES]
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
    starts = verdict.starts(watched["gradient_norm"].iloc[0])
    pictures: dict[str, tuple[str, str, str, Callable[[float], Bound], float, pd.Series[float]]] = {
        "drift": (
            "Client drift",
            "Lemma 4.2.4",
            "Largest mean squared distance",
            lambda _: drift,
            starts["drift"],
            watched["largest_drift"],
        ),
        "shadow": (
            "The shadow sequence",
            "Theorem 4.2.5",
            "Mean gap so far",
            verdict.convex,
            starts["convex"],
            (watched["shadow_loss"] - constants.least_loss).expanding().mean(),
        ),
        "gradient": (
            "The global gradient",
            "the non-convex bound",
            "Mean ‖∇F‖² so far",
            verdict.nonconvex,
            starts["nonconvex"],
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
    drawn = {}
    for name, (subject, source, ylabel, bound, start, observed) in pictures.items():
        bounds = [bound(each) for each in rounds]
        caption = f"{subject}, and {source}"
        if is_vacuous(bounds[-1], start):
            caption = f"{subject}, of which {source} says nothing here"
        drawn[name] = caption, terms_figure("Round", ylabel, rounds, bounds, start, observed)
    yield Section(
        "The run against its bounds",
        f"The constants {values} {origin} {WHERE_DRAWN}",
        drawn,
    )
    yield assumptions_section(verdict, len(metrics), starts)
