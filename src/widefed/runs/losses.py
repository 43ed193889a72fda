"""The loss of a run: the caller's own, or the usual one for its targets."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.engine.binary import binary_cross_entropy
from widefed.engine.learner import Loss
from widefed.errors import InputError, unknown


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """mean((outputs − targets)²), where [n, 1] and [n] are one shape rather than broadcast."""
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise ValueError(f"outputs have shape {list(outputs.shape)} and targets {list(targets.shape)}")
    return F.mse_loss(outputs.reshape(targets.shape), targets)


def gap(outputs: Tensor, targets: Tensor) -> Tensor:
    """For a generated problem, whose model outputs each example's loss and whose targets are all F*."""
    return (outputs - targets).mean()


LOSSES: dict[str, Loss] = {
    "cross-entropy": F.cross_entropy,
    "binary-cross-entropy": binary_cross_entropy,
    "mse": squared_error,
    "gap": gap,
}


def usual_loss(targets: Tensor) -> str:
    return "mse" if targets.is_floating_point() else "cross-entropy"


def named_loss(name: str) -> Loss:
    if name not in LOSSES:
        raise unknown("loss", name, LOSSES)
    return LOSSES[name]


def own_loss(loss: object, device: torch.device, dtype: torch.dtype) -> Loss:
    if getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", None)) == "sum":
        raise InputError("The loss must return the mean over the batch, not the sum.")
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError(
                "The loss has parameters, which would not be trained. Freeze them, or move them to the model."
            )
        return copy.deepcopy(loss).to(device, dtype)
    if isinstance(loss, type) or not callable(loss):
        raise InputError(f"loss must be a function or an instance such as nn.MSELoss(), not {loss!r}.")
    return loss
