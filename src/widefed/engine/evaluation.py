"""Scoring a model on every holder's rows, in evaluation mode."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.data.federation import Examples
from widefed.engine.binary import threshold_of
from widefed.engine.footprint import Footprint
from widefed.engine.learner import Learner, Loss, ModelState
from widefed.engine.stacked.forward import StackedForward

BATCH_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
# Outputs beyond this are scored in blocks, whose mean losses are weighted by their rows.
BLOCK_BYTES = 256 << 20
# The target that PyTorch's classification losses skip.
IGNORED_LABEL = -100


@dataclass(frozen=True)
class Scores:
    """Sums for each holder, so that pooling weights every example equally."""

    examples: NDArray[np.float64]
    loss_sums: NDArray[np.float64]
    answers: NDArray[np.float64]  # 0 where accuracy has no meaning
    right_answers: NDArray[np.float64]

    def by_holder(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each holder's mean loss and accuracy, NaN where there is none."""
        with np.errstate(invalid="ignore"):
            return self.loss_sums / self.examples, self.right_answers / self.answers

    def pooled(self) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            loss = self.loss_sums.sum() / self.examples.sum()
            return float(loss), float(self.right_answers.sum() / self.answers.sum())


class Evaluator:
    """The loss sees all of a holder's outputs at once, so class weights and ignored labels count rightly."""

    def __init__(self, learner: Learner, footprint: Footprint, data: Examples) -> None:
        self._learner = learner
        self._fast: StackedForward | None = None
        self._batch_size = max(2, BATCH_BYTES[learner.device.type] // footprint.per_example)
        with torch.no_grad():
            probes = {rows: learner.module.eval()(data.first_rows(rows)[0]) for rows in (2, 3)}
        # Only a tensor with a row for each example can be joined across batches and cut between holders.
        self._by_row = all(
            isinstance(out, Tensor) and out.shape[:1] == (rows,) for rows, out in probes.items()
        )
        self._block_size = (
            max(2, BLOCK_BYTES * 2 // max(1, probes[2].nbytes)) if self._by_row else self._batch_size
        )

    @torch.no_grad()
    def speed_up(self, data: Examples) -> None:
        """Where it serves, use the stacked path's kernels for whole batches on the CPU."""
        if self._by_row and self._learner.device.type == "cpu" and len(data.inputs) >= 2 * self._batch_size:
            with suppress(Exception):  # The module itself gives the same scores.
                self._fast = StackedForward(self._learner, data, self._batch_size)
                self._batch_size = self._fast.batch_size

    def _outputs(self, inputs: Tensor) -> Any:
        return (
            self._fast(inputs)
            if self._fast and len(inputs) == self._batch_size
            else self._learner.module(inputs)
        )

    def _load(self, model: ModelState) -> None:
        self._learner.load(model)
        self._learner.module.eval()
        if self._fast:
            self._fast.refresh()

    @torch.no_grad()
    def outputs(self, model: ModelState, data: Examples) -> Tensor | None:
        """A row for each of the rows of `data`, if that is the form of the model's outputs."""
        self._load(model)
        return torch.cat([outputs for _, outputs, _ in self._joined(data.pooled())]) if self._by_row else None

    @torch.no_grad()
    def score(self, model: ModelState, data: Examples, units: tuple[float, ...] = (1.0,)) -> Scores:
        """Outputs and targets are multiplied by `units` along their last axis before the loss sees them."""
        self._load(model)
        loss = self._learner.loss
        sums = np.zeros((3, len(data.offsets) - 1))
        for holder, outputs, targets in self._joined(data) if self._by_row else self._batch_by_batch(data):
            if set(units) != {1.0}:
                scale = targets.new_tensor(units, dtype=torch.float64)
                outputs, targets = outputs.reshape(targets.shape) * scale, targets * scale
            sums[:, holder] += (
                float(loss(outputs, targets)) * len(targets),
                *_count_answers(outputs, targets, loss),
            )
        return Scores(data.sizes.astype(np.float64), *sums)

    def _joined(self, data: Examples) -> Iterator[tuple[int, Tensor, Tensor]]:
        for block in _cut(0, len(data), self._block_size):
            batches = (data.take(data.rows[rows]) for rows in _cut(block.start, block.stop, self._batch_size))
            pairs = [(self._outputs(inputs), targets) for inputs, targets in batches]
            outputs, targets = (torch.cat(tensors) for tensors in zip(*pairs, strict=True))
            bounds = np.clip(data.offsets, block.start, block.stop) - block.start
            for holder in np.flatnonzero(np.diff(bounds)).tolist():
                own = slice(bounds[holder], bounds[holder + 1])
                yield holder, outputs[own], targets[own]

    def _batch_by_batch(self, data: Examples) -> Iterator[tuple[int, Any, Tensor]]:
        for holder, (first, last) in enumerate(itertools.pairwise(data.offsets.tolist())):
            for rows in _cut(first, last, self._batch_size):
                inputs, targets = data.take(data.rows[rows])
                yield holder, self._learner.module(inputs), targets


def _cut(first: int, last: int, size: int) -> Iterator[slice]:
    """Runs of `size` rows. A lone last row joins the run before it: many models mishandle a batch of one."""
    while first < last:
        stop = last if first + size + 1 >= last else first + size
        yield slice(first, stop)
        first = stop


def _count_answers(outputs: Any, targets: Tensor, loss: Loss) -> tuple[int, int]:
    """How many targets are classes to be named, and how many of those the model names rightly."""
    if not isinstance(outputs, Tensor):
        return 0, 0
    if (threshold := threshold_of(loss)) is not None:
        return targets.numel(), int(((outputs.reshape(targets.shape) > threshold) == (targets > 0.5)).sum())
    if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
        return 0, 0
    # Classes lie on axis 1, as PyTorch's losses have them, or last, as sequence models do.
    axes = [axis for axis in {1, outputs.ndim - 1} if outputs.select(axis, 0).shape == targets.shape]
    if loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss):
        axes = [1]
    if len(axes) != 1 or outputs.shape[axes[0]] < 2:
        return 0, 0
    best, named = outputs.max(axes[0])
    counted = targets != getattr(loss, "ignore_index", IGNORED_LABEL)
    return int(counted.sum()), int(((named == targets) & counted & ~best.isnan()).sum())
