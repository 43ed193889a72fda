"""How particles move under a risk. Each dynamics takes one step, which lasts the time `lr`.

The velocity is −pace·∇F. Under mean-field scaling that is −∇J, the ordinary gradient times m.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from widefed.errors import InputError, import_optional
from widefed.wide.arrays import require_non_negative, unit
from widefed.wide.network import Network, require_homogeneous
from widefed.wide.risks import Risk, broadcast_to_teachers


def velocity(network: Network, risk: Risk) -> Tensor:
    return -network.pace * network.scale * risk.potential_gradient(network)


@dataclass(frozen=True)
class Dynamics:
    """The base class of the rules by which particles move.

    Args:
        lr: The time γ that one step lasts.
    """

    lr: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_non_negative(value, name)

    def step(self, network: Network, risk: Risk) -> Network:
        """The network after one step on this risk."""
        raise NotImplementedError


@dataclass(frozen=True)
class Descent(Dynamics):
    """Gradient descent, which is Euler's scheme for the flow.

        z ← z − γ∇J(z|μ)

    On a risk that draws batches, this is SGD.

    Args:
        lr: The learning rate γ.
        output_lr: If given, the learning rate of the output weights a.
    """

    output_lr: float | None = None

    def step(self, network: Network, risk: Risk) -> Network:
        values, gradients = risk.field(network, network.w)
        output_lr = self.lr if self.output_lr is None else self.output_lr
        speed = network.pace * network.scale
        a, w = network.a, network.w
        if risk.weight_decay:
            a, w = (1 - output_lr * risk.weight_decay) * a, (1 - self.lr * risk.weight_decay) * w
        a = a.add(values, alpha=-output_lr * speed)
        return replace(network, a=a, w=w.addcmul(network.a[..., None], gradients, value=-self.lr * speed))


@dataclass(frozen=True)
class Flow(Dynamics):
    """The gradient flow, solved by torchdiffeq's Dormand–Prince scheme.

        ż = −∇J(z|μ)

    Args:
        lr: The time that one step lasts.
        tolerance: The error that the solver allows in each coordinate.
    """

    tolerance: float = 1e-7

    def step(self, network: Network, risk: Risk) -> Network:
        network = broadcast_to_teachers(risk, network)
        end = self._solve(lambda z: velocity(network.with_particles(z), risk), network.particles)
        return network.with_particles(end)

    def _solve(self, motion: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
        odeint = import_optional("torchdiffeq", "The gradient flow", "wide").odeint
        if not self.lr:
            return start
        if not start.isfinite().all():
            raise InputError("The flow needs finite neurons. Leave out the repeats that diverged.")
        tolerance = max(self.tolerance, 10 * torch.finfo(start.dtype).eps)
        times = start.new_tensor([0, self.lr])
        # The largest error counts, so that one repeat cannot hide behind the others.
        options = {"norm": lambda error: error.abs().max()}
        path: Tensor = odeint(
            lambda _, z: motion(z), start, times, rtol=tolerance, atol=tolerance, options=options
        )
        return path[-1]


@dataclass(frozen=True)
class PolarFlow(Flow):
    """The gradient flow in polar coordinates, which needs a homogeneous activation.

    For z = λψ with ‖ψ‖ = 1,

        dλ/dt = −2λJ(ψ),   dψ/dt = −(I − ψψᵀ)∇J(ψ).
    """

    def step(self, network: Network, risk: Risk) -> Network:
        require_homogeneous(network, "The polar form")
        network = broadcast_to_teachers(risk, network)

        def motion(polar: Tensor) -> Tensor:
            radii, directions = polar[..., :1], unit(polar[..., 1:])
            gradients = risk.potential_gradient(network.with_particles(radii * directions), directions)
            twice_potential = (directions * gradients).sum(-1, keepdim=True)  # By Euler's identity.
            along = torch.cat([radii * twice_potential, gradients - twice_potential * directions], -1)
            return -network.pace * network.scale * along

        z = network.particles
        polar = self._solve(motion, torch.cat([z.norm(dim=-1, keepdim=True), unit(z)], -1))
        return network.with_particles(polar[..., :1] * unit(polar[..., 1:]))


@dataclass(frozen=True)
class JKO(Dynamics):
    """The implicit step of Jordan, Kinderlehrer and Otto, solved by L-BFGS.

    From the measure μ, it goes to the ν of as many particles that minimises

        F(ν) + W₂²(μ, ν)/(2γ).

    F does not depend on the particles' order, so at the minimum each is matched with its own start.

    Args:
        lr: The time γ that one step lasts.
        iterations: The most iterations of L-BFGS in a step.
    """

    iterations: int = 200

    def step(self, network: Network, risk: Risk) -> Network:
        if not self.lr:
            return network
        network = broadcast_to_teachers(risk, network)
        precise = network.to(torch.float64)  # The line search compares values that are nearly equal.
        start = precise.particles
        z = start.clone()
        solver = torch.optim.LBFGS(
            [z],
            max_iter=self.iterations,
            tolerance_grad=1e-10,
            tolerance_change=1e-18,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        @torch.no_grad()
        def objective() -> Any:
            moved = precise.with_particles(z)
            z.grad = z - start - self.lr * velocity(moved, risk)
            return self.lr * network.pace * risk(moved).sum() + (z - start).square().sum() / 2

        solver.step(objective)
        return network.with_particles(z.detach().to(network.w.dtype))
