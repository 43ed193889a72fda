"""Clients' optimisers, as `torch.optim` defines them, and the same step for a stack of clients.

A stack has clients on its first axis. Rates are tensors, so that a captured step sees them change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.parts import BelowOne, Part, Positive, by_name


class Product(NamedTuple):
    """A dense layer's gradient, left as `left @ right` so that it need never be stored."""

    left: Tensor
    right: Tensor


class Rates(NamedTuple):
    """One value for each client. Without weight decay, `decay` and `shrink` are None."""

    descent: Tensor  # −η
    decay: Tensor | None  # λ
    shrink: Tensor | None  # −ηλ


def _along(per_client: Tensor, stack: Tensor) -> Tensor:
    return per_client.view(-1, *[1] * (stack.ndim - 1))


def add_scaled(stack: Tensor, term: Tensor | Product, scales: Tensor) -> None:
    """stack += scales · term, with a scale for each client."""
    along = _along(scales, stack)
    if not isinstance(term, Product):
        stack.addcmul_(term, along)
    elif term.left.numel() <= term.right.numel():
        stack.baddbmm_(term.left * along, term.right)
    else:
        stack.baddbmm_(term.left, term.right * along)


# `add_scaled`, or an executor's faster form of it.
Add = Callable[[Tensor, Tensor | Product, Tensor], None]


def _with_decay(gradient: Tensor | Product, weights: Tensor, rates: Rates) -> Tensor:
    """g + λw."""
    dense = torch.bmm(*gradient) if isinstance(gradient, Product) else gradient
    return dense if rates.decay is None else dense.addcmul(weights, _along(rates.decay, weights))


@dataclass(frozen=True)
class Optimizer(Part):
    @property
    def default_lr(self) -> float:
        raise NotImplementedError

    def plain(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        """PyTorch's own optimiser, for one client."""
        raise NotImplementedError

    def new_state(self, weights: Tensor) -> list[Tensor]:
        """What a stack of one parameter remembers between steps. Zeros mean a fresh start."""
        raise NotImplementedError

    def step(
        self, weights: Tensor, gradient: Tensor | Product, state: list[Tensor], rates: Rates, add: Add
    ) -> None:
        """Update `weights` and `state` in place."""
        raise NotImplementedError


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

    def plain(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters, lr, momentum=self.momentum, weight_decay=weight_decay, nesterov=self.nesterov
        )

    def new_state(self, weights: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weights)] if self.momentum else []

    def step(
        self, weights: Tensor, gradient: Tensor | Product, state: list[Tensor], rates: Rates, add: Add
    ) -> None:
        if self.nesterov:
            dense = _with_decay(gradient, weights, rates)
            torch.add(dense, state[0], alpha=self.momentum, out=state[0])
            add(weights, dense.add(state[0], alpha=self.momentum), rates.descent)
        elif self.momentum:
            velocity = state[0]
            if isinstance(gradient, Product):
                velocity.baddbmm_(*gradient, beta=self.momentum)
            else:
                torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
            if rates.decay is not None:
                velocity.addcmul_(weights, _along(rates.decay, weights))
            add(weights, velocity, rates.descent)
        else:
            # Multiplying by 1 − ηλ instead would round a small decay away in float32.
            if rates.shrink is not None:
                add(weights, weights, rates.shrink)
            add(weights, gradient, rates.descent)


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

    def plain(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr, (self.beta1, self.beta2), self.eps, weight_decay)

    def new_state(self, weights: Tensor) -> list[Tensor]:
        steps = _along(weights.new_zeros(len(weights)), weights)
        return [torch.zeros_like(weights), torch.zeros_like(weights), steps]

    def step(
        self, weights: Tensor, gradient: Tensor | Product, state: list[Tensor], rates: Rates, add: Add
    ) -> None:
        mean, square, steps = state
        dense = _with_decay(gradient, weights, rates)
        mean.lerp_(dense, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(dense, dense, value=1 - self.beta2)
        steps += 1
        root = _one_minus_power(self.beta2, steps).sqrt_()
        rate = _along(rates.descent, weights) * root / _one_minus_power(self.beta1, steps)
        direction = square.sqrt().add_(root, alpha=self.eps)
        weights.addcmul_(torch.div(mean, direction, out=direction), rate)


def _one_minus_power(base: float, exponent: Tensor) -> Tensor:
    """1 − base^exponent, without the cancellation that a base near 1 causes."""
    return exponent.mul(math.log(base) if base else -math.inf).expm1_().neg_()


OPTIMIZERS = by_name(SGD, Adam)
