"""The two-layer network f(x) = scale·Σ a_i σ(w_i·x), whose neuron i is the particle z_i = (a_i, w_i)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.errors import InputError, unknown
from widefed.models.activations import ACTIVATIONS, ActivationName
from widefed.models.two_layers import WideNetwork
from widefed.randomness import Purpose, stream
from widefed.wide.arrays import as_reals

Scaling = Literal["mean-field", "lazy", "sum"]
# By scaling, the powers of the width that are a network's `scale` and its `pace`.
POWERS = {"mean-field": (-1, 1), "lazy": (-0.5, 0), "sum": (0, 0)}


@dataclass(frozen=True)
class Network:
    """A two-layer network, seen as one particle z_i = (a_i, w_i) for each neuron.

        f(x) = scale·Σ a_i σ(w_i·x)

    Args:
        a: The m output weights, of the shape [..., m]. Leading axes are repeats, and `network[i]` is one.
        w: The input weights, of the shape [..., m, d].
        scaling: The scale is 1/m for "mean-field", 1/√m for "lazy", and 1 for "sum", which is a teacher's.
        activation: The function σ.
        bias: Whether w has one more column, which holds the neurons' biases.

    Example:
        >>> from widefed import wide
        >>> network = wide.Network(a=[1, -1], w=[[1, 0], [0, 1]])
        >>> network([[3, 1]]).tolist()
        [1.0]
    """

    a: Tensor
    w: Tensor
    scaling: Scaling = "mean-field"
    activation: ActivationName = "relu"
    bias: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "w", as_reals(self.w, "w"))
        object.__setattr__(self, "a", as_reals(self.a, "a", self.w))
        if self.w.ndim < 2 or self.a.shape != self.w.shape[:-1] or 0 in self.w.shape[-2:]:
            raise InputError(
                f"a and w should have shapes [..., m] and [..., m, d], not {list(self.a.shape)} and "
                f"{list(self.w.shape)}."
            )
        if self.scaling not in POWERS:
            raise unknown("scaling", str(self.scaling), POWERS)
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", str(self.activation), ACTIVATIONS)

    @classmethod
    def random(
        cls,
        width: int,
        dim: int,
        *,
        repeats: int | None = None,
        start: Literal["sphere", "normal"] | None = None,
        seed: int = 0,
        scaling: Scaling = "mean-field",
        activation: ActivationName = "relu",
        bias: bool = False,
        dtype: torch.dtype = torch.float64,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Draw a network. With the start "sphere", each w is a uniform unit vector and each a is ±1.

        With "normal", the default under lazy scaling, all entries are N(0, 1). A repeat's draws depend on its
        number, the seed and the width, and a teacher's differ from a student's.
        """
        start = start or ("normal" if scaling == "lazy" else "sphere")
        if start not in ("sphere", "normal"):
            raise unknown("start", start, ("sphere", "normal"))
        if min(width, dim, 1 if repeats is None else repeats) < 1:
            raise InputError("width, dim and repeats should each be at least 1.")
        is_teacher = scaling == "sum"
        rngs = (stream(seed, Purpose.NEURONS, is_teacher, width, repeat) for repeat in range(repeats or 1))
        draws = torch.from_numpy(np.stack([rng.standard_normal((width, 1 + dim + bias)) for rng in rngs]))
        draws = draws[0] if repeats is None else draws
        a, w = draws[..., 0], draws[..., 1:]
        if start == "sphere":
            a, w = a.sign(), F.normalize(w, dim=-1)
        return cls(a.contiguous(), w.to(device, dtype).contiguous(), scaling, activation, bias)

    @classmethod
    def of(cls, model: WideNetwork) -> Self:
        """The particles of a `wide` model with one output and ReLU neurons."""
        if not isinstance(model, WideNetwork) or (model.output.out_features, model.activation) != (1, "relu"):
            raise InputError("Network.of needs a wide model with ReLU neurons and one output.")
        z = model.particles()
        scaling: Scaling = "sum" if model.scaling == "standard" else model.scaling
        return cls(z[:, 0], z[:, 1:], scaling, bias=len(list(model.hidden.parameters())) > 1)

    @property
    def width(self) -> int:
        """The number of neurons, m."""
        return self.a.shape[-1]

    @property
    def dim(self) -> int:
        """The number of inputs, d."""
        return self.w.shape[-1] - self.bias

    @property
    def repeats(self) -> torch.Size:
        """The shape of the leading axes."""
        return self.a.shape[:-1]

    @property
    def scale(self) -> float:
        """The factor before the sum over the neurons."""
        return math.pow(self.width, POWERS[self.scaling][0])

    @property
    def pace(self) -> float:
        """The factor on the ordinary gradient, with which one learning rate suits every width."""
        return math.pow(self.width, POWERS[self.scaling][1])

    @property
    def particles(self) -> Tensor:
        """The neurons (a_i, w_i), of the shape [..., m, 1 + d]."""
        return torch.cat([self.a[..., None], self.w], -1)

    @property
    def imbalance(self) -> Tensor:
        """a² − ‖w‖², which the flow conserves for each ReLU neuron."""
        return self.a.square() - self.w.square().sum(-1)

    def with_particles(self, particles: Tensor) -> Self:
        """A network of the same kind, with these neurons."""
        return replace(self, a=particles[..., 0], w=particles[..., 1:])

    def to(self, *where: Any) -> Self:
        """A copy with another dtype or on another device, as `Tensor.to` makes."""
        return replace(self, w=self.w.to(*where))

    def __getitem__(self, repeats: Any) -> Self:
        if not self.repeats:
            raise IndexError("this network has no axis for repeats")
        return replace(self, a=self.a[repeats], w=self.w[repeats])

    def inputs(self, x: Any) -> Tensor:
        """The rows `x` as the neurons see them: with a column of ones, if they have biases."""
        rows = as_reals(x, "x", self.w)
        if rows.ndim < 2 or rows.shape[-1] != self.dim:
            raise InputError(f"Inputs should have shape [..., n, {self.dim}], not {list(rows.shape)}.")
        return F.pad(rows, (0, 1), value=1.0) if self.bias else rows

    def hidden(self, inputs: Tensor, w: Tensor) -> Tensor:
        """The activations σ(w_i·x_j), of the shape [..., neurons, rows]."""
        return ACTIVATIONS[self.activation].apply(w @ inputs.mT)

    def __call__(self, x: Any) -> Tensor:
        """The outputs [..., n] for inputs [..., n, d]."""
        return self.scale * (self.a[..., None, :] @ self.hidden(self.inputs(x), self.w))[..., 0, :]

    def tangent_kernel(self, x: Any, other: Any = None) -> Tensor:
        """The network's tangent kernel, for every pair of rows.

            Θ(x, x′) = pace·⟨∇f(x), ∇f(x′)⟩

        The gradient is over all weights, so that along the flow on n rows ḟ = −Θ(f − y)/n.
        """
        left, right = self.inputs(x), self.inputs(x if other is None else other)
        hidden = [self.hidden(rows, self.w) for rows in (left, right)]
        slopes = [self.a[..., None] * ACTIVATIONS[self.activation].slope(each) for each in hidden]
        products = hidden[0].mT @ hidden[1] + (slopes[0].mT @ slopes[1]) * (left @ right.mT)
        return self.pace * self.scale**2 * products


def require_homogeneous(network: Network, purpose: str) -> None:
    if not ACTIVATIONS[network.activation].homogeneous:
        raise InputError(f"{purpose} needs relu or leaky-relu, not {network.activation}.")
