"""Passes over a finished program, which merge its stages and reorder them so that less memory is touched."""

import math
from collections import Counter
from collections.abc import Sequence

from widefed.compiler.ir.expressions import (
    REDUCTIONS,
    Buffer,
    Expr,
    NeedsCopy,
    Strides,
    nodes_of,
    rebuilt,
    reshaped_strides,
    restrided,
    with_args,
)
from widefed.compiler.ir.program import Call, Stage

Step = Stage | Call

# A reduction's kernel repeats what is merged into it for each of its sums, while those fill the registers.
MOST_OPERATIONS, MOST_AFTER_A_REDUCTION = 160, 20
FUNCTIONS, OPERATIONS_IN_A_FUNCTION = ("exp", "expm1", "log", "log1p", "tanh", "erf"), 16


def optimised(stages: Sequence[Step], kept: Buffer) -> list[Step]:
    """The temporary `kept` is read after the program has run."""
    return _with_early_updates(_without_unread(_merged(_without_unread(stages, kept)), kept))


def operations_in(nodes: Sequence[Expr]) -> int:
    return sum(OPERATIONS_IN_A_FUNCTION if node.op in FUNCTIONS else bool(node.args) for node in nodes)


def _conflict(first: Step, second: Step) -> bool:
    """Whether the order of the two matters."""
    return not (
        first.writes.isdisjoint(second.reads)
        and first.writes.isdisjoint(second.writes)
        and first.reads.isdisjoint(second.writes)
    )


def _without_unread(stages: Sequence[Step], output: Buffer) -> list[Step]:
    # An iteration may read what a later stage of the loop stored in the iteration before.
    read = {output, *(buffer for stage in stages if stage.loop for buffer in stage.reads)}
    kept: list[Step] = []
    for stage in reversed(stages):
        needed = {buffer for buffer in stage.writes if buffer in read or not buffer.is_temporary}
        if needed and needed != stage.writes and isinstance(stage, Stage):
            pairs = [
                pair for pair in zip(stage.targets, stage.sources, strict=True) if pair[0].buffer in needed
            ]
            targets, sources = map(list, zip(*pairs, strict=True))
            stage = Stage(stage.shape, targets, sources, stage.reduced, stage.loop)
        if needed:
            kept.append(stage)
            read |= stage.reads
    return kept[::-1]


def _merged(stages: Sequence[Step]) -> list[Step]:
    """Merge each elementwise stage into a stage whose results it reads one for one."""
    writers = Counter(buffer for stage in stages for buffer in stage.writes)
    result: list[Step] = []
    for stage in stages:
        is_elementwise = isinstance(stage, Stage) and not (stage.reduced or stage.loop or stage.scatters)
        temporaries = {buffer for buffer in stage.reads if buffer.is_temporary and writers[buffer] == 1}
        for at in reversed(range(len(result))) if is_elementwise and temporaries else ():
            producer = result[at]
            if temporaries.isdisjoint(producer.writes):
                continue
            between = result[at + 1 :]
            can_rise = not any(_conflict(each, stage) for each in between)
            can_merge = can_rise or not any(_conflict(producer, each) for each in between)
            if (
                can_merge
                and producer.writes & stage.reads <= temporaries
                and (both := _merge(producer, stage))
            ):
                result[at:] = [both, *between] if can_rise else [*between, both]
                break
        else:
            result.append(stage)
    return result


def _merge(producer: Step, consumer: Step) -> Stage | None:
    if (
        not (isinstance(producer, Stage) and isinstance(consumer, Stage))
        or producer.loop
        or producer.scatters
    ):
        return None
    if consumer.writes & (producer.reads | producer.writes):
        return None
    kept = [axis for axis, size in enumerate(producer.shape) if size > 1 and axis not in producer.reduced]
    points = math.prod(producer.shape[axis] for axis in kept)
    added = operations_in(consumer.nodes)
    if points != math.prod(consumer.shape) or added + operations_in(producer.nodes) > MOST_OPERATIONS:
        return None
    if (
        producer.reduced
        and added + operations_in(nodes_of(producer.sources, REDUCTIONS)) > MOST_AFTER_A_REDUCTION
    ):
        return None
    shared = next(node for node in consumer.nodes if node.buffer in producer.writes)
    stored = next(target for target in producer.targets if target.buffer is shared.buffer)
    theirs, ours = _in_memory_order(kept, stored), _in_memory_order(range(len(consumer.shape)), shared)
    sizes = [consumer.shape[axis] for axis in ours]

    def in_producers_shape(strides: Strides) -> tuple[Strides, int]:
        along = reshaped_strides(sizes, tuple(strides[a] for a in ours), [producer.shape[a] for a in theirs])
        by_axis = dict(zip(theirs, along, strict=True))
        return tuple(by_axis.get(axis, 0) for axis in range(len(producer.shape))), 0

    try:
        moved = restrided([*consumer.targets, *consumer.sources], in_producers_shape)
    except NeedsCopy:
        return None
    count = len(consumer.targets)
    stage = Stage(producer.shape, moved[:count], moved[count:])
    # The producer's kernel fills its vectors along its innermost axis.
    loads = [node for node in stage.nodes if node.op == "load"]
    if theirs and (
        any(_strides(load)[theirs[-1]] not in (0, 1) for load in loads)
        or any(_strides(target)[theirs[-1]] != 1 for target in stage.targets)
    ):
        return None
    # A kernel evaluates a shift apart from the stage's other expressions, and so without its totals.
    if producer.reduced and any(
        node.buffer in producer.writes for load in loads for node in nodes_of(load.args)
    ):
        return None
    computed = {
        _place(target): source for target, source in zip(producer.targets, producer.sources, strict=True)
    }
    if any(load.buffer in producer.writes and (load.args or _place(load) not in computed) for load in loads):
        return None
    sources = rebuilt(stage.sources, lambda node, args: computed.get(_place(node)) or with_args(node, args))
    return Stage(
        producer.shape, producer.targets + stage.targets, producer.sources + sources, producer.reduced
    )


def _strides(node: Expr) -> Strides:
    assert node.strides is not None
    return node.strides


def _place(node: Expr) -> tuple[Buffer | None, Strides | None, int]:
    return node.buffer, node.strides, node.offset


def _in_memory_order(axes: Sequence[int], node: Expr) -> list[int]:
    return sorted(axes, key=lambda axis: -_strides(node)[axis])


def _with_early_updates(stages: Sequence[Step]) -> list[Step]:
    """Update each weight as soon as its gradient is known, while that is still in the cache."""
    result: list[Step] = []
    for stage in stages:
        at = len(result)
        if not stage.loop and not all(buffer.is_temporary for buffer in stage.writes):
            while at and not _conflict(result[at - 1], stage):
                at -= 1
            while 0 < at < len(result) and result[at].loop and result[at].loop is result[at - 1].loop:
                at += 1
        result.insert(at, stage)
    return result
