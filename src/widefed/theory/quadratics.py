"""FedAvg with full gradients on F_k(x) = ½(x − c_k)ᵀH_k(x − c_k), exactly.

A client's τ steps take x to x − Q_k(x − c_k), where Q_k = I − (I − ηH_k)^τ. `hessians` is [K, d, d],
`centres` is [K, d], and `weights` is [K] in any unit. `local_steps` is one number, or one for each client.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.errors import InputError

Reals = NDArray[np.float64]

# The search for the stability limit raises the learning rate by this factor at a time.
SEARCH_STEP = 1.002


def _array(values: Any) -> Reals:
    if isinstance(values, list | tuple):
        return np.array([_array(each) for each in values])
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


def as_shares(weights: Any) -> Reals:
    shares = _array(weights)
    if shares.ndim != 1 or not (shares >= 0).all() or not 0 < shares.sum() < math.inf:
        raise InputError("weights should be a list of numbers that are at least 0, and not all 0.")
    return shares / float(shares.sum())


class _Clients:
    def __init__(self, hessians: Any, weights: Any, local_steps: Any) -> None:
        matrices, self.shares, steps = _array(hessians), as_shares(weights), _array(local_steps)
        count = len(self.shares)
        if matrices.ndim != 3 or matrices.shape[:2] != (count, matrices.shape[2]):
            raise InputError(f"hessians should have shape [{count}, d, d], not {list(matrices.shape)}.")
        finite = np.isfinite(matrices).all()
        if not finite or np.abs(matrices - matrices.mT).max() > 1e-5 * np.abs(matrices).max():
            raise InputError("hessians should be finite and symmetric.")
        if steps.shape not in ((), (count,)) or not ((steps >= 1) & (steps % 1 == 0)).all():
            raise InputError("local_steps should be a count of at least 1, or one for each client.")
        self._steps = steps.reshape(-1, 1)
        self.curvatures, self._axes = np.linalg.eigh(matrices)

    def round_matrices(self, lr: float) -> Reals:
        """p_k·Q_k."""
        step, tau = lr * self.curvatures, self._steps
        with np.errstate(all="ignore"):
            # 1 − (1 − s)^τ loses its digits for a small s.
            eigenvalues = np.where(step < 0.5, -np.expm1(tau * np.log1p(-step)), 1 - (1 - step) ** tau)
            matrices: Reals = (self._axes * (self.shares[:, None] * eigenvalues)[:, None]) @ self._axes.mT
        return matrices

    def extremes(self, lr: float, server_lr: float) -> tuple[float, float]:
        """The least and the greatest eigenvalue of αΣp_kQ_k."""
        with np.errstate(all="ignore"):
            total = server_lr * self.round_matrices(lr).sum(0)
        if not np.isfinite(total).all():
            return -math.inf, math.inf
        values = np.linalg.eigvalsh(total)
        return float(values[0]), float(values[-1])


def fixed_point(hessians: Any, centres: Any, weights: Any, *, lr: float, local_steps: Any) -> Reals:
    """The point at which FedAvg ends on quadratic losses.

        x = (Σ p_k Q_k)⁻¹ Σ p_k Q_k c_k

    FedAvg ends there, from any start, exactly if `contraction` is below 1.

    Example:
        With one local step it is the optimum. With more, it drifts towards the mean of the clients' optima.

        >>> from widefed import theory
        >>> hessians, centres, weights = [[[1]], [[3]]], [[0], [1]], [1, 1]
        >>> theory.fixed_point(hessians, centres, weights, lr=0.1, local_steps=1)
        array([0.75])
        >>> theory.fixed_point(hessians, centres, weights, lr=0.1, local_steps=1000)
        array([0.5])
    """
    matrices = _Clients(hessians, weights, local_steps).round_matrices(float(lr))
    points = _array(centres)
    if points.shape != matrices.shape[:2]:
        raise InputError(f"centres should have shape {list(matrices.shape[:2])}, not {list(points.shape)}.")
    if not np.isfinite(matrices).all() or np.linalg.matrix_rank(matrices.sum(0)) < points.shape[1]:
        raise InputError("There is no single fixed point: at this lr, ΣpQ is singular or overflows.")
    return np.linalg.solve(matrices.sum(0), np.einsum("kij,kj->i", matrices, points)).astype(np.float64)


def contraction(hessians: Any, weights: Any, *, lr: float, local_steps: Any, server_lr: float = 1.0) -> float:
    """The most that a round of FedAvg multiplies the error by, on quadratic losses.

    It is the spectral radius of I − αΣ p_k Q_k, where α is `server_lr`.
    """
    least, greatest = _Clients(hessians, weights, local_steps).extremes(float(lr), server_lr)
    return max(abs(1 - least), abs(1 - greatest))


def stability_limit(hessians: Any, weights: Any, *, local_steps: Any, server_lr: float = 1.0) -> float:
    """The least learning rate at which `contraction` reaches 1. It is 0 if no small one converges.

    For α ≤ 1 it is at least 2/L, since averaging can stabilise a client that would diverge alone.

    Example:
        >>> from widefed import theory
        >>> round(theory.stability_limit([[[1]], [[3]]], [1, 1], local_steps=1), 6)
        1.0
    """
    clients = _Clients(hessians, weights, local_steps)

    def converges(lr: float) -> bool:
        least, greatest = clients.extremes(lr, server_lr)
        return least > 0 and greatest < 2

    sharpest = float(np.abs(clients.curvatures).max())
    if not sharpest or not server_lr > 0:
        return 0.0
    # Below this, every Q_k lies between 0 and 2/α.
    low = (1.99 if server_lr <= 1 else 1 / (server_lr * float(_array(local_steps).max()))) / sharpest
    if clients.curvatures.min() < -1e-9 * sharpest:
        low *= 1e-4
    if not converges(low):
        return 0.0
    while converges(high := low * SEARCH_STEP):
        low = high
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if converges(middle) else (low, middle)
    return high
