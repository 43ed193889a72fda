"""Splitting a model into a frozen part and a remainder, and checking on the data that nothing changes."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.precision import full_precision
from widefed.compiler.torch_internals import version_of
from widefed.data.compact import row_bytes
from widefed.data.federation import Examples, Indices
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.frozen.features import FrozenPart
from widefed.engine.frozen.program import NotSeparable, Program, for_any_batch
from widefed.engine.frozen.recording import Recorder, Recording
from widefed.engine.frozen.remainder import remainder_of
from widefed.engine.learner import Learner, ModelState, perturbed
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.python_state.variables import Scope
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

# The second is a prime that few models have among their sizes, so that the batch's axis can be told apart.
FEW_ROWS, MORE_ROWS = 2, 11
MAX_COMPARED_ROWS = 64
# The frozen part must have this share of the forward pass's multiplications to repay its features' memory.
SMALLEST_SHARE = 0.25
# A batch of the frozen part has about this many multiplications, within these bounds on its size.
BATCH_PRODUCTS = {"cpu": 1 << 32, "cuda": 1 << 36}
MIN_BATCH_ROWS, MAX_BATCH_ROWS, MAX_BATCH_BYTES = 16, 512, 64 << 20
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass(frozen=True)
class Split:
    part: FrozenPart
    remainder: Learner


def split_model(
    learner: Learner, data: Examples, batch_sizes: Collection[int], unused: Sequence[int]
) -> Split:
    """Raises `NotSeparable`. The `unused` among the learner's parameters count as frozen."""
    whole = learner.with_template(learner.template, learner.loss)
    start = whole.state()
    # Rows from all over the pool, which are the same for any partition of it.
    spread = np.linspace(0, len(data.inputs) - 1, MAX_COMPARED_ROWS).astype(np.int64).reshape(8, -1).T.ravel()
    outside = Snapshot(whole.module, whole.loss, lambda each: each.scope is not Scope.OWN)
    try:
        with fork_global_rngs(learner.device), full_precision(learner.device):
            seed_global_rngs(learner.device, 0, Purpose.SETUP)
            recorder = Recorder(whole, _trained_names(whole, data.take(spread[:FEW_ROWS])[0], unused))
            whole.load(start)
            split = _split(recorder, data, spread)
            if outside.changed() or outside.generators_used():
                raise NotSeparable("the model changes a Python variable")
            _require_separate_rows(split.part, data, spread)
            weights = perturbed(start.weights)
            for position in unused:
                whole.unflatten(weights)[position].copy_(whole.unflatten(start.weights)[position])
            moved, compared = replace(start, weights=weights), {1, min(max(batch_sizes), MAX_COMPARED_ROWS)}
            for count in sorted(compared):
                _require_same_results(split, moved, data, spread[-count:])
            _require_same_outputs(split, moved, data, spread[:MORE_ROWS], sorted({*batch_sizes} - compared))
    finally:
        outside.restore()
    whole.load(start)
    whole.eval()
    return split


@torch.no_grad()
def _trained_names(whole: Learner, inputs: Tree, unused: Sequence[int]) -> set[str]:
    """The parameters that get a gradient, and the buffers that a forward pass changes."""
    before = {name: (each, version_of(each), each.clone()) for name, each in whole.buffers().items()}
    for switch in (whole.train, whole.eval) if before else ():
        whole.outputs_of(switch(), tree_map(torch.clone, inputs))
    used = {id(each) for position, each in enumerate(whole.parameters) if position not in unused}
    names = {name for name, each in whole.module.named_parameters() if id(each) in used}
    for name, now in whole.buffers().items():
        buffer, version, values = before[name]
        if now is not buffer:
            raise NotSeparable("the model replaces a buffer")
        if version_of(now) != version or not now.equal(values):
            names.add(name)
    return names


def _split(recorder: Recorder, data: Examples, spread: Indices) -> Split:
    whole, start = recorder.learner, recorder.learner.state()

    def record(training: bool, inputs: Tree) -> Recording:
        whole.load(start)
        whole.train() if training else whole.eval()
        with torch.set_grad_enabled(training):
            return recorder.record(inputs)

    def few() -> Tree:  # Texts are cut here alone, so that a dependence on their width shows.
        return whole.without_padding(data.take(spread[:FEW_ROWS])[0])

    first = record(True, few())
    if first.frozen_products <= SMALLEST_SHARE * (first.frozen_products + first.trained_products):
        raise NotSeparable("little of the model's work is frozen")
    draws, own = _python_draws(), Snapshot(whole.module, whole.loss, restorable=False)
    programs: dict[bool, Program] = {}
    for training in (True, False):
        small = first if training else record(training, few())
        large = record(training, data.take(spread[:MORE_ROWS])[0])
        shapes = [[each.shape[1:] for each in recording.features] for recording in (first, small, large)]
        if not shapes[0] or shapes.count(shapes[0]) < len(shapes):
            raise NotSeparable("the features' shapes depend on the batch or on the mode")
        programs[training] = for_any_batch(small.program, large.program, (FEW_ROWS, MORE_ROWS))
    if _python_draws() != draws or own.generators_used():
        raise NotSeparable("the model draws random numbers in Python")
    fitting = min(
        BATCH_PRODUCTS[whole.device.type] * FEW_ROWS // first.frozen_products,
        MAX_BATCH_BYTES // row_bytes(data.inputs),
        MAX_BATCH_ROWS,
    )
    batch_size = max(MIN_BATCH_ROWS, 1 << fitting.bit_length())
    part = _in_faster_layout(FrozenPart(recorder, large.features, batch_size), data, spread)
    return Split(part, remainder_of(whole, programs))


