"""How closely networks can be fitted to a function on the unit cube, by width and by depth."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from widefed import wide
from widefed.errors import InputError, one_line, unknown
from widefed.models.imported import import_object, is_reference
from widefed.randomness import Purpose, seed_global_rngs
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Drawing, Section
from widefed.report.style import COLOURS, GREY, line_style, new_axes
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome, table_by_repeat
from widefed.research.flow.plots import log_log_axes
from widefed.research.flow.settings import Approximation
from widefed.text import count
from widefed.wide.arrays import unit

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sine": lambda x: torch.sin(4 * math.pi * x).prod(-1),
    "runge": lambda x: 1 / (1 + 25 * (2 * x - 1).square().sum(-1)),
    "kink": lambda x: (x - 1 / 3).abs().sum(-1),
}
# Points along each axis to fit on, by dimension. Errors are taken on a grid four times as fine.
FITTED_POINTS = {1: 201, 2: 25, 3: 9}
RESIDUAL_TIME = 4.0

# It maps one network's flat weights, and inputs [n, dim] within ±1, to the outputs [n].
Model = Callable[[Tensor, Tensor], Tensor]


def run(settings: Approximation, context: FlowContext) -> Findings:
    points, repeats = FITTED_POINTS[settings.dim], settings.repeats
    x, test_x = (_grid(each, settings.dim, context.device) for each in (points, 4 * (points - 1) + 1))
    function = _read_function(settings.function)
    y, test_y = (_evaluate(function, settings.function, each) for each in (x, test_x))
    sizes = [*product(["width"], sorted(settings.widths)), *product(["depth"], sorted(settings.depths))]
    largest = max(max(settings.widths) * (settings.dim + 2), max(settings.depths) * (settings.state + 1) ** 2)
    context.require_memory(6 * repeats * largest * (largest + len(test_x)))
    context.start_progress(
        f"{len(sizes):,} sizes, with {count(repeats, 'fit')} each", len(sizes) * settings.steps
    )
    tables = []
    best_fits: dict[str, dict[int, Tensor]] = {"width": {}, "depth": {}}
    for axis, size in sizes:
        model, starts = (_two_layers if axis == "width" else _residual)(size, settings, context.device)
        weights = _fit(model, starts, 2 * x - 1, y, settings.steps, context)
        outputs = torch.stack([model(each, 2 * test_x - 1) for each in weights])
        errors = (outputs - test_y).abs().amax(1)
        if settings.dim == 1:
            best_fits[axis][size] = outputs[errors.argmin()].cpu()
        labels = {"axis": axis, "size": size, "parameters": starts.shape[1]}
        tables.append(table_by_repeat({"largest_error": errors}, **labels))
    results = pd.concat(tables, ignore_index=True)
    best = results.groupby(["axis", "size"])["largest_error"].min()
    changes = []
    for axis in best_fits:
        at_size = [f"{significant(error)} at {axis} {size}" for size, error in best[axis].items()]
        change = f"goes from {at_size[0]} to {at_size[-1]}" if len(at_size) > 1 else f"is {at_size[0]}"
        changes.append(change)
    sentences = [f"The best fit's largest error {', and '.join(changes)}."]
    sentences.append("These are errors that a fit reached, so the least possible at each size is no larger.")
    drawings = {
        f"fits_{axis}": partial(_fits_figure, fits, axis, test_y.cpu()) for axis, fits in best_fits.items()
    }
    return Findings(results, sentences, drawings=drawings)


def _grid(points_per_axis: int, dim: int, device: torch.device) -> Tensor:
    axis = torch.linspace(0, 1, points_per_axis, dtype=torch.float64, device=device)
    return torch.cartesian_prod(*[axis] * dim).reshape(-1, dim)


def _read_function(name: str) -> Callable[[Tensor], object]:
    if not is_reference(name) and name not in FUNCTIONS:
        raise unknown("function", name, FUNCTIONS)
    return FUNCTIONS.get(name) or import_object(name, "function")


def _evaluate(function: Callable[[Tensor], object], name: str, points: Tensor) -> Tensor:
    try:
        values = torch.as_tensor(function(points.cpu().clone())).detach().to(points)
    except Exception as error:
        raise InputError(
            f"The function {name} failed on a tensor of shape {list(points.shape)} ({one_line(error)})."
        ) from error
    if values.numel() != len(points) or not values.isfinite().all():
        raise InputError(f"The function {name} must return one finite number for each row of its input.")
    return values.flatten()


def _two_layers(width: int, settings: Approximation, device: torch.device) -> tuple[Model, Tensor]:
    """Each neuron starts with its bend somewhere in the cube. A wider network starts with sharper bends."""
    start = wide.Network.random(
        width, settings.dim, repeats=settings.repeats, start="normal", seed=settings.seed, bias=True
    ).to(device)
    sharpness = width ** (1 / settings.dim) / 2 + 1
    directions, offsets = unit(start.w[..., :-1]), torch.erf(start.w[..., -1:] / math.sqrt(2))
    particles = torch.cat([0.01 * start.a[..., None], sharpness * directions, sharpness * offsets], -1)

    def model(weights: Tensor, x: Tensor) -> Tensor:
        z = weights.view(width, -1)
        return wide.Network(z[:, 0], z[:, 1:], "sum", settings.activation, bias=True)(x)

    return model, particles.flatten(1)


def _residual(depth: int, settings: Approximation, device: torch.device) -> tuple[Model, Tensor]:
    networks = []
    for repeat in range(settings.repeats):
        seed_global_rngs(device, settings.seed, Purpose.INITIAL_WEIGHTS, depth, repeat)
        network = wide.ResidualNetwork(
            settings.dim, 1, settings.state, depth, RESIDUAL_TIME, settings.activation
        )
        networks.append(network.to(device, torch.float64))
    shapes = {name: each.shape for name, each in networks[0].named_parameters()}

    def model(weights: Tensor, x: Tensor) -> Tensor:
        pieces = weights.split([shape.numel() for shape in shapes.values()])
        tensors = {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
        outputs: Tensor = torch.func.functional_call(networks[0], tensors, (x,))
        return outputs[:, 0]

    return model, torch.stack([parameters_to_vector(each.parameters()).detach() for each in networks])


def _fit(model: Model, weights: Tensor, x: Tensor, y: Tensor, steps: int, context: FlowContext) -> Tensor:
    """Least squares for every repeat at once, by Levenberg and Marquardt: θ ← θ − (JᵀJ + μI)⁻¹Jᵀr."""
    outputs = torch.vmap(model, (0, None))
    gradient = torch.func.grad(lambda own, point: model(own, point[None])[0])
    jacobians = torch.vmap(torch.vmap(gradient, (None, 0)), (0, None))
    damping = weights.new_ones(len(weights))
    residuals = outputs(weights, x) - y
    identity = torch.eye(weights.shape[1]).to(weights)
    for _ in range(steps):
        jacobian = jacobians(weights, x)
        system = jacobian.mT @ jacobian + damping[:, None, None] * identity
        moved = weights - torch.linalg.solve_ex(system, jacobian.mT @ residuals[..., None]).result[..., 0]
        new_residuals = outputs(moved, x) - y
        better = (new_residuals.square().sum(1) < residuals.square().sum(1))[:, None]
        weights, residuals = moved.where(better, weights), new_residuals.where(better, residuals)
        damping = (damping * torch.where(better[:, 0], 1 / 3, 4.0)).clamp(1e-12, 1e12)
        context.advance()
    return weights


def sections(outcome: Outcome, _settings: Approximation) -> Iterator[Section]:
    texts = {
        "width": "These are two-layer networks with biases, which can approach any continuous function.",
        "depth": "These are residual networks of one width.",
    }
    for axis, text in texts.items():
        fits = "The best fits", outcome.drawing(f"fits_{axis}")
        figures: dict[str, tuple[str, Drawing]] = {
            axis: (f"Largest error by {axis}", partial(_error_figure, outcome.results, axis)),
            f"fits_{axis}": fits,
        }
        statements = [theorems.UNIVERSAL_APPROXIMATION] if axis == "width" else []
        yield Section(f"By {axis}", text, figures, statements=statements)


def _error_figure(results: pd.DataFrame, axis: str) -> Figure:
    errors = results[results["axis"] == axis].set_index("size")["largest_error"].clip(1e-16)
    figure, axes = new_axes(axis.capitalize(), "Largest error", height=3.5)
    axes.plot(errors, ".", color=COLOURS[0], alpha=0.4, label="a fit")
    axes.plot(errors.groupby("size").min(), color=COLOURS[1], label="the best")
    log_log_axes(axes, errors.index)
    add_legend(figure)
    return figure


def _fits_figure(curves: dict[int, Tensor], axis: str, truth: Tensor) -> Figure | None:
    if not curves:
        return None
    figure, axes = new_axes("x", "", height=3.5)
    x = np.linspace(0, 1, len(truth))
    axes.plot(x, truth, color=GREY, linewidth=5, alpha=0.35, label="the function")
    for position, size in enumerate(list(curves)[:: math.ceil(len(curves) / 4)]):
        axes.plot(x, curves[size], label=f"{axis} {size}", linewidth=1.2, **line_style(position))
    add_legend(figure)
    return figure
