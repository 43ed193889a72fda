"""A neural ODE learns two classes in the plane, and residual networks with its weights approach it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor
from torch.nn import functional as F

from widefed import wide
from widefed.models.depth import import_torchdiffeq
from widefed.randomness import Purpose, seed_global_rngs, stream
from widefed.report.digits import with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, new_axes, new_figure
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.plots import log_log_axes, log_size_axis, plot_means, plot_order
from widefed.research.flow.settings import NeuralOde
from widefed.research.flow.statistics import fit_order_by_repeat, mean_with_margin
from widefed.text import count

TIME, KNOTS = 3.0, 4
EXAMPLES, TEST_EXAMPLES = 200, 1000
ODE_TOLERANCE = 1e-10
PATH_POINTS, PATHS_DRAWN, DEPTH_DRAWN = 61, 8, 8


def run(settings: NeuralOde, context: FlowContext) -> Findings:
    depths, repeats, device = sorted(settings.depths), settings.repeats, context.device
    context.start_progress(f"{count(repeats, 'neural ODE')}", repeats * settings.steps)
    x, y = _moons(EXAMPLES, stream(settings.seed, Purpose.SETUP), device)
    test_x, test_y = _moons(TEST_EXAMPLES, stream(settings.seed, Purpose.TEST), device)
    odes = [_train(x, y, repeat, settings, context) for repeat in range(repeats)]
    rows = [row for repeat, ode in enumerate(odes) for row in _compare(ode, repeat, depths, test_x, test_y)]
    results = pd.DataFrame(rows)
    order = fit_order_by_repeat(results, "error", "depth")
    by_depth = results.groupby("depth")
    accuracies = [
        f"{with_margin(*mean_with_margin(by_depth.get_group(depth)['test_accuracy']), percent=True)} at "
        f"depth {depth:,}"
        for depth in dict.fromkeys((depths[0], depths[-1]))
    ]
    limit = with_margin(*mean_with_margin(by_depth.get_group(depths[0])["ode_accuracy"]), percent=True)
    sentences = [
        f"The distance from a residual network to its neural ODE has {order.against('depth')}, where Euler's "
        "scheme has order −1.",
        f"The ODE's test accuracy is {limit}. With its weights, a residual network has "
        f"{' and '.join(accuracies)}.",
    ]
    drawings = {
        "classes": partial(_classes_figure, odes[0], test_x, test_y),
        "paths": partial(_paths_figure, odes[0], test_x[:PATHS_DRAWN], test_y[:PATHS_DRAWN]),
    }
    return Findings(results, sentences, {"order": order._asdict()}, drawings=drawings)


def _moons(examples: int, rng: np.random.Generator, device: torch.device) -> list[Tensor]:
    """The inputs and labels of two interlocking half circles, which no line separates."""
    labels, angles = np.arange(examples) % 2, rng.uniform(0, math.pi, examples)
    arcs = np.stack([np.cos(angles) - 0.5, np.sin(angles) - 0.25], 1) * (1 - 2 * labels[:, None])
    points = 2 * arcs + 0.15 * rng.standard_normal((examples, 2))
    return [torch.from_numpy(each).to(device, torch.float64) for each in (points, labels)]


def _train(x: Tensor, y: Tensor, repeat: int, settings: NeuralOde, context: FlowContext) -> wide.NeuralODE:
    """The state starts at the input, as in (1.0.3), so the flow alone must make the classes separable."""
    seed_global_rngs(context.device, settings.seed, Purpose.INITIAL_WEIGHTS, repeat)
    ode = wide.NeuralODE(2, 1, 2, KNOTS, time=TIME).to(x)
    ode.lift.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    optimizer = torch.optim.Adam([*ode.layers.parameters(), *ode.head.parameters()], settings.lr)
    with torch.enable_grad():
        for _ in range(settings.steps):
            optimizer.zero_grad()
            torch.autograd.backward(F.binary_cross_entropy_with_logits(ode(x)[:, 0], y))
            optimizer.step()
            context.advance()
    return ode.requires_grad_(False)


def _solution(ode: wide.NeuralODE, x: Tensor, points: int) -> Tensor:
    """The state at evenly spaced times, by an adaptive scheme whose error is far below Euler's."""
    times = torch.linspace(0, TIME, points).to(x)
    path: Tensor = import_torchdiffeq().odeint(ode.velocity, x, times, rtol=ODE_TOLERANCE, atol=ODE_TOLERANCE)
    return path


