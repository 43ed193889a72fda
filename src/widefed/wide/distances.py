"""Distances between probability measures on finitely many points, by POT's exact solver.

A measure is a `Network`, whose particles count equally, or points [..., n, d] with optional weights [..., n].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed import memory
from widefed.errors import InputError
from widefed.wide.arrays import as_reals, require_alike_repeats
from widefed.wide.network import Network

MOST_PIVOTS = 10**9


def wasserstein(
    first: Any, second: Any, q: float = 2, *, first_weights: Any = None, second_weights: Any = None
) -> Tensor:
    """W_q = (min over couplings of E‖x − y‖^q)^(1/q), for each repeat."""
    if not 1 <= q < np.inf:
        raise InputError(f"q should be finite and at least 1 (got {q}).")
    return _least_cost(
        _measure(first, first_weights), _measure(second, second_weights), lambda apart: apart.pow(q)
    ).pow(1 / q)


def bounded_lipschitz(
    first: Any, second: Any, *, first_weights: Any = None, second_weights: Any = None
) -> Tensor:
    """W₁ at the cost min(‖x − y‖, 2): the largest gap in the mean of a 1-Lipschitz function within ±1."""
    return _least_cost(
        _measure(first, first_weights), _measure(second, second_weights), lambda apart: apart.clamp(max=2)
    )


def _measure(given: Any, weights: Any) -> tuple[Tensor, Tensor]:
    points = (
        (given.particles if isinstance(given, Network) else as_reals(given, "The points"))
        .detach()
        .cpu()
        .double()
    )
    if points.ndim < 2 or not points.numel():
        raise InputError(f"Points should have shape [..., n, d]. These have shape {list(points.shape)}.")
    masses = (
        points.new_ones(points.shape[:-1]) if weights is None else as_reals(weights, "The weights", points)
    )
    if masses.shape[-1:] != points.shape[-2:-1] or not ((masses >= 0).all() and (masses.sum(-1) > 0).all()):
        raise InputError("There should be a weight for each point, at least 0, and not all 0.")
    return points, masses / masses.sum(-1, keepdim=True)


def _least_cost(
    first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], cost: Callable[[Tensor], Tensor]
) -> Tensor:
    import ot  # It is slow to import.

    (x, p), (y, r) = first, second
    if x.shape[-1] != y.shape[-1]:
        raise InputError(f"The points have {x.shape[-1]} and {y.shape[-1]} coordinates.")
    memory.require(
        48 * x.shape[-2] * y.shape[-2], torch.device("cpu"), "exact transport", "Use fewer points."
    )
    repeats = require_alike_repeats(x.shape[:-2], y.shape[:-2], p.shape[:-1], r.shape[:-1])
    x, y, p, r = (
        x.expand(*repeats, -1, -1),
        y.expand(*repeats, -1, -1),
        p.expand(*repeats, -1),
        r.expand(*repeats, -1),
    )
    costs = x.new_empty(repeats)
    for at in np.ndindex(*repeats):
        apart = torch.cdist(x[at], y[at], compute_mode="donot_use_mm_for_euclid_dist")
        if not apart.isfinite().all():  # This repeat has diverged.
            costs[at] = torch.nan
            continue
        costs[at] = float(
            ot.emd2(
                p[at].contiguous().numpy(),
                r[at].contiguous().numpy(),
                cost(apart).numpy(),
                numItermax=MOST_PIVOTS,
            )
        )
    return costs.clamp(min=0)
