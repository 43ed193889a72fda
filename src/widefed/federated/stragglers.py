"""The `straggler_share` setting: clients drawn in each round that cannot finish. Li et al. 2020."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from widefed.config.settings import Settings
from widefed.data.federation import Indices
from widefed.engine.work import LocalWork
from widefed.errors import InputError
from widefed.parts import share_of
from widefed.randomness import Purpose, stream


@dataclass(frozen=True)
class Stragglers:
    share: float
    partial: bool  # Whether the server takes their work. Otherwise they are late.
    units: Indices  # For each client, the steps of an epoch if it takes several epochs, and otherwise 1.

    @classmethod
    def of(
        cls, settings: Settings, work: LocalWork, sizes: Indices, steps: Indices, cohort_size: int
    ) -> Self | None:
        if settings.straggler_share is None:
            return None
        share, partial = settings.straggler_share, settings.stragglers == "partial"
        if share_of(share, cohort_size) < 1:
            raise InputError(
                f"A straggler_share of {share:g} of a cohort of {cohort_size:,} is no client. Raise it, or "
                "per_round."
            )
        if share == 1 and not partial:
            raise InputError(
                "With straggler_share 1 every client would be dropped. Lower it, or set stragglers to "
                "partial."
            )
        if partial and steps.max() == 1:
            raise InputError(
                "Clients take one step in a round, so a straggler cannot take fewer. Give them more local "
                "work, or set stragglers to drop."
            )
        epoch = work.steps_per_epoch(sizes)
        return cls(share, partial, np.where((steps > epoch) & bool(work.epochs), epoch, 1))

    def draw(self, cohort: Indices, steps: Indices, seed: int, round_number: int) -> tuple[Indices, Indices]:
        """⌊share·n⌋ of the cohort, and their steps: of E epochs, or steps, uniformly from 1 to E − 1."""
        rng = stream(seed, Purpose.STRAGGLERS, round_number)
        slow = rng.permutation(cohort)[: math.floor(share_of(self.share, len(cohort)))]
        units = self.units[slow]
        return slow, units * rng.integers(1, np.maximum(-(-steps[slow] // units), 2))
