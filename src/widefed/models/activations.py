"""Activations by name, with their derivatives."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

ActivationName = Literal["relu", "leaky-relu", "tanh", "sigmoid"]
LEAK = 0.01


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]  # The derivative, from the activation's output.
    homogeneous: bool  # σ(cx) = cσ(x) for c > 0


ACTIVATIONS: dict[str, Activation] = {
    "relu": Activation(torch.relu, torch.sign, True),
    "leaky-relu": Activation(
        lambda x: F.leaky_relu(x, LEAK), lambda y: LEAK + (1 - LEAK) * y.sign().relu(), True
    ),
    "tanh": Activation(torch.tanh, lambda y: 1 - y.square(), False),
    "sigmoid": Activation(torch.sigmoid, lambda y: y * (1 - y), False),
}
