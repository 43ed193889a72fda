"""The optimiser's step for one client, as stages of a program. It does what `StackedOptimizer.step` does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from widefed.algorithms.optimizers import Optimizer, clipping_factor
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import full


class UpdateRule(NamedTuple):
    optimizer: Optimizer
    clip_grad: float | None
    has_weight_decay: bool
    merges_decay: bool  # Whether a correction's λ includes the weight decay.


class Operands(NamedTuple):
    """Stacks with a row for each client, or their `Value`s."""

    weights: Sequence[Any]
    gradients: Sequence[Any]  # A parameter whose gradient is None, with no correction, stays.
    state: Sequence[Sequence[Any]]
    coefficients: Sequence[Any]  # −η, a correction's λ, and the weight decay.
    offsets: Sequence[Any]  # A correction's c, if there is one.


def write_update(program: Program, rule: UpdateRule, given: Operands) -> None:
    optimizer = rule.optimizer
    neg_lr, slope, decay = given.coefficients
    terms = {at: each for at, each in enumerate(given.gradients) if each}
    for at, (weights, offset) in enumerate(zip(given.weights, given.offsets, strict=False)):
        terms[at] = terms.get(at, full((), 0, weights.dtype)) + (slope * weights + offset)
    if rule.clip_grad and terms:
        squares = [program.sum(term * term).permute() for term in terms.values()]
        factor = program.stored(clipping_factor(program.total(squares), rule.clip_grad))
        terms = {at: term * factor for at, term in terms.items()}
    for at, term in terms.items():
        weights, state = given.weights[at], given.state[at]
        decayed, direction = weights, term
        if rule.has_weight_decay and optimizer.decouples_decay:
            decayed = weights + neg_lr * decay * weights
        elif rule.has_weight_decay and not (given.offsets and rule.merges_decay):
            direction = term + decay * weights
        results = optimizer.formula(decayed, direction, state, neg_lr, program.stored)
        pairs = list(zip((weights, *state), results, strict=True))
        for shape in dict.fromkeys(target.shape for target, _ in pairs):
            program.write(*(pair for pair in pairs if pair[0].shape == shape))
