"""The operations that rewrites add to a graph. Each is defined here in plain PyTorch, for one client."""

from collections.abc import Sequence

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Product

# PyTorch's codes for a loss's reduction, and its default label to ignore.
NO_REDUCTION, MEAN = 0, 1
IGNORE_INDEX = -100


def linear_relu(bias: Tensor, inputs: Tensor, weights: Tensor) -> Tensor:
    """relu(inputs @ weights + bias)."""
    return torch.addmm(bias, inputs, weights).relu()


def matmul_relu_backward(gradient: Tensor, weights: Tensor, outputs: Tensor) -> Tensor:
    """gradient @ weights, set to 0 wherever a ReLU's `outputs` are 0."""
    return (gradient @ weights).masked_fill(outputs <= 0, 0)


def lazy_matmul(left: Tensor, right: Tensor) -> Product:
    """left @ right as its two factors, so that the optimiser can add it straight into the weights."""
    return Product(left, right)


def restride(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with these strides."""
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def to_conv_layout(images: Tensor) -> Tensor:
    """The identity. Its rules give a stack the memory layout that their convolutions read."""
    return images


def cross_entropy_and_gradient(
    logits: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX
) -> tuple[Tensor, Tensor]:
    """−mean log p_label, and its gradient (p − onehot)/n, where p = softmax(logits). It also takes stacks.

    Only the n rows whose label is not `ignored` count. `gather` refuses any other label that is out of range.
    """
    skipped = (labels == ignored)[..., None]
    index, count = labels[..., None].masked_fill(skipped, 0), (~skipped).sum(-2, keepdim=True)
    log_probs = logits.log_softmax(-1)
    loss = log_probs.gather(-1, index).masked_fill_(skipped, 0).sum((-2, -1)).div_(-count[..., 0, 0])
    errors = log_probs.exp_().scatter_(-1, index, -1, reduce="add")
    return loss, errors.div_(torch.where(skipped, torch.inf, count))
