"""Holding the stacked path against the reference, on the user's own model, before a run relies on it."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.algorithms.optimizers import SGD, Adam
from widefed.compiler.graphs import Unsupported
from widefed.compiler.precision import full_precision
from widefed.compiler.torch_internals import Intercept
from widefed.data.federation import Examples
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.executor import StackedExecutor
from widefed.engine.stacked.stack import Stack
from widefed.engine.work import ClientTask, LocalWork, StepKind, TaskSetup, Trained

aten = torch.ops.aten

# Unequal clients, so that the whole stack, a part of it and an odd last batch all take steps.
SIZES, BATCH_SIZE = (6, 5, 3), 3
# Relative to the change that training makes. In float32 one ReLU that rounds the other way shows.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-2}

NOISE = {
    *(aten.bernoulli, aten.bernoulli_, aten.normal, aten.normal_, aten.normal_functional),
    *(aten.uniform, aten.uniform_, aten.rand, aten.rand_like, aten.randn, aten.randn_like),
    *(aten.exponential, aten.exponential_),
}


def check_against_reference(
    learner: Learner,
    data: Examples,
    work: LocalWork,
    lr: float,
    decays: bool,
    step_kinds: Collection[StepKind],
) -> None:
    """Train three tiny clients both ways for two rounds, and raise `Unsupported` if they differ.

    This checks the model's traced and stacked form, on PyTorch's kernels. It is done in float64, where it
    is sharp, unless the model runs only in float32. The kernels and captured steps that depend on the run's
    own type and batch size are checked as it first uses them, by `kernel_check` and `replay_check`.
    """
    sample = _sample(data)
    work = replace(work, batch_size=BATCH_SIZE, epochs=2, steps=None)
    if isinstance(work.optimizer, Adam):
        # Where a gradient should be zero, a small ε lets weight decay magnify its rounding at every step.
        work = replace(work, optimizer=replace(work.optimizer, eps=max(work.optimizer.eps, 1e-3)))
    rates = min(lr, 1e-3) or 1e-3, 0.1 * decays
    with Intercept(_without_chance), sdpa_kernel(SDPBackend.MATH), full_precision(learner.device):
        try:
            _compare(learner, sample, work, rates, step_kinds, torch.float64)
        except _NotInThisPrecision:
            # Adam would magnify float32's rounding wherever a gradient should be zero.
            _compare(learner, sample, replace(work, optimizer=SGD()), rates, step_kinds, torch.float32)


class _NotInThisPrecision(Unsupported):
    pass


def _compare(
    learner: Learner,
    sample: Examples,
    work: LocalWork,
    rates: tuple[float, float],
    step_kinds: Collection[StepKind],
    dtype: torch.dtype,
) -> None:
    sample = sample.to(learner.device, dtype)
    reference = ReferenceExecutor(learner.converted(dtype), work)
    start = reference.learner.state()
    rate, decay = rates
    shift = torch.linspace(-0.1, 0.1, len(start.weights)).to(start.weights)
    setups = {
        StepKind.PLAIN: TaskSetup(start),
        StepKind.CORRECTED: TaskSetup(start, correction=(shift.new_full((1, 1), 0.1), shift)),
        StepKind.GENERAL: TaskSetup(start, gradient=lambda _slots, w, at: at(w) + at(w + rate * shift)),
    }

    def job(clients: int, round_number: int, step_kind: StepKind) -> list[ClientTask]:
        steps = work.usual_steps(sample.sizes[:clients])
        plan = sample, np.arange(clients), steps, 0, round_number, rate / round_number, decay, step_kind
        return [ClientTask(lambda _clients: setups[step_kind], *plan)]

    try:
        next(reference.train(job(1, 1, StepKind.PLAIN)))
    except (RuntimeError, ValueError) as error:
        raise _NotInThisPrecision(f"the model cannot run a trial batch of {BATCH_SIZE}") from error
    stack = Stack(learner.converted(dtype), sample, work, len(SIZES), BATCH_SIZE, math.inf, own_kernels=False)
    stack.trace(BATCH_SIZE)
    stacked = StackedExecutor(stack, work)
    origins = [start.weights, start.weights.new_zeros(()), *start.buffers.values()]
    for step_kind, round_number in itertools.product(sorted(step_kinds), (1, 2)):
        everyone = job(len(SIZES), round_number, step_kind)
        (together,) = stacked.train(everyone)
        for slot, alone in enumerate(reference.train(everyone)):
            for ours, theirs, origin in zip(_outcome(together), _outcome(alone), origins, strict=True):
                if not _agree(ours[slot], theirs[0], origin, dtype):
                    raise Unsupported("the stacked step did not match the reference in the equivalence check")


def _sample(data: Examples) -> Examples:
    """A few rows from all over the data, finite ones first: a NaN would hide every difference."""
    spread = np.linspace(0, len(data.inputs) - 1, 8 * sum(SIZES)).astype(np.int64)
    batch = data.take(spread.reshape(-1, 8).T.flatten())
    finite = torch.cat([tensor.reshape(len(spread), -1).isfinite() for tensor in batch], 1).all(1)
    chosen = torch.argsort(~finite, stable=True)[: sum(SIZES)]
    return Examples.in_order(batch[0][chosen], batch[1][chosen], SIZES)


def _outcome(trained: Trained) -> list[Tensor]:
    return [trained.weights, trained.loss_sums, *trained.buffers.values()]


def _agree(ours: Tensor, theirs: Tensor, origin: Tensor, dtype: torch.dtype) -> bool:
    if not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False

    def size(tensor: Tensor) -> float:
        return float(tensor.nan_to_num(0, 0, 0).norm())

    rounding = 8 * torch.finfo(dtype).eps * size(theirs)
    return size(ours - theirs) <= TOLERANCE[dtype] * size(theirs - origin) + rounding


def _without_chance(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Executors draw dropout masks and noise differently, so in the trial every draw is one constant."""
    if op is aten.native_dropout.default:
        return op(args[0], 0.0, args[2])
    result = op(*args, **kwargs)
    return result.fill_(0.75) if op.overloadpacket in NOISE else result
