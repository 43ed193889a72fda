"""The models of the generated problems. Each outputs an example's loss at its weights w, which start at 0."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Objective(nn.Module):
    def __init__(self, shape: Sequence[int], _outputs: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(shape[-1]))


class Quadratic(_Objective):
    """½‖Aw‖² + t·w, where an input is A's rows and then t."""

    def forward(self, inputs: Tensor) -> Tensor:
        products = (inputs * self.w).sum(-1)
        return products[:, :-1].square().sum(-1) / 2 + products[:, -1]


class Logistic(_Objective):
    """mean_j log(1 + exp(−a_j·w)) + Σλw²/2 + t·w, where an input is the a_j, a row of λ, and then t."""

    def forward(self, inputs: Tensor) -> Tensor:
        products = (inputs * self.w).sum(-1)
        decay = (inputs[:, -2] * self.w.square()).sum(-1) / 2
        return F.softplus(-products[:, :-2], threshold=40).mean(-1) + decay + products[:, -1]


OBJECTIVES: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "quadratic": Quadratic,
    "logistic": Logistic,
}
