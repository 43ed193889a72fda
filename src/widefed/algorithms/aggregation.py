"""Combining a cohort's results. They arrive a chunk at a time, with clients on the first axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from widefed.algorithms.requirements import Breaks, Property, Requirement
from widefed.parts import Part


def all_finite(values: Tensor) -> bool:
    """One pass usually tells, because a sum is finite only if all its terms are."""
    return math.isfinite(values.sum().item()) or bool(finite_rows(values[None]))


def finite_rows(stack: Tensor) -> Tensor:
    """For each client, whether all its values are finite. The extremes tell without a full-size mask."""
    rows = stack.reshape(len(stack), -1)
    return rows.amax(1).isfinite() & rows.amin(1).isfinite()


class Accumulator(Protocol):
    def add(self, stack: Tensor, shares: Tensor, clients: Sequence[int]) -> None: ...

    def result(self) -> Tensor:
        """It is asked for once, and the caller may overwrite it."""


@dataclass(frozen=True)
class AggregationContext:
    """What an aggregator may need to know of its round."""

    expected: int  # How many updates a full round has.
    weights: Tensor  # The global ones.
    shapes: Sequence[torch.Size]  # Of the trained parameters.
    seed: int
    secret: bytes = field(repr=False)
    round_number: int


@dataclass(frozen=True)
class Aggregator(Part):
    # A weighted sum streams through the chunks. Any other rule holds the whole cohort's updates.
    is_weighted_sum: ClassVar[bool] = False
    # It divides the plain sum by the expected cohort, and has a result even if no update arrives.
    uses_expected_cohort: ClassVar[bool] = False
    merges_buffers: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        if not self.is_weighted_sum:
            yield Breaks(Property.WEIGHTED_SUM, f"{self.name} does not add the updates up")

    def accumulator(self, like: Tensor, context: AggregationContext) -> Accumulator:
        """For one entry of the clients' messages. It may use the memory of `like`."""
        raise NotImplementedError

    def buffer_accumulator(self, like: Tensor) -> Accumulator:
        """Each entry of its result lies within the clients' range, so a variance stays positive."""
        raise NotImplementedError

    def check_cohort(self, size: int) -> None:
        """Raise `InputError` if the rule is undefined for this many updates."""


@dataclass(frozen=True)
class Mean(Aggregator):
    name = "mean"
    is_weighted_sum = True

    def accumulator(self, like: Tensor, context: AggregationContext) -> Accumulator:
        return WeightedMean(like)

    def buffer_accumulator(self, like: Tensor) -> Accumulator:
        return WeightedMean(like)


class WeightedMean:
    """Σ q_k v_k / Σ q_k, in the memory of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.sum = like.zero_()
        self.total = like.new_zeros(())

    def add(self, stack: Tensor, shares: Tensor, clients: Sequence[int]) -> None:
        self.sum.view(1, -1).addmm_(shares[None], stack.reshape(len(stack), -1))
        self.total += shares.sum()

    def result(self) -> Tensor:
        return self.sum.div_(self.total)


class BufferMerge:
    """Flat buffers of one type after a round: the aggregate of real numbers, the maximum of integers.

    An entry that no client changed keeps its bits, so constants survive, infinite masks included.
    """

    def __init__(self, start: Tensor, aggregator: Aggregator) -> None:
        self._start = start
        self.changed = torch.zeros_like(start, dtype=torch.bool)
        self.reals = aggregator.buffer_accumulator(torch.empty_like(start))
        self.largest: Tensor | None = None
        self._was_nan = None if all_finite(start) else start.isnan()

    def valid_rows(self, stack: Tensor) -> Tensor:
        """For each client, whether every entry that it changed is finite."""
        return (stack.isfinite() | self._unchanged(stack)).all(1)

    def add(self, stack: Tensor, shares: Tensor, clients: Sequence[int]) -> None:
        if stack.is_floating_point():
            self.changed |= ~self._unchanged(stack).all(0)
            self.reals.add(stack, shares, clients)
        else:
            largest = stack.amax(0)
            self.largest = largest if self.largest is None else self.largest.maximum(largest)

    def result(self) -> Tensor:
        if self.largest is not None:
            return self.largest
        return torch.where(self.changed, self.reals.result(), self._start)

    def _unchanged(self, stack: Tensor) -> Tensor:
        same = stack == self._start
        return same if self._was_nan is None else same | (stack.isnan() & self._was_nan)
