"""The lecture's two clients, with losses F₁ = (x − 1)² and F₂ = 2(x − 5)²."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
from matplotlib.figure import Figure
from torch import nn

from widefed import theory
from widefed.io import folder as files
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.statements import Statement
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.verdicts import OWN_CHECK, Claim, claims_table
from widefed.studies.folder import run_folder
from widefed.studies.sweep.folder import read_sweep

JOB, TOPIC = "two-clients", "two clients"
OPTIMUM, MEAN_OF_MINIMA = 11 / 3, 3.0
# The lecture's two values are limits, which 200 rounds and 100 local steps only approach.
LIMIT_TOLERANCE, FORMULA_TOLERANCE = 1e-4, 1e-9
FIXED_POINT = Statement(
    "Where FedAvg ends",
    r"""On losses $F_k(x) = h_k\,(x - c_k)^2/2$ of equal weight, FedAvg with $\tau$ steps at the rate $\eta$
    has the fixed point
    $$x = \frac{\Sigma_k\, q_k c_k}{\Sigma_k\, q_k}, \qquad q_k = 1 - (1 - \eta h_k)^\tau.$$""",
)


def one_weight() -> nn.Module:
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def closed_form(local_steps: int, lr: float) -> float:
    hessians, centres = np.array([[[2.0]], [[4.0]]]), np.array([[1.0], [5.0]])
    return float(theory.fixed_point(hessians, centres, np.full(2, 0.5), lr=lr, local_steps=local_steps)[0])


def read_fixed_points(folder: ReproductionFolder) -> pd.DataFrame:
    """Each run's final weight, from its saved model."""
    local_steps = read_sweep(folder.job_folder(JOB)).vary["local_steps"]
    paths = [run_folder(Path(), position) / files.MODEL for position in range(len(local_steps))]
    weights = [folder.read_file(JOB, path, safetensors.torch.load)["weight"].item() for path in paths]
    return pd.DataFrame({"local_steps": local_steps, "x": weights})


def claims(fixed_points: pd.DataFrame | None, local_steps: list[int], lr: float) -> list[Claim]:
    def judge(claim: Claim, steps: int, expected: float, tolerance: float) -> Claim:
        if fixed_points is None:
            return claim
        x = fixed_points.set_index("local_steps")["x"][steps]
        return claim.judged(f"{x:.6f}", abs(x - expected) <= tolerance)

    one_step = Claim(TOPIC, "One local step ends at the optimum", "11/3")
    many_steps = Claim(TOPIC, "Many end at the mean of the clients' minima", "3")
    judged = [
        judge(one_step, 1, OPTIMUM, LIMIT_TOLERANCE),
        judge(many_steps, max(local_steps), MEAN_OF_MINIMA, LIMIT_TOLERANCE),
    ]
    for steps in local_steps:
        x = closed_form(steps, lr)
        check = Claim(TOPIC, f"The fixed point for τ = {steps}", f"{x:.6f}, by formula", kind=OWN_CHECK)
        judged.append(judge(check, steps, x, FORMULA_TOLERANCE))
    return judged


def section(judged: list[Claim], fixed_points: pd.DataFrame | None, lr: float) -> Section:
    figure = partial(_fixed_points_figure, fixed_points, lr)
    return Section(
        "Two clients",
        "The clients' losses are (x − 1)² and 2(x − 5)², and each takes τ steps a round at learning rate "
        f"{lr:g}. The lecture gives the two limits. The formula between them is our own.",
        {"fixed_points": ("Where FedAvg ends", figure), "losses": ("The losses", _losses_figure)},
        claims_table(judged, TOPIC),
        wide=True,
        statements=[FIXED_POINT],
    )


def _losses_figure() -> Figure:
    figure, axes = new_axes("x", "Loss")
    x = np.linspace(0, 6, 200)
    first, second = (x - 1) ** 2, 2 * (x - 5) ** 2
    axes.plot(x, first, color=COLOURS[2], linestyle="--", label="first client")
    axes.plot(x, second, color=COLOURS[3], linestyle="--", label="second client")
    axes.plot(x, (first + second) / 2, color=COLOURS[0], label="their mean")
    axes.axvline(OPTIMUM, color=GREY, linestyle=":", linewidth=1, label="optimum")
    axes.set_ylim(0, 25)
    add_legend(figure)
    return figure


def _fixed_points_figure(fixed_points: pd.DataFrame | None, lr: float) -> Figure:
    figure, axes = new_axes("Local steps τ", "x")
    steps = range(1, 101)
    axes.plot(steps, [closed_form(each, lr) for each in steps], color=GREY, label="formula")
    if fixed_points is not None:
        axes.plot(fixed_points["local_steps"], fixed_points["x"], "o", color=COLOURS[0], label="reached")
    axes.axhline(OPTIMUM, color=GREY, linestyle=":", linewidth=1, label="optimum")
    log_axis(axes, "x")
    add_legend(figure)
    return figure
