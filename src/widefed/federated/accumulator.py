"""Aggregating a round's accepted replies as they arrive, on one rank or on several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.algorithms.aggregation import (
    AggregationContext,
    Aggregator,
    BufferMerge,
    WeightedMean,
    all_finite,
)
from widefed.algorithms.views import UPDATE, Named
from widefed.data.federation import Indices
from widefed.federated.messages import MessageSpec
from widefed.federated.replies import Replies
from widefed.ranks import Ranks

# The buffers of one type. They are merged as one vector, because a model may have hundreds of small ones.
Names = tuple[str, ...]


@dataclass(frozen=True)
class RankTotals:
    """What one rank's accumulator tells the others, beside its sums."""

    accepted: int
    weight: int
    largest: dict[Names, Tensor]  # Of the buffers that hold whole numbers.
    replies: list[tuple[Replies, float]]  # With their discounts, if the aggregator needs every update.


class RoundAccumulator:
    """`weights` has an entry for every client, and `members` are those that are due to reply."""

    def __init__(
        self,
        aggregator: Aggregator,
        context: AggregationContext,
        messages: MessageSpec,
        buffers: dict[str, Tensor],
        weights: Indices,
        members: Indices,
        ranks: Ranks,
        new_vector: Callable[[], Tensor],
    ) -> None:
        self.accepted = self.weight = 0
        self._messages, self._buffers, self._weights, self._ranks = messages, buffers, weights, ranks
        self._like = context.weights
        self._entries = {
            key: aggregator.accumulator(
                new_vector() if shape == self._like.shape else self._like.new_empty(shape), context
            )
            for key, shape in messages.shapes_sent.items()
        }
        # Shares that sum to 1 keep a sum of large updates from overflowing.
        self._scale = 1 if aggregator.uses_expected_cohort else weights[members].sum()
        by_type: dict[torch.dtype, list[str]] = {}
        for name in messages.merged_buffers:
            if buffers[name].numel():
                by_type.setdefault(buffers[name].dtype, []).append(name)
        self._merges = {
            tuple(names): BufferMerge(torch.cat([buffers[name].flatten() for name in names]), aggregator)
            for names in by_type.values()
        }
        self._holds_back = ranks.size > 1 and not aggregator.is_weighted_sum
        self._held: list[tuple[Replies, float]] = []

    def valid(self, replies: Replies) -> NDArray[np.bool_]:
        """For each client, whether everything that it changed is finite."""
        valid = replies.finite()
        for names, merge in self._merges.items():
            if self._is_real(names) and not all_finite(stack := _joined(replies, names)):
                valid &= merge.valid_rows(stack).cpu().numpy()
        return valid

    def _is_real(self, names: Names) -> bool:
        return self._buffers[names[0]].is_floating_point()

    @torch.no_grad()
    def add(self, replies: Replies, discount: float) -> None:
        if self._holds_back:
            self._held.append((replies.as_sent("cpu"), discount))
            return
        weights, clients = self._weights[replies.clients], replies.clients.tolist()
        shares = torch.from_numpy(weights / self._scale).to(self._like)
        for key, stack in replies.message.items():
            discounted = discount * stack if key == UPDATE and discount != 1 else stack
            self._entries[key].add(discounted, shares, clients)
        for names, merge in self._merges.items():
            merge.add(_joined(replies, names), shares, clients)
        self.accepted += len(clients)
        self.weight += int(weights.sum())

    def totals(self) -> RankTotals:
        largest = {
            names: each.largest.cpu() for names, each in self._merges.items() if each.largest is not None
        }
        return RankTotals(self.accepted, self.weight, largest, self._held)

    def all_reduce(self, ranks: Sequence[RankTotals]) -> None:
        """Make every rank's accumulator the one that a single process would have."""
        if self._holds_back:
            self._holds_back = False
            for replies, discount in (each for totals in ranks for each in totals.replies):
                self.add(replies.as_sent(self._like.device), discount)
            return
        self.accepted, self.weight = sum(each.accepted for each in ranks), sum(each.weight for each in ranks)
        means, changes = list(self._entries.values()), {}
        for names, merge in self._merges.items():
            if self._is_real(names):
                means.append(merge.reals)
                changes[names] = merge.changed.to(self._like)
            elif found := [each.largest[names] for each in ranks if names in each.largest]:
                merge.largest = torch.stack(found).amax(0).to(self._like.device)
        sums = [part for mean in means if isinstance(mean, WeightedMean) for part in (mean.sum, mean.total)]
        self._ranks.all_reduce([*sums, *changes.values()])
        for names, count in changes.items():
            self._merges[names].changed = count > 0

    def aggregate(self) -> Named:
        return self._messages.as_received({key: each.result() for key, each in self._entries.items()})

    def buffers(self) -> dict[str, Tensor]:
        merged = dict(self._buffers)
        for names, merge in self._merges.items():
            pieces = merge.result().split([merged[name].numel() for name in names])
            merged |= {
                name: piece.view(merged[name].shape) for name, piece in zip(names, pieces, strict=True)
            }
        return merged


def _joined(replies: Replies, names: Names) -> Tensor:
    count = len(replies.clients)
    return torch.cat([replies.buffers[name].reshape(count, -1) for name in names], 1)
