"""Scoring a model on every holder's rows, in evaluation mode."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from widefed.data.federation import Examples
from widefed.engine.footprint import Footprint
from widefed.engine.learner import Learner, Loss

BATCH_BYTES = {"cpu": 16 << 20, "cuda": 512 << 20}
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


@torch.no_grad()
def evaluate(learner: Learner, data: Examples, footprint: Footprint) -> Scores:
    learner.module.eval()
    sums = np.zeros((3, len(data.offsets) - 1))
    batch_size = max(2, BATCH_BYTES[learner.device.type] // footprint.per_example)
    first = 0
    while first < len(data):
        # A last row joins the batch before it: many models mishandle a batch of one.
        last = len(data) if first + batch_size + 1 >= len(data) else first + batch_size
        # The copy protects the data from a model that works in place.
        outputs = learner.module(data.inputs[first:last].clone())
        lowest, highest = np.searchsorted(data.offsets, [first, last - 1], side="right") - 1
        for holder in range(lowest, highest + 1):
            span = data.span(holder)
            begin, end = max(span.start, first), min(span.stop, last)
            if begin < end:
                own = outputs if end - begin == last - first else _rows(outputs, begin - first, end - first)
                targets = data.targets[begin:end].clone()
                loss = float(learner.loss(own, targets))
                sums[:, holder] += (loss * (end - begin), *_count_answers(own, targets, learner.loss))
        first = last
    return Scores(data.sizes.astype(np.float64), *sums)


def _rows(outputs: Any, begin: int, end: int) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[begin:end] if tensor.ndim else tensor, outputs)


def _count_answers(outputs: Any, targets: Tensor, loss: Loss) -> tuple[int, int]:
    """How many targets are classes to be named, and how many of those the model names rightly."""
    if not isinstance(outputs, Tensor):
        return 0, 0
    if loss is F.binary_cross_entropy_with_logits or isinstance(loss, nn.BCEWithLogitsLoss):
        return targets.numel(), int(((outputs > 0) == (targets > 0.5)).sum())
    if loss is F.binary_cross_entropy or isinstance(loss, nn.BCELoss):
        return targets.numel(), int(((outputs > 0.5) == (targets > 0.5)).sum())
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
