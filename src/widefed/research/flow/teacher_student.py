"""How often a student learns a teacher, against its width."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import stats
from torch import Tensor

from widefed import wide
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.flow.common import CONFIDENCE, SUCCESS, Findings, Lab, differ_by_chance, share_interval
from widefed.research.flow.settings import TeacherStudent

# Bach and Chizat 2021: successes in 30 runs, by width, for 10 teacher neurons in 100 dimensions.
PUBLISHED = dict(enumerate([0] * 9 + [5, 11, 9, 21, 22, 16, 25, 26, 27, 28, 28, 28, 30, 29, 30, 30], 1))
PUBLISHED_RUNS = 30
USUAL_LR = 0.2


def sign_counting(teacher: int, width: int) -> float:
    """P(k ≤ Binomial(m + k, ½) ≤ m): that a student has as many neurons of each sign as its teacher."""
    count = stats.binom(width + teacher, 0.5)
    return max(0.0, float(count.cdf(width) - count.cdf(teacher - 1)))


def rate_of(settings: TeacherStudent) -> float:
    """The curvature at the teacher grows with its neurons, and faster where they crowd few dimensions."""
    crowding = max(1, settings.teacher / 10, (settings.teacher / settings.dim) ** 0.5 * 2)
    return settings.lr or float(f"{USUAL_LR / crowding:.2g}")


def train(
    student: wide.Network,
    teacher: wide.Network,
    settings: TeacherStudent,
    steps: range,
    on_step: Callable[[], None] | None = None,
) -> wide.Network:
    """In float32."""
    basis = None
    if settings.gradient == "exact" and student.width + teacher.width < settings.dim:
        # Exact gradients never leave the span of the neurons, so descent can work in its coordinates.
        basis = torch.linalg.qr(torch.cat([student.w, teacher.w], -2).mT).Q
        student, teacher = (replace(each, w=each.w @ basis) for each in (student, teacher))
    student, teacher = student.to(torch.float32), teacher.to(torch.float32)
    sampled = wide.SampledRisk(teacher, batch_size=settings.batch_size, seed=settings.seed)
    risk = wide.TeacherRisk(teacher) if settings.gradient == "exact" else sampled
    descent = wide.Descent(rate_of(settings), settings.output_lr)
    history = wide.simulate(
        student,
        risk,
        descent,
        len(steps),
        record={},
        first_step=steps.start,
        on_step=on_step,
    )
    trained = history.network.to(torch.float64)
    return trained if basis is None else replace(trained, w=trained.w @ basis.mT)


def run(settings: TeacherStudent, lab: Lab) -> Findings:
    widest = max(settings.widths) + settings.teacher
    lab.require_room(12 * settings.repeats * widest * max(settings.dim, settings.batch_size))
    lab.begin(
        f"{settings.repeats:,} repeats at each of {len(settings.widths):,} widths",
        len(settings.widths) * settings.steps,
    )
    results = pd.concat([_at_width(width, settings, lab) for width in settings.widths], ignore_index=True)
    table = _by_width(results, settings)
    successes = results["risk"] <= SUCCESS
    failed, unfinished = results[~successes], int(results["unfinished"].sum())
    diverged = int(results["risk"].isna().sum())
    # Counts of runs that have not ended say nothing of where runs end.
    settled = unfinished + diverged <= len(results) / 10
    sentences = [
        f"{successes.sum():,} of {len(results):,} runs reached a risk of {SUCCESS:g}, at the rate "
        f"{rate_of(settings):g}. {(successes & results['enough_signs']).sum():,} of those, and "
        f"{failed['enough_signs'].sum():,} of the {len(failed):,} that did not, started with at least as "
        "many neurons of each sign as their teacher."
    ]
    compared = table.dropna(subset="published")
    if len(compared) and settled:
        inside = (compared["published"] / PUBLISHED_RUNS).between(compared["low"], compared["high"])
        sentences.append(
            f"Bach and Chizat's success rate lies within our {CONFIDENCE:.0%} interval at {inside.sum()} of "
            f"{len(compared)} widths. Allowing for the noise in their {PUBLISHED_RUNS} runs too, the counts "
            f"agree at {compared['agrees'].sum()}."
        )
    if settings.escape:
        freed = (failed["risk_after_escape"] <= SUCCESS).sum()
        sentences.append(
            f"With up to {settings.escape} of the certificate's neurons, {freed:,} of the {len(failed):,} "
            "failures then succeeded."
        )
    elif settled and (offers := int(failed["can_descend"].sum())):
        sentences.append(
            f"For {offers:,} failures the certificate finds a neuron that would lower the risk. Set escape "
            "to add it."
        )
    cautions = [
        f"Runs that {fate}, which count as failures: {count:,}. {remedy}."
        for fate, count, remedy in (
            ("diverged", diverged, "Lower lr"),
            ("were still improving fast at the last step", unfinished, "Raise steps"),
        )
        if count
    ]
    figures = {"lr": rate_of(settings), "by_width": table.to_dict("records")}
    return Findings(results, sentences, lambda: _sections(results, table), figures, cautions)


def _at_width(width: int, settings: TeacherStudent, lab: Lab) -> pd.DataFrame:
    common: dict[str, Any] = {"repeats": settings.repeats, "device": lab.device}
    # Each width has teachers of its own, so that the widths' counts are independent.
    teacher = wide.Network.random(
        settings.teacher, settings.dim, scaling="sum", seed=(settings.seed << 20) + width, **common
    )
    start = wide.Network.random(width, settings.dim, seed=settings.seed, **common)
    enough = torch.stack(
        [(sign * start.a > 0).sum(-1) >= (sign * teacher.a > 0).sum(-1) for sign in (1, -1)]
    ).all(0)
    most = settings.steps * 9 // 10
    earlier = train(start, teacher, settings, range(most), lab.tick)
    student = train(earlier, teacher, settings, range(most, settings.steps), lab.tick)
    exact = wide.TeacherRisk(teacher)
    risks = _finite(exact(student))
    # A run is unfinished if its last tenth of the steps still took a hundredth off its risk.
    unfinished = (risks > SUCCESS) & (risks < 0.99 * exact(earlier))
    columns = {
        "risk": risks,
        "unfinished": unfinished,
        "enough_signs": enough,
        "can_descend": torch.zeros_like(enough),
    }
    after, stuck = risks.clone(), (risks > SUCCESS).nonzero()[:, 0]
    student = student[stuck]
    for added in range(max(1, settings.escape)):
        if not len(stuck):
            break
        certificate = wide.certify(student, wide.TeacherRisk(teacher[stuck]))
        columns["can_descend"][stuck] |= certificate.can_descend
        if settings.escape:
            steps = range((added + 1) * settings.steps, (added + 2) * settings.steps)
            student = train(certificate.escape(), teacher[stuck], settings, steps)
            after[stuck] = _finite(wide.TeacherRisk(teacher[stuck])(student))
            student, stuck = student[after[stuck] > SUCCESS], stuck[after[stuck] > SUCCESS]
    columns |= {"risk_after_escape": after} if settings.escape else {}
    return pd.DataFrame(
        {
            "width": width,
            "repeat": range(settings.repeats),
            **{name: each.cpu().numpy() for name, each in columns.items()},
        }
    )


def _finite(risks: Tensor) -> Tensor:
    return risks.where(risks.isfinite(), torch.nan)


def _by_width(results: pd.DataFrame, settings: TeacherStudent) -> pd.DataFrame:
    rows = []
    for width in sorted(settings.widths):
        count = int((results.loc[results["width"] == width, "risk"] <= SUCCESS).sum())
        published = PUBLISHED.get(width) if (settings.dim, settings.teacher) == (100, 10) else None
        low, high = share_interval(count, settings.repeats)
        rows.append(
            {"width": width, "successes": count, "share": count / settings.repeats, "low": low, "high": high}
            | {
                "sign_counting": sign_counting(settings.teacher, width),
                "published": np.nan if published is None else published,
            }
            | {
                "agrees": published is not None
                and differ_by_chance(count, settings.repeats, published, PUBLISHED_RUNS)
            }
        )
    return pd.DataFrame(rows)


def _sections(results: pd.DataFrame, table: pd.DataFrame) -> Iterator[Section]:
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
        "A neuron that starts with |a| = ‖w‖ keeps its sign under the flow, so a student needs as many of "
        "each sign as its teacher has. Sign counting is the chance of that.",
        {
            "success": ("Share of runs that succeed", _success_figure(table)),
            "risk": ("Final risk of each run", _risk_figure(results)),
        },
        Table(
            "", ["Width", "Successes", f"{CONFIDENCE:.0%} interval", "Sign counting", "Published"], rows, 0
        ),
        wide=True,
    )


def _success_figure(table: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Width", "Successes", height=3.6)
    spans = [table["share"] - table["low"], table["high"] - table["share"]]
    axes.errorbar(
        table["width"],
        table["share"],
        spans,
        color=COLOURS[0],
        marker="o",
        markersize=4,
        linestyle="",
        elinewidth=0.9,
        label=f"ours, with {CONFIDENCE:.0%} interval",
    )
    axes.plot(
        table["width"], table["sign_counting"], color=GREY, linestyle="--", marker="_", label="sign counting"
    )
    if table["published"].notna().any():
        axes.plot(
            table["width"], table["published"] / PUBLISHED_RUNS, "x", color=COLOURS[1], label="published"
        )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=3, columnspacing=1)
    return figure


def _risk_figure(results: pd.DataFrame) -> Figure | None:
    risks = results["risk"].clip(1e-12, 1e12)
    if risks.isna().all():
        return None
    figure, axes = new_axes("Width", "Risk (at least 1e-12)", height=3.6)
    axes.plot(results["width"], risks, ".", color=COLOURS[0], alpha=0.3, label="a run")
    axes.plot(risks.groupby(results["width"]).median(), color=COLOURS[1], label="median")
    axes.axhline(SUCCESS, color=GREY, linestyle=":", label="success")
    log_axis(axes, "y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=3)
    return figure
