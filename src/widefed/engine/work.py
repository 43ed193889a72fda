"""What an executor is asked to do, and what it hands back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from widefed.algorithms.optimizers import Optimizer
from widefed.data.federation import Examples, Indices
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, stream

# Row numbers are drawn a block at a time, so that memory does not grow with the number of steps.
STEPS_PER_BLOCK = 512


@dataclass(frozen=True)
class LocalWork:
    """The shape of a client's training, which runs must share to be stacked."""

    optimizer: Optimizer
    batch_size: int | None  # None is the client's whole data.
    epochs: int | None  # Exactly one of these two is set.
    steps: int | None

    def largest_batch(self, examples: int) -> int:
        return min(self.batch_size or examples, examples)

    def _largest_batches(self, sizes: Indices) -> Indices:
        return sizes if self.batch_size is None else np.minimum(sizes, self.batch_size)

    def examples_seen(self, sizes: Indices) -> Indices:
        """For clients of these sizes."""
        return self.epochs * sizes if self.epochs else (self.steps or 0) * self._largest_batches(sizes)

    def batch_sizes(self, sizes: Indices) -> list[int]:
        """Every size of batch that clients of these sizes take."""
        whole = self._largest_batches(sizes)
        last = sizes % np.maximum(whole, 1) if self.epochs else whole
        return sorted(set(np.union1d(whole, last).tolist()) - {0})

    def batches(self, held: Indices, seed: int, round_number: int, client: int) -> Iterator[Indices]:
        """A client's batches in order, as blocks of row numbers with shape [steps, batch size].

        Every client yields equally many blocks, some perhaps empty, so a stack can take them abreast.
        An epoch is a block of whole batches and a block with the smaller last one. Counted steps run
        on from one shuffle into the next, so their batches are all whole.
        """
        size = self.largest_batch(len(held))
        shuffles = self._shuffles(held, seed, round_number, client)
        if self.epochs is not None:
            whole = len(held) // size * size
            for _ in range(self.epochs):
                rows = next(shuffles)
                yield rows[:whole].reshape(-1, size)
                yield rows[whole:].reshape(int(whole < len(held)), len(held) - whole)
            return
        assert self.steps is not None
        rows = np.empty(0, np.int64)
        for taken in range(0, self.steps, STEPS_PER_BLOCK):
            steps = min(STEPS_PER_BLOCK, self.steps - taken)
            missing = -((len(rows) - steps * size) // len(held))
            rows = np.concatenate([rows, *(next(shuffles) for _ in range(missing))])
            yield rows[: steps * size].reshape(steps, size)
            rows = rows[steps * size :]

    def _shuffles(self, held: Indices, seed: int, round_number: int, client: int) -> Iterator[Indices]:
        if self.largest_batch(len(held)) == len(held):
            while True:
                yield held
        rng = stream(seed, Purpose.BATCHES, round_number, client)
        while True:
            yield rng.permutation(held)


@dataclass(frozen=True)
class Assignment:
    """One run's round."""

    start: ModelState
    data: Examples
    cohort: Indices  # None of its members is empty.
    seed: int
    round_number: int
    lr: float
    weight_decay: float


@dataclass(frozen=True)
class Trained:
    """Some clients of one assignment after local training, one to a row. Valid until the next is yielded."""

    assignment: int  # Its position among those given.
    clients: Indices
    weights: Tensor
    buffers: dict[str, Tensor]
    loss_sums: Tensor  # Σ over steps of batch size × batch loss


class Executor(Protocol):
    def train(self, assignments: Sequence[Assignment]) -> Iterator[Trained]:
        """Train every member of every cohort."""
