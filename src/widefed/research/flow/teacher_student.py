"""How often a student learns a teacher, against its width."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats

from widefed import wide
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.report.table import Table
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.plots import integer_x_axis, plot_shares
from widefed.research.flow.settings import TeacherStudent
from widefed.research.flow.statistics import CONFIDENCE, SUCCESS_RISK, counts_agree, share_with_interval
from widefed.text import count

# Bach and Chizat 2021: successes in 30 runs, by width, for 10 teacher neurons in 100 dimensions.
PUBLISHED = dict(enumerate([0] * 9 + [5, 11, 9, 21, 22, 16, 25, 26, 27, 28, 28, 28, 30, 29, 30, 30], 1))
PUBLISHED_RUNS = 30
DEFAULT_LR = 0.2


def sign_counting(teacher: int, width: int) -> float:
    """P(k ≤ Binomial(m + k, ½) ≤ m): the chance that a student has enough neurons of each sign."""
    binomial = stats.binom(width + teacher, 0.5)
    return max(0.0, float(binomial.cdf(width) - binomial.cdf(teacher - 1)))


def learning_rate(settings: TeacherStudent) -> float:
    """The curvature at the teacher grows with its width, and faster if it has few input dimensions."""
    curvature = max(1, settings.teacher / 10, (settings.teacher / settings.dim) ** 0.5 * 2)
    return settings.lr or float(f"{DEFAULT_LR / curvature:.2g}")


def train(
    student: wide.Network,
    teacher: wide.Network,
    settings: TeacherStudent,
    steps: range,
    on_step: Callable[[], None] | None = None,
) -> wide.Network:
    """Train in float32, and return the student in float64."""
    basis = None
    if settings.gradient == "exact" and student.width + teacher.width < settings.dim:
        # Exact gradients never leave the span of the neurons, so descent can work in its coordinates.
        basis = torch.linalg.qr(torch.cat([student.w, teacher.w], -2).mT).Q
        student, teacher = (replace(each, w=each.w @ basis) for each in (student, teacher))
    student, teacher = student.to(torch.float32), teacher.to(torch.float32)
    sampled = wide.SampledRisk(teacher, batch_size=settings.batch_size, seed=settings.seed)
    risk = wide.TeacherRisk(teacher) if settings.gradient == "exact" else sampled
    descent = wide.Descent(learning_rate(settings), settings.output_lr)
    history = wide.simulate(
        student, risk, descent, len(steps), record={}, first_step=steps.start, on_step=on_step
    )
    trained = history.network.to(torch.float64)
    return trained if basis is None else replace(trained, w=trained.w @ basis.mT)


def run(settings: TeacherStudent, context: FlowContext) -> Findings:
    widths, repeats = settings.widths, settings.repeats
    neurons = max(widths) + settings.teacher
    context.require_memory(12 * repeats * neurons * max(settings.dim, settings.batch_size))
    context.start_progress(
        f"{count(len(widths), 'width')}, with {count(repeats, 'repeat')} each", len(widths) * settings.steps
    )
    results = pd.concat([_train_width(width, settings, context) for width in widths], ignore_index=True)
    table = pd.DataFrame([_success_rate(results, width, settings) for width in sorted(widths)])
    succeeded = results["risk"] <= SUCCESS_RISK
    failed = results[~succeeded]
    cautions = []
    if diverged := results["risk"].isna().sum():
        cautions.append(f"Runs that diverged, which count as failures: {diverged:,}. Lower lr.")
    if unfinished := results["unfinished"].sum():
        cautions.append(
            "Runs that were still improving fast at the last step, which count as failures: "
            f"{unfinished:,}. Raise steps."
        )
    # Runs that have not converged say nothing about where runs end.
    converged = unfinished + diverged <= len(results) / 10
    sentences = [
        f"{succeeded.sum():,} of {len(results):,} runs reach a risk of {SUCCESS_RISK:g}, and the neurons' "
        f"first signs alone predict the outcome of {(succeeded == results['enough_signs']).sum():,}.",
        f"{(succeeded & results['enough_signs']).sum():,} of the successes, and "
        f"{failed['enough_signs'].sum():,} of the {len(failed):,} failures, started with at least as many "
        f"neurons of each sign as their teacher. The learning rate was {learning_rate(settings):g}.",
    ]
    compared = table.dropna(subset="published")
    if len(compared) and converged:
        inside = (compared["published"] / PUBLISHED_RUNS).between(compared["low"], compared["high"])
        sentences.append(
            f"Bach and Chizat's success rate lies within our {CONFIDENCE:.0%} interval at {inside.sum()} of "
            f"{len(compared)} widths. Allowing for the noise in their {PUBLISHED_RUNS} runs too, the counts "
            f"agree at {compared['agrees'].sum()}."
        )
    if settings.escape:
        escaped = (failed["risk_after_escape"] <= SUCCESS_RISK).sum()
        sentences.append(
            f"With up to {settings.escape} of the certificate's neurons, {escaped:,} of the {len(failed):,} "
            "failures then succeeded."
        )
    elif converged and (can_descend := int(failed["can_descend"].sum())):
        sentences.append(
            f"For {count(can_descend, 'failure')} the certificate finds a neuron that would lower the risk. "
            "Set escape to add it."
        )
    summary = {"lr": learning_rate(settings), "by_width": table.to_dict("records")}
    return Findings(results, sentences, summary, cautions)


def _train_width(width: int, settings: TeacherStudent, context: FlowContext) -> pd.DataFrame:
    batch: dict[str, Any] = {"repeats": settings.repeats, "device": context.device}
    # Each width has teachers of its own, so that the widths' counts are independent.
    teacher_seed = (settings.seed << 20) + width
    teacher = wide.Network.random(settings.teacher, settings.dim, scaling="sum", seed=teacher_seed, **batch)
    start = wide.Network.random(width, settings.dim, seed=settings.seed, **batch)
    positive, negative = ((sign * start.a > 0).sum(-1) >= (sign * teacher.a > 0).sum(-1) for sign in (1, -1))
    last_tenth = range(settings.steps * 9 // 10, settings.steps)
    earlier = train(start, teacher, settings, range(last_tenth.start), context.advance)
    student = train(earlier, teacher, settings, last_tenth, context.advance)
    risks = _risk_or_nan(student, teacher)
    columns = {
        "risk": risks,
        # A run is unfinished if the last tenth of its steps still lowered its risk by 1%.
        "unfinished": (risks > SUCCESS_RISK) & (risks < 0.99 * wide.TeacherRisk(teacher)(earlier)),
        "enough_signs": positive & negative,
        "can_descend": torch.zeros_like(positive),
    }
    if settings.escape:
        columns["risk_after_escape"] = risks.clone()
    stuck = (risks > SUCCESS_RISK).nonzero()[:, 0]
    student = student[stuck]
    for added in range(max(1, settings.escape)):
        if not len(stuck):
            break
        certificate = wide.certify(student, wide.TeacherRisk(teacher[stuck]))
        columns["can_descend"][stuck] |= certificate.can_descend
        if settings.escape:
            steps = range((added + 1) * settings.steps, (added + 2) * settings.steps)
            student = train(certificate.escape(), teacher[stuck], settings, steps)
            columns["risk_after_escape"][stuck] = after = _risk_or_nan(student, teacher[stuck])
            student, stuck = student[after > SUCCESS_RISK], stuck[after > SUCCESS_RISK]
    return table_by_repeat(columns, width=width)


def _risk_or_nan(student: wide.Network, teacher: wide.Network) -> torch.Tensor:
    risks = wide.TeacherRisk(teacher)(student)
    return risks.where(risks.isfinite(), torch.nan)


def _success_rate(results: pd.DataFrame, width: int, settings: TeacherStudent) -> dict[str, Any]:
    successes = int((results.loc[results["width"] == width, "risk"] <= SUCCESS_RISK).sum())
    is_published = (settings.dim, settings.teacher) == (100, 10) and width in PUBLISHED
    return {
        "width": width,
        "successes": successes,
        **share_with_interval(successes, settings.repeats),
        "sign_counting": sign_counting(settings.teacher, width),
        "published": PUBLISHED[width] if is_published else np.nan,
        "agrees": is_published
        and counts_agree(successes, settings.repeats, PUBLISHED[width], PUBLISHED_RUNS),
    }


def sections(outcome: Outcome, _settings: TeacherStudent) -> Iterator[Section]:
    table = pd.DataFrame(outcome.summary["by_width"])
    header = ["Width", "Successes", f"{CONFIDENCE:.0%} interval", "Sign counting", "Published"]
    rows = [
        [
            row["width"],
            row["successes"],
            f"{row['low']:.0%} to {row['high']:.0%}",
            f"{row['sign_counting']:.0%}",
            "–" if np.isnan(row["published"]) else f"{row['published']:.0f} of {PUBLISHED_RUNS}",
        ]
        for row in table.to_dict("records")
    ]
    yield Section(
        "Success by width",
        theorems.BEYOND_THE_THEOREM,
        {
            "success": ("Share of runs that succeed", partial(_success_figure, table)),
            "risk": ("Final risk of each run", partial(_risk_figure, outcome.results)),
        },
        Table("", header, rows, 0),
        wide=True,
        statements=[theorems.GLOBAL_CONVERGENCE, theorems.SIGN_COUNTING],
    )


def _success_figure(table: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Width", "Successes", height=3.6)
    axes.plot(table["width"], table["sign_counting"], "_--", color=GREY, label="sign counting")
    plot_shares(axes, table["width"], table, table["published"] / PUBLISHED_RUNS)
    integer_x_axis(axes)
    add_legend(figure)
    return figure


def _risk_figure(results: pd.DataFrame) -> Figure | None:
    risks = results["risk"].clip(1e-12, 1e12)
    if risks.isna().all():
        return None
    figure, axes = new_axes("Width", "Risk (at least 1e-12)", height=3.6)
    axes.plot(results["width"], risks, ".", color=COLOURS[0], alpha=0.3, label="a run")
    axes.plot(risks.groupby(results["width"]).median(), color=COLOURS[1], label="median")
    axes.axhline(SUCCESS_RISK, color=GREY, linestyle=":", label="success")
    log_axis(axes, "y")
    integer_x_axis(axes)
    add_legend(figure)
    return figure
