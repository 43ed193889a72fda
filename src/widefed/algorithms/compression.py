"""Making a client's update smaller to send. A stage returns what the server would unpack."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from widefed.algorithms.requirements import Breaks, Needs, Property, Requirement, needs_small_steps
from widefed.algorithms.stages import StageContext, UpdateStage
from widefed.parts import Count, UpToOne, by_name, share_of
from widefed.randomness import Purpose

INDEX_BYTES = 4
# The name of the client state that holds what compression has left out so far.
RESIDUAL = "residual"


@dataclass(frozen=True)
class Compressor(UpdateStage):
    """This one sends updates whole."""

    name = "none"

    def requirements(self) -> Iterator[Requirement]:
        if self.name != Compressor.name:
            yield Needs(Property.SHARED_INITIALISATION, f"compress {self.name} is made for small updates")
        if self.keeps_client_state:
            yield from needs_small_steps(f"The error feedback of {self.name}")

    def transform(self, updates: Tensor, context: StageContext) -> Tensor:
        """With error feedback, a client adds what was left out to its next update."""
        if self.keeps_client_state:
            updates = updates + context.read_state(RESIDUAL, torch.zeros_like(updates[:1]))
        sent = self.apply(updates, context.streams(Purpose.COMPRESSION, context.clients))
        if self.keeps_client_state:
            context.new_state[RESIDUAL] = updates - sent
        return sent

    def apply(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        """`updates` has a row for each client, and `streams` a generator."""
        return updates

    def bytes_sent(self, length: int, itemsize: int) -> int:
        return length * itemsize


@dataclass(frozen=True)
class TopK(Compressor):
    """Send the ⌈fraction·d⌉ largest entries of Δ + e, and keep the rest as the next e. Stich et al. 2018."""

    name = "topk"
    fraction: UpToOne = 0.01
    feedback: bool = True

    @property
    def keeps_client_state(self) -> bool:
        return self.feedback

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        if self.fraction < 1:
            yield Breaks(
                Property.DENSE_UPDATES,
                f"under {self.name} most clients send 0 for any one entry, so what the others send would be "
                "discarded",
            )

    def _count(self, length: int) -> int:
        return math.ceil(share_of(self.fraction, length))

    def apply(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        kept = updates.abs().topk(self._count(updates.shape[-1]), sorted=False).indices
        return torch.zeros_like(updates).scatter_(-1, kept, updates.gather(-1, kept))

    def bytes_sent(self, length: int, itemsize: int) -> int:
        """Values with their positions, unless the whole vector is smaller."""
        return min(self._count(length) * (itemsize + INDEX_BYTES), length * itemsize)


@dataclass(frozen=True)
class RandK(TopK):
    """Send k = ⌈fraction·d⌉ entries drawn uniformly, times d/k so that the result is unbiased.

    With `feedback` they are not scaled, and the rest is kept, as under topk. Stich et al. 2018.
    """

    name = "randk"
    feedback: bool = False

    def apply(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        length = updates.shape[-1]
        count = self._count(length)
        drawn = np.stack([stream.choice(length, count, replace=False) for stream in streams])
        kept, scale = torch.from_numpy(drawn).to(updates.device), 1 if self.feedback else length / count
        return torch.zeros_like(updates).scatter_(-1, kept, scale * updates.gather(-1, kept))


@dataclass(frozen=True)
class Quantize(Compressor):
    """Round each entry to one of 2^bits even levels between the extremes of its bucket.

    It goes up with probability (x − below)/(above − below), so the result is unbiased. Konečný et al. 2016.
    """

    name = "quantize"
    bits: Annotated[Count, Field(le=16)] = 8
    bucket: Count = 512

    def apply(self, updates: Tensor, streams: Iterable[np.random.Generator]) -> Tensor:
        length, top = updates.shape[-1], 2**self.bits - 1
        size = min(self.bucket, length)
        # Copies of the last entry fill its bucket without widening it.
        padded = torch.cat([updates, updates[:, -1:].expand(-1, -length % size)], 1)
        draws = np.stack([stream.random(padded.shape[1], np.float32) for stream in streams])
        buckets, chances = (
            each.view(len(updates), -1, size) for each in (padded, torch.from_numpy(draws).to(updates))
        )
        low = buckets.amin(-1, keepdim=True)
        gap = (buckets.amax(-1, keepdim=True) - low) / top
        positions = (buckets - low) / gap.where(gap != 0, 1)
        below = positions.floor()
        levels = (below + (chances < positions - below)).clamp_(max=top)
        return torch.addcmul(low, levels, gap).flatten(1)[:, :length]

    def bytes_sent(self, length: int, itemsize: int) -> int:
        """The levels, and each bucket's two extremes."""
        return math.ceil(length * self.bits / 8) + 2 * itemsize * math.ceil(length / self.bucket)


COMPRESSORS = by_name(Compressor, TopK, RandK, Quantize)
