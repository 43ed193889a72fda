"""A positive number for each client, such as its speed: given, or drawn once for the whole run."""

import math
import numbers
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from widefed.errors import InputError
from widefed.parts import NonNegative, Part, Positive, by_name, parse_part

Reals = NDArray[np.float64]


@dataclass(frozen=True)
class Distribution(Part):
    def draw(self, clients: int, stream: np.random.Generator) -> Reals:
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Distribution):
    name = "uniform"
    low: Positive
    high: Positive

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise InputError("low must not be above high")

    def draw(self, clients: int, stream: np.random.Generator) -> Reals:
        return stream.uniform(self.low, self.high, clients)


@dataclass(frozen=True)
class LogNormal(Distribution):
    """median·exp(sigma·N(0, 1))."""

    name = "lognormal"
    median: Positive
    sigma: NonNegative = 1.0

    def draw(self, clients: int, stream: np.random.Generator) -> Reals:
        return stream.lognormal(math.log(self.median), self.sigma, clients)


DISTRIBUTIONS: dict[str, type[Distribution]] = by_name(Uniform, LogNormal)


@dataclass(frozen=True)
class Listed(Distribution):
    """One number for all, or one for each client in order."""

    setting: str
    values: tuple[float, ...]

    def __str__(self) -> str:
        return ",".join(str(value).removesuffix(".0") for value in self.values)

    def draw(self, clients: int, stream: np.random.Generator) -> Reals:
        if len(self.values) not in (1, clients):
            raise InputError(
                f"{self.setting} lists {len(self.values):,} numbers, and there are {clients:,} clients."
            )
        return np.resize(self.values, clients)


def read_distribution(setting: str, value: object) -> Distribution:
    if isinstance(value, numbers.Number) or (isinstance(value, str) and not value.strip()[:1].isalpha()):
        try:
            values = tuple(float(piece) for piece in str(value).split(","))
        except ValueError:
            values = (math.nan,)
        if not all(0 < each < math.inf for each in values):
            raise InputError(
                f"{setting} should be a number above 0, one for each client, or a distribution such as "
                f"lognormal:median=1000,sigma=1 (got {str(value)[:60]!r})."
            )
        return Listed(setting, values)
    return parse_part(setting, value, DISTRIBUTIONS)
