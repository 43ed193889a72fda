"""The exponents of FedAvg's convergence rates, measured on generated problems.

Each error is taken at the best learning rate of a grid. A theorem's own learning rate falls with T, and that
alone would give its exponent, even on a problem without noise or drift.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from widefed.data.problems import Reals
from widefed.report.digits import with_margin
from widefed.report.intervals import CONFIDENCE
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, new_axes
from widefed.report.theorems import NONCONVEX, PARTICIPATION, SAMPLED, TUNED
from widefed.research.flow.plots import log_log_axes
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import CURVES, Job, packaged_settings
from widefed.research.reproduce.rate_curves import train_curves
from widefed.research.reproduce.rate_fits import PowerLaw, at_best_lr, fit_power_law, rounds_to, running_means
from widefed.research.reproduce.verdicts import (
    NOT_JUDGED,
    OWN_CHECK,
    PUBLISHED_CLAIM,
    Claim,
    Findings,
    claims_table,
)

JOBS = ("noise-rounds", "noise-clients", "noise-steps", "heterogeneity", "heterogeneity-control", "sampled")
NOISE, HETEROGENEITY, SPEED_UP, SAMPLING = "noise", "heterogeneity", "speed-up", "sampling"
# An exponent is met if its whole interval is this close. That tells −1/2, −2/3 and −1 apart.
TOLERANCE = 0.1
TARGET_GAP = 0.025
QUICK_REPEATS, QUICK_ROUNDS = 2, 16
AXES = {"rounds": "Rounds T", "clients": "Clients m", "local_steps": "Local steps τ"}
QUANTITIES = {"gap": "mean gap", "gradient": "mean ‖∇F‖²"}


@dataclass(frozen=True)
class Rate:
    """That a job's error, or its rounds to `TARGET_GAP`, goes as the setting `x` to the power `exponent`."""

    topic: str
    job: str
    quantity: str
    x: str
    exponent: Fraction
    label: str
    kind: str = PUBLISHED_CLAIM

    @property
    def claim(self) -> Claim:
        name = f"{self.label[0].upper()}{self.label[1:]}: the exponent of {AXES[self.x].split()[-1]}"
        return Claim(self.topic, name, _fraction(self.exponent), kind=self.kind)


RATES = (
    *(
        Rate(NOISE, f"noise-{name}", quantity, x, Fraction(-1, 2), label)
        for name, x in (("rounds", "rounds"), ("clients", "clients"), ("steps", "local_steps"))
        for quantity, label in QUANTITIES.items()
    ),
    Rate(HETEROGENEITY, "heterogeneity", "gap", "rounds", Fraction(-2, 3), "gap with unequal Hessians"),
    Rate(
        HETEROGENEITY,
        "heterogeneity-control",
        "gap",
        "rounds",
        Fraction(-1),
        "gap with equal Hessians",
        OWN_CHECK,
    ),
    Rate(SPEED_UP, "noise-clients", "gap", "clients", Fraction(-1), f"rounds to a gap of {TARGET_GAP}"),
    Rate(
        SAMPLING, "sampled", "gradient", "local_steps", Fraction(0), "‖∇F‖² with sampled cohorts", OWN_CHECK
    ),
)


def jobs(quick: bool) -> Iterator[Job]:
    for name in JOBS:
        sweep = packaged_settings(f"rates-{name}")
        if quick:
            repeat = _repeated(sweep)
            sweep["vary"][repeat] = sweep["vary"][repeat][:QUICK_REPEATS]
            sweep["rounds"] = QUICK_ROUNDS
        yield Job(name, sweep, curves=train_curves)


def _repeated(sweep: dict[str, Any]) -> str:
    """The setting in which repeats differ. Runs without noise are repeated on other problems."""
    return "seed" if "seed" in sweep["vary"] else "data"


