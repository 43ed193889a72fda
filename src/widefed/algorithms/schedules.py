"""Schedules for the clients' learning rate. In the formulas, t counts rounds from 1."""

import math
from dataclasses import dataclass

from widefed.parts import BelowOne, Count, Part, UpToOne, by_name


@dataclass(frozen=True)
class Schedule(Part):
    def factor(self, round_number: int) -> float:
        """What `lr` is multiplied by in this round."""
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Schedule):
    name = "constant"

    def factor(self, round_number: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Exponential(Schedule):
    """decay^(t−1)."""

    name = "exponential"
    decay: UpToOne = 0.99

    def factor(self, round_number: int) -> float:
        return self.decay ** (round_number - 1)


@dataclass(frozen=True)
class Step(Schedule):
    """decay^⌊(t−1)/every⌋."""

    name = "step"
    every: Count = 30
    decay: UpToOne = 0.1

    def factor(self, round_number: int) -> float:
        return self.decay ** ((round_number - 1) // self.every)


@dataclass(frozen=True)
class InverseSqrt(Schedule):
    """1/√t."""

    name = "inverse-sqrt"

    def factor(self, round_number: int) -> float:
        return 1 / math.sqrt(round_number)


@dataclass(frozen=True)
class Cosine(Schedule):
    """final + (1 − final)·(1 + cos(π·min(1, (t−1)/rounds)))/2.

    `rounds` is fixed when a run starts, so that extending the run does not rewrite its past.
    """

    name = "cosine"
    rounds: Count | None = None
    final: BelowOne = 0.0

    def factor(self, round_number: int) -> float:
        assert self.rounds is not None
        angle = math.pi * min(1.0, (round_number - 1) / self.rounds)
        return self.final + (1 - self.final) * (1 + math.cos(angle)) / 2


SCHEDULES = by_name(Constant, Exponential, Step, InverseSqrt, Cosine)
