"""The same neurons trained under mean-field and under lazy scaling, on two classes in the plane."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from widefed import wide
from widefed.randomness import Purpose, stream
from widefed.report.digits import with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, new_axes
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.plots import log_log_axes, plot_means
from widefed.research.flow.settings import Lazy
from widefed.research.flow.statistics import fit_order, mean_with_margin
from widefed.text import count
from widefed.wide.network import Scaling

SCALINGS: tuple[Scaling, ...] = ("mean-field", "lazy")
TEST_EXAMPLES, KERNEL_EXAMPLES = 2000, 100
BOUNDARY_PIXELS = 160


def _checkerboard(examples: int, rng: np.random.Generator, device: torch.device) -> list[Tensor]:
    """The inputs and labels of nine round clusters on a 3×3 board, whose classes alternate."""
    squares = np.stack(np.divmod(np.arange(examples) % 9, 3), 1)
    points = squares - 1 + 0.13 * rng.standard_normal((examples, 2))
    return [torch.from_numpy(each).float().to(device) for each in (points, 1.0 - 2 * (squares.sum(1) % 2))]


def _relative_change(before: Tensor, after: Tensor) -> Tensor:
    change: Tensor = (after - before).norm(dim=(-2, -1)) / before.norm(dim=(-2, -1))
    return change


def run(settings: Lazy, context: FlowContext) -> Findings:
    widths, repeats, seed = sorted(settings.widths), settings.repeats, settings.seed
    context.require_memory(2 * repeats * widths[-1] * TEST_EXAMPLES)
    description = f"Two scalings and {count(len(widths), 'width')}, with {count(repeats, 'repeat')} each"
    context.start_progress(description, 2 * len(widths) * settings.steps)
    x, y = _checkerboard(settings.examples, stream(seed, Purpose.SETUP), context.device)
    test_x, test_y = _checkerboard(TEST_EXAMPLES, stream(seed, Purpose.TEST), context.device)
    risk = wide.DataRisk(x, y, "logistic")
    descent = wide.Descent(settings.lr)
    tables, widest = [], {}
    for scaling, width in product(SCALINGS, widths):
        start = wide.Network.random(width, 2, repeats=repeats, start="normal", seed=seed, bias=True)
        start = replace(start, scaling=scaling).to(context.device, torch.float32)
        end = wide.simulate(start, risk, descent, settings.steps, record={}, on_step=context.advance).network
        kernels = (each.tangent_kernel(x[:KERNEL_EXAMPLES]) for each in (start, end))
        columns = {
            "movement": _relative_change(start.particles, end.particles),
            "kernel_change": _relative_change(*kernels),
            "risk": risk(end),
            "test_accuracy": (end(test_x).sign() == test_y).float().mean(-1),
        }
        tables.append(table_by_repeat(columns, scaling=scaling, width=width))
        widest[scaling] = end[0]
    results = pd.concat(tables, ignore_index=True)
    by_scaling = _by_scaling(results)
    orders = {scaling: fit_order(table, "movement") for scaling, table in by_scaling.items()}
    at_widest = {scaling: table[table["width"] == widths[-1]] for scaling, table in by_scaling.items()}
    sentences = [_sentence(scaling, table) for scaling, table in at_widest.items()]
    if len(widths) > 1 and np.isfinite(results["movement"]).all():
        finding = (
            f"The neurons' movement has {orders['lazy']} under lazy scaling, and {orders['mean-field']} "
            "under mean-field scaling."
        )
        sentences.insert(0, finding)
    summary = {"orders": {scaling: order._asdict() for scaling, order in orders.items()}}
    cautions = []
    # An output of zero has the risk log 2. So has a network whose neurons a high learning rate has killed.
    if failed := (~(results["risk"] < 0.999 * np.log(2))).sum():
        cautions.append(f"Runs that diverged or learnt nothing: {failed:,}. Lower lr, or else raise steps.")
    drawings = {f"boundary_{name}": partial(_boundary_figure, each, risk) for name, each in widest.items()}
    return Findings(results, sentences, summary, cautions, drawings)


def _sentence(scaling: Scaling, table: pd.DataFrame) -> str:
    case = f"Under {scaling} scaling at width {table['width'].iloc[0]:,}"
    if not np.isfinite(table[["movement", "kernel_change", "risk"]]).all(axis=None):
        return f"{case}, descent diverges."
    movement, change = (with_margin(*mean_with_margin(table[name])) for name in ("movement", "kernel_change"))
    accuracy = with_margin(*mean_with_margin(table["test_accuracy"]), percent=True)
    return (
        f"{case}, the neurons move by {movement} times their length, the tangent kernel changes by {change} "
        f"times its size, and test accuracy is {accuracy}."
    )


def _by_scaling(results: pd.DataFrame) -> dict[Scaling, pd.DataFrame]:
    return {scaling: results[results["scaling"] == scaling] for scaling in SCALINGS}


def sections(outcome: Outcome, settings: Lazy) -> Iterator[Section]:
    tables, widest = _by_scaling(outcome.results), max(settings.widths)
    yield Section(
        "Movement",
        "Both start from the same standard normal neurons. Bars are 95% intervals of the mean over repeats.",
        {
            "movement": ("How far the neurons move", partial(_change_figure, tables, "movement")),
            "kernel_change": (
                "How far the tangent kernel moves",
                partial(_change_figure, tables, "kernel_change"),
            ),
        },
        statements=[theorems.SCALINGS],
    )
    boundaries = {
        f"boundary_{name}": (f"{name.capitalize()}, width {widest:,}", outcome.drawing(f"boundary_{name}"))
        for name in SCALINGS
    }
    yield Section("Decision boundaries", "The first repeat is shown, with the training examples.", boundaries)


def _change_figure(tables: Mapping[Scaling, pd.DataFrame], column: str) -> Figure | None:
    if not all(table[column].between(1e-30, 1e30).all() for table in tables.values()):
        return None
    figure, axes = new_axes("Width", "Change, over the size at the start", height=3.5)
    plot_means(axes, tables, "width", column)
    log_log_axes(axes, tables["lazy"]["width"])
    add_legend(figure)
    return figure


def _boundary_figure(network: wide.Network, data: wide.DataRisk) -> Figure | None:
    axis = torch.linspace(-1.8, 1.8, BOUNDARY_PIXELS)
    columns = torch.cartesian_prod(axis, axis).split(BOUNDARY_PIXELS)
    outputs = torch.stack([network(points) for points in columns], 1).cpu()
    if not outputs.isfinite().all():
        return None
    figure, axes = new_axes("", "", height=4.2)
    axes.contourf(axis, axis, outputs, [-np.inf, 0, np.inf], colors=COLOURS[:2], alpha=0.18)
    for label, marker, colour in ((-1, "s", COLOURS[0]), (1, "o", COLOURS[1])):
        axes.plot(*data.x[data.y == label].T.cpu(), marker, color=colour, markersize=3.5)
    axes.set(aspect="equal", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    axes.grid(visible=False)
    return figure
