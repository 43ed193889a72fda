"""Clients' optimisers, as `torch.optim` defines them, and the same step for a stack of clients.

A stack has clients on its first axis. Learning rates are tensors, so that a captured step sees them change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.parts import BelowOne, Part, Positive, by_name


class Product(NamedTuple):
    """A dense layer's gradient, left as `left @ right` so that it need never be stored."""

    left: Tensor
    right: Tensor


class Corrected(NamedTuple):
    """gradient + λ·w + c, left in parts so that a kernel can apply it in one pass over the weights w."""

    gradient: Tensor | Product
    slopes: Tensor  # λ for each client. It includes weight decay.
    offsets: Tensor | None  # c


Gradient = Tensor | Product | Corrected


def _broadcast(per_client: Tensor, stack: Tensor) -> Tensor:
    return per_client.view(-1, *[1] * (stack.ndim - 1))


def add_scaled(stack: Tensor, term: Gradient, scales: Tensor) -> None:
    """stack += scales · term, with a scale for each client. For a `Corrected` term, w is `stack`."""
    factors = _broadcast(scales, stack)
    if isinstance(term, Corrected):
        add_in_parts(stack, term, scales, add_scaled)
    elif not isinstance(term, Product):
        stack.addcmul_(term, factors)
    elif term.left.numel() <= term.right.numel():
        stack.baddbmm_(term.left * factors, term.right)
    else:
        stack.baddbmm_(term.left, term.right * factors)


# `add_scaled`, or an executor's faster form of it.
Add = Callable[[Tensor, Gradient, Tensor], None]
Once = Callable[[Any], Any]


def add_in_parts(weights: Tensor, term: Corrected, scales: Tensor, add: Add) -> None:
    # Multiplying by 1 − ηλ instead would round a small λ away in float32.
    add(weights, weights, scales * term.slopes)
    if term.offsets is not None:
        add(weights, term.offsets, scales)
    add(weights, term.gradient, scales)


def multiplied_out(gradient: Gradient, weights: Tensor) -> Tensor:
    if isinstance(gradient, Corrected):
        plain, slopes, offsets = gradient
        total = multiplied_out(plain, weights).addcmul(weights, _broadcast(slopes, weights))
        return total if offsets is None else total.add_(offsets)
    return torch.bmm(*gradient) if isinstance(gradient, Product) else gradient


def clipped(gradients: Sequence[Tensor | Product], longest: float) -> list[Tensor | Product]:
    """Each client's g · min(1, longest / (‖g‖ + 10⁻⁶)), as in `clip_grad_norm_`."""
    parts = [_cheaper_form(each) for each in gradients]
    squares = torch.stack([_squared_norms(each) for each in parts]).sum(0)
    scales = clipping_factor(squares, longest)
    return [
        Product(each.left * _broadcast(scales, each.left), each.right)
        if isinstance(each, Product)
        else each * _broadcast(scales, each)
        for each in parts
    ]


def clipping_factor(squared_norm: Any, longest: float) -> Any:
    return (longest / (squared_norm.clamp(0).sqrt() + 1e-6)).clamp(None, 1)


def _cheaper_form(gradient: Tensor | Product) -> Tensor | Product:
    """A product stays in its factors if they are smaller than it."""
    if not isinstance(gradient, Product):
        return gradient
    left, right = gradient
    is_thin = left[0].numel() + right[0].numel() < left.shape[1] * right.shape[2]
    return gradient if is_thin else torch.bmm(left, right)


def _squared_norms(gradient: Tensor | Product) -> Tensor:
    """‖LR‖² = Σ (LᵀL ∘ RRᵀ)."""
    if isinstance(gradient, Product):
        left, right = gradient
        return (torch.bmm(left.mT, left) * torch.bmm(right, right.mT)).sum((1, 2))
    return gradient[..., None].square().sum(tuple(range(1, gradient.ndim + 1)))


