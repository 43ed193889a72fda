"""Which labels a loss counts, and which outputs predict them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NO_CLASS = -1


@dataclass(frozen=True)
class Labels:
    """The default describes a loss that counts every target and has no accuracy."""

    class_axis: int | None = None  # Set if the outputs hold a score for each class.
    threshold: float | None = (
        None  # For 0/1 labels with one output each, the value above which it predicts 1.
    )
    ignored: tuple[float, ...] = ()
    positions: Tensor | None = None  # Which of a row's labels count, if not all do.
    predicts_next: bool = False  # Whether the outputs at one time are scored on the label of the next.
    # For a loss that derives its labels from the targets: the class at each output, or NO_CLASS.
    derive_labels: Callable[[Tensor], Tensor] | None = None
    # What the loss is a mean over: rows, or else counted labels, each with its class's weight.
    averages_rows: bool = False
    class_weights: Tensor | None = None
    decomposes: bool = True  # Whether the mean of parts' losses, by `weight`, is the loss of the whole.
    has_ignored_rows: bool = False  # Whether a training batch can be without a counted label.

    def counted(self, targets: Tensor) -> Tensor:
        counted = torch.ones_like(targets, dtype=torch.bool)
        for label in self.ignored:
            counted = counted & (~targets.isnan() if math.isnan(label) else targets != label)
        return counted if self.positions is None else counted & self.positions.to(targets.device)

    def weight(self, targets: Tensor) -> float:
        """The weight of these rows' loss in a pooled mean. A row weighs 1 if each of its labels does."""
        if self.averages_rows or (not self.ignored and self.class_weights is None):
            return len(targets)
        counted = self.counted(targets)
        if self.class_weights is None:
            return int(counted.sum()) / targets[0].numel()
        return float(self.class_weights.to(targets.device)[targets[counted]].sum()) / targets[0].numel()

    def training_loss(self, loss: Callable[[Any, Tensor], Tensor], outputs: Any, targets: Tensor) -> Tensor:
        """A mean over no labels is NaN. Here it is 0, and so is its gradient."""
        if not self.has_ignored_rows:
            return loss(outputs, targets)
        is_empty = ~self.counted(targets).any()
        if isinstance(outputs, Tensor):
            outputs = _without_nan(outputs, is_empty)
        value: Tensor = _without_nan(loss(outputs, targets), is_empty)
        return value

    def correct_by_row(self, outputs: Any, targets: Tensor) -> Tensor:
        """[2, rows]: how many labels count towards accuracy, and how many of those are predicted."""
        counted = self.counted(targets)
        if self.threshold is not None:
            outputs = outputs.reshape(targets.shape)
            correct = ((outputs > self.threshold) == (targets > 0.5)) & ~outputs.isnan()
        elif self.class_axis is not None:
            best, predicted = (each.reshape(targets.shape) for each in outputs.max(self.class_axis))
            if self.derive_labels:
                targets = self.derive_labels(targets)
                counted = targets != NO_CLASS
            elif self.predicts_next:
                best, predicted = best.roll(1, 1), predicted.roll(1, 1)
            correct = (predicted == targets) & ~best.isnan()
        else:
            return torch.zeros(2, len(targets), dtype=torch.int64)
        return torch.stack([counted, correct & counted]).reshape(2, len(targets), -1).sum(2)


class _WithoutNaN(torch.autograd.Function):
    """Where `applies`, NaN becomes 0 in the value and in its gradient. Everything else passes unchanged."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, applies: Tensor) -> Tensor:
        return value.where(~(applies & value.isnan()), 0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _WithoutNaN.forward(gradient, *ctx.saved_tensors), None


_without_nan: Callable[[Tensor, Tensor], Tensor] = _WithoutNaN.apply
