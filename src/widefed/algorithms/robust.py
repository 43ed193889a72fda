"""Robust aggregators, which a minority of faulty updates cannot move far. Every client counts once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from widefed.algorithms.aggregation import Accumulator, AggregationContext, Aggregator
from widefed.algorithms.requirements import Needs, Property, Requirement
from widefed.errors import InputError
from widefed.parts import BelowOne, Count, Whole, share_of

# Distances are summed over this many values at a time, in float64.
VALUES_AT_ONCE = 1 << 22
# Weiszfeld's iteration ends once it moves by this share of the median distance.
WEISZFELD_TOLERANCE, MAX_ITERATIONS = 1e-12, 1000


class Gathered:
    """Holds every update, and gives them to `rule` in client order, so that ties always break alike."""

    def __init__(self, rule: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self._rule, self._shape = rule, like.shape
        self._rows: dict[int, Tensor] = {}

    def add(self, stack: Tensor, shares: Tensor, clients: Sequence[int]) -> None:
        self._rows.update(zip(clients, stack.reshape(len(stack), -1).clone(), strict=True))

    def result(self) -> Tensor:
        updates = torch.stack([self._rows[client] for client in sorted(self._rows)])
        return self._rule(updates).view(self._shape)


def mean_of_middle(updates: Tensor, cut: int) -> Tensor:
    """For each coordinate, the mean without the `cut` smallest and the `cut` largest values."""
    if updates.is_cpu:  # NumPy's vectorised sort is several times as fast along a short axis.
        ordered = torch.from_numpy(np.sort(updates.T.contiguous().numpy(), axis=1))
    else:
        ordered = updates.T.sort(1).values
    return ordered[:, cut : len(updates) - cut].mean(1)


def median(updates: Tensor) -> Tensor:
    """Of an even number, the mean of the middle two."""
    return mean_of_middle(updates, (len(updates) - 1) // 2)


def _gram_around(updates: Tensor, centre: Tensor) -> Tensor:
    """⟨u_i − c, u_j − c⟩. With c among the honest updates, a huge one cannot swamp their distances."""
    gram = updates.new_zeros((len(updates),) * 2, dtype=torch.float64)
    width = max(1, VALUES_AT_ONCE // len(updates))
    for block, middle in zip(updates.split(width, 1), centre.split(width), strict=True):
        offsets = block.double() - middle
        gram.addmm_(offsets, offsets.T)
    return gram


@dataclass(frozen=True)
class Robust(Aggregator):
    is_coordinate_wise: ClassVar[bool] = False

    def combine(self, updates: Tensor) -> Tensor:
        """From [clients, values] to [values]."""
        raise NotImplementedError

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield Needs(
            Property.EQUAL_WEIGHTS,
            f"{self.name} counts each client once, since a faulty one could claim any size",
        )
        yield Needs(Property.SEVERAL_UPDATES, f"{self.name} combines several updates")
        if self.is_coordinate_wise:
            yield Needs(
                Property.DENSE_UPDATES,
                f"{self.name} discards the extreme values of each entry",
                "Use geometric-median, krum or quantize.",
            )

    def accumulator(self, like: Tensor, context: AggregationContext) -> Accumulator:
        return Gathered(self.combine, like)

    def buffer_accumulator(self, like: Tensor) -> Accumulator:
        return Gathered(median, like)


@dataclass(frozen=True)
class Median(Robust):
    """Each coordinate's median. Yin et al. 2018."""

    name = "median"
    is_coordinate_wise = True

    def combine(self, updates: Tensor) -> Tensor:
        return median(updates)


@dataclass(frozen=True)
class TrimmedMean(Robust):
    """Each coordinate's mean over n updates, without the ⌊fraction·n⌋ at either end. Yin et al. 2018."""

    name = "trimmed-mean"
    is_coordinate_wise = True
    fraction: Annotated[BelowOne, Field(lt=0.5)] = 0.2

    def combine(self, updates: Tensor, expected: int = 0) -> Tensor:
        """Those who fail to reply may all be honest, so as many are cut as from a full round."""
        cut = math.floor(share_of(self.fraction, expected or len(updates)))
        return mean_of_middle(updates, min(cut, (len(updates) - 1) // 2))

    def accumulator(self, like: Tensor, context: AggregationContext) -> Accumulator:
        return Gathered(partial(self.combine, expected=context.expected), like)

    def check_cohort(self, size: int) -> None:
        if 0 < share_of(self.fraction, size) < 1:
            raise InputError(
                f"{self} trims nothing from {size} updates. Raise fraction or per_round, or use median."
            )


@dataclass(frozen=True)
class Krum(Robust):
    """The mean of the `keep` updates with the least Σ‖u_i − u_j‖² over their n − f − 2 nearest.

    f is `faulty`, but at most the (n − 3)/2 that the rule tolerates. Blanchard et al. 2017.
    """

    name = "krum"
    faulty: Whole | None = None
    keep: Count = 1

    def combine(self, updates: Tensor) -> Tensor:
        count = len(updates)
        faulty = max(0, min((count - 3) // 2, count if self.faulty is None else self.faulty))
        gram = _gram_around(updates, median(updates))
        distances = (
            (gram.diag()[:, None] + gram.diag() - 2 * gram).nan_to_num_(math.inf).fill_diagonal_(math.inf)
        )
        scores = distances.sort(1).values[:, : max(0, count - faulty - 2)].sum(1)
        # Two updates that are each other's only neighbour tie. Rounding must not decide between them.
        order = (scores / scores.min()).nan_to_num(0).float().argsort(stable=True)
        return updates[order[: min(self.keep, count - faulty)]].mean(0)

    def check_cohort(self, size: int) -> None:
        if size < (fewest := 2 * (self.faulty or 0) + 3):
            raise InputError(f"{self} needs at least {fewest} updates a round, and there are {size}.")
        if self.keep > size - (faulty := (size - 3) // 2 if self.faulty is None else self.faulty):
            raise InputError(
                f"{self} would keep faulty updates, since up to {faulty} of the {size} may be faulty. Lower "
                "keep or faulty."
            )


@dataclass(frozen=True)
class GeometricMedian(Robust):
    """argmin_z Σ‖z − u_k‖. Pillutla et al. 2022.

    It is found by Weiszfeld's iteration, z ← Σ(u_k/d_k)/Σ(1/d_k) with d_k = ‖z − u_k‖.
    """

    name = "geometric-median"

    def combine(self, updates: Tensor) -> Tensor:
        # z stays a mixture of the updates, so the iteration needs only their inner products.
        centre = median(updates)
        gram = _gram_around(updates, centre).cpu().numpy()
        usable = np.isfinite(gram.diagonal())  # An update too far out to measure is ignored.
        gram = gram[usable][:, usable]
        scale = math.sqrt(np.median(gram.diagonal())) if usable.any() else 0.0
        if not scale:  # Most of the updates are one and the same.
            return centre
        # The start is near most updates but on none, which the iteration would be slow to leave.
        shares = 1 / np.maximum(np.sqrt(gram.diagonal()), scale)
        shares /= shares.sum()
        for _ in range(MAX_ITERATIONS):
            squares = gram.diagonal() - 2 * gram @ shares + shares @ gram @ shares
            inverses = 1 / np.sqrt(np.maximum(squares, (1e-6 * scale) ** 2))
            step, shares = inverses / inverses.sum() - shares, inverses / inverses.sum()
            if step @ gram @ step <= (WEISZFELD_TOLERANCE * scale) ** 2:
                break
        return torch.from_numpy(shares).to(updates) @ updates[torch.from_numpy(usable)]
