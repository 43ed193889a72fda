"""What an executor is asked to do, and what it hands back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from widefed.algorithms.optimizers import Optimizer
from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, stream

# Row numbers are drawn a block at a time, so that memory does not grow with the number of steps.
STEPS_PER_BLOCK = 512


@dataclass(frozen=True)
class LocalWork:
    """One client's training in one round. Exactly one of `epochs` and `steps` is set."""

    optimizer: Optimizer
    weight_decay: float
    batch_size: int | None  # None is the client's whole data.
    epochs: int | None
    steps: int | None
    seed: int

    def largest_batch(self, examples: int) -> int:
        return min(self.batch_size or examples, examples)

    def batches(self, round_number: int, client: int, span: range) -> Iterator[Indices]:
        """A client's batches in order, as blocks of row numbers with shape [steps, batch size].

        Every client yields equally many blocks, some perhaps empty, so a stack can take them abreast.
        An epoch is a block of whole batches and a block with the smaller last one. Counted steps run
        on from one shuffle into the next, so their batches are all whole.
        """
        size = self.largest_batch(len(span))
        shuffles = self._shuffles(round_number, client, span)
        if self.epochs is not None:
            whole = len(span) // size * size
            for _ in range(self.epochs):
                rows = next(shuffles)
                yield rows[:whole].reshape(-1, size)
                yield rows[whole:].reshape(int(whole < len(span)), len(span) - whole)
            return
        assert self.steps is not None
        rows = np.empty(0, np.int64)
        for taken in range(0, self.steps, STEPS_PER_BLOCK):
            steps = min(STEPS_PER_BLOCK, self.steps - taken)
            missing = -((len(rows) - steps * size) // len(span))
            rows = np.concatenate([rows, *(next(shuffles) for _ in range(missing))])
            yield rows[: steps * size].reshape(steps, size)
            rows = rows[steps * size :]

    def _shuffles(self, round_number: int, client: int, span: range) -> Iterator[Indices]:
        rows = np.arange(span.start, span.stop)
        if self.largest_batch(len(span)) == len(span):
            while True:
                yield rows
        rng = stream(self.seed, Purpose.BATCHES, round_number, client)
        while True:
            yield rng.permutation(rows)


@dataclass(frozen=True)
class Trained:
    """Some clients after local training, one to a row. Valid until the executor yields again."""

    clients: Indices
    weights: Tensor
    buffers: dict[str, Tensor]
    loss_sums: Tensor  # Σ over steps of batch size × batch loss
    examples_seen: Indices


class Executor(Protocol):
    def train(self, start: ModelState, cohort: Indices, round_number: int, lr: float) -> Iterator[Trained]:
        """Train each member of `cohort`, none of them empty, from `start`."""