def _in_faster_layout(part: FrozenPart, data: Examples, spread: Indices) -> FrozenPart:
    """A CPU convolves faster with the channels last, but a model that calls `view` may fail on that."""
    inputs = data.take(spread[:MORE_ROWS])[0]
    if data.inputs.device.type != "cpu" or all(each.ndim != 4 for each in tree_leaves(inputs)):
        return part
    faster = replace(part, layout=torch.channels_last)
    try:
        like = faster.features(inputs)
    except (RuntimeError, NotSeparable):
        return part
    return replace(faster, like=like) if all(map(_agree, like, part.like)) else part


def _python_draws() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _require_separate_rows(part: FrozenPart, data: Examples, spread: Indices) -> None:
    """A row's features must keep their bits among other rows, and their values in another place."""
    part.recorder.learner.eval()
    rows = spread[:MORE_ROWS].copy()
    rows[1::2] = spread[-len(rows[1::2]) :]
    rows[1], rows[-2] = spread[MORE_ROWS - 2], spread[1]
    for ours, theirs in zip(part.features(data.take(rows)[0]), part.like, strict=True):
        if not (ours[::2].equal(theirs[::2]) and _agree(ours[[1, -2]], theirs[[-2, 1]])):
            raise NotSeparable("a row's features depend on other rows")


def _require_same_results(split: Split, state: ModelState, data: Examples, rows: Indices) -> None:
    """Compare the outputs in evaluation, and the loss, gradients and buffers in training."""
    whole = split.part.recorder.learner

    def inputs() -> Tree:
        return whole.without_padding(data.take(rows)[0])

    def results(learner: Learner, batch: Callable[[], Tree]) -> list[Any]:
        seed_global_rngs(learner.device, 0, Purpose.SETUP)
        learner.load(state)
        with torch.no_grad():
            outputs = learner.outputs_of(learner.eval(), batch())
        learner.train()
        loss, gradients = learner.gradients(batch(), data.take(rows)[1])
        return tree_leaves((outputs, loss, learner.flatten(gradients), learner.buffers()))

    whole.load(state)
    whole.eval()
    with torch.no_grad():
        features = tuple(split.part.recorder.record(inputs()).features)
    for ours, like in zip(features, split.part.features(data.take(np.resize(rows, 3))[0]), strict=True):
        if not _agree(ours[0], like[0]):
            raise NotSeparable("a row's features depend on the size of its batch")
    try:
        theirs = results(whole, inputs)
    except (RuntimeError, ValueError, IndexError):
        if len(rows) == 1:  # Validation has shown that no batch of this run is so small.
            return
        raise
    if not all(map(_agree, results(split.remainder, lambda: features), theirs)):
        raise NotSeparable("the two parts do not give the model's results")


@torch.no_grad()
def _require_same_outputs(
    split: Split, state: ModelState, data: Examples, rows: Indices, sizes: Sequence[int]
) -> None:
    """In training, at each size of batch, since the model may branch on that."""
    whole = split.part.recorder.learner

    def results(learner: Learner, inputs: Tree) -> list[Any]:
        seed_global_rngs(learner.device, 0, Purpose.SETUP)
        learner.load(state)
        return tree_leaves((learner.outputs_of(learner.train(), inputs), learner.buffers()))

    for size in sizes:
        places = np.arange(size) % len(rows)
        theirs = results(whole, whole.without_padding(data.take(rows[places])[0]))
        ours = results(split.remainder, tuple(each[places] for each in split.part.like))
        if not all(map(_agree, ours, theirs)):
            raise NotSeparable(f"the two parts do not give the model's outputs for a batch of {size}")


def _agree(ours: Any, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor):
        return bool(ours == theirs)
    if ours.shape != theirs.shape or theirs.dtype not in TOLERANCE:
        return torch.equal(ours, theirs)
    return bool((ours - theirs).norm() <= TOLERANCE[theirs.dtype] * theirs.norm())
