"""Particles under the flow, against the infinite-width equation solved on a grid."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed import wide
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, new_axes
from widefed.research.flow.common import Findings, Lab, fitted_order, log_axes, order_in_words, plot_means
from widefed.research.flow.settings import Limit
from widefed.wide.arrays import unit

DISTANCES = {"function_distance": "between the functions", "measure_distance": "between the measures"}
TOLERANCE = 1e-4
BINS = 48


def run(settings: Limit, lab: Lab) -> Findings:
    lab.require_room(200 * settings.repeats * max(settings.widths))
    lab.begin(
        f"The grid, and {settings.repeats:,} repeats at each of {len(settings.widths):,} widths",
        1 + len(settings.widths),
        "Solution",
    )
    teacher = wide.Network.random(settings.teacher, 2, scaling="sum", seed=settings.seed, device=lab.device)
    risk = wide.TeacherRisk(teacher)
    grid, coarse = (
        wide.CircleDensities.uniform(cells, lab.device).evolved(risk, settings.time)
        for cells in (settings.cells, settings.cells // 2)
    )
    lab.tick()
    # Both measures as points (a, w)/‖z‖ on the sphere, with the masses ‖z‖².
    cells = unit(
        torch.cat([torch.nn.functional.pad(grid.network.w, (1, 0), value=sign) for sign in (1.0, -1.0)])
    )
    tables = []
    for width in sorted(settings.widths):
        start = wide.Network.random(
            width, 2, repeats=settings.repeats, seed=settings.seed, dtype=torch.float32, device=lab.device
        )
        network = wide.Flow(settings.time, TOLERANCE).step(start, risk).to(torch.float64)
        masses = {
            "first_weights": network.particles.square().sum(-1),
            "second_weights": grid.densities.flatten().clamp(min=0),
        }
        columns = {
            "risk": risk(network),
            "function_distance": (2 * wide.TeacherRisk(grid.network)(network)).sqrt(),
            "measure_distance": wide.bounded_lipschitz(unit(network.particles), cells, **masses),
        }
        tables.append(
            pd.DataFrame(
                {
                    "width": width,
                    "repeat": range(settings.repeats),
                    **{name: each.cpu().numpy() for name, each in columns.items()},
                }
            )
        )
        lab.tick()
    results = pd.concat(tables, ignore_index=True)
    orders = {name: fitted_order(results["width"].tolist(), results[name].tolist()) for name in DISTANCES}
    sentences = [
        f"The distance {DISTANCES[name]} has {order_in_words(*order)}." for name, order in orders.items()
    ]
    sentences.append(
        f"Sampling alone would give −0.5. At infinite width, the risk at time {settings.time:g} is "
        f"{float(risk(grid.network)):.3g}."
    )
    figures = {
        "orders": {name: {"order": order, "margin": margin} for name, (order, margin) in orders.items()}
    }
    # A second-order scheme is a third as far from the truth as from half the cells. Rounding a measure to
    # the cells moves it by a quarter of a cell, on a circle of radius 1/√2.
    own_errors = {
        "function_distance": float((2 * wide.TeacherRisk(grid.network)(coarse.network)).sqrt()) / 3,
        "measure_distance": math.pi / settings.cells / math.sqrt(8),
    }
    cautions = [
        f"The grid's own error {DISTANCES[name]} is about {error:.2g}, over half the distance at the "
        "greatest width, so it flattens that order. Raise cells."
        for name, error in own_errors.items()
        if error > tables[-1][name].mean() / 2
    ]
    return Findings(
        results, sentences, lambda: _sections(results, grid, network[0], teacher), figures, cautions
    )


def _sections(
    results: pd.DataFrame, grid: wide.CircleDensities, widest: wide.Network, teacher: wide.Network
) -> Iterator[Section]:
    figure, axes = new_axes("Width", "Distance to the limit", height=3.7)
    for position, (name, label) in enumerate(DISTANCES.items()):
        plot_means(axes, results, "width", name, color=COLOURS[position], label=label)
    widths = np.sort(results["width"].unique())
    axes.plot(
        widths,
        1.5
        * results["function_distance"][results["width"] == widths[0]].mean()
        * (widths / widths[0]) ** -0.5,
        ":",
        color=GREY,
        label="order −0.5",
    )
    log_axes(axes, widths.tolist())
    figure.legend(loc="outside lower center", ncols=2)
    yield Section(
        "Particles against the grid",
        "Functions are compared by their root mean square difference under Gaussian inputs. Measures are "
        "compared on the sphere, scaled to mass 1, by the bounded-Lipschitz distance. Bars are 95% "
        "intervals of the mean over repeats.",
        {
            "distances": ("Distance by width", figure),
            "densities": (
                f"The grid's densities, and {widest.width:,} particles",
                _densities(grid, widest, teacher),
            ),
        },
    )


def _densities(grid: wide.CircleDensities, network: wide.Network, teacher: wide.Network) -> Figure:
    def degrees(w: torch.Tensor) -> np.ndarray:
        return (torch.atan2(w[:, 1], w[:, 0]).rad2deg() % 360).cpu().numpy()

    figure, axes = new_axes("Angle of w, in degrees", "Density of mass", height=3.7)
    masses = network.particles.square().sum(-1).cpu().numpy() * network.scale * BINS / (2 * math.pi)
    for density, sign, colour, label in zip(
        grid.densities.cpu(), (1, -1), (COLOURS[1], COLOURS[0]), ("a > 0", "a < 0"), strict=True
    ):
        own = (sign * network.a > 0).cpu().numpy()
        axes.hist(
            degrees(network.w)[own], BINS, range=(0, 360), weights=masses[own], color=colour, alpha=0.25
        )
        axes.plot(np.degrees(grid.angles.cpu().numpy()), density, color=colour, label=label)
        for angle in degrees(teacher.w[sign * teacher.a > 0])[:50]:
            axes.axvline(angle, color=colour, linestyle="--", linewidth=0.8)
    axes.set_xticks(range(0, 361, 90))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
