"""One client's step as a program: looking up its batch, the traced graph, and the optimiser's update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from widefed.compiler.cpu.executable import Executable
from widefed.compiler.cpu.targets import Target
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, constant_tensor, where
from widefed.compiler.lowering.graph import lower_graph
from widefed.compiler.lowering.indexing import rows_of
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.step_graphs import StepForm
from widefed.engine.stacked.update import Operands, write_update


class StepKey(NamedTuple):
    """With a traced graph, this determines a program."""

    updates: bool  # Otherwise it only stores the loss and the gradients, for a step that needs Python.
    is_corrected: bool
    has_weight_decay: bool
    uses_bfloat16: bool
    transform: str = ""  # The key of the traced gradient transform, if there is one.


class Maskable(NamedTuple):
    """A step's graph, in a form in which some rows can be left out of the loss."""

    graph: fx.Graph
    # The label that leaves a row out. Without one, the graph takes a mask of the rows before the batch.
    ignored: int | None


class Arguments(NamedTuple):
    """A program's arguments: stacks with a row for each slot, or their `Value`s."""

    weights: Sequence[Any]
    buffers: Sequence[Any]
    client_values: dict[str, Any]
    key: Any  # For random numbers.
    loss: Any
    gradients: Sequence[Any] = ()
    optimizer_state: Sequence[Sequence[Any]] = ()
    coefficients: Sequence[Any] = ()  # −η, a correction's λ, and the weight decay.
    offsets: Sequence[Any] = ()  # A correction's c.
    transform_inputs: Sequence[Any] = ()


def arguments_for_update(
    slots: Slots, form: StepForm, key: StepKey, transform_inputs: Sequence[Any] = ()
) -> Arguments:
    optimizer = slots.optimizer
    return Arguments(
        slots.weights,
        list(slots.buffers.values()),
        slots.values if form.own_loss else {},
        slots.keys,
        slots.loss_sums,
        optimizer_state=optimizer.by_parameter,
        coefficients=(optimizer.neg_lrs, optimizer.slopes, optimizer.decays),
        offsets=slots.spare if key.is_corrected else (),
        transform_inputs=transform_inputs,
    )


class CompiledStep(NamedTuple):
    executable: Executable
    has_gradient: list[bool]  # For each parameter.


def compile_step(
    graph: fx.Graph | Maskable, slots: Slots, stacks: Arguments, form: StepForm, key: StepKey, target: Target
) -> CompiledStep:
    """The program of a `Maskable` graph takes ~r for a row r that only pads the batch."""
    program = Program(target.lanes(slots.learner.dtype), key.uses_bfloat16)
    given: Arguments = tree_map(program.argument, stacks)
    rows = program.empty([form.batch_size], torch.int64)
    values, positions = tree_leaves(given.client_values), rows
    count: Value | int = form.batch_size
    if isinstance(graph, Maskable):
        program.real_rows = program.stored((rows >= 0).to(slots.learner.dtype))
        count, positions = (
            program.sum(program.real_rows).permute(),
            program.stored(where(rows < 0, ~rows, rows)),
        )
    tables = tree_leaves(slots.tables_for(form))
    batch = [looked_up(program, constant_tensor(table), positions) for table in tables]
    if isinstance(graph, Maskable):
        if graph.ignored is None:
            values = [program.real_rows]
        else:
            batch[-1] = program.stored(where(rows < 0, graph.ignored, batch[-1]))
        graph = graph.graph
    program.key = given.key
    loss, *gradients = lower_graph(
        program, graph, [*given.weights, *given.buffers, *values, *batch, *given.transform_inputs]
    )
    # From here on the arguments change, so nothing that is still to be computed may read them.
    loss = program.copied(loss)
    gradients = [
        each and _settled(program, each, like) for each, like in zip(gradients, given.weights, strict=True)
    ]
    if program.draws:
        program.update(given.key, given.key + 1)
    if key.updates and form.own_loss:
        program.update(given.client_values["step"], given.client_values["step"] + 1)
    program.write_updates()
    if key.updates:
        program.write((given.loss, given.loss + loss * count))
        rule = slots.optimizer.rule(key.has_weight_decay)
        operands = given.weights, gradients, given.optimizer_state, given.coefficients, given.offsets
        write_update(program, rule, Operands(*operands))
    else:
        for pair in ((given.loss, loss), *zip(given.gradients, gradients, strict=True)):
            if pair[1]:
                program.write(pair)
    return CompiledStep(Executable(program, rows, target), [each is not None for each in gradients])


def looked_up(program: Program, table: Value, rows: Value) -> Value:
    return program.copied(rows_of(table, rows))


def _settled(program: Program, gradient: Value, weights: Value) -> Value:
    is_temporary = gradient.is_stored and gradient.expr.buffer and gradient.expr.buffer.is_temporary
    return gradient if is_temporary else program.copied(gradient, weights.order())
