"""The Gaussian mechanism: its Rényi divergence under Poisson sampling, and its exact δ without.

`noise` is the deviation σ of the noise, for a sum that one example changes by at most 1. The tests compare
every function with Google's dp-accounting. SciPy is slow to import, so the functions import it.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# The orders of dp-accounting, so that both give the same ε.
ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)
SERIES_TERMS = 1000
LOG_NEGLIGIBLE = -30
# More than the rounding error of a series' sum, which could otherwise cancel a tiny divergence.
ROUNDING_ERROR = 1e-13


def renyi_divergence(noise: float, sampling_rate: float, order: float) -> float:
    """log(A)/(α − 1), where A = E (1 − q + q·exp((2z − 1)/2σ²))^α for z ~ N(0, σ²).

    It is exact at a whole order α, and an upper bound at the others (Mironov, Talwar and Zhang 2019, §3.3).
    """
    if sampling_rate == 0:
        return 0.0
    if noise == 0:
        return math.inf
    if sampling_rate == 1:
        return order / (2 * noise**2)
    log_moment = _whole_moment if order % 1 == 0 else _fractional_moment
    return log_moment(noise, sampling_rate, order) / (order - 1)


def _log_weights(order: float, k: NDArray[np.float64], rate: float) -> NDArray[np.float64]:
    """The log of |α choose k| q^k (1 − q)^(α − k)."""
    from scipy.special import gammaln

    log_binomials = gammaln(order + 1) - gammaln(k + 1) - gammaln(order - k + 1)
    return np.asarray(log_binomials + k * math.log(rate) + (order - k) * math.log1p(-rate))


def _whole_moment(noise: float, rate: float, order: float) -> float:
    """log A, by the binomial theorem. The weights add up to 1, so A − 1 is summed, which keeps its digits."""
    k = np.arange(2.0, order + 1)
    exponents = k * (k - 1) / (2 * noise**2)
    log_terms = _log_weights(order, k, rate) + exponents + np.log(-np.expm1(-exponents))
    return float(np.logaddexp.reduce(log_terms, initial=0))


def _fractional_moment(noise: float, rate: float, order: float) -> float:
    """A bound on log A, from a binomial series on each side of the z at which A's two summands are equal.

    The series alternate, and their terms are all added. An order whose series converge slowly gives no bound.
    """
    from scipy.special import log_ndtr

    boundary = 0.5 + noise**2 * (math.log1p(-rate) - math.log(rate))

    def series(k: NDArray[np.float64], side: int) -> NDArray[np.float64]:
        log_masses = log_ndtr(side * (k - boundary) / noise)
        return np.asarray(_log_weights(order, k, rate) + k * (k - 1) / (2 * noise**2) + log_masses)

    counts = np.arange(float(SERIES_TERMS))
    log_terms = np.stack([series(counts, -1), series(order - counts, 1)])
    total = float(np.logaddexp.reduce(log_terms, axis=None))
    return total + ROUNDING_ERROR if log_terms[:, -1].max() < total + LOG_NEGLIGIBLE else math.inf


def epsilon_at_order(order: float, divergence: float, delta: float) -> float:
    """The ε that a Rényi divergence guarantees (Canonne, Kamath and Steinke 2020, Proposition 12)."""
    if -math.expm1(-divergence) < delta**2:  # The total variation distance is then below δ.
        return 0.0
    return max(0.0, divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1))


def exact_epsilon(noise: float, delta: float) -> float:
    """The least ε at `delta`, without sampling."""
    if noise == 0:
        return math.inf
    if _exact_delta(noise, 0) <= delta:
        return 0.0
    return _root_of_falling(lambda epsilon: _exact_delta(noise, epsilon) - delta)


def exact_noise(epsilon: float, delta: float) -> float:
    """The least noise that gives (ε, δ), without sampling."""
    if epsilon == math.inf:
        return 0.0
    return _root_of_falling(lambda noise: _exact_delta(noise, epsilon) - delta)


def _exact_delta(noise: float, epsilon: float) -> float:
    """Φ(1/2σ − εσ) − exp(ε) Φ(−1/2σ − εσ) (Balle and Wang 2018, Theorem 8)."""
    from scipy.special import log_ndtr

    first, second = log_ndtr(np.array([0.5, -0.5]) / noise - epsilon * noise)
    return -math.exp(first) * math.expm1(min(0, epsilon + second - first))


def _root_of_falling(function: Callable[[float], float]) -> float:
    from scipy.optimize import brentq

    low = high = 1.0
    while function(high) > 0:
        low, high = high, 2 * high
    while function(low) <= 0:
        low, high = low / 2, low
    return float(brentq(function, low, high, xtol=1e-13 * low))
