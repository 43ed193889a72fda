"""The flow in polar form, in two dimensions: neurons turn on the sphere, and their masses grow or shrink."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.integrate import cumulative_simpson
from torch import Tensor

from widefed import wide
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.flow import particle_plots, theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.settings import Polar
from widefed.research.flow.teachers import spread_teacher
from widefed.text import count

SNAPSHOTS, ANGLES = 120, 720
ODE_TOLERANCE = 1e-8
# The first snapshot is at this share of the time, and the others follow in equal ratios.
FIRST_SNAPSHOT = 2e-4


def run(settings: Polar, context: FlowContext) -> Findings:
    width, repeats, device = settings.width, settings.repeats, context.device
    context.require_memory(repeats * (8 * SNAPSHOTS * width + 20 * ANGLES * (width + settings.teacher)))
    context.start_progress(f"The flow in both forms, with {count(repeats, 'repeat')}", SNAPSHOTS, "Snapshot")
    teacher = spread_teacher(settings.teacher, settings.seed).to(device)
    risk = wide.TeacherRisk(teacher)
    times = settings.time * np.append(0, np.geomspace(FIRST_SNAPSHOT, 1, SNAPSHOTS))
    cartesian = start = wide.Network.random(width, 2, repeats=repeats, seed=settings.seed, device=device)
    path, gaps = [start], [start.a.new_zeros(repeats)]
    for interval in np.diff(times).tolist():
        cartesian = wide.Flow(interval, ODE_TOLERANCE).step(cartesian, risk)
        path.append(wide.PolarFlow(interval, ODE_TOLERANCE).step(path[-1], risk))
        gaps.append((path[-1].particles - cartesian.particles).norm(dim=-1).amax(-1))
        context.advance()
    masses = torch.stack([each.particles.square().sum(-1).mean(-1) for each in path]).cpu()
    # The divergence term moves mass but keeps its total, which so changes at the rate −4∫J dρ.
    growth = torch.stack([-4 * risk.potential(each).mean(-1) for each in path]).cpu()
    predicted = masses[0] + torch.from_numpy(cumulative_simpson(growth, x=times, axis=0, initial=0))
    potentials = torch.stack([_potential_on_circle(each, risk) for each in path]).cpu()
    columns = {
        "risk": torch.stack([risk(each) for each in path]),
        "gap": torch.stack(gaps),
        "mass": masses,
        "predicted_mass": predicted,
        "least_potential": -potentials.abs().amax(-1),
    }
    tables = [
        table_by_repeat({name: values[at] for name, values in columns.items()}, time=time)
        for at, time in enumerate(times)
    ]
    results = pd.concat(tables, ignore_index=True)
    first, last = tables[0].median(), tables[-1].median()
    moved = float((path[-1].particles - start.particles).norm(dim=-1).mean())
    sentences = [
        "Solved separately, the polar and the ordinary flow put every neuron within "
        f"{significant(results['gap'].max())} of the same place, while the mean neuron moves by "
        f"{significant(moved)}.",
        f"The median total mass goes from {significant(first['mass'])} to {significant(last['mass'])}, and "
        f"the term −4Jρ predicts it to within {significant(float((masses - predicted).abs().max()))}.",
        f"The least potential on the sphere, which is 0 at a global minimum, goes from a median of "
        f"{significant(first['least_potential'])} to {significant(last['least_potential'])}.",
    ]
    particles = torch.stack([each.particles[0] for each in path]).cpu()
    drawings = {
        "directions": partial(_directions_figure, times, particles, teacher),
        "potential": partial(_potential_figure, times, potentials[:, 0]),
    }
    return Findings(results, sentences, drawings=drawings)


def _potential_on_circle(network: wide.Network, risk: wide.Risk) -> Tensor:
    """J at the unit particles with a = ‖w‖, by the angle of w. With a = −‖w‖ it has the other sign."""
    angles = torch.linspace(0, 2 * math.pi, ANGLES).to(network.w)
    particles = torch.stack([torch.ones_like(angles), angles.cos(), angles.sin()], 1) / math.sqrt(2)
    return risk.potential(network, particles.expand(*network.repeats, -1, -1))


def sections(outcome: Outcome, _settings: Polar) -> Iterator[Section]:
    results = outcome.results
    yield Section(
        "Turning and growing",
        "The figures show the first repeat. A mark's area is its neuron's mass λ², and dashed lines are the "
        "teacher's directions. The thesis' equation (3.4.3) has −4J in place of −4Jρ.",
        {
            "directions": ("Directions and masses", outcome.drawing("directions")),
            "mass": ("The total mass", partial(_mass_figure, results[results["repeat"] == 0])),
        },
        statements=[theorems.POLAR_FORM],
    )
    yield Section(
        "Towards a global minimum",
        f"{theorems.BEYOND_THE_THEOREM} The potential is drawn for neurons with a > 0, and is its negative "
        "for the others, so at a global minimum it vanishes.",
        {
            "potential": ("The potential J on the sphere", outcome.drawing("potential")),
            "convergence": ("Each repeat's risk and least potential", partial(_convergence_figure, results)),
        },
        statements=[theorems.GLOBAL_CONVERGENCE],
    )


def _directions_figure(times: np.ndarray, particles: Tensor, teacher: wide.Network) -> Figure:
    figure, axes = new_axes("Time", "Angle of w, in degrees", height=3.7)
    shown = particles[1:].flatten(0, 1)
    masses = shown.square().sum(-1).numpy()
    axes.scatter(
        times[1:].repeat(particles.shape[1]),
        particle_plots.degrees(shown[:, 1:]),
        30 * masses / masses.max(),
        particle_plots.colours(shown[:, 0]),
        linewidths=0,
        rasterized=True,
    )
    for angle, colour in zip(
        particle_plots.degrees(teacher.w), particle_plots.colours(teacher.a), strict=True
    ):
        axes.axhline(angle, color=colour, linestyle="--", linewidth=0.8)
    axes.set(ylim=(0, 360), yticks=range(0, 361, 90))
    axes.grid(visible=False)
    log_axis(axes, "x")
    particle_plots.add_legend(figure, with_circle=False)
    return figure


def _mass_figure(table: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Time", "Mass", height=3.7)
    table = table[table["time"] > 0]
    axes.plot(table["time"], table["predicted_mass"], color=GREY, lw=5, alpha=0.35, label="by the term −4Jρ")
    axes.plot(table["time"], table["mass"], color=COLOURS[0], label="the neurons' mean λ²")
    log_axis(axes, "x")
    add_legend(figure)
    return figure


def _potential_figure(times: np.ndarray, potentials: Tensor) -> Figure:
    figure, axes = new_axes("Angle of w, in degrees", "J", height=3.6)
    for at, colour in zip((0, SNAPSHOTS // 4, SNAPSHOTS // 3, SNAPSHOTS), COLOURS, strict=False):
        axes.plot(
            np.linspace(0, 360, ANGLES), potentials[at], color=colour, label=f"time {significant(times[at])}"
        )
    axes.set_xticks(range(0, 361, 90))
    add_legend(figure)
    return figure


def _convergence_figure(results: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Time", "", height=3.6)
    table = results[results["time"] > 0].pivot(index="time", columns="repeat")
    for label, values, colour in (
        ("−min J", -table["least_potential"], COLOURS[1]),
        ("risk", table["risk"], COLOURS[0]),
    ):
        axes.plot(values.clip(lower=1e-16), color=colour, linewidth=1)[0].set_label(label)
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure
