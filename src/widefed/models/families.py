"""Built-in models that have parameters, as in residual:depth=16."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, ClassVar, Literal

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
    """Its fields are passed to `network`, after the numbers of inputs and outputs."""

    network: ClassVar[type[nn.Module]]

    def __call__(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return self.network(math.prod(shape), outputs, **asdict(self))


@dataclass(frozen=True)
class Residual(Family):
    name = "residual"
    network = ResidualNetwork
    width: Width = 32
    depth: Layers = 8
    time: Positive = 1.0
    activation: ActivationName = "tanh"


@dataclass(frozen=True)
class ContinuousDepth(Family):
    name = "neural-ode"
    network = NeuralODE
    width: Width = 32
    knots: Layers = 3
    steps: Layers | None = None
    time: Annotated[Positive, Field(le=1000)] = 1.0
    activation: ActivationName = "tanh"


@dataclass(frozen=True)
class Wide(Family):
    name = "wide"
    network = WideNetwork
    width: Width = 1000
    scaling: Scaling = "mean-field"
    activation: Literal["relu", "linear"] = "relu"
    bias: bool = True


FAMILIES: dict[str, type[Family]] = by_name(Wide, Residual, ContinuousDepth)