@dataclass(frozen=True)
class Optimizer(Part):
    # Whether weight decay shrinks the weights directly, rather than adding λw to the gradient.
    decouples_decay: ClassVar[bool] = False

    @property
    def default_lr(self) -> float:
        raise NotImplementedError

    @property
    def default_weight_decay(self) -> float:
        return 0.0

    @property
    def needs_closure(self) -> bool:
        """Whether it evaluates the loss itself, as L-BFGS does."""
        return False

    def build(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        """PyTorch's own optimiser, for one client."""
        raise NotImplementedError

    def new_state(self, weights: Tensor) -> list[Tensor]:
        """The optimiser's state for a stack of one parameter. Zeroing it resets the optimiser."""
        raise NotImplementedError

    def step(self, weights: Tensor, grad: Gradient, state: list[Tensor], neg_lrs: Tensor, add: Add) -> None:
        """Update `weights` and `state` in place. `neg_lrs` is each client's −η."""
        raise NotImplementedError

    def formula(
        self, weights: Any, gradient: Any, state: Sequence[Any], neg_lr: Any, once: Once
    ) -> list[Any]:
        """The new weights and state of one client, as expressions from which kernels are generated.

        `once` marks a number that all the weights share, so that it is not computed for each.
        """
        raise NotImplementedError

    def fused_step(
        self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, decay: float
    ) -> None:
        """One client's step by PyTorch's fused kernel. `state` has a list for each tensor of `new_state`."""
        raise NotImplementedError

    def effective_steps(self, steps: Tensor) -> Tensor:
        """How far a constant gradient of 1 moves a weight in this many steps, in units of η."""
        return steps


@dataclass(frozen=True)
class SGD(Optimizer):
    """v ← μv + g + λw, then w ← w − ηv. Nesterov's form steps by g + λw + μv."""

    name = "sgd"
    momentum: BelowOne = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise InputError("nesterov needs a momentum above 0")

    @property
    def default_lr(self) -> float:
        # Momentum multiplies a steady step by 1/(1 − μ).
        return round(0.05 * (1 - self.momentum), 12)

    def build(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters, lr, momentum=self.momentum, weight_decay=weight_decay, nesterov=self.nesterov
        )

    def new_state(self, weights: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weights)] if self.momentum else []

    def step(self, weights: Tensor, grad: Gradient, state: list[Tensor], neg_lrs: Tensor, add: Add) -> None:
        if self.nesterov:
            dense = multiplied_out(grad, weights)
            torch.add(dense, state[0], alpha=self.momentum, out=state[0])
            add(weights, dense.add(state[0], alpha=self.momentum), neg_lrs)
        elif self.momentum:
            velocity = state[0]
            plain = grad.gradient if isinstance(grad, Corrected) else grad
            if isinstance(plain, Product):
                velocity.baddbmm_(*plain, beta=self.momentum)
            else:
                torch.add(plain, velocity, alpha=self.momentum, out=velocity)
            if isinstance(grad, Corrected):
                velocity.addcmul_(weights, _broadcast(grad.slopes, weights))
                if grad.offsets is not None:
                    velocity += grad.offsets
            add(weights, velocity, neg_lrs)
        else:
            add(weights, grad, neg_lrs)

    def formula(
        self, weights: Any, gradient: Any, state: Sequence[Any], neg_lr: Any, once: Once
    ) -> list[Any]:
        if not self.momentum:
            return [weights + neg_lr * gradient]
        velocity = self.momentum * state[0] + gradient
        return [
            weights + neg_lr * (gradient + self.momentum * velocity if self.nesterov else velocity),
            velocity,
        ]

    def fused_step(
        self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, decay: float
    ) -> None:
        options = {
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "dampening": 0,
            "is_first_step": False,
        }
        velocities = state[0] if state else []
        torch.ops.aten._fused_sgd_(
            weights, grads, velocities, lr=lr, weight_decay=decay, maximize=False, **options
        )

    def effective_steps(self, steps: Tensor) -> Tensor:
        """a = Σ_{t=1..τ} (1 − μᵗ)/(1 − μ), or τ + μa in Nesterov's form."""
        mu = self.momentum
        heavy: Tensor = (steps - mu * _one_minus_power(mu, steps) / (1 - mu)) / (1 - mu)
        return steps + mu * heavy if self.nesterov else heavy


@dataclass(frozen=True)
class Adam(Optimizer):
    """With d = g + λw: m ← β₁m + (1−β₁)d, v ← β₂v + (1−β₂)d², w ← w − η·(m/(1−β₁ᵗ)) / (√(v/(1−β₂ᵗ)) + ε)."""

    name = "adam"
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    eps: Positive = 1e-8

    @property
    def default_lr(self) -> float:
        return 0.001

    def build(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr, (self.beta1, self.beta2), self.eps, weight_decay)

    def new_state(self, weights: Tensor) -> list[Tensor]:
        steps = _broadcast(weights.new_zeros(len(weights)), weights)
        return [torch.zeros_like(weights), torch.zeros_like(weights), steps]

    def step(self, weights: Tensor, grad: Gradient, state: list[Tensor], neg_lrs: Tensor, add: Add) -> None:
        mean, square, steps = state
        dense = multiplied_out(grad, weights)
        mean.lerp_(dense, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(dense, dense, value=1 - self.beta2)
        steps += 1
        root = _one_minus_power(self.beta2, steps).sqrt_()
        scale = _broadcast(neg_lrs, weights) * root / _one_minus_power(self.beta1, steps)
        direction = square.sqrt().add_(root, alpha=self.eps)
        weights.addcmul_(torch.div(mean, direction, out=direction), scale)

    def formula(
        self, weights: Any, gradient: Any, state: Sequence[Any], neg_lr: Any, once: Once
    ) -> list[Any]:
        mean = state[0] + (1 - self.beta1) * (gradient - state[0])
        square = self.beta2 * state[1] + (1 - self.beta2) * gradient * gradient
        steps = once(state[2] + 1)
        root = once(_one_minus_power(self.beta2, steps).sqrt())
        scale = once(neg_lr * root / _one_minus_power(self.beta1, steps))
        return [weights + scale * (mean / (square.sqrt() + self.eps * root)), mean, square, steps]

    def fused_step(
        self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, decay: float
    ) -> None:
        means, squares, steps = state
        torch.ops.aten._foreach_add_(steps, 1)
        step = torch.ops.aten._fused_adamw_ if self.decouples_decay else torch.ops.aten._fused_adam_
        options = {
            "beta1": self.beta1,
            "beta2": self.beta2,
            "eps": self.eps,
            "amsgrad": False,
            "maximize": False,
        }
        step(weights, grads, means, squares, [], steps, lr=lr, weight_decay=decay, **options)


@dataclass(frozen=True)
class AdamW(Adam):
    """w ← (1 − ηλ)w, and then Adam's step with d = g."""

    name = "adamw"
    decouples_decay = True

    @property
    def default_weight_decay(self) -> float:
        return 0.01

    def build(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr, (self.beta1, self.beta2), self.eps, weight_decay)


def _one_minus_power(base: float, exponent: Any) -> Any:
    """1 − base^exponent, without the cancellation that a base near 1 causes."""
    return -(exponent * (math.log(base) if base else -math.inf)).expm1()


OPTIMIZERS = by_name(SGD, Adam, AdamW)
