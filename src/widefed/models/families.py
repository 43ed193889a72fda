"""Built-in models that have parameters, as in residual:depth=16."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from widefed.models.activations import ActivationName
from widefed.models.depth import NeuralODE, ResidualNetwork
from widefed.models.two_layers import Scaling, WideNetwork
from widefed.parts import Count, Part, Positive, by_name

Layers = Annotated[Count, Field(le=10_000)]
Width = Annotated[Count, Field(le=10_000_000)]


@dataclass(frozen=True)
class Family(Part):
    def __call__(self, shape: Sequence[int], outputs: int) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Family):
    name = "residual"
    width: Width = 32
    depth: Layers = 8
    time: Positive = 1.0
    activation: ActivationName = "tanh"

    def __call__(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return ResidualNetwork(math.prod(shape), outputs, **asdict(self))


@dataclass(frozen=True)
class Continuous(Family):
    name = "neural-ode"
    width: Width = 32
    knots: Layers = 3
    steps: Layers | None = None
    time: Annotated[Positive, Field(le=1000)] = 1.0
    activation: ActivationName = "tanh"

    def __call__(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return NeuralODE(math.prod(shape), outputs, **asdict(self))


@dataclass(frozen=True)
class Wide(Family):
    name = "wide"
    width: Width = 1000
    scaling: Scaling = "mean-field"
    activation: Literal["relu", "linear"] = "relu"
    bias: bool = True

    def __call__(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return WideNetwork(math.prod(shape), outputs, **asdict(self))


FAMILIES: dict[str, type[Family]] = by_name(Wide, Residual, Continuous)
