"""The two-layer network whose learning rate means the same at every width."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from widefed.errors import InputError

Scaling = Literal["mean-field", "lazy", "standard"]


class WideNetwork(nn.Module):
    """The model "wide": a two-layer PyTorch module whose learning rate means the same at every width.

        f(x) = (1/m)Σ a_i σ(w_i·x) under mean-field scaling, and m^(−1/2) Σ a_i σ(w_i·x) under lazy.

    Both start from a ~ N(0, 1) and w ~ N(0, I/d), where a bias counts among the d. Mean-field descent takes m
    times the gradient. Since σ is homogeneous, that is plain SGD on Σ ã σ(w̃·x) for ã = a/√m and w̃ = w/√m,
    which the layers hold. Lazy neurons start in pairs with opposite a, so that f starts at 0. Standard is
    PyTorch's own initialisation, without a scale.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 1000,
        scaling: Scaling = "mean-field",
        activation: Literal["relu", "linear"] = "relu",
        bias: bool = True,
    ) -> None:
        super().__init__()
        if scaling not in ("mean-field", "lazy", "standard") or activation not in ("relu", "linear"):
            raise InputError("scaling must be mean-field, lazy or standard, and activation relu or linear.")
        self.scaling, self.activation = scaling, activation
        self.hidden = nn.Linear(inputs, width, bias)
        self.output = nn.Linear(width, outputs, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.scaling == "standard":
            return
        width = self.hidden.out_features
        incoming = list(self.hidden.parameters())
        std = 1 / math.sqrt(width) if self.scaling == "mean-field" else 1.0
        for parameter in incoming:
            parameter.normal_(0, std / math.sqrt(self.hidden.in_features + len(incoming) - 1))
        outgoing = self.output.weight.normal_(0, std).T
        if self.scaling == "lazy":
            half = width // 2
            for parameter in incoming:
                parameter[half : 2 * half] = parameter[:half]
            outgoing[half : 2 * half] = -outgoing[:half]
            outgoing[2 * half :] = 0

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.hidden(inputs.reshape(len(inputs), -1))
        outputs: Tensor = self.output(hidden.relu() if self.activation == "relu" else hidden)
        return outputs / math.sqrt(self.hidden.out_features) if self.scaling == "lazy" else outputs

    @torch.no_grad()
    def particles(self) -> Tensor:
        """The (a_i, w_i), as [m, outputs + d]. A bias is w's last entry."""
        columns = [self.output.weight.T, *(each.reshape(len(each), -1) for each in self.hidden.parameters())]
        scale = math.sqrt(self.hidden.out_features) if self.scaling == "mean-field" else 1
        return torch.cat(columns, 1) * scale
