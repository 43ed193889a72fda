"""What an executor is asked to do, and what it hands back."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
from torch import Tensor

from widefed.algorithms.optimizers import Optimizer
from widefed.data.federation import BatchKey, Examples, Indices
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
    replacement: bool = False  # Whether a shuffle gives way to as many independent draws.

    def largest_batch(self, examples: int) -> int:
        return min(self.batch_size or examples, examples)

    def _largest_batches(self, sizes: Indices) -> Indices:
        return sizes if self.batch_size is None else np.minimum(sizes, self.batch_size)

    def steps_per_epoch(self, sizes: Indices) -> Indices:
        """For clients of these sizes."""
        return -(-sizes // np.maximum(self._largest_batches(sizes), 1))

    def usual_steps(self, sizes: Indices) -> Indices:
        return (
            self.epochs * self.steps_per_epoch(sizes) if self.epochs else (self.steps or 0) * np.sign(sizes)
        )

    def examples_seen(self, sizes: Indices, steps: Indices) -> Indices:
        batch = self._largest_batches(sizes)
        if not self.epochs:
            return steps * batch
        epoch = np.maximum(self.steps_per_epoch(sizes), 1)
        seen: Indices = steps // epoch * sizes + steps % epoch * batch
        return seen

    def steps_within(self, sizes: Indices, examples: Indices) -> Indices:
        """The most steps that see no more than this many examples."""
        batch = np.maximum(self._largest_batches(sizes), 1)
        if not self.epochs:
            return examples // batch
        epoch = np.maximum(sizes, 1)
        steps: Indices = examples // epoch * self.steps_per_epoch(sizes) + examples % epoch // batch
        return steps

    def batch_sizes(self, sizes: Indices) -> list[int]:
        """Every size of batch that clients of these sizes take."""
        whole = self._largest_batches(sizes)
        last = sizes % np.maximum(whole, 1) if self.epochs else whole
        return sorted(set(np.union1d(whole, last).tolist()) - {0})

    def batches(
        self, held: Indices, steps: int, seed: int, round_number: int, client: int
    ) -> Iterator[Indices]:
        """A client's batches in order, as blocks of row numbers with shape [steps, batch size].

        An epoch is a block of whole batches and a block with the smaller last one, perhaps empty, so that
        a stack can take its clients' blocks abreast. Counted steps run on from one shuffle into the next,
        so their batches are all whole.
        """
        size = self.largest_batch(len(held))
        shuffles = self._shuffles(held, seed, round_number, client)
        if self.epochs is not None:
            whole = len(held) // size * size
            for left in range(steps, 0, len(held) // -size):
                rows = next(shuffles)
                yield rows[:whole].reshape(-1, size)[:left]
                yield rows[whole:].reshape(int(whole < len(held)), len(held) - whole)[
                    : int(left * size > whole)
                ]
            return
        rows = np.empty(0, np.int64)
        for taken in range(0, steps, STEPS_PER_BLOCK):
            count = min(STEPS_PER_BLOCK, steps - taken)
            missing = -((len(rows) - count * size) // len(held))
            rows = np.concatenate([rows, *(next(shuffles) for _ in range(missing))])
            yield rows[: count * size].reshape(count, size)
            rows = rows[count * size :]

    def _shuffles(self, held: Indices, seed: int, round_number: int, client: int) -> Iterator[Indices]:
        if self.batch_size is None or (self.batch_size >= len(held) and not self.replacement):
            while True:
                yield held
        rng = stream(seed, Purpose.BATCHES, round_number, client)
        while True:
            yield held[rng.integers(len(held), size=len(held))] if self.replacement else rng.permutation(held)


class StepKind(IntEnum):
    """What the optimiser is given in place of a batch's gradient g, before weight decay."""

    PLAIN = 0  # g
    CORRECTED = 1  # g + λw + c
    GENERAL = 2  # Whatever a function says.


# From flat weights, a row for each client, to the gradients there on the step's batches.
GradientAt = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TaskSetup:
    """How some clients start and step. A tensor has a row for each of them, or broadcasts to that."""

    start: ModelState
    correction: tuple[Tensor, Tensor] | None = None  # λ as a column, and c.
    # It is told which of these clients the rows of the weights are.
    gradient: Callable[[slice, Tensor, GradientAt], Tensor] | None = None


@dataclass(frozen=True)
class StepHook:
    """Shows clients' weights at `points` even shares of their steps, of which the last is their end."""

    points: int
    see: Callable[[int, Indices, Tensor], None]  # It gets the point, from 0, some clients, and their weights.

    def stops(self, steps: int) -> list[int]:
        """How many of its steps a client has taken at each point."""
        return [-(-steps * point // self.points) for point in range(1, self.points + 1)]


@dataclass(frozen=True)
class ClientTask:
    """Clients of one run that train from one round's model."""

    set_up: Callable[[Indices], TaskSetup]  # For members of the cohort, just before they train.
    data: Examples
    cohort: Indices  # None of its members is empty.
    steps: Indices  # For each member.
    seed: int
    round_number: int
    lr: float
    weight_decay: float
    step_kind: StepKind = StepKind.PLAIN
    watch: StepHook | None = None

    def batch_keys(self, work: LocalWork, client: int) -> Iterator[BatchKey]:
        """For each of a client's steps in turn."""
        per_epoch = int(work.steps_per_epoch(self.data.sizes_of(np.array([client])))[0])
        for step in itertools.count():
            yield BatchKey(self.seed, self.round_number, client, step // per_epoch, step)


@dataclass(frozen=True)
class Trained:
    """Some clients of one task after local training, one to a row. Valid until the next is yielded."""

    task: int  # Its position among those given.
    clients: Indices
    weights: Tensor
    buffers: dict[str, Tensor]
    loss_sums: Tensor  # Σ over steps of batch size × batch loss


class Executor(Protocol):
    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        """Train every member of every cohort."""
