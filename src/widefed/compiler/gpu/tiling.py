"""How a stage's points are divided among blocks of threads. It depends on shapes and strides alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from widefed.compiler.ir.expressions import Expr
from widefed.compiler.ir.program import Stage

# The points of a block, and of a stage that is small enough to be left to one block.
BLOCK_POINTS, SMALL_STAGE_POINTS = 1024, 2048
# Where results are neighbours in memory, a block takes enough of them to read whole lines of the cache.
NEIGHBOURING_RESULTS = 32


class Axis(NamedTuple):
    size: int
    strides: dict[Expr, int]  # For each leaf.


class Range(NamedTuple):
    """Some axes, from the innermost, which one flat index runs over."""

    axes: list[Axis]
    block: int  # How many of its points a block holds at once. It is a power of 2.

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)


class Tiling(NamedTuple):
    """Each block takes a part of the results, and loops over all their terms."""

    results: Range
    terms: Range

    @property
    def blocks(self) -> int:
        return -(-self.results.size // self.results.block)


def leaves_of(stage: Stage) -> list[Expr]:
    return [node for node in (*stage.targets, *stage.nodes) if node.op in ("load", "index")]


def tiling_of(stage: Stage) -> Tiling:
    leaves = leaves_of(stage)
    axes = {
        at: Axis(size, {leaf: leaf.strides[at] for leaf in leaves if leaf.strides})
        for at, size in enumerate(stage.shape)
        if size > 1
    }
    # Neighbouring threads take neighbouring elements of the largest tensor, or of the first target.
    largest = max(leaves, key=lambda leaf: _elements(leaf, list(axes.values())))
    order = sorted(axes, key=lambda at: abs(axes[at].strides[largest]) or math.inf)
    kept = _merged([axes[at] for at in order if at not in stage.reduced])
    reduced = _merged([axes[at] for at in order if at in stage.reduced])
    results, terms = (
        1 << (math.prod(axis.size for axis in each) - 1).bit_length() for each in (kept, reduced)
    )
    if results * terms > SMALL_STAGE_POINTS:
        neighbours = 1 if order[0] in stage.reduced else min(results, NEIGHBOURING_RESULTS)
        terms = min(terms, BLOCK_POINTS // neighbours)
        results = min(results, BLOCK_POINTS // terms)
    return Tiling(Range(kept, results), Range(reduced, terms))


def _elements(leaf: Expr, axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes if axis.strides[leaf]) if leaf.buffer else 0


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """An axis joins the one inside it if every leaf runs on from the one into the other."""
    merged = list(axes[:1])
    for axis in axes[1:]:
        size, strides = merged[-1]
        if all(axis.strides[leaf] == stride * size for leaf, stride in strides.items()):
            merged[-1] = Axis(size * axis.size, strides)
        else:
            merged.append(axis)
    return merged
