"""The privacy that rounds of the Gaussian mechanism spend, from dp-accounting."""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dp_accounting
from dp_accounting.pld import privacy_loss_distribution

from widefed.algorithms.privacy import Gaussian, rounded_up
from widefed.errors import InputError

# The search for a target ε stays within these. With less noise, the PLD's grid also outgrows memory.
LEAST_NOISE, MOST_NOISE = 0.3, 1e4


def epsilon_after(privacy: Gaussian, rate: float, rounds: int) -> float:
    """ε at `privacy.delta`, where a client is added or removed, for Poisson cohorts at `rate`."""
    if not rounds:
        return 0.0
    if not privacy.noise:
        return math.inf
    one = _one_round(privacy.accountant, privacy.noise, rate)
    with _quietly():
        if privacy.accountant == "pld":
            return float(one.self_compose(rounds).get_epsilon_for_delta(privacy.delta))
        return float(dp_accounting.rdp.compute_epsilon(one.orders, rounds * one.rdp, privacy.delta)[0])


@functools.lru_cache(maxsize=256)
def _one_round(accountant: str, noise: float, rate: float) -> Any:
    if accountant == "pld":
        return privacy_loss_distribution.from_gaussian_mechanism(noise, sampling_prob=rate)
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    with _quietly():
        return dp_accounting.rdp.RdpAccountant().compose(event)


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
def calibrated(privacy: Gaussian, rate: float, rounds: int) -> Gaussian:
    """With its noise filled in, and sure to keep to its `epsilon` over this many rounds."""
    if privacy.noise is None:
        privacy = replace(privacy, noise=_least_noise(privacy, rate, rounds))
    assert privacy.noise is not None
    if privacy.accountant == "pld" and 0 < privacy.noise < LEAST_NOISE:
        raise InputError(f"The pld accountant needs noise of at least {LEAST_NOISE}. Use accountant=rdp.")
    if privacy.epsilon is not None and (spent := epsilon_after(privacy, rate, rounds)) > privacy.epsilon:
        raise InputError(
            f"With noise {privacy.noise:g}, {rounds:,} rounds would spend ε = {spent:.4g}, which is over the "
            f"target of {privacy.epsilon:g}. For that many, start a run that gives epsilon and leaves noise "
            "out."
        )
    return privacy


def _least_noise(privacy: Gaussian, rate: float, rounds: int) -> float:
    """To four digits, rounded up. The search comes from above, where the accountants are quick."""
    from scipy.optimize import brentq

    def excess(noise: float) -> float:
        assert privacy.epsilon is not None
        return min(epsilon_after(replace(privacy, noise=noise), rate, rounds), 1e9) - privacy.epsilon

    enough = MOST_NOISE
    if excess(enough) > 0:
        raise InputError(
            f"No noise keeps {rounds:,} rounds within ε = {privacy.epsilon:g}. Raise epsilon or delta."
        )
    while excess(lower := max(LEAST_NOISE, enough / 2)) <= 0:
        if lower == LEAST_NOISE:
            return lower
        enough = lower
    root = brentq(excess, lower, enough, rtol=1e-6)
    return rounded_up(root * (1 + 2e-6))
