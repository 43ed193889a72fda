"""A program's stages, and the methods that append them."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from widefed.compiler.ir.expressions import Buffer, Expr, NeedsCopy, dense_strides, nodes_of
from widefed.compiler.ir.values import Shape, Value, broadcast_shape, in_buffer

# A longer sum is taken in two stages, which loses less to rounding and gives the processor more to overlap.
LONGEST_SUM = 1024
LONGEST_RUN = 1 << 14  # Beyond this many terms, even a single axis is divided.
TERMS_IN_A_STAGE = 16


@dataclass(eq=False)
class Loop:
    """Neighbouring stages that share a first axis. All run at one position on it before any at the next."""

    count: int


@dataclass(eq=False)
class Stage:
    """At each point of `shape`, evaluate all the sources, and then store each in its target."""

    shape: Shape
    targets: list[Expr]
    sources: list[Expr]
    reduced: tuple[int, ...] = ()  # Only the arguments of a reduction vary along these axes.
    loop: Loop | None = None

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every node that is evaluated, which includes the shifts of the targets."""
        return nodes_of([*self.sources, *(shift for target in self.targets for shift in target.args)])

    @cached_property
    def reads(self) -> set[Buffer]:
        return {node.buffer for node in self.nodes if node.buffer}

    @cached_property
    def writes(self) -> set[Buffer]:
        return {target.buffer for target in self.targets if target.buffer}

    @property
    def scatters(self) -> bool:
        """Two points may then store to one element, so they are taken in order."""
        return any(target.args for target in self.targets)


@dataclass(eq=False)
class Call:
    """An operation that PyTorch runs. `function` maps tensors like `inputs` to tensors like `outputs`."""

    function: Callable[..., Sequence[Tensor]]
    inputs: list[Value]
    outputs: list[Value]
    loop: None = None

    @cached_property
    def reads(self) -> set[Buffer]:
        return {value.expr.buffer for value in self.inputs if value.expr.buffer}

    @cached_property
    def writes(self) -> set[Buffer]:
        return {value.expr.buffer for value in self.outputs if value.expr.buffer}


