"""Expressions, whose leaves read memory by strides. An expression has a value at each point of a shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Strides = tuple[int, ...]

COMPARISONS = ("lt", "le", "eq", "ne")
REDUCTIONS = ("sum", "max")


@dataclass(eq=False, slots=True)
class Buffer:
    """A temporary of the program, a constant `tensor`, or an argument that each client has its own of."""

    size: int
    dtype: torch.dtype
    is_temporary: bool = True
    tensor: Tensor | None = None


@dataclass(eq=False, slots=True)
class Expr:
    """An operation on `args`, or one of three leaves.

    At the point p, `index` is offset + strides · p, and `load` is the buffer's element there. A load's
    argument, if it has one, is added to that position. `const` is `value`, and its strides are only a hint
    for the layout of what is computed from it.
    """

    op: str
    dtype: torch.dtype
    args: tuple["Expr", ...] = ()
    buffer: Buffer | None = None
    strides: Strides | None = None
    offset: int = 0
    value: float = 0


def nodes_of(roots: Iterable[Expr], stop_at: Sequence[str] = ()) -> list[Expr]:
    """Each node once, after its arguments. The arguments of the operations in `stop_at` are left out."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for argument in () if node.op in stop_at else node.args:
                visit(argument)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def rebuilt(roots: Sequence[Expr], change: Callable[[Expr, tuple[Expr, ...]], Expr]) -> list[Expr]:
    """Replace each node by `change(node, its new arguments)`."""
    new: dict[Expr, Expr] = {}
    for node in nodes_of(roots):
        new[node] = change(node, tuple([new[argument] for argument in node.args]))
    return [new[root] for root in roots]


def with_args(node: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == node.args:
        return node
    return Expr(node.op, node.dtype, args, node.buffer, node.strides, node.offset, node.value)


def restrided(roots: Sequence[Expr], change: Callable[[Strides], tuple[Strides, int]]) -> list[Expr]:
    """The same expressions over another shape. `change` gives a leaf's new strides, and a further offset."""

    def changed(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.strides is None:
            return with_args(node, args)
        strides, shift = change(node.strides)
        return Expr(node.op, node.dtype, args, node.buffer, strides, node.offset + shift, node.value)

    return rebuilt(roots, changed)


class NeedsCopy(Exception):
    """No strides give this shape."""


def reshaped_strides(shape: Sequence[int], strides: Strides, new_shape: Sequence[int]) -> Strides:
    """The strides with which `new_shape` visits the same elements in the same order."""
    runs: list[list[int]] = []  # The size and the stride of each run of evenly spaced elements.
    for size, stride in zip(shape, strides, strict=True):
        if runs and size > 1 and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    result = []
    for size in reversed(new_shape):
        if size == 1:
            result.append(0)
            continue
        left, stride = runs.pop()
        if left % size:
            raise NeedsCopy
        result.append(stride)
        if left > size:
            runs.append([left // size, stride * size])
    return tuple(reversed(result))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """`order` lists the axes from the outermost in memory. An axis of size 1 gets the stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)
