"""Models that tell two classes apart with one output."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.data.trees import Tree
from widefed.engine.learner import Loss, call_module, logits_of


class BinaryLossOnClasses(nn.Module):
    """A binary cross-entropy that takes class numbers, where PyTorch's take floats in the outputs' shape."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(outputs, labels.reshape(outputs.shape).to(outputs.dtype))


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """−mean(y log σ(z) + (1 − y) log σ(−z)) over all labels, where [n, 1] and [n] are one shape."""
    if logits.squeeze().shape != targets.squeeze().shape:
        raise ValueError(f"outputs have shape {list(logits.shape)} and targets {list(targets.shape)}")
    return F.binary_cross_entropy_with_logits(logits, targets.reshape(logits.shape).to(logits.dtype))


def is_pytorchs_binary_loss(loss: Loss) -> bool:
    functions = F.binary_cross_entropy_with_logits, F.binary_cross_entropy
    return loss in functions or isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss)


def ends_in_sigmoid(model: nn.Module, inputs: Tree) -> bool:
    """Whether the outputs are already probabilities, judging by the operations and not by the values."""
    with torch.enable_grad():
        node = logits_of(call_module(model, inputs)).grad_fn
    keeps_probabilities = "Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Clamp"
    while node is not None and node.name().startswith(keeps_probabilities):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
