"""A bound that knows its terms, and the arithmetic that the theorems share."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Self, TypeVar

from widefed.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

COUNTS = ("clients", "per_round", "local_steps", "rounds", "steps", "gradients")
POSITIVE = ("lr", "server_lr", "epsilon")
MAX_ROUNDS = 2**62


class Bound(float):
    """A theorem's bound: a float that is the sum of its terms, and that knows whether the theorem applies.

    Attributes:
        terms: Each term's value, by name.
        conditions: For each of the theorem's conditions on the arguments, whether it is met.

    Example:
        >>> from widefed import theory
        >>> bound = theory.drift_bound(L=1, sigma=1, zeta=0, local_steps=4, lr=0.5)
        >>> bound, bound.terms
        (4.0, {'noise': 4.0, 'heterogeneity': 0.0})
        >>> bound.applies, bound.conditions
        (False, {'lr ≤ 1/(4L)': False})
    """

    terms: dict[str, float]
    conditions: dict[str, bool]

    def __new__(cls, terms: Mapping[str, float], conditions: Mapping[str, bool]) -> Self:
        bound = super().__new__(cls, sum(terms.values()))
        bound.terms, bound.conditions = dict(terms), dict(conditions)
        return bound

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.terms, self.conditions

    @property
    def applies(self) -> bool:
        """Whether every condition is met. Otherwise the theorem promises nothing."""
        return all(self.conditions.values())


def validated(function: Callable[P, R]) -> Callable[P, R]:
    """Convert NumPy and PyTorch scalars to floats, and refuse values that no theorem allows."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **numbers: P.kwargs) -> R:
        for name, value in numbers.items():
            if name != "weights" and value is not None:
                numbers[name] = _number(name, value)
        return function(*arguments, **numbers)

    return checked


def _number(name: str, value: Any) -> float:
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} should be one number (got {value!r}).") from None
    least = 1 if name in (*COUNTS, "beta") else 0
    if name in POSITIVE and not number > 0:
        raise InputError(f"{name} should be above 0 (got {number:g}).")
    if not number >= least:
        raise InputError(f"{name} should be at least {least} (got {number:g}).")
    return number


def divide(numerator: float, denominator: float) -> float:
    """A zero denominator gives +∞."""
    return numerator / denominator if denominator else math.inf


def square(value: float) -> float:
    """Too large a value gives +∞, where a power would raise."""
    return value * value


def at_most(value: float, limit: float) -> bool:
    """A learning rate that was set to its limit meets it, whatever the rounding."""
    return value <= limit * (1 + 1e-12)


def fewest_rounds(bound: Callable[[int], float], epsilon: float) -> float:
    """The least T at which a falling bound is at most ε, or ∞."""
    if not bound(MAX_ROUNDS) <= epsilon:
        return math.inf
    return 1 + bisect.bisect_left(range(1, MAX_ROUNDS), True, key=lambda rounds: bound(rounds) <= epsilon)
