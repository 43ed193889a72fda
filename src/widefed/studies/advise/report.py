"""The advisor's report."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from widefed.convergence.verdict import VACUOUS, is_vacuous
from widefed.report import run_text, theorems
from widefed.report.bounds import (
    VACUOUS_BOUND_NOTE,
    assumptions_section,
    constants_in_words,
    deserved,
    nonconvex_statement,
    terms_figure,
)
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Report, Section
from widefed.report.run_report import settings_table
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.report.table import Table
from widefed.studies.advise.record import RECOMMENDED, Advice, PilotRow
from widefed.studies.advise.search import SEARCHES
from widefed.text import count
from widefed.theory import Bound

BOUND_NAMES = {
    "convex": "Theorem 4.2.5: the shadow sequence's mean gap",
    "drift": "Lemma 4.2.4: squared drift",
    "tuned": "4.2.7: the gap at the theorem's own learning rate",
    "synchronous": "Synchronous SGD's gap, with a round for every step",
    "free_local_steps": "4.2.8: local steps that cost nothing, up to constants",
    "convex_rounds": "Rounds to a gap of ε",
    "nonconvex": "Non-convex bound: mean ‖∇F‖²",
    "nonconvex_tuned": "The same bound at its own learning rate",
    "nonconvex_rounds": "Rounds to a mean ‖∇F‖² of ε",
    "participation": "Jhunjhunwala et al.'s Theorem 1 for sampled cohorts: mean ‖∇F‖²",
    "participation_tuned": "That theorem at the learning rate that balances its terms",
    "stability_limit": "The learning rate at which FedAvg diverges",
    "fixed_point": "The distance from FedAvg's fixed point to the optimum",
}
OWN_BOUND_NAME = "widefed's own non-convex bound for sampled cohorts: mean ‖∇F‖²"


def headline(advice: Advice) -> dict[str, str]:
    chosen = {
        "Learning rate" if key == "lr" else run_text.heading(key): str(run_text.setting(key, value))
        for key, value in advice.recommended.items()
    }
    if advice.safer_lr:
        chosen["Learning rate"] += f" (try {advice.safer_lr:g})"
    return chosen | constants_in_words(advice.theory)


def advice_report(advice: Advice) -> Report:
    title, sections = f"Advice for {run_text.subject(advice.settings)}", partial(_sections, advice)
    return Report(title, _finding(advice), advice.reasons, sections, advice.cautions, headline(advice))


def _finding(advice: Advice) -> str:
    settings = advice.settings
    if advice.safer_lr:
        return f"The learning rate {settings['lr']:g} is too high, so try {advice.safer_lr:g}."
    unit = "step" if "local_steps" in settings else "epoch"
    work = count(settings.get(f"local_{unit}s", 1), f"local {unit}")
    algorithm = run_text.setting("algorithm", settings["algorithm"])
    return f"The advice is to use {algorithm} with {work} a round, at the learning rate {settings['lr']:g}."


def _number(value: float | str | None, digits: int = 2) -> str:
    return run_text.MISSING if value is None else significant(float(value), digits)


def _sections(advice: Advice) -> Iterator[Section]:
    yield _pilot(advice)
    yield _measurements(advice)
    if advice.bounds:
        starts = advice.theory.starts(advice.points[0].gradient_norm)
        yield _bounds(advice, starts)
        yield assumptions_section(advice.theory, advice.settings["rounds"], starts)
    yield Section("Recommended settings", f"{RECOMMENDED} has these.", table=settings_table(advice.settings))


def _pilot(advice: Advice) -> Section:
    cost = {name: examples / advice.gradients["one_run"] for name, examples in advice.gradients.items()}
    rows = {}  # A candidate's later result replaces its earlier ones.
    for each in advice.pilot:
        search = SEARCHES.get(each.search, each.search).replace(" ", "\N{NO-BREAK SPACE}")
        candidate = search, each.algorithm, each.local_steps, f"{each.lr:g}"
        loss = "diverged" if each.loss is None else _number(each.loss, 3)
        accuracy = run_text.MISSING if each.accuracy is None else f"{each.accuracy:.1%}"
        rows[candidate] = [*candidate, each.rounds, loss, accuracy]
    header = ["For", "Algorithm", "Steps", "Learning rate", "Rounds", "Loss", "Accuracy"]
    return Section(
        "The pilot",
        f"Scores are means over each candidate's last rounds, on {advice.scored_on}. The best candidates "
        f"ran for longer. The pilot took as many gradients as {cost['pilot']:.2g} runs, and measuring as "
        f"many as {cost['measuring']:.2g}.",
        {"rates": ("Loss by learning rate", partial(_lr_figure, advice.pilot))},
        Table("", header, list(rows.values()), 2),
        wide=True,
    )


def _lr_figure(pilot: list[PilotRow]) -> Figure | None:
    """Results from earlier searches count too, because the recommended run can be among them."""
    chosen = {(each.algorithm, each.local_steps) for each in pilot if each.search == "lr"}
    results = {(each.lr, each.rounds): each for each in pilot if (each.algorithm, each.local_steps) in chosen}
    tried = [results[key] for key in sorted(results)]
    if not tried:
        return None
    figure, axes = new_axes("Learning rate", "Loss")
    finite = [(each.rounds, each.lr, each.loss) for each in tried if each.loss is not None]
    lengths, lrs, losses = np.array(finite).T
    for rounds, marker, colour in zip(np.unique(lengths), cycle("oD"), cycle(COLOURS)):
        shown = lengths == rounds
        label = f"after {count(int(rounds), 'round')}"
        axes.plot(lrs[shown], losses[shown], marker=marker, color=colour, label=label)
    if diverged := [each.lr for each in tried if each.loss is None]:
        top = [0.96] * len(diverged)
        axes.plot(diverged, top, "x", color=GREY, transform=axes.get_xaxis_transform(), label="diverged")
    if min(losses) > 0 and max(losses) > 10 * min(losses):
        log_axis(axes, "y")
    log_axis(axes, "x")
    add_legend(figure)
    return figure


def _measurements(advice: Advice) -> Section:
    rows = []
    for point in advice.points:
        numbers = map(_number, (point.loss, point.gradient_norm, point.L))
        ranges = (
            f"{_number(each.typical)} ({_number(each.least)} to {_number(each.most)})"
            for each in (point.sigma, point.zeta)
        )
        rows.append([point.round, *numbers, *ranges, _number(point.kappa)])
    used = "the problem's known constants" if advice.theory.constants.exact else "the largest of each"
    return Section(
        "Measurements",
        f"These follow the pilot's best run, and are corrected for sampling noise. {_sampled(advice.sample)} "
        "σ and ζ are the typical client's, with the range over the clients."
        + (f" The bounds use {used}." if advice.bounds else ""),
        table=Table("", ["Round", "Loss", "‖∇F‖", "L", "σ", "ζ", "κ"], rows, 0),
        wide=True,
    )


def _bound_figure(
    ylabel: str, counts: list[float], bounds: list[Bound], start: float, recommended: float
) -> Figure | None:
    if figure := terms_figure("Local steps", ylabel, counts, bounds, start):
        log_axis(figure.axes[0], "x")
        figure.axes[0].axvline(recommended, color=GREY, linestyle=":", linewidth=1)
    return figure


def _sampled(sample: Mapping[str, int]) -> str:
    whole, gradients, curvature = (
        f"{count(sample[kind + 'rows'], 'row')} of {count(sample[kind + 'clients'], 'client')}"
        for kind in ("", "gradient_", "curvature_")
    )
    if whole == gradients == curvature:
        return f"They use all {whole}."
    return f"Gradients are from {gradients}, and curvature from {curvature}, out of {whole}."


def _bounds(advice: Advice, starts: Mapping[str, float]) -> Section:
    verdict, rounds = advice.theory, advice.settings["rounds"]
    symbols = {"lr": "lr", "epsilon": "ε", "rounds": "rounds"}
    names = BOUND_NAMES | ({"nonconvex": OWN_BOUND_NAME} if verdict.is_sampled else {})
    rows = []
    for key, result in advice.bounds.items():
        at = ", ".join(f"{symbols[name]} = {_number(result[name])}" for name in symbols if name in result)
        kind = "says nothing here" if result["kind"] == VACUOUS else result["kind"]
        value = run_text.MISSING if result["value"] is None else deserved(float(result["value"]), verdict)
        rows.append([names[key], at, kind, value])
    counts = np.unique(np.geomspace(1, max(100, 4 * verdict.local_steps), 40).round()).tolist()
    pictures = {}
    for name, caption, ylabel, bound in (
        ("convex", "Theorem 4.2.5 by local steps", "Mean gap", verdict.convex),
        ("nonconvex", "The non-convex bound by local steps", "Mean ‖∇F‖²", verdict.nonconvex),
    ):
        if is_vacuous(bound(rounds), starts[name]):
            continue
        bounds = [bound(rounds, local_steps=steps) for steps in counts]
        pictures[name] = (
            caption,
            partial(_bound_figure, ylabel, counts, bounds, starts[name], verdict.local_steps),
        )
    known = verdict.constants
    distance, gap = deserved(known.distance, verdict), deserved(known.gap, verdict)
    text = f"These use the recommended settings, D = {distance} and an initial gap of {gap}."
    if not known.exact:
        text += " D is how far the pilot moved, which is less than the distance to an optimum."
    text += f" {VACUOUS_BOUND_NOTE}"
    if pictures:
        text += " The dotted line marks the recommended local steps."
    published = [theorems.PARTICIPATION] if "participation" in advice.bounds else []
    return Section(
        "The bounds",
        text,
        pictures,
        Table("", ["Result", "At", "Kind", "Value"], rows, 3, has_sentences=True),
        wide=True,
        statements=[
            theorems.CONVEX,
            theorems.DRIFT,
            theorems.TUNED,
            nonconvex_statement(verdict),
            *published,
        ],
    )
