"""The ε that rounds of the subsampled Gaussian mechanism spend, from dp-accounting.

That library is slow to import, so the functions import it.
"""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_CEILING, Context
from typing import Any

from widefed.errors import InputError

# The search for a target ε stays within these. With less noise, the PLD's grid also outgrows memory.
MIN_NOISE, MAX_NOISE = 0.3, 1e4


def rounded_up(value: float) -> float:
    """To four digits. Neither ε nor the noise may be stated as less than it is."""
    return float(Context(4, ROUND_CEILING).create_decimal(str(value)))


@functools.lru_cache(maxsize=256)
def epsilon_after(accountant: str, noise: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """ε at `delta` under Poisson sampling, where neighbouring data sets differ by adding or removing one."""
    from dp_accounting import rdp

    if not rounds:
        return 0.0
    if not noise:
        return math.inf
    one = _one_round(accountant, noise, sampling_rate)
    with _quietly():
        if accountant == "pld":
            return float(one.self_compose(rounds).get_epsilon_for_delta(delta))
        return float(rdp.compute_epsilon(one.orders, rounds * one.rdp, delta)[0])


@functools.lru_cache(maxsize=256)
def _one_round(accountant: str, noise: float, sampling_rate: float) -> Any:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp
    from dp_accounting.pld import privacy_loss_distribution

    if accountant == "pld":
        return privacy_loss_distribution.from_gaussian_mechanism(noise, sampling_prob=sampling_rate)
    with _quietly():
        return rdp.RdpAccountant().compose(PoissonSampledDpEvent(sampling_rate, GaussianDpEvent(noise)))


@contextmanager
def _quietly() -> Iterator[None]:
    """The library logs each Rényi order that it leaves out, which only loosens ε. Logging through absl
    would also give the root logger a handler.
    """
    logger, handler = logging.getLogger("absl"), logging.NullHandler()
    was_disabled, logger.disabled = logger.disabled, True
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.disabled = was_disabled


@functools.lru_cache(maxsize=256)
def least_noise(accountant: str, epsilon: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """To four digits, rounded up. The search comes from above, where the accountants are quick."""
    from scipy.optimize import brentq

    def excess(noise: float) -> float:
        return min(epsilon_after(accountant, noise, sampling_rate, rounds, delta), 1e9) - epsilon

    enough = MAX_NOISE
    if excess(enough) > 0:
        raise InputError(f"No noise keeps {rounds:,} rounds within ε = {epsilon:g}. Raise epsilon or delta.")
    while excess(lower := max(MIN_NOISE, enough / 2)) <= 0:
        if lower == MIN_NOISE:
            return lower
        enough = lower
    root = brentq(excess, lower, enough, rtol=1e-6)
    return rounded_up(root * (1 + 2e-6))
