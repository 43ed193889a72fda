"""The advisor's files: its record, the recommended settings, the pilot's table and the page."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tomli_w
from matplotlib.figure import Figure

from widefed.convergence.measurement import ClientRange
from widefed.convergence.verdict import VACUOUS, Verdict, is_vacuous
from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report import run_text
from widefed.report.bounds import WHERE_DRAWN, assumptions_section, constants_in_words, terms_figure
from widefed.report.page import Section, write_page
from widefed.report.paper import Table
from widefed.report.run_report import settings_table
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.studies.advise.result import PILOT_TABLE, RECOMMENDED, Advice, AdviceResult
from widefed.studies.advise.search import SEARCHES

RESULTS = {
    "convex": "Theorem 4.2.5: the shadow sequence's mean gap",
    "drift": "Lemma 4.2.4: squared drift",
    "tuned": "4.2.7: the gap at the theorem's own rate",
    "synchronous": "Synchronous SGD's gap, with a round for every step",
    "free_local_steps": "4.2.8: local steps that cost nothing, up to constants",
    "convex_rounds": "Rounds to a gap of ε",
    "nonconvex": "Non-convex bound: mean ‖∇F‖²",
    "nonconvex_tuned": "The same at its own rate",
    "nonconvex_rounds": "Rounds to a mean ‖∇F‖² of ε",
    "stability_limit": "The rate at which FedAvg diverges",
    "fixed_point": "From its fixed point to the optimum",
}


def write_advice_files(result: AdviceResult, folder: Path) -> None:
    files.write_whole(folder / RECOMMENDED, tomli_w.dumps(result.summary["settings"]))
    files.write_whole(folder / PILOT_TABLE, to_csv(result.pilot))
    files.write_json(folder / files.ADVICE, result.summary)
    write_advice_page(result, folder / files.REPORT)


def headline(advice: Advice) -> dict[str, str]:
    names = {"lr": "Rate", "local_steps": "Local steps", "local_epochs": "Local epochs"}
    chosen = {
        names.get(key, key.capitalize()): str(run_text.setting(key, value))
        for key, value in advice.recommended.items()
    }
    if advice.safer_lr:
        chosen["Rate"] += f" (try {advice.safer_lr:g})"
    return chosen | constants_in_words(advice.theory)


def write_advice_page(result: AdviceResult, path: Path) -> None:
    advice = Advice.model_validate(result.summary)
    title = f"Advice for {run_text.subject(advice.settings)}"
    write_page(path, title, advice.reasons, _sections(advice), advice.cautions, headline(advice))


def _number(value: float | str | None) -> str:
    if value is None:
        return run_text.MISSING
    return "∞" if math.isinf(float(value)) else f"{float(value):.3g}"


def _sections(advice: Advice) -> Iterator[Section]:
    cost = {name: count / advice.gradients["one_run"] for name, count in advice.gradients.items()}
    rows = [
        [
            SEARCHES.get(each.search, each.search).replace(" ", "\N{NO-BREAK SPACE}"),
            each.algorithm,
            each.local_steps,
            f"{each.lr:g}",
            each.rounds,
            "diverged" if each.loss is None else _number(each.loss),
            run_text.number("accuracy", each.accuracy),
        ]
        for each in {
            (row.search, row.algorithm, row.local_steps, row.lr): row for row in advice.pilot
        }.values()
    ]
    yield Section(
        "The pilot",
        f"Scores are means over each candidate's last rounds, on {advice.scored_on}. The best candidates "
        f"ran for longer. The pilot took the gradients of {cost['pilot']:.2g} runs, and measuring those of "
        f"{cost['measuring']:.2g}.",
        {"rates": ("Loss by rate", _rates_figure(advice))},
        Table("", ["For", "Algorithm", "Steps", "Rate", "Rounds", "Loss", "Accuracy"], rows, 2),
    )
    yield _measurements(advice)
    starts = advice.theory.starts(advice.points[0].gradient_norm)
    yield _bounds(advice, starts)
    yield assumptions_section(advice.theory, advice.settings["rounds"], starts)
    yield Section("Recommended settings", f"{RECOMMENDED} has these.", table=settings_table(advice.settings))


def _rates_figure(advice: Advice) -> Figure | None:
    tried = sorted((each for each in advice.pilot if each.search == "lr"), key=lambda each: each.lr)
    if not tried:
        return None
    figure, axes = new_axes("Rate", "Loss")
    lengths = sorted({each.rounds for each in tried if each.loss is not None})
    for position, rounds in enumerate(lengths):
        points = [(each.lr, each.loss) for each in tried if each.rounds == rounds and each.loss is not None]
        axes.plot(
            *zip(*points, strict=True),
            ("o-", "D-")[position % 2],
            color=COLOURS[position % 2],
            label=f"after {rounds} rounds",
        )
    if diverged := [each.lr for each in tried if each.loss is None]:
        axes.plot(
            diverged,
            [0.96] * len(diverged),
            "x",
            color=GREY,
            transform=axes.get_xaxis_transform(),
            label="diverged",
        )
    losses = [each.loss for each in tried if each.loss is not None]
    if min(losses) > 0 and max(losses) > 10 * min(losses):
        log_axis(axes, "y")
    log_axis(axes, "x")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _measurements(advice: Advice) -> Section:
    def spread(values: ClientRange) -> str:
        return f"{values.typical:.3g} ({values.least:.3g} to {values.most:.3g})"

    sample = advice.sample
    rows = [
        [
            point.round,
            *map(_number, (point.loss, point.gradient_norm, point.L)),
            spread(point.sigma),
            spread(point.zeta),
            _number(point.kappa),
        ]
        for point in advice.points
    ]
    return Section(
        "Measurements",
        "Along the pilot's winner, with sampling noise taken off. Gradients are from "
        f"{sample['gradient_rows']:,} rows of {sample['gradient_clients']:,} clients, and curvature from "
        f"{sample['curvature_rows']:,} rows of {sample['curvature_clients']:,}, out of {sample['rows']:,} "
        f"rows of {sample['clients']:,}. σ and ζ are the typical client's, with the range over the clients. "
        + (
            "The bounds use the problem's known constants."
            if advice.theory.constants.exact
            else "The bounds use the largest of each."
        ),
        table=Table("", ["Round", "Loss", "‖∇F‖", "L", "σ", "ζ", "κ"], rows, 0),
        wide=True,
    )


def _bounds(advice: Advice, starts: Mapping[str, float]) -> Section:
    verdict, rounds, rows = advice.theory, advice.settings["rounds"], []
    for key, result in advice.bounds.items():
        at = ", ".join(
            f"{name} = {_number(result[field])}"
            for field, name in (("lr", "lr"), ("epsilon", "ε"), ("rounds", "rounds"))
            if field in result
        )
        kind = "says nothing here" if result["kind"] == VACUOUS else result["kind"]
        rows.append([RESULTS[key], at, kind, _number(result["value"])])
    counts = np.unique(np.geomspace(1, max(100, 4 * verdict.local_steps), 40).round()).tolist()
    others = [verdict.model_copy(update={"local_steps": steps}) for steps in counts]
    pictures: dict[str, tuple[str, Figure | None]] = {}
    for name, caption, ylabel, bound in (
        ("convex", "Theorem 4.2.5 by local steps", "Mean gap", Verdict.convex),
        ("nonconvex", "The non-convex bound by local steps", "Mean ‖∇F‖²", Verdict.nonconvex),
    ):
        if is_vacuous(bound(verdict, rounds), starts[name]):
            continue
        bounds = [bound(each, rounds) for each in others]
        if figure := terms_figure("Local steps", ylabel, counts, bounds, starts[name]):
            log_axis(figure.axes[0], "x")
            figure.axes[0].axvline(verdict.local_steps, color=GREY, linestyle=":", linewidth=1)
            pictures[name] = caption, figure
    known = verdict.constants
    origin = "" if known.exact else " D is how far the pilot moved, which is less than the way to an optimum."
    text = (
        f"At the recommended settings, with D = {known.distance:.3g} and a first gap of "
        f"{known.gap:.3g}.{origin} {WHERE_DRAWN}"
    )
    if pictures:
        text += " The dotted line is the recommended steps."
    return Section(
        "The bounds", text, pictures, Table("", ["Result", "At", "Kind", "Value"], rows, 3), wide=True
    )