def measure_rate(rate: Rate, sweep: dict[str, Any], curves: pd.DataFrame) -> PowerLaw:
    if rate.x == "rounds":  # At a constant learning rate, a shorter run is the start of a longer one.
        x = [sweep["rounds"] // share for share in (8, 4, 2, 1)]
        means = running_means(curves, rate.quantity, [_repeated(sweep), "lr"])
        return fit_power_law(x, means, lambda mean: [at_best_lr(mean[:, each - 1]) for each in x])

    def measure(mean: Reals) -> list[float]:
        if rate.topic == SPEED_UP:
            return [rounds_to(each.min(0), TARGET_GAP) for each in mean]
        return [at_best_lr(each[:, -1]) for each in mean]

    means = running_means(curves, rate.quantity, [_repeated(sweep), rate.x, "lr"])
    return fit_power_law(sorted(sweep["vary"][rate.x]), means, measure)


def judge(rate: Rate, law: PowerLaw | None) -> Claim:
    if law is None:
        return rate.claim
    ours, distance = with_margin(law.exponent, law.margin), abs(law.exponent - rate.exponent)
    met = distance + law.margin <= TOLERANCE
    if distance <= law.margin:
        claim = rate.claim.judged(ours, met)
        return claim if met else replace(claim, verdict=NOT_JUDGED, note="consistent, but too uncertain")
    if math.isnan(distance):
        return rate.claim.judged("never got there", False)
    return rate.claim.judged(
        ours, met, f"{'faster' if law.exponent < rate.exponent else 'slower'} by {distance:.2f}"
    )


def findings(folder: ReproductionFolder) -> Findings:
    sweeps, curves = (
        {job.name: job.settings for job in folder.jobs},
        cache(partial(folder.read_table, name=CURVES)),
    )
    laws = {
        rate: measure_rate(rate, sweeps[rate.job], curves(rate.job))
        for rate in RATES
        if rate.job in folder.done
    }
    claims = [judge(rate, laws.get(rate)) for rate in RATES]
    claims = [claim.not_judged() if folder.record.quick else claim for claim in claims]
    exponents = pd.DataFrame(
        [
            (r.topic, r.job, r.quantity, r.x, float(r.exponent), law.exponent, law.margin)
            for r, law in laws.items()
        ],
        columns=["topic", "job", "quantity", "x", "theory", "exponent", "margin"],
    )
    finding = "" if folder.record.quick or len(laws) < len(RATES) else _finding(laws)
    return Findings(claims, lambda: _sections(claims, laws), {"exponents.csv": exponents}, finding)


def _fraction(exponent: Fraction) -> str:
    return str(exponent).replace("-", "−")


def _finding(laws: dict[Rate, PowerLaw]) -> str:
    def exponent(topic: str) -> str:
        rate = next(rate for rate in laws if rate.topic == topic)
        return f"{with_margin(laws[rate].exponent, laws[rate].margin)} (theory: {_fraction(rate.exponent)})"

    return (
        f"FedAvg's error falls with the rounds to the power {exponent(NOISE)} under noise and "
        f"{exponent(HETEROGENEITY)} under heterogeneity, and the rounds needed fall with the clients to the "
        f"power {exponent(SPEED_UP)}."
    )


def _sections(claims: list[Claim], laws: dict[Rate, PowerLaw]) -> Iterator[Section]:
    def section(topic: str, heading: str, text: list[str], ylabel: str, **captions: str) -> Section:
        figures = {}
        for x, caption in captions.items():
            shown = {rate: law for rate, law in laws.items() if (rate.topic, rate.x) == (topic, x)}
            figures[f"{topic}-{x.replace('_', '-')}"] = caption, partial(_figure, x, ylabel, shown)
        table = claims_table(claims, topic)
        return Section(heading, text, figures, table if table.rows else None, wide=True)

    noise = [
        "Every error is the theorems' own mean over a run, averaged over repeats, at the best learning "
        "rate of a grid. A theorem's own learning rate would build its exponent in. Intervals are at "
        f"{CONFIDENCE:.0%}, and an exponent is met if its whole interval is within {TOLERANCE} of the "
        "theorem's. A dotted line has the theorem's slope.",
        "Here all m clients take part, and have the same logistic loss, so only minibatch noise limits the "
        "learning rate. The thesis bounds the gap, and writes K for m. The lecture bounds ‖∇F‖². The problem "
        "is strongly convex, so the last model's error can fall faster than these means.",
    ]
    captions = {"rounds": "By rounds", "clients": "By clients", "local_steps": "By local steps"}
    yield replace(
        section(NOISE, "Noise: 1/√(mτT)", noise, "Error", **captions), statements=[TUNED, NONCONVEX]
    )
    heterogeneity = [
        "Two clients have quadratic losses and exact gradients, which differ by ζ = 5 at the optimum. With "
        "unequal Hessians, drift leaves a gap of order (ητζ)², which the learning rate must balance against "
        "the start's D²/(ητT). Their gradients differ by about ζ along the run, while the theorem assumes "
        "that everywhere. The power −2/3 is the limit for large T. Terms of lower order make a fit at "
        "these T a little slower, and the interval does not cover them.",
        "With equal Hessians and the same ζ, the clients' drifts cancel in the mean. The bound still holds, "
        "but the gap should fall as 1/T.",
    ]
    yield section(
        HETEROGENEITY, "Heterogeneity: the power −2/3", heterogeneity, "Mean gap", rounds="By rounds"
    )
    speed_up = [
        "If the error is of order 1/√(mτT), then m times the clients need 1/m of the rounds. These are the "
        "same runs as above. The speed-up must end once another term leads, at the latest when one round "
        "is enough."
    ]
    yield section(SPEED_UP, "Linear speed-up", speed_up, "Rounds needed", clients="By clients")
    sampling = [
        "Each round draws 4 of 16 clients whose gradients differ by ζ = κ = 2. The lecture's leading term "
        "leaves out the noise of that draw. With it, the error at the best learning rate is of "
        "order κ√(s/T), and local steps should gain almost nothing. The fitted exponent is among our own "
        "checks below."
    ]
    sampled = section(SAMPLING, "Sampled cohorts", sampling, "Mean ‖∇F‖²", local_steps="By local steps")
    yield replace(sampled, statements=[PARTICIPATION, SAMPLED])


def _figure(x: str, ylabel: str, laws: dict[Rate, PowerLaw]) -> Figure | None:
    if not (laws := {rate: law for rate, law in laws.items() if np.isfinite(law.y).all()}):
        return None
    figure, axes = new_axes(AXES[x], ylabel, height=3.6)
    for (rate, law), colour in zip(laws.items(), COLOURS, strict=False):
        errors = law.y * np.abs(np.expm1([-law.log_margins, law.log_margins]))
        label = f"{rate.label}: {with_margin(law.exponent, law.margin)} (theory: {_fraction(rate.exponent)})"
        axes.errorbar(law.x, law.y, errors, fmt="o", ms=4, capsize=2, color=colour, label=label)
        power = law.x ** float(rate.exponent)
        axes.plot(law.x, power * np.exp(np.log(law.y / power).mean()), ":", color=colour)
    low, high = axes.get_ylim()
    if high < 3 * low:  # A flat line should look flat.
        axes.set_ylim(low / 2, high * 2)
    log_log_axes(axes, [int(each) for law in laws.values() for each in law.x])
    add_legend(figure)
    return figure