class Program:
    """Within `loop`, every value has the loop's axis first, and a new temporary holds one iteration's."""

    def __init__(self, lanes: int, uses_bfloat16: bool = False) -> None:
        self.lanes = lanes  # How many numbers the device processes side by side. It guides the layouts.
        self.uses_bfloat16 = uses_bfloat16  # For the factors of large products.
        self.stages: list[Stage | Call] = []
        self.arguments: list[Buffer] = []
        self.cache: dict[Hashable, Any] = {}  # What one operation leaves for a later one.
        self.key: Value | None = None  # What the step's random numbers are derived from.
        self.real_rows: Value | None = (
            None  # 1 for each of the batch's own rows, and 0 for each that pads it.
        )
        self.draws = 0  # How many tensors have been drawn from it.
        self.errors: list[Value] = []  # Each is true if an index or an operand was out of range.
        self.updates: dict[Value, Value] = {}  # The new values of arguments, which are not yet written.
        self._stored: dict[Value, Value] = {}
        self._loop: Loop | None = None

    @property
    def in_loop(self) -> bool:
        return self._loop is not None

    def argument(self, stack: Tensor) -> Value:
        """One client's part of a stack with this layout, which is given when the program is run."""
        self.arguments.append(Buffer(math.prod(stack.shape[1:]), stack.dtype, is_temporary=False))
        return in_buffer(self.arguments[-1], stack.shape[1:], stack.stride()[1:])

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Value:
        """`order` lists the axes from the outermost in memory."""
        held = [1, *shape[1:]] if self._loop else shape
        return in_buffer(Buffer(math.prod(held), dtype), shape, dense_strides(held, order))

    def write(self, *pairs: tuple[Value, Value], reduced: Sequence[int] = ()) -> None:
        """Append one stage, which stores the second value of each pair in the first."""
        shape = broadcast_shape([value for pair in pairs for value in pair])
        if all(math.prod(target.shape) for target, _ in pairs):
            targets = [target.expand(shape).expr for target, _ in pairs]
            sources = [source.to(target.dtype).expand(shape).expr for target, source in pairs]
            self.stages.append(Stage(shape, targets, sources, tuple(reduced), self._loop))

    def update(self, target: Value, value: Value) -> None:
        """Give an argument a new value. `write_updates` stores it, so the old one can still be read."""
        self.updates[target] = value.to(target.dtype).expand(target.shape)

    def write_updates(self) -> None:
        updates, self.updates = self.updates, {}
        written = {target.expr.buffer for target in updates}
        for pair in [(target, self._apart_from(value, written, target)) for target, value in updates.items()]:
            self.write(pair)

    def finished(self, errors: Buffer) -> list[Stage | Call]:
        """All the stages. The last ones add the number of failed checks to the one element of `errors`."""
        self.write_updates()
        if self.errors:
            count = in_buffer(errors, (), ())
            self.write((count, self.total([count, *self.errors])))
        return self.stages

    def total(self, values: Sequence[Value]) -> Value:
        """The sum of any number of values, in expressions of a bounded size."""
        total = values[0]
        for first in range(1, len(values), TERMS_IN_A_STAGE):
            total = sum(values[first : first + TERMS_IN_A_STAGE], self.stored(total))
        return total

    def _apart_from(self, value: Value, written: set[Buffer | None], target: Value) -> Value:
        """The value, copied if it reads any of these buffers at another element than the target's."""
        own = target.expr.buffer, target.strides, target.expr.offset, ()
        for node in nodes_of([value.expr]):
            if node.buffer in written and (node.buffer, node.strides, node.offset, node.args) != own:
                return self.copied(value, value.order())
        return value

    def copied(self, value: Value, order: Sequence[int] | None = None) -> Value:
        result = self.empty(value.shape, value.dtype, order)
        self.write((result, value))
        return result

    def remember(self, value: Value, stored: Value) -> None:
        """Later operations will read `stored` in place of computing `value` again."""
        if not value.is_stored and not self._loop:
            self._stored.setdefault(value, stored)

    def current(self, value: Value) -> Value:
        """The value, in memory if it has been stored."""
        return self._stored.get(value, value)

    def stored(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """The value in memory. If an order is given, at least its innermost axis has the stride 1."""
        value = self.current(value)
        long_axes = [axis for axis in order or () if value.shape[axis] > 1]
        if value.is_stored and (not long_axes or value.strides[long_axes[-1]] == 1):
            return value
        distinct = value if order else value.unexpanded()
        if self._loop:
            distinct = distinct.expand((self._loop.count, *distinct.shape[1:]))
        result = self.copied(distinct, order or distinct.order()).expand(value.shape)
        self.remember(value, result)
        return result

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        try:
            return value.reshape(shape)
        except NeedsCopy:
            result = self.copied(value)
            self.remember(value, result)
            return result.reshape(shape)

    def reduce(self, op: str, values: Sequence[Value], axes: Sequence[int]) -> list[Value]:
        """The `sum` or `max` of each value over the axes, which keep the size 1, all in one pass."""
        shape = broadcast_shape(values)
        order = values[0].expand(shape).order()
        axes = [axis for axis in order if shape[axis] > 1 and axis in {each % len(shape) for each in axes}]
        if not axes:
            return list(values)
        if len(axes) > 1 and math.prod(shape[axis] for axis in axes) > LONGEST_SUM:
            is_short = math.prod(shape[axis] for axis in axes[1:]) <= LONGEST_RUN
            inner = (
                self._reduce(op, values, axes[1:], order) if is_short else self.reduce(op, values, axes[1:])
            )
            return self.reduce(op, inner, axes[:1])
        if op == "sum" and shape[axes[0]] > LONGEST_RUN:
            return self._sums_in_parts([each.expand(shape) for each in values], axes[0])
        return self._reduce(op, values, axes, order)

    def _sums_in_parts(self, values: Sequence[Value], axis: int) -> list[Value]:
        count, rest = divmod(values[0].shape[axis], LONGEST_SUM)
        parts = [
            each.narrow(axis, rest, count * LONGEST_SUM).split_axis(axis, LONGEST_SUM) for each in values
        ]
        totals = [each.select(axis, 0) for each in self.reduce("sum", parts, [axis, axis + 1])]
        if not rest:
            return totals
        firsts = self.reduce("sum", [each.narrow(axis, 0, rest) for each in values], [axis])
        return [self.stored(first + total) for first, total in zip(firsts, totals, strict=True)]

    def sum(self, value: Value, axes: Sequence[int] | None = None) -> Value:
        return self.reduce("sum", [value], range(value.ndim) if axes is None else axes)[0]

    def _reduce(self, op: str, values: Sequence[Value], axes: list[int], order: list[int]) -> list[Value]:
        shape = broadcast_shape(values)
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        results = [self.empty(kept, value.dtype, order) for value in values]
        self.write(
            *zip(results, (each.expand(shape).reduced(op) for each in values), strict=True), reduced=axes
        )
        return results

    @contextmanager
    def loop(self, count: int) -> Iterator[None]:
        """A stage that gives the same result in every iteration is moved ahead of the loop."""
        assert self._loop is None
        first, self._loop = len(self.stages), Loop(count)
        yield
        self._loop = None
        body: list[Any] = self.stages[first:]
        del self.stages[first:]
        for stage in list(body):
            changed = [buffer for each in body for buffer in each.writes]
            varies = any(node.strides and node.strides[0] for node in (*stage.nodes, *stage.targets))
            if (
                not varies
                and stage.reads.isdisjoint(changed)
                and all(changed.count(b) == 1 for b in stage.writes)
            ):
                body.remove(stage)
                self.stages.append(Stage((1, *stage.shape[1:]), stage.targets, stage.sources, stage.reduced))
        self.stages += body
