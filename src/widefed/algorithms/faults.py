"""Simulated faulty clients, to try robust aggregators on."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.requirements import Breaks, Property, Requirement
from widefed.algorithms.stages import StageContext, UpdateStage
from widefed.errors import InputError
from widefed.parts import BelowOne, NonNegative, Whole, by_name, share_of
from widefed.randomness import Purpose

DEFAULT_SHARE = 0.2


@dataclass(frozen=True)
class Fault(UpdateStage):
    """Either a `share` of all clients is faulty throughout, or `per_round` members of each cohort are."""

    alters_updates: ClassVar[bool] = True
    share: BelowOne | None = None
    per_round: Whole | None = None

    def __post_init__(self) -> None:
        if self.share is not None and self.per_round is not None:
            raise InputError("give share or per_round, not both")
        if self.per_round is None and self.share is None:
            object.__setattr__(self, "share", DEFAULT_SHARE)

    def requirements(self) -> Iterator[Requirement]:
        if self.per_round:
            clause = "with per_round faults, one client's presence changes another's update"
            yield Breaks(Property.INDEPENDENT_CLIENTS, clause, "Use share instead.")

    def transform(self, updates: Tensor, context: StageContext) -> Tensor:
        if not len(context.faulty) or not (is_faulty := np.isin(context.clients, context.faulty)).any():
            return updates
        rows = torch.from_numpy(np.flatnonzero(is_faulty)).to(updates.device)
        streams = context.streams(Purpose.FAULTS, context.clients[is_faulty])
        return updates.index_copy(0, rows, self.corrupt(updates[rows], streams))

    def count_among(self, clients: int) -> int:
        """How many are faulty throughout, to the nearest client."""
        return math.floor(share_of(self.share or 0, clients) + 0.5)

    def corrupt(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        """`updates` has a row for each faulty client, and `streams` a generator."""
        return updates


@dataclass(frozen=True)
class LabelFlip(Fault):
    """Train with the label C − 1 − y in place of y, where there are C classes."""

    name = "label-flip"
    alters_updates = False

    @staticmethod
    def flipped(labels: Tensor, classes: int) -> Tensor:
        return torch.where(labels >= 0, classes - 1 - labels, labels)


@dataclass(frozen=True)
class SignFlip(Fault):
    """Send −scale·Δ."""

    name = "sign-flip"
    scale: NonNegative = 1.0

    def corrupt(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        return -self.scale * updates


@dataclass(frozen=True)
class Noise(Fault):
    """Send Δ + deviation·N(0, I)."""

    name = "noise"
    deviation: NonNegative = 1.0

    def corrupt(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        draws = np.stack([stream.standard_normal(updates.shape[-1]) for stream in streams])
        return updates + torch.from_numpy(self.deviation * draws).to(updates)


FAULTS: dict[str, type[Fault]] = by_name(LabelFlip, SignFlip, Noise)
