"""The ε that repeats of the subsampled Gaussian mechanism spend, and the noise that keeps within an ε.

Only the accountant `pld` needs dp-accounting. It is an extra, because it needs older versions of attrs than
many environments have, Colab's among them.
"""

import bisect
import functools
import math
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.algorithms.gaussian_bounds import (
    ORDERS,
    epsilon_at_order,
    exact_epsilon,
    exact_noise,
    renyi_divergence,
)
from widefed.errors import InputError, import_optional

# The search for a target ε stays within these. With less noise, the PLD's grid also outgrows memory.
MIN_NOISE, MAX_NOISE = 0.3, 1e4
WHOLE_ORDERS = [order for order in ORDERS if order % 1 == 0]

_renyi_divergence = functools.lru_cache(maxsize=1 << 16)(renyi_divergence)


def rounded_up(value: float) -> float:
    """To four digits. Neither ε nor the noise may be stated as less than it is."""
    return float(Context(4, ROUND_CEILING).create_decimal(str(value)))


@functools.lru_cache(maxsize=1 << 16)
def epsilon_after(accountant: str, noise: float, sampling_rate: float, repeats: int, delta: float) -> float:
    """ε at `delta` under Poisson sampling, where neighbouring data sets differ by adding or removing one.

    Both accountants give upper bounds, so "pld" takes the smaller. "rdp" is then a quick bound on it.
    """
    if not repeats:
        return 0.0
    if not noise:
        return math.inf
    if accountant == "rdp":
        return _by_rdp(noise, sampling_rate, repeats, delta)
    by_pld = _privacy_loss(noise, sampling_rate).self_compose(repeats).get_epsilon_for_delta(delta)
    return min(float(by_pld), epsilon_after("rdp", noise, sampling_rate, repeats, delta))


def _by_rdp(noise: float, sampling_rate: float, repeats: int, delta: float) -> float:
    """The least ε over the Rényi orders, most of which need not be computed.

    ε is quasi-convex in the order, and the divergence is exact at whole orders and errs upwards at others.
    So the best order lies within 1 of the best whole one.
    """

    def at(order: float) -> float:
        return epsilon_at_order(order, repeats * _renyi_divergence(noise, sampling_rate, order), delta)

    whole = WHOLE_ORDERS
    best = whole[bisect.bisect(range(len(whole) - 1), False, key=lambda i: at(whole[i]) <= at(whole[i + 1]))]
    # A negligible divergence gives ε = 0, at the lowest orders first.
    return min(at(whole[0]), *(at(order) for order in ORDERS if abs(order - best) < 1))


def renyi_curve(noise: float, sampling_rate: float) -> NDArray[np.float64]:
    """One repeat's Rényi divergence at each order. The curves of different mechanisms add up."""
    return np.array([_renyi_divergence(noise, sampling_rate, order) for order in ORDERS])


def epsilon_of_curve(curve: NDArray[np.float64], delta: float) -> float:
    return min(epsilon_at_order(*point, delta) for point in zip(ORDERS, curve.tolist(), strict=True))


def gaussian_epsilon(noise: float, repeats: int, delta: float) -> float:
    """Without sampling ε is known exactly, since k repeats at noise z are one at z/√k."""
    return exact_epsilon(noise / math.sqrt(repeats), delta) if repeats else 0.0


def gaussian_noise(epsilon: float, repeats: int, delta: float) -> float:
    """The inverse of `gaussian_epsilon`, to four digits, rounded up."""
    return rounded_up(exact_noise(epsilon, delta) * math.sqrt(repeats) * (1 + 1e-9))


def import_pld() -> Any:
    return import_optional("dp_accounting", "accountant=pld", "pld").pld.privacy_loss_distribution


@functools.lru_cache(maxsize=128)
def _privacy_loss(noise: float, sampling_rate: float) -> Any:
    return import_pld().from_gaussian_mechanism(noise, sampling_prob=sampling_rate)


@functools.lru_cache(maxsize=256)
def least_noise(accountant: str, epsilon: float, sampling_rate: float, repeats: int, delta: float) -> float:
    """To four digits, rounded up. The search comes from above, where the accountants are quick."""
    from scipy.optimize import brentq

    def excess(noise: float) -> float:
        return min(epsilon_after(accountant, noise, sampling_rate, repeats, delta), 1e9) - epsilon

    enough = MAX_NOISE
    if excess(enough) > 0:
        raise InputError(f"No noise keeps this run within ε = {epsilon:g}. Raise epsilon or delta.")
    while excess(lower := max(MIN_NOISE, enough / 2)) <= 0:
        if lower == MIN_NOISE:
            return lower
        enough = lower
    root = brentq(excess, lower, enough, rtol=1e-6)
    return rounded_up(root * (1 + 2e-6))
