"""What a network is trained to lower: F = G(f) + (λ/2)·Σ‖z_i‖²/pace, where λ is `weight_decay`.

Its mean potential is J(z) = a·g(w) + (λ/2)‖z‖², where g(w) = ⟨σ(w·x), ∇G(f)⟩. A subclass defines G and g.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.errors import InputError, unknown
from widefed.models.activations import ACTIVATIONS
from widefed.randomness import Purpose, stream
from widefed.wide.arrays import as_reals, broadcast_repeats, require_non_negative
from widefed.wide.kernels import difference_neurons, exact_risk, relu_field
from widefed.wide.network import Network

LossName = Literal["square", "logistic"]
# By name, the loss of outputs f against targets y, and its derivative in f.
LOSSES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], ...]] = {
    "square": (lambda f, y: (f - y).square() / 2, lambda f, y: f - y),
    "logistic": (lambda f, y: F.softplus(-y * f, threshold=40), lambda f, y: -y * torch.sigmoid(-y * f)),
}
ACTIVATIONS_PER_BLOCK = 1 << 22


@dataclass(frozen=True)
class Risk:
    """The base class of what a network is trained to lower. Call a risk on a network for its value.

        F = G(f) + (λ/2)·Σ‖z_i‖²/pace

    A subclass defines the `loss` G and the `field` g.

    Args:
        weight_decay: The factor λ.
    """

    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_non_negative(self.weight_decay, "weight_decay")

    def loss(self, network: Network) -> Tensor:
        """The loss G(f) without weight decay, for each repeat."""
        raise NotImplementedError

    def field(self, network: Network, w: Tensor) -> tuple[Tensor, Tensor]:
        """The field g(w) = ⟨σ(w·x), ∇G(f)⟩ and its gradient, at each row of `w`."""
        raise NotImplementedError

    def draw(self, step: int) -> "Risk":
        """The risk that this step of a dynamics sees. It differs from step to step under SGD."""
        return self

    def steepness(self, network: Network) -> Tensor | None:
        """A Lipschitz constant of the field g, if one is known."""
        return None

    def __call__(self, network: Network) -> Tensor:
        """The risk F, for each repeat."""
        loss = self.loss(network)
        if not self.weight_decay:
            return loss
        return loss + self.weight_decay / 2 * network.particles.square().sum((-2, -1)) / network.pace

    def decay_in_potential(self, network: Network) -> float:
        """λ, except under lazy scaling, where the potential is not in the units of the velocity."""
        return self.weight_decay / (network.pace * network.scale)

    def potential(self, network: Network, particles: Any = None) -> Tensor:
        """The mean potential J(z|μ) at each of `particles`, or at the network's own."""
        z = network.particles if particles is None else as_reals(particles, "particles", network.w)
        penalty = self.decay_in_potential(network) / 2 * z.square().sum(-1)
        return z[..., 0] * self.field(network, z[..., 1:])[0] + penalty

    def potential_gradient(self, network: Network, particles: Any = None) -> Tensor:
        """∇J(z|μ). At the network's own particles, it is the ordinary gradient of F over the scale."""
        z = network.particles if particles is None else as_reals(particles, "particles", network.w)
        values, gradients = self.field(network, z[..., 1:])
        of_loss = torch.cat([values[..., None], z[..., :1] * gradients], -1)
        return of_loss + self.decay_in_potential(network) * z


@dataclass(frozen=True)
class TeacherRisk(Risk):
    """The exact squared error against a teacher network, under Gaussian inputs.

        G = ½E(f − f*)²,   x ~ N(0, I)

    Args:
        teacher: The network f*. Both it and the student must be ReLU networks without biases.
    """

    teacher: Network

    def _require_closed_form(self, network: Network) -> None:
        if any(each.bias or each.activation != "relu" for each in (network, self.teacher)):
            raise InputError("The exact risk needs ReLU networks without biases. Otherwise use SampledRisk.")

    def loss(self, network: Network) -> Tensor:
        self._require_closed_form(network)
        return exact_risk(network, self.teacher)

    def field(self, network: Network, w: Tensor) -> tuple[Tensor, Tensor]:
        self._require_closed_form(network)
        return relu_field(*difference_neurons(network, self.teacher), w)

    def steepness(self, network: Network) -> Tensor:
        """The Lipschitz constant √(2G), which follows from the Cauchy–Schwarz inequality."""
        return (2 * self.loss(network)).sqrt()


