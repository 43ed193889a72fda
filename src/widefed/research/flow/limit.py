"""Particles under the flow, against the infinite-width equation solved on a grid."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.nn import functional as F

from widefed import wide
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, new_axes
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.particle_plots import degrees
from widefed.research.flow.plots import log_log_axes, plot_means, plot_order
from widefed.research.flow.settings import Limit
from widefed.research.flow.statistics import fit_order
from widefed.text import count
from widefed.wide.arrays import unit

DISTANCES = {"function_distance": "between the functions", "measure_distance": "between the measures"}
ODE_TOLERANCE = 1e-4
HISTOGRAM_BINS = 48


def run(settings: Limit, context: FlowContext) -> Findings:
    widths, repeats, device = sorted(settings.widths), settings.repeats, context.device
    context.require_memory(200 * repeats * widths[-1])
    description = f"The grid, and {count(len(widths), 'width')} with {count(repeats, 'repeat')} each"
    context.start_progress(description, 1 + len(widths), "Solution")
    teacher = wide.Network.random(settings.teacher, 2, scaling="sum", seed=settings.seed, device=device)
    risk = wide.TeacherRisk(teacher)
    grid = wide.CircleDensities.uniform(settings.cells, device).evolved(risk, settings.time)
    coarse_grid = wide.CircleDensities.uniform(settings.cells // 2, device).evolved(risk, settings.time)
    context.advance()

    def distance_to_grid(network: wide.Network) -> torch.Tensor:
        return (2 * wide.TeacherRisk(grid.network)(network)).sqrt()

    # Both measures are compared as points (a, w)/‖z‖ on the sphere, with the masses ‖z‖².
    cells = unit(torch.cat([F.pad(grid.network.w, (1, 0), value=sign) for sign in (1.0, -1.0)]))
    cell_masses = grid.densities.flatten().clamp(min=0)
    tables = []
    for width in widths:
        start = wide.Network.random(width, 2, repeats=repeats, seed=settings.seed).to(device, torch.float32)
        network = wide.Flow(settings.time, ODE_TOLERANCE).step(start, risk).to(torch.float64)
        masses = {"first_weights": network.particles.square().sum(-1), "second_weights": cell_masses}
        columns = {
            "risk": risk(network),
            "function_distance": distance_to_grid(network),
            "measure_distance": wide.bounded_lipschitz(unit(network.particles), cells, **masses),
        }
        tables.append(table_by_repeat(columns, width=width))
        context.advance()
    results = pd.concat(tables, ignore_index=True)
    orders = {name: fit_order(results, name) for name in DISTANCES}
    sentences = [
        f"The distance from a network's function to the infinite-width solution has "
        f"{orders['function_distance']}, where sampling alone would give −0.5.",
        f"The distance between the measures has {orders['measure_distance']}. At infinite width, the risk at "
        f"time {settings.time:g} is {significant(float(risk(grid.network)))}.",
    ]
    # A second-order scheme's error is a third of its distance from the solution on half the cells. Rounding a
    # measure to the cells moves it by a quarter of a cell, on a circle of radius 1/√2.
    grid_errors = {
        "function_distance": float(distance_to_grid(coarse_grid.network)) / 3,
        "measure_distance": math.pi / settings.cells / math.sqrt(8),
    }
    cautions = [
        f"The grid's own error {DISTANCES[name]} is about {significant(error, 1)}, over half the distance "
        "at the greatest width, so it flattens that order. Raise cells."
        for name, error in grid_errors.items()
        if error > tables[-1][name].mean() / 2
    ]
    summary = {"orders": {name: order._asdict() for name, order in orders.items()}}
    drawings = {"densities": partial(_density_figure, grid, network[0], teacher)}
    return Findings(results, sentences, summary, cautions, drawings)


def _distance_figure(results: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Width", "Distance to the limit", height=3.7)
    plot_means(
        axes, {label: results.assign(value=results[name]) for name, label in DISTANCES.items()}, "width"
    )
    plot_order(axes, 1.5 * results.groupby("width")["function_distance"].mean(), -0.5)
    log_log_axes(axes, results["width"])
    add_legend(figure)
    return figure


def sections(outcome: Outcome, settings: Limit) -> Iterator[Section]:
    densities = f"The grid's densities, and {max(settings.widths):,} particles", outcome.drawing("densities")
    yield Section(
        "Particles against the grid",
        "Functions are compared by their root mean square difference under Gaussian inputs. Measures are "
        "compared on the sphere, scaled to mass 1, by the bounded-Lipschitz distance. Bars are 95% "
        "intervals of the mean over repeats.",
        {
            "distances": ("Distance by width", partial(_distance_figure, outcome.results)),
            "densities": densities,
        },
        statements=[theorems.FLOW, theorems.POLAR_FORM],
    )


def _density_figure(grid: wide.CircleDensities, network: wide.Network, teacher: wide.Network) -> Figure:
    figure, axes = new_axes("Angle of w, in degrees", "Density of mass", height=3.7)
    angles, bin_width = degrees(network.w), 2 * math.pi / HISTOGRAM_BINS
    masses = network.particles.square().sum(-1).cpu().numpy() * network.scale / bin_width
    signs = (1, COLOURS[1], "a > 0"), (-1, COLOURS[0], "a < 0")
    for density, (sign, colour, label) in zip(grid.densities.cpu(), signs, strict=True):
        own = (sign * network.a > 0).cpu().numpy()
        axes.hist(angles[own], HISTOGRAM_BINS, range=(0, 360), weights=masses[own], color=colour, alpha=0.25)
        axes.plot(np.degrees(grid.angles.cpu().numpy()), density, color=colour, label=label)
        for angle in degrees(teacher.w[sign * teacher.a > 0])[:50]:
            axes.axvline(angle, color=colour, linestyle="--", linewidth=0.8)
    axes.set_xticks(range(0, 361, 90))
    add_legend(figure)
    return figure
