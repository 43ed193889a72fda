"""Distances between probability measures on finitely many points, by POT's exact solver.

A measure is a `Network`, whose particles count equally, or points [..., n, d] with optional weights [..., n].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed import memory
from widefed.errors import InputError, import_optional
from widefed.wide.arrays import as_reals, broadcast_repeats
from widefed.wide.network import Network

MAX_PIVOTS = 10**9


def wasserstein(
    first: Any, second: Any, q: float = 2, *, first_weights: Any = None, second_weights: Any = None
) -> Tensor:
    """The Wasserstein distance of order q between two measures, for each repeat.

        W_q = (min over couplings of E‖x − y‖^q)^(1/q)

    Example:
        >>> from widefed import wide
        >>> float(wide.wasserstein([[0], [1]], [[4], [3]]))
        3.0
    """
    if not 1 <= q < np.inf:
        raise InputError(f"q should be finite and at least 1 (got {q}).")
    measures = _measure(first, first_weights), _measure(second, second_weights)
    return _transport_cost(*measures, lambda distances: distances.pow(q)).pow(1 / q)


def bounded_lipschitz(
    first: Any, second: Any, *, first_weights: Any = None, second_weights: Any = None
) -> Tensor:
    """The bounded Lipschitz distance between two measures, for each repeat.

    It is the largest gap between their means of a 1-Lipschitz function that stays within ±1. That equals
    W₁ at the cost min(‖x − y‖, 2).
    """
    measures = _measure(first, first_weights), _measure(second, second_weights)
    return _transport_cost(*measures, lambda distances: distances.clamp(max=2))


def _measure(given: Any, weights: Any) -> tuple[Tensor, Tensor]:
    """The points, and their masses, which add up to 1."""
    points = given.particles if isinstance(given, Network) else as_reals(given, "The points")
    points = points.detach().cpu().double()
    if points.ndim < 2 or not points.numel():
        raise InputError(f"Points should have shape [..., n, d]. These have shape {list(points.shape)}.")
    masses = torch.ones_like(points[..., 0]) if weights is None else as_reals(weights, "The weights", points)
    if masses.shape[-1:] != points.shape[-2:-1] or not ((masses >= 0).all() and (masses.sum(-1) > 0).all()):
        raise InputError("There should be a weight for each point, at least 0, and not all 0.")
    return points, masses / masses.sum(-1, keepdim=True)


def _transport_cost(
    first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], cost: Callable[[Tensor], Tensor]
) -> Tensor:
    ot = import_optional("ot", "A distance between measures", "wide")
    (x, p), (y, r) = first, second
    if x.shape[-1] != y.shape[-1]:
        raise InputError(f"The points have {x.shape[-1]} and {y.shape[-1]} coordinates.")
    memory.require(48 * x.shape[-2] * y.shape[-2], x.device, "exact transport", "Use fewer points.")
    repeats = broadcast_repeats(x.shape[:-2], y.shape[:-2], p.shape[:-1], r.shape[:-1])
    x, y = x.expand(*repeats, -1, -1), y.expand(*repeats, -1, -1)
    source, target = (masses.expand(*repeats, -1).contiguous().numpy() for masses in (p, r))
    costs = x.new_full(repeats, torch.nan)
    for at in np.ndindex(*repeats):
        distances = torch.cdist(x[at], y[at], compute_mode="donot_use_mm_for_euclid_dist")
        if distances.isfinite().all():  # A repeat that has diverged keeps its NaN.
            costs[at] = float(ot.emd2(source[at], target[at], cost(distances).numpy(), numItermax=MAX_PIVOTS))
    return costs.clamp(min=0)
