"""Combining a cohort's results. They arrive a chunk at a time, with clients on the first axis."""

import torch
from torch import Tensor


def finite_rows(stack: Tensor) -> Tensor:
    """For each client, whether all its values are finite. The extremes tell without a full-size mask."""
    return stack.amax(-1).isfinite() & stack.amin(-1).isfinite()


class WeightedMean:
    """Σ q_k v_k / Σ q_k."""

    def __init__(self, like: Tensor) -> None:
        self._sum = torch.zeros_like(like)
        self._total = like.new_zeros(())

    def add(self, stack: Tensor, shares: Tensor) -> None:
        self._sum += torch.tensordot(shares, stack, dims=1)
        self._total += shares.sum()

    def result(self) -> Tensor:
        return self._sum / self._total


class BufferMerge:
    """A module's buffer after a round: the weighted mean of real numbers, the maximum of integers.

    An entry that no client changed keeps its bits, so constants survive, infinite masks included.
    """

    def __init__(self, start: Tensor) -> None:
        self._start = start
        self._changed = torch.zeros_like(start, dtype=torch.bool)
        self._mean = WeightedMean(start)
        self._largest: Tensor | None = None

    def sound_rows(self, stack: Tensor) -> Tensor:
        """For each client, whether every entry that it changed is finite."""
        return (stack.isfinite() | self._unchanged(stack)).reshape(len(stack), self._start.numel()).all(1)

    def add(self, stack: Tensor, shares: Tensor) -> None:
        if stack.is_floating_point():
            self._changed |= ~self._unchanged(stack).all(0)
            self._mean.add(stack, shares)
        else:
            largest = stack.amax(0)
            self._largest = largest if self._largest is None else self._largest.maximum(largest)

    def result(self) -> Tensor:
        if self._largest is not None:
            return self._largest
        return torch.where(self._changed, self._mean.result(), self._start)

    def _unchanged(self, stack: Tensor) -> Tensor:
        return (stack == self._start) | (stack.isnan() & self._start.isnan())
