"""Deep networks of one width: the residual network, and the neural ODE that it is Euler's scheme for.

Both lift the input to a state z of `width` numbers, evolve z for the `time` T, and apply a linear head.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.errors import InputError, import_optional, unknown
from widefed.models.activations import ACTIVATIONS, ActivationName

STEPS_PER_UNIT_TIME = 4


class _DeepNetwork(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, width: int, layers: int, time: float, activation: ActivationName
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise unknown("activation", activation, ACTIVATIONS)
        if min(inputs, outputs, width, layers) < 1 or not 0 < time < math.inf:
            raise InputError("Every size must be at least 1, and time must be above 0.")
        self.time, self.activation = time, activation
        self.lift = nn.Linear(inputs, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.Linear(width, outputs)

    def move(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.move(self.lift(inputs.reshape(len(inputs), -1))))
        return outputs


class ResidualNetwork(_DeepNetwork):
    """A residual network of one width, which is Euler's scheme for `NeuralODE`.

    For each of `depth` layers, with h = time/depth,

        z ← z + h·σ(W_j z + b_j).
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 32,
        depth: int = 8,
        time: float = 1.0,
        activation: ActivationName = "tanh",
    ) -> None:
        super().__init__(inputs, outputs, width, depth, time, activation)

    def move(self, z: Tensor) -> Tensor:
        for layer in self.layers:
            z = z + self.time / len(self.layers) * ACTIVATIONS[self.activation].apply(layer(z))
        return z


def import_torchdiffeq() -> Any:
    return import_optional("torchdiffeq", "A neural ODE", "wide")


class NeuralODE(_DeepNetwork):
    """A network of continuous depth.

        ż = σ(W(t)z + b(t))

    W and b are interpolated linearly between `knots` evenly spaced times. The equation is solved by `steps`
    steps of a fourth-order Runge–Kutta scheme. Gradients come from solving the adjoint equation backwards, so
    memory does not grow with the steps. They differ from the scheme's own gradients by its error, so by
    default the steps grow with the time.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 32,
        knots: int = 3,
        steps: int | None = None,
        time: float = 1.0,
        activation: ActivationName = "tanh",
    ) -> None:
        super().__init__(inputs, outputs, width, knots, time, activation)
        self.steps = math.ceil(STEPS_PER_UNIT_TIME * time) if steps is None else steps
        if self.steps < 1:
            raise InputError("steps must be at least 1.")
        # A missing library is reported now, and not as a failure of the model. It must not be imported while
        # a model is sized on the meta device, because its solvers' coefficients would then have no values.
        if not self.head.weight.is_meta:
            import_torchdiffeq()

    def layer_at(self, t: float) -> tuple[Tensor, Tensor]:
        """The weight W(t) and the bias b(t)."""
        last = len(self.layers) - 1
        knot = min(max(t / self.time, 0), 1) * last
        before: Any = self.layers[math.floor(knot)]
        after: Any = self.layers[min(last, math.floor(knot) + 1)]
        fraction = knot % 1
        return before.weight.lerp(after.weight, fraction), before.bias.lerp(after.bias, fraction)

    def velocity(self, t: Tensor, state: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation].apply(F.linear(state, *self.layer_at(float(t.detach()))))

    def move(self, z: Tensor) -> Tensor:
        def grid(_velocity: object, _state: object, ends: Tensor) -> Tensor:
            start, stop = float(ends[0]), float(ends[-1])
            return torch.linspace(start, stop, self.steps + 1, dtype=ends.dtype, device=ends.device)

        options = {
            "method": "rk4",
            "options": {"grid_constructor": grid},
            "adjoint_params": tuple(self.layers.parameters()),
        }
        path: Tensor = import_torchdiffeq().odeint_adjoint(
            self.velocity, z, z.new_tensor([0, self.time]), **options
        )
        return path[-1]

    @torch.no_grad()
    def discretised(self, depth: int) -> ResidualNetwork:
        """Euler's scheme for this network, whose outputs differ from its own by O(1/depth)."""
        inputs, outputs, width = self.lift.in_features, self.head.out_features, self.head.in_features
        with torch.random.fork_rng(devices=[]):
            residual = ResidualNetwork(inputs, outputs, width, depth, self.time, self.activation)
        residual.to(self.head.weight)
        residual.lift.load_state_dict(self.lift.state_dict())
        residual.head.load_state_dict(self.head.state_dict())
        for position, layer in enumerate(residual.layers):
            weight, bias = self.layer_at(position * self.time / depth)
            layer.load_state_dict({"weight": weight, "bias": bias})
        return residual
