"""Lowering a recurrence to a loop over time, with one product and one elementwise stage for each step."""

import math
from collections.abc import Sequence

import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full
from widefed.compiler.lowering.products import contract_by_columns, matmul
from widefed.compiler.lowering.table import lowers
from widefed.compiler.recurrent.cells import CELLS, Step
from widefed.compiler.recurrent.ops import recurrence, recurrence_backward


def _product(program: Program, rows: Value, weights: Value) -> Value:
    """rows[t] @ weights within a loop, which moves the packing of the weights ahead of itself."""
    return contract_by_columns(program, rows.permute(0, 1, None, 2), weights.permute(None, None, 1, 0), 1)


def _spaced_rows(program: Program, steps: int, batch: int, width: int, dtype: torch.dtype) -> Value:
    """Rows an odd number of vectors apart, so that a column does not fall into a few sets of the cache."""
    vectors = math.ceil(width / program.lanes) | 1
    return program.empty((steps, batch, vectors * program.lanes), dtype).narrow(2, 0, width)


def _gates(value: Value, hidden: int) -> list[Value]:
    return [value.narrow(2, start, hidden) for start in range(0, value.shape[2], hidden)]


@lowers(recurrence)
def _recurrence(
    program: Program,
    name: str,
    projected: Value,
    weights: Value,
    bias: Value | None,
    initial: Sequence[Value],
) -> list[Value]:
    cell, steps, (batch, hidden) = CELLS[name], projected.shape[0], initial[0].shape
    states = [program.empty((steps + 1, batch, hidden), projected.dtype) for _ in initial]
    saved = [program.empty((steps, batch, hidden), projected.dtype) for _ in range(cell.saved)]
    program.write(*((state.select(0, 0), first) for state, first in zip(states, initial, strict=True)))
    previous, new = ([state.narrow(0, start, steps) for state in states] for start in (0, 1))
    with program.loop(steps):
        u = _product(program, previous[0], weights.transpose())
        step = cell.forward(
            _gates(projected, hidden), _gates(u if bias is None else u + bias, hidden), previous
        )
        program.write(*zip(new + saved, (*step.states, *step.saved), strict=True))
    return states + saved


@lowers(recurrence_backward)
def _recurrence_backward(
    program: Program,
    name: str,
    of_outputs: Value,
    of_final: Sequence[Value],
    weights: Value,
    history: Sequence[Value],
) -> list[Value]:
    cell, (steps, batch, hidden), dtype = CELLS[name], of_outputs.shape, of_outputs.dtype
    width = cell.gates * hidden
    # Each step starts with the product for the step after it, so the last one reads a row of zeros.
    of_u = _spaced_rows(program, steps + 1, batch, width, dtype)
    program.write((of_u.select(0, steps), full((), 0, dtype)))
    of_gates = [of_u] if cell.additive else [_spaced_rows(program, steps, batch, width, dtype), of_u]
    carried = [program.copied(each) for each in of_final]

    def backwards(values: Sequence[Value], start: int = 0) -> list[Value]:
        return [value.narrow(0, start, steps).flip(0) for value in values]

    states, saved = history[: cell.states], history[cell.states :]
    with program.loop(steps):
        of_hidden = _product(program, backwards([of_u], 1)[0], weights) + carried[0] + of_outputs.flip(0)
        step = Step(backwards(states, 1), backwards(saved))
        gradients = cell.backward([of_hidden, *carried[1:]], backwards(states), step)
        targets = [gate for each in backwards(of_gates) for gate in _gates(each, hidden)] + carried
        direct = [full((), 0, dtype) if each is None else each for each in gradients.states]
        sources = [*gradients.inputs, *(() if cell.additive else gradients.hidden), *direct]
        program.write(*zip(targets, sources, strict=True))
    of_initial = [carried[0] + matmul(program, of_u.select(0, 0), weights), *carried[1:]]
    return of_initial + [each.narrow(0, 0, steps) for each in of_gates]