@torch.no_grad()
def _compare(
    ode: wide.NeuralODE, repeat: int, depths: list[int], x: Tensor, y: Tensor
) -> Iterator[Mapping[str, float]]:
    def accuracy(states: Tensor) -> float:
        return float(((ode.head(states)[:, 0] > 0) == y).double().mean())

    exact = _solution(ode, x, 2)[-1]
    for depth in depths:
        states = ode.discretised(depth).move(x)
        yield {
            "depth": depth,
            "repeat": repeat,
            "error": float((states - exact).norm(dim=1).mean()),
            "test_accuracy": accuracy(states),
            "ode_accuracy": accuracy(exact),
        }


def sections(outcome: Outcome, _settings: NeuralOde) -> Iterator[Section]:
    yield Section(
        "Depth as time",
        f"The ODE has two states and σ = tanh, and its weights are linear in time between {KNOTS} knots. It "
        "is trained by the adjoint equation. Each residual network takes its weights, and is not trained "
        "further. Bars are 95% intervals of the mean over repeats, and the paths are the first repeat's.",
        {
            "error": (
                "The final state's mean distance to the ODE's",
                partial(_error_figure, outcome.results),
            ),
            "accuracy": ("Test accuracy", partial(_accuracy_figure, outcome.results)),
            "classes": ("The classes at the start and at the end", outcome.drawing("classes")),
            "paths": ("Some examples' paths", outcome.drawing("paths")),
        },
        statements=[theorems.EULER_SCHEME],
    )


def _error_figure(results: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Depth", "Distance", height=3.5)
    plot_means(axes, {"residual network": results}, "depth", "error")
    plot_order(axes, 1.6 * results.groupby("depth")["error"].mean(), -1)
    log_log_axes(axes, results["depth"])
    add_legend(figure)
    return figure


def _accuracy_figure(results: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Depth", "Test accuracy", height=3.5)
    plot_means(axes, {"residual network": results}, "depth", "test_accuracy")
    axes.axhline(results["ode_accuracy"].mean(), color=GREY, linestyle=":", label="neural ODE")
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    log_size_axis(axes, results["depth"])
    add_legend(figure)
    return figure


def _classes_figure(ode: wide.NeuralODE, x: Tensor, y: Tensor) -> Figure:
    figure = new_figure(5.4, 3.9)
    panels = figure.subplots(1, 2)
    for axes, states, time in zip(panels, _solution(ode, x, 2).cpu(), (0, TIME), strict=True):
        axes.scatter(*states.T, 4, [COLOURS[int(label)] for label in y.tolist()], linewidths=0)
        axes.set_title(f"Time {time:g}")
        axes.grid(visible=False)
    (first, second), bias = ode.head.weight[0].tolist(), float(ode.head.bias)
    nearest = -bias * np.array([first, second]) / (first**2 + second**2)
    panels[1].autoscale_view()
    panels[1].autoscale(False)
    panels[1].axline(
        nearest, nearest + np.array([-second, first]), color=GREY, lw=1, label="the linear head's boundary"
    )
    add_legend(figure)
    return figure


@torch.no_grad()
def _paths_figure(ode: wide.NeuralODE, x: Tensor, y: Tensor) -> Figure:
    figure, axes = new_axes("", "", height=3.9)
    residual, states = ode.discretised(DEPTH_DRAWN), []
    for layer in residual.layers:
        layer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    end = residual.move(x)
    steps, curves = (
        torch.stack([*states, end], 2).cpu(),
        _solution(ode, x, PATH_POINTS).permute(1, 2, 0).cpu(),
    )
    for label, curve, polygon in zip(y.long().tolist(), curves, steps, strict=True):
        axes.plot(*curve, color=COLOURS[label], linewidth=1.3, marker="o", markevery=[0], markersize=4)
        axes.plot(*polygon, ".:", color=COLOURS[label], linewidth=0.9, markersize=3, alpha=0.7)
    axes.grid(visible=False)
    labels = ["neural ODE, from the input", f"residual network of depth {DEPTH_DRAWN}"]
    add_legend(figure, axes.lines[:2], labels)
    return figure
