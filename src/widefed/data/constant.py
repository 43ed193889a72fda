"""The prediction that ignores the inputs, which any useful model must beat."""

import math

import torch
from torch import Tensor

# A class without rows counts as this many, or one test row of it would make the loss infinite.
ABSENT_CLASS_ROWS = 0.5


def constant_outputs(targets: Tensor, classes: int) -> Tensor:
    """The one row of outputs, in float64, with the lowest loss on these rows' targets.

    For class numbers, that is the logits log(n_c/n). For real targets, it is their mean.
    """
    if targets.is_floating_point():
        return targets.double().mean(0).reshape(-1)
    counts = torch.bincount(targets, minlength=classes).double().clamp(min=ABSENT_CLASS_ROWS)
    return (counts / counts.sum()).log()


def constant_scores(
    train: Tensor, test: Tensor, classes: int, units: tuple[float, ...] = (1.0,)
) -> tuple[float, float]:
    """The loss and the accuracy, on the targets `test`, of the constant that suits the targets `train`.

    Real targets have no accuracy, and their errors are multiplied by `units` along the last axis.
    """
    outputs = constant_outputs(train, classes)
    if test.is_floating_point():
        errors = (test - outputs.reshape(test.shape[1:])) * outputs.new_tensor(units)
        return float(errors.square().mean()), math.nan
    return float(-outputs[test].mean()), float((test == outputs.argmax()).double().mean())