@dataclass(frozen=True)
class DataRisk(Risk):
    """The mean loss on your own rows.

    Args:
        x: The inputs, of the shape [..., n, d].
        y: The targets, of the shape [..., n].
        kind: "square" is ½(f − y)², and "logistic" is log(1 + exp(−yf)) for y = ±1.
        batch_size: If given, each step draws that many rows with replacement, the same ones for all repeats.
        seed: The seed of those draws.
    """

    x: Tensor
    y: Tensor
    kind: LossName = "square"
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "x", as_reals(self.x, "x"))
        object.__setattr__(self, "y", as_reals(self.y, "y", self.x))
        if self.kind not in LOSSES:
            raise unknown("loss", self.kind, LOSSES)
        if self.x.ndim < 2 or self.y.shape[-1:] != self.x.shape[-2:-1] or not self.y.numel():
            raise InputError(
                f"x and y should have shapes [..., n, d] and [..., n], not {list(self.x.shape)} and "
                f"{list(self.y.shape)}."
            )
        if self.kind == "logistic" and not (self.y.abs() == 1).all():
            raise InputError("The logistic loss needs labels of −1 and +1. For 0 and 1, pass 2*y - 1.")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"batch_size should be at least 1 (got {self.batch_size}).")

    def draw(self, step: int) -> Risk:
        if self.batch_size is None:
            return self
        rows = stream(self.seed, Purpose.BATCHES, step).integers(self.y.shape[-1], size=self.batch_size)
        return replace(self, x=self.x[..., rows, :], y=self.y[..., rows], batch_size=None)

    def _blocks(self, network: Network, neurons: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Some rows at a time: the inputs, the network's activations and outputs, and the targets."""
        repeats = broadcast_repeats(network.repeats, self.x.shape[:-2], self.y.shape[:-1])
        size = max(1, ACTIVATIONS_PER_BLOCK // (repeats.numel() * max(neurons, network.width)))
        for x, y in zip(self.x.split(size, -2), self.y.split(size, -1), strict=True):
            hidden = network.hidden(inputs := network.inputs(x), network.w)
            yield inputs, hidden, network.scale * (network.a[..., None, :] @ hidden)[..., 0, :], y.to(inputs)

    def loss(self, network: Network) -> Tensor:
        sums = [LOSSES[self.kind][0](outputs, y).sum(-1) for _, _, outputs, y in self._blocks(network, 0)]
        return torch.stack(sums).sum(0) / self.y.shape[-1]

    def field(self, network: Network, w: Tensor) -> tuple[Tensor, Tensor]:
        values: Any = 0
        gradients: Any = 0
        for inputs, own, outputs, y in self._blocks(network, w.shape[-2]):
            residuals = LOSSES[self.kind][1](outputs, y)[..., None] / self.y.shape[-1]
            hidden = own if w is network.w else network.hidden(inputs, w)
            values = values + (hidden @ residuals)[..., 0]
            gradients = gradients + ACTIVATIONS[network.activation].slope(hidden) @ (residuals * inputs)
        return values, gradients

    def steepness(self, network: Network) -> Tensor:
        """The Lipschitz constant ‖r‖·‖X‖₂/n for the residuals r, from the Cauchy–Schwarz inequality."""
        derivative = LOSSES[self.kind][1]
        squares = [derivative(outputs, y).square().sum(-1) for _, _, outputs, y in self._blocks(network, 0)]
        largest_singular_value: Tensor = torch.linalg.matrix_norm(network.inputs(self.x), 2)
        return torch.stack(squares).sum(0).sqrt() * largest_singular_value / self.y.shape[-1]


@dataclass(frozen=True)
class SampledRisk(Risk):
    """The loss against a teacher network, on new Gaussian inputs at each step.

    Args:
        teacher: The network that labels the inputs. For the logistic loss, the label is its output's sign.
        kind: "square" or "logistic", as for `DataRisk`.
        batch_size: The number of x ~ N(0, I) that a step sees. They are the same for all repeats.
        seed: The seed of those draws.
        evaluation_size: Called by itself, the risk is estimated on this many fixed samples.
    """

    teacher: Network
    kind: LossName = "square"
    batch_size: int = 100
    seed: int = 0
    evaluation_size: int = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.batch_size, self.evaluation_size) < 1:
            raise InputError("batch_size and evaluation_size should each be at least 1.")

    def _sample(self, size: int, purpose: Purpose, step: int) -> DataRisk:
        rng = stream(self.seed, purpose, step)
        x = torch.from_numpy(rng.standard_normal((size, self.teacher.dim))).to(self.teacher.w)
        blocks = x.split(max(1, ACTIVATIONS_PER_BLOCK // self.teacher.a.numel()))
        y = torch.cat([self.teacher(rows) for rows in blocks], -1)
        labels = y if self.kind == "square" else torch.where(y > 0, 1, -1)
        return DataRisk(x, labels, self.kind, weight_decay=self.weight_decay)

    @cached_property
    def _evaluation(self) -> DataRisk:
        return self._sample(self.evaluation_size, Purpose.EVALUATION, 0)

    def draw(self, step: int) -> Risk:
        return self._sample(self.batch_size, Purpose.BATCHES, step)

    def loss(self, network: Network) -> Tensor:
        return self._evaluation.loss(network)

    def field(self, network: Network, w: Tensor) -> tuple[Tensor, Tensor]:
        return self._evaluation.field(network, w)


def broadcast_to_teachers(risk: Risk, network: Network) -> Network:
    """Repeat a single student for each of the risk's teachers."""
    teacher: Network | None = getattr(risk, "teacher", None)
    repeats = broadcast_repeats(network.repeats, (teacher or network).repeats)
    if repeats == network.repeats:
        return network
    return network.with_particles(network.particles.expand(*repeats, -1, -1))
