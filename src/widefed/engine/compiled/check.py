"""The equivalence check for a compiled step: it must have the effect of the same step through the module."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.algorithms.optimizers import SGD
from widefed.compiler.draws import constant_draws
from widefed.compiler.failures import StepFailed
from widefed.compiler.lowering.draws import CONSTANT_KEY
from widefed.compiler.precision import full_precision
from widefed.data.trees import tree_map
from widefed.engine.compiled.step import StepKey
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.step_graphs import StepForm
from widefed.engine.work import StepKind
from widefed.randomness import fork_global_rngs

# Relative to the change that the step makes. In float32, one ReLU that rounds the other way is visible.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-2}
# A gradient that should be zero is all rounding, so this share of the typical change is allowed for too.
FLOOR = 1e-2
# A ReLU that rounds the other way does so at one point only, so a mismatch is tried again at another.
ATTEMPTS = 3
# The weights are moved by this much, because a layer that starts at zero would hide the ones before it.
NOISE, NOISE_LENGTH = 0.01, 4099
MOST_COMPARED = 1 << 16  # Elements of one tensor.

Outcome = list[list[Tensor]]


def require_same_step(
    slots: Slots, slot: int, form: StepForm, key: StepKey, rows: Tensor, step: Callable[[Slots, Tensor], None]
) -> None:
    """`step` takes the compiled step for the first slot of its argument. `slots` stay as they are."""
    work = slots.work if key.updates else replace(slots.work, optimizer=SGD(), clip_grad=None)
    scratch = Slots(slots.learner, slots.pool, work, 1, form.batch_size)
    scratch.own_loss, scratch.optimizer.has_weight_decay = form.own_loss, key.has_weight_decay
    scratch.step_kind = StepKind.CORRECTED if key.is_corrected else StepKind.PLAIN

    def outcome(attempt: int, take: Callable[[], None] | None) -> Outcome:
        _reset(scratch, attempt)
        scratch.values = tree_map(lambda stack: stack[slot, None].clone(), slots.values)
        if take:
            take()
        return [[_sample(each) for each in kind] for kind in scratch.state_of(slice(0, 1))]

    def through_module() -> None:
        with constant_draws(), sdpa_kernel(SDPBackend.MATH), full_precision(slots.device):
            scratch.step_in_pytorch(scratch.through_module, form, slice(0, 1), rows)
        slots.learner.unload()

    with torch.no_grad(), fork_global_rngs(slots.device):
        for attempt in range(ATTEMPTS):
            before, expected, actual = [
                outcome(attempt, take) for take in (None, through_module, lambda: step(scratch, rows))
            ]
            if all(map(partial(_agree, tolerance=TOLERANCE[slots.learner.dtype]), before, expected, actual)):
                return
    raise StepFailed("the compiled step did not match the module in the equivalence check")


def add_noise(flat: Tensor, seed: int = 0) -> Tensor:
    noise, whole = _noise(seed), len(flat) // NOISE_LENGTH * NOISE_LENGTH
    flat[:whole].view(-1, NOISE_LENGTH).add_(noise)
    flat[whole:].add_(noise[: len(flat) - whole])
    return flat


@functools.cache
def _noise(seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return NOISE * torch.randn(NOISE_LENGTH, generator=generator, dtype=torch.float32, device="cpu")


def _reset(scratch: Slots, attempt: int) -> None:
    learner, optimizer = scratch.learner, scratch.optimizer
    trained = (each for each in learner.template.parameters() if each.requires_grad)
    for stack, weights in zip(scratch.weights, trained, strict=True):
        add_noise(stack.copy_(weights).as_strided([stack.numel()], [1]), attempt)
    for name, stack in scratch.buffers.items():
        stack.copy_(learner.template.get_buffer(name))
    for state in optimizer.by_parameter:
        for position, stack in enumerate(state):  # Adam's step is smooth in the gradient once its v is 1.
            stack.fill_(min(position, 1))
    for stack in scratch.spare if scratch.step_kind is StepKind.CORRECTED else ():
        stack.fill_(1e-4)
    optimizer.neg_lrs[0], optimizer.slopes[0], optimizer.decays[0] = -1, 2e-3, 1e-3
    scratch.keys[0], scratch.loss_sums[0] = CONSTANT_KEY, 0


def _sample(stack: Tensor) -> Tensor:
    """Evenly spaced elements. The step between them has no factor in common with any axis."""
    count, step = stack.numel(), max(1, stack.numel() // MOST_COMPARED)
    while math.gcd(step, count) > 1 and count:
        step += 1
    return stack.as_strided([-(-count // step)], [step]).clone()


def _agree(origins: list[Tensor], expected: list[Tensor], actual: list[Tensor], tolerance: float) -> bool:
    def size(tensor: Tensor) -> float:
        return float(tensor.double().nan_to_num(0, 0, 0).norm())

    real = [at for at, each in enumerate(expected) if each.is_floating_point()]
    changes = {at: size(expected[at] - origins[at]) for at in real}
    typical = math.hypot(*changes.values()) / math.sqrt(max(1, sum(len(expected[at]) for at in real)))
    for at, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
        if at not in changes:
            if not ours.equal(theirs):
                return False
        elif theirs.isfinite().all():  # Otherwise the batch itself is faulty, and shows nothing.
            allowed = tolerance * (changes[at] + FLOOR * typical * math.sqrt(len(theirs)))
            if not ours.isfinite().all() or size(ours - theirs) > allowed + 8 * torch.finfo(
                theirs.dtype
            ).eps * size(theirs):
                return False
    return True
