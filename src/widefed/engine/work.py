"""What an executor is asked to do, and what it returns. `TaskSetup` describes a local step."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.distributions import Reals
from widefed.algorithms.optimizers import Optimizer
from widefed.algorithms.views import Named
from widefed.data.federation import BatchKey, Examples, Indices, offsets_of
from widefed.engine.learner import Learner, ModelState
from widefed.engine.own_loss import ClientValues, OwnLoss
from widefed.engine.private.made_up import made_up_like
from widefed.randomness import Purpose, stream

# Row numbers are drawn a block at a time, so that memory does not grow with the number of steps.
STEPS_PER_BLOCK = 512
MADE_UP_ROWS = 64


@dataclass(frozen=True)
class LocalWork:
    """A client's optimiser and batches. Runs must agree on these to be stacked."""

    optimizer: Optimizer
    batch_size: int | None  # None means all of the client's examples.
    epochs: int | None  # Exactly one of these two is set.
    steps: int | None
    replacement: bool = False  # Whether rows are drawn with replacement rather than shuffled.
    clip_grad: float | None = None  # The largest norm of a step's gradient.
    uses_bfloat16: bool = False  # For the factors of products. A module then runs under autocast.
    is_private: bool = False  # Whether steps are DP-SGD's. `batch_size` is then a Poisson batch's mean size.

    def largest_batch(self, examples: int) -> int:
        return min(self.batch_size or examples, examples)

    def largest_batches(self, sizes: Indices) -> Indices:
        return sizes if self.batch_size is None else np.minimum(sizes, self.batch_size)

    def sampling_rates(self, sizes: Indices) -> Reals:
        """DP-SGD's q = min(1, B/n) for each client of n rows, or 0 if it has none."""
        return self.largest_batches(sizes) / np.maximum(sizes, 1)

    def steps_per_epoch(self, sizes: Indices) -> Indices:
        return -(-sizes // np.maximum(self.largest_batches(sizes), 1))

    def usual_steps(self, sizes: Indices) -> Indices:
        if self.epochs:
            return self.epochs * self.steps_per_epoch(sizes)
        return (self.steps or 0) * np.sign(sizes)

    def examples_seen(self, sizes: Indices, steps: Indices) -> Indices:
        """Of Poisson batches, this is the expected number."""
        batch = self.largest_batches(sizes)
        if self.is_private or not self.epochs:
            return steps * batch
        epoch = np.maximum(self.steps_per_epoch(sizes), 1)
        seen: Indices = steps // epoch * sizes + steps % epoch * batch
        return seen

    def steps_within(self, sizes: Indices, examples: Indices) -> Indices:
        """The most steps that see no more than this many examples."""
        batch = np.maximum(self.largest_batches(sizes), 1)
        if self.is_private or not self.epochs:
            return examples // batch
        epoch = np.maximum(sizes, 1)
        steps: Indices = examples // epoch * self.steps_per_epoch(sizes) + examples % epoch // batch
        return steps

    def batch_sizes(self, sizes: Indices) -> list[int]:
        """Every size of batch that clients of these sizes take."""
        whole = self.largest_batches(sizes)
        last = sizes % np.maximum(whole, 1) if self.epochs else whole
        return sorted(set(np.union1d(whole, last).tolist()) - {0})

    def batches(
        self, held: Indices, steps: int, seed: int, round_number: int, client: int
    ) -> Iterator[Indices]:
        """A client's batches in order, as blocks of row numbers with shape [steps, batch size].

        Each epoch gives a block of full batches and then a block with the smaller last batch, which may be
        empty, so that the blocks of a stack's clients line up. With `steps`, one shuffle continues into the
        next, so every batch is full.
        """
        size = self.largest_batch(len(held))
        shuffles = self._shuffles(held, seed, round_number, client)
        if self.epochs is not None:
            whole = len(held) // size * size
            for left in range(steps, 0, len(held) // -size):
                rows = next(shuffles)
                yield rows[:whole].reshape(-1, size)[:left]
                takes_last = whole < min(len(held), left * size)
                yield rows[None, whole:] if takes_last else rows[None, whole:][:0]
            return
        rows = np.empty(0, np.int64)
        for taken in range(0, steps, STEPS_PER_BLOCK):
            count = min(STEPS_PER_BLOCK, steps - taken)
            missing = -((len(rows) - count * size) // len(held))
            rows = np.concatenate([rows, *(next(shuffles) for _ in range(missing))])
            yield rows[: count * size].reshape(count, size)
            rows = rows[count * size :]

    def rows_seen(self, held: Indices, count: int, seed: int, round_number: int, client: int) -> Indices:
        """The first `count` rows of `batches`, end to end."""
        if count <= len(held) and self._keeps_order(held):
            return held[:count]
        passes = -(-count // len(held))
        if not (self.replacement or self._keeps_order(held)):  # The same draws as `_shuffles`, in one call.
            rng = stream(seed, Purpose.BATCHES, round_number, client)
            return rng.permuted(held[None].repeat(passes, 0), axis=1).ravel()[:count]
        shuffles = itertools.islice(self._shuffles(held, seed, round_number, client), passes)
        return np.concatenate([held[:0], *shuffles])[:count]

    def batch_sizes_at(self, sizes: Indices, steps: Indices) -> Indices:
        """The size of the batch that a client of each size takes after that many steps."""
        whole = self.largest_batches(sizes)
        return np.minimum(whole, sizes - steps % -(-sizes // whole) * whole) if self.epochs else whole

    def _keeps_order(self, held: Indices) -> bool:
        return self.batch_size is None or (self.batch_size >= len(held) and not self.replacement)

    def _shuffles(self, held: Indices, seed: int, round_number: int, client: int) -> Iterator[Indices]:
        if self._keeps_order(held):
            yield from itertools.repeat(held)
        rng = stream(seed, Purpose.BATCHES, round_number, client)
        while True:
            yield held[rng.integers(len(held), size=len(held))] if self.replacement else rng.permutation(held)


class StepKind(IntEnum):
    """What the optimiser gets in place of a batch's gradient g. A stack fuses and replays the first two."""

    PLAIN = 0  # g
    CORRECTED = 1  # g + λw + c
    GENERAL = 2  # The result of any gradient transform.


# Maps flat weights, with a row for each client, to the gradients there on the step's batches.
GradientAt = Callable[[Tensor], Tensor]
# Maps (an index of the setup's clients, their weights, their `GradientAt`) to the gradients to step by.
GradientTransform = Callable[[slice | Tensor, Tensor, GradientAt], Tensor]


def chain(first: GradientTransform, second: GradientTransform) -> GradientTransform:
    """The transform that applies `second` to the gradients that `first` gives."""
    return lambda rows, weights, at: second(rows, weights, lambda point: first(rows, point, at))


@dataclass(frozen=True)
class TaskSetup:
    """Where some clients start, and how their gradients are transformed.

    On either executor, a local step differentiates `Learner.batch_loss` or the task's own loss, applies
    `gradient` and then `correction`, clips the result, and gives it to `LocalWork.optimizer`, which applies
    weight decay.
    """

    start: ModelState  # Each tensor has a row for each client, or broadcasts to that.
    correction: tuple[Tensor, Tensor] | None = None  # λ as a column, and c, with a row for each client.
    gradient: GradientTransform | None = None  # It needs a task of `StepKind.GENERAL`.
    state: Named = field(default_factory=dict)  # For an own loss, with a row for each client.
    received: Named = field(default_factory=dict)  # For an own loss, with no axis for the clients.
    own_gradient: object = None  # The user's function within `gradient`, whose Python state tracing watches.

    def loss_and_gradient(
        self,
        rows: slice | Tensor,
        weights: Tensor,
        differentiate: Callable[[Tensor, bool], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """A step's losses and transformed gradients, for these rows of the clients.

        `differentiate(point, is_first)` gives the batch's losses and flat gradients at a point. A step keeps
        the loss and the buffers of its first call only.
        """
        losses: list[Tensor] = []

        def gradient_at(point: Tensor) -> Tensor:
            loss, gradient = differentiate(point, not losses)
            losses.append(loss)
            return gradient

        gradient = self.gradient(rows, weights, gradient_at) if self.gradient else gradient_at(weights)
        if self.correction:
            slopes, offsets = self.correction
            gradient = gradient + (slopes[rows] * weights + offsets[rows])
        return losses[0], gradient


@dataclass(frozen=True)
class StepHook:
    """Reports clients' weights at evenly spaced points of their training, the last of which is its end."""

    points: int
    callback: Callable[[int, Indices, Tensor], None]  # It gets the point from 0, clients, and their weights.

    def steps_at_points(self, steps: int) -> list[int]:
        return [-(-steps * point // self.points) for point in range(1, self.points + 1)]


@dataclass(frozen=True)
class StepPrivacy:
    """DP-SGD's parameters. Its batches and its noise follow from the task's seed, which is then a secret."""

    clip: float  # The largest norm of an example's gradient.
    noise: float  # The noise's standard deviation, as a multiple of `clip`.


@dataclass(frozen=True)
class ClientTask:
    """Clients of one run that train from one round's model."""

    set_up: Callable[[Indices], TaskSetup]  # Called for members of the cohort just before they train.
    data: Examples
    cohort: Indices  # Every member has examples.
    steps: Indices  # How many each member takes.
    seed: int
    round_number: int
    lr: float
    weight_decay: float
    step_kind: StepKind = StepKind.PLAIN
    step_hook: StepHook | None = None
    own_loss: OwnLoss | None = None
    privacy: StepPrivacy | None = None  # It is given exactly if the work `is_private`.

    def batch_keys(self, work: LocalWork, client: int) -> Iterator[BatchKey]:
        """The key of each of a client's steps in turn. Under DP-SGD, each example is a batch of its own."""
        sizes = self.data.sizes_of(np.array([client]))
        per_epoch = int((sizes if work.is_private else work.steps_per_epoch(sizes))[0])
        for step in itertools.count():
            yield BatchKey(self.seed, self.round_number, client, step // per_epoch, step)

    @cached_property
    def _cohort_order(self) -> Indices:
        return np.argsort(self.cohort)

    def client_values(
        self, learner: Learner, work: LocalWork, setup: TaskSetup, clients: Indices
    ) -> ClientValues:
        """What the own loss sees of these members of the cohort, before their first step."""
        assert self.own_loss is not None
        count, weights, sizes = len(clients), setup.start.weights, self.data.sizes_of(clients)
        starts = offsets_of(sizes)
        positions = np.arange(starts[-1]) + (self.data.offsets[clients] - starts[:-1]).repeat(sizes)
        own_rows, order = (
            replace(self.data, rows=self.data.rows[positions], offsets=starts),
            self._cohort_order,
        )
        steps = self.steps[order[np.searchsorted(self.cohort, clients, sorter=order)]]
        per_epoch = work.steps_per_epoch(sizes)
        counts = {"id": clients, "examples": sizes, "steps": steps, "epochs": -(-steps // per_epoch)}
        counts |= {"round": np.full(count, self.round_number), "step": 0 * steps, "per_epoch": per_epoch}
        values: ClientValues = {
            name: torch.tensor(each, device=weights.device) for name, each in counts.items()
        }
        return values | {
            "label_counts": torch.from_numpy(own_rows.label_counts(self.own_loss.classes)).to(weights),
            "start": weights.expand(count, -1),
            "buffers": {
                name: setup.start.buffers[name].expand(count, *like.shape)
                for name, like in learner.buffers().items()
            },
            "state": dict(setup.state),
            "received": {key: each.expand(count, *each.shape) for key, each in setup.received.items()},
        }


@dataclass(frozen=True)
class Trained:
    """Clients of one task after local training, one to a row. The next result overwrites the tensors."""

    task_index: int  # The task's position among those given to the executor.
    clients: Indices
    weights: Tensor
    buffers: dict[str, Tensor]
    loss_sums: Tensor  # Σ over steps of batch size × batch loss


@dataclass(frozen=True)
class Workload:
    """What the runs that train together will ask of an executor."""

    work: LocalWork
    sets: Sequence[Examples]  # The training rows of every run.
    runs: int
    clients: int  # The total of their cohorts.
    smallest_lr: float
    has_weight_decay: bool
    step_kinds: frozenset[StepKind]
    changing_variables: Sequence[str] = ()  # Python variables that the model reads and an algorithm sets.
    own_losses: Sequence[tuple[OwnLoss, TaskSetup]] = ()  # Each with one client's setup in a first round.

    @cached_property
    def rows_for_checks(self) -> Examples:
        data = self.sets[0]
        if not self.work.is_private:
            return data
        return made_up_like(data, np.linspace(0, len(data.inputs) - 1, MADE_UP_ROWS).astype(np.int64))

    def steps_by_batch_size(self) -> dict[int, float]:
        """How many steps of each size a round is expected to have."""
        sizes = np.concatenate([each.sizes[each.sizes > 0] for each in self.sets])
        whole, steps = self.work.largest_batches(sizes), self.work.usual_steps(sizes)
        last = sizes % whole
        odd = (last > 0) * (self.work.epochs or 0)
        counts = np.bincount(np.concatenate([whole, last]), np.concatenate([steps - odd, odd]))
        return {size: counts[size] * self.clients / len(sizes) for size in np.flatnonzero(counts).tolist()}


class Executor(Protocol):
    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        """Train every member of every cohort."""
