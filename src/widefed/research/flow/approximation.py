"""How closely networks can be fitted to a function on the unit cube, by width and by depth."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from widefed import wide
from widefed.errors import InputError, one_line, unknown
from widefed.models.imported import import_object, is_reference
from widefed.randomness import Purpose, seed_globals
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, line_style, new_axes
from widefed.research.flow.common import Findings, Lab, log_axes
from widefed.research.flow.settings import Approximation

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sine": lambda x: torch.sin(4 * math.pi * x).prod(-1),
    "runge": lambda x: 1 / (1 + 25 * (2 * x - 1).square().sum(-1)),
    "kink": lambda x: (x - 1 / 3).abs().sum(-1),
}
# Points along each axis to fit on, by dimension. Errors are taken on a grid four times as fine.
FITTED_POINTS = {1: 201, 2: 25, 3: 9}
RESIDUAL_TIME = 4.0

# From one network's flat weights, and inputs [n, dim] within ±1, to its outputs [n].
Model = Callable[[Tensor, Tensor], Tensor]


def run(settings: Approximation, lab: Lab) -> Findings:
    along = FITTED_POINTS[settings.dim]
    fitted, fine = (_cube(points, settings.dim, lab.device) for points in (along, 4 * (along - 1) + 1))
    function = _read_function(settings.function)
    targets, truth = (_values(function, settings.function, points) for points in (fitted, fine))
    sizes = [("width", size) for size in sorted(settings.widths)] + [
        ("depth", size) for size in sorted(settings.depths)
    ]
    most = max(max(settings.widths) * (settings.dim + 2), max(settings.depths) * (settings.state + 1) ** 2)
    lab.require_room(6 * settings.repeats * most * (most + len(fine)))
    lab.begin(f"{settings.repeats:,} fits at each of {len(sizes):,} sizes", len(sizes) * settings.steps)
    tables, curves = [], {}
    for axis, size in sizes:
        model, starts = (_two_layers if axis == "width" else _residual)(size, settings, lab.device)
        weights = _fit(model, starts, 2 * fitted - 1, targets, settings.steps, lab)
        outputs = torch.stack([model(each, 2 * fine - 1) for each in weights])
        errors = (outputs - truth).abs().amax(1)
        curves[axis, size] = outputs[errors.argmin()].cpu()
        columns = {
            "axis": axis,
            "size": size,
            "parameters": starts.shape[1],
            "repeat": range(settings.repeats),
        }
        tables.append(pd.DataFrame({**columns, "largest_error": errors.cpu().numpy()}))
    results = pd.concat(tables, ignore_index=True)
    best = results.groupby(["axis", "size"])["largest_error"].min()
    sentences = [
        f"The best fit's largest error goes from {best[axis].iloc[0]:.2g} at {axis} {best[axis].index[0]} "
        f"to {best[axis].iloc[-1]:.2g} at {axis} {best[axis].index[-1]}."
        if len(best[axis]) > 1
        else f"The best fit's largest error is {best[axis].iloc[0]:.2g} at {axis} {best[axis].index[0]}."
        for axis in ("width", "depth")
    ]
    sentences.append("These are errors that a fit reached, so the least possible at each size is no larger.")
    return Findings(
        results, sentences, lambda: _sections(results, curves if settings.dim == 1 else {}, truth.cpu())
    )


def _cube(along: int, dim: int, device: torch.device) -> Tensor:
    axis = torch.linspace(0, 1, along, dtype=torch.float64, device=device)
    return torch.stack(torch.meshgrid(*[axis] * dim, indexing="ij"), -1).reshape(-1, dim)


def _read_function(name: str) -> Callable[[Tensor], object]:
    if not is_reference(name) and name not in FUNCTIONS:
        raise unknown("function", name, FUNCTIONS)
    return FUNCTIONS.get(name) or import_object(name, "function")


def _values(function: Callable[[Tensor], object], name: str, points: Tensor) -> Tensor:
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
    """Each neuron starts with its bend somewhere in the cube, and the more there are, the sharper."""
    start = wide.Network.random(
        width,
        settings.dim,
        repeats=settings.repeats,
        start="normal",
        seed=settings.seed,
        bias=True,
        device=device,
    )
    sharpness = width ** (1 / settings.dim) / 2 + 1
    directions, places = wide.arrays.unit(start.w[..., :-1]), torch.erf(start.w[..., -1:] / math.sqrt(2))
    particles = torch.cat([0.01 * start.a[..., None], sharpness * directions, sharpness * places], -1)

    def model(weights: Tensor, x: Tensor) -> Tensor:
        z = weights.view(width, -1)
        return wide.Network(z[:, 0], z[:, 1:], "sum", settings.activation, bias=True)(x)

    return model, particles.flatten(1)


def _residual(depth: int, settings: Approximation, device: torch.device) -> tuple[Model, Tensor]:
    networks = []
    for repeat in range(settings.repeats):
        seed_globals(device, settings.seed, Purpose.INITIAL_WEIGHTS, depth, repeat)
        networks.append(
            wide.ResidualNetwork(
                settings.dim, 1, settings.state, depth, RESIDUAL_TIME, settings.activation
            ).to(device, torch.float64)
        )
    shapes = {name: each.shape for name, each in networks[0].named_parameters()}

    def model(weights: Tensor, x: Tensor) -> Tensor:
        pieces = weights.split([shape.numel() for shape in shapes.values()])
        tensors = {
            name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }
        outputs: Tensor = torch.func.functional_call(networks[0], tensors, (x,))
        return outputs[:, 0]

    return model, torch.stack(
        [nn.utils.parameters_to_vector(each.parameters()).detach() for each in networks]
    )


def _fit(model: Model, weights: Tensor, x: Tensor, y: Tensor, steps: int, lab: Lab) -> Tensor:
    """Least squares for every repeat at once, by Levenberg and Marquardt: θ ← θ − (JᵀJ + μI)⁻¹Jᵀr."""
    outputs = torch.vmap(model, (0, None))
    jacobians = torch.vmap(
        torch.vmap(torch.func.grad(lambda own, point: model(own, point[None])[0]), (None, 0)), (0, None)
    )
    damping, residuals = weights.new_ones(len(weights)), outputs(weights, x) - y
    identity = torch.eye(weights.shape[1]).to(weights)
    for _ in range(steps):
        jacobian = jacobians(weights, x)
        system = jacobian.mT @ jacobian + damping[:, None, None] * identity
        trial = weights - torch.linalg.solve_ex(system, jacobian.mT @ residuals[..., None]).result[..., 0]
        trial_residuals = outputs(trial, x) - y
        better = (trial_residuals.square().sum(1) < residuals.square().sum(1))[:, None]
        weights, residuals = trial.where(better, weights), trial_residuals.where(better, residuals)
        damping = (damping * torch.where(better[:, 0], 1 / 3, 4.0)).clamp(1e-12, 1e12)
        lab.tick()
    return weights


def _sections(
    results: pd.DataFrame, curves: dict[tuple[str, int], Tensor], truth: Tensor
) -> Iterator[Section]:
    texts = {
        "width": "Two-layer networks with biases, which can approach any continuous function.",
        "depth": "Residual networks of one width.",
    }
    for axis, text in texts.items():
        own = results[results["axis"] == axis].assign(
            largest_error=lambda table: table["largest_error"].clip(1e-16)
        )
        figure, axes = new_axes(axis.capitalize(), "Largest error", height=3.5)
        axes.plot(own["size"], own["largest_error"], ".", color=COLOURS[0], alpha=0.4, label="a fit")
        axes.plot(own.groupby("size")["largest_error"].min(), color=COLOURS[1], label="the best")
        log_axes(axes, own["size"].tolist())
        figure.legend(loc="outside lower center", ncols=2)
        fits = {size: curve for (name, size), curve in curves.items() if name == axis}
        yield Section(
            f"By {axis}",
            text,
            {
                axis: (f"Largest error by {axis}", figure),
                f"fits_{axis}": ("The best fits", _fits(fits, axis, truth)),
            },
        )


def _fits(curves: dict[int, Tensor], axis: str, truth: Tensor) -> Figure | None:
    if not curves:
        return None
    figure, axes = new_axes("x", "", height=3.5)
    x = np.linspace(0, 1, len(truth))
    axes.plot(x, truth, color=GREY, linewidth=5, alpha=0.35, label="the function")
    for position, size in enumerate(list(curves)[:: -(-len(curves) // 4)]):
        axes.plot(x, curves[size], label=f"{axis} {size}", linewidth=1.2, **line_style(position))
    figure.legend(loc="outside lower center", ncols=3)
    return figure
