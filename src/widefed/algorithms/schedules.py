"""Schedules for the clients' learning rate. In the formulas, t counts rounds from 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from widefed.parts import BelowOne, Count, Part, UpToOne, Whole, by_name


@dataclass(frozen=True)
class Schedule(Part):
    """With a warm-up of W rounds, the factor is t/W up to round W. Then the schedule starts, at t − W."""

    warmup: Whole | None = field(default=None, kw_only=True)

    def factor(self, round_number: int) -> float:
        """What `lr` is multiplied by in this round."""
        warmup = self.warmup or 0
        return round_number / warmup if round_number <= warmup else self.after_warmup(round_number - warmup)

    def after_warmup(self, round_number: int) -> float:
        raise NotImplementedError

    def warnings(self, rounds: int) -> Iterator[str]:
        """For a run of this many rounds. It is not refused, because it may be extended later."""
        if self.warmup and self.warmup > rounds:
            yield (
                f"The warm-up of lr_schedule takes {self.warmup:,} rounds and the run has {rounds:,}, so the "
                f"learning rate reaches only {self.factor(rounds):.2g} times lr. Shorten the warm-up, "
                "which counts rounds and not local steps."
            )


@dataclass(frozen=True)
class Constant(Schedule):
    name = "constant"

    def after_warmup(self, round_number: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Exponential(Schedule):
    """decay^(t−1)."""

    name = "exponential"
    decay: UpToOne = 0.99

    def after_warmup(self, round_number: int) -> float:
        return self.decay ** (round_number - 1)


@dataclass(frozen=True)
class Step(Schedule):
    """decay^⌊(t−1)/every⌋."""

    name = "step"
    every: Count = 30
    decay: UpToOne = 0.1

    def after_warmup(self, round_number: int) -> float:
        return self.decay ** ((round_number - 1) // self.every)


@dataclass(frozen=True)
class InverseSqrt(Schedule):
    """1/√t."""

    name = "inverse-sqrt"

    def after_warmup(self, round_number: int) -> float:
        return 1 / math.sqrt(round_number)


@dataclass(frozen=True)
class Cosine(Schedule):
    """final + (1 − final)·(1 + cos(π·min(1, (t−1)/(rounds − W))))/2.

    `rounds` includes the warm-up. It is fixed when a run starts, so that extending the run does not
    rewrite its past.
    """

    name = "cosine"
    rounds: Count | None = None
    final: BelowOne = 0.0

    def after_warmup(self, round_number: int) -> float:
        assert self.rounds is not None
        angle = math.pi * min(1.0, (round_number - 1) / max(1, self.rounds - (self.warmup or 0)))
        return self.final + (1 - self.final) * (1 + math.cos(angle)) / 2


SCHEDULES = by_name(Constant, Exponential, Step, InverseSqrt, Cosine)
