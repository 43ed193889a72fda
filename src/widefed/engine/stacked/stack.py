"""The weights, buffers and optimiser state of many clients, with a slot for each, and their steps."""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.optimizers import add_scaled, multiplied_out
from widefed.compiler.batching import StackedGraph
from widefed.compiler.failures import as_step_failure
from widefed.compiler.kernel_check import checked_general_rules, checked_kernels
from widefed.compiler.kernels import kernel_rules
from widefed.compiler.replay import STEPS_BEFORE_CAPTURE, Replayer
from widefed.compiler.replay_check import State
from widefed.compiler.rules import RULES, Rule, Rules, empty_stack, gather_rows
from widefed.data.federation import Examples, Indices, Pair
from widefed.data.trees import tree_flatten, tree_leaves, tree_map, tree_unflatten
from widefed.engine.ladder import Level
from widefed.engine.learner import Learner
from widefed.engine.own_loss import ClientValues, OwnLoss
from widefed.engine.padding import MASK, columns_in_use, cut_to, rounded_up
from widefed.engine.stacked.optimizer import StackedOptimizer
from widefed.engine.stacked.step_graphs import StepForm, StepGraphs, StepInputs
from widefed.engine.work import ClientTask, LocalWork, StepKind, TaskSetup

# A lone client's odd-sized batch is traced up to this size. Beyond it there may be as many sizes as
# clients, and a step is long enough to hide PyTorch's overhead.
LARGEST_TRACED_ODD_BATCH = 32
# Tracing does not pay for a lone client that takes fewer full batches than this in a round.
MIN_TRACED_FULL_BATCHES = 5
# A stack with this many slots repays compiling kernels for odd batches up to this size.
LARGE_STACK, SMALL_ODD_BATCH = 50, 10
# Launching a CUDA graph takes about as long as a small step, so one graph holds several.
STEPS_PER_GPU_GRAPH = 10


def takes_few_full_batches(work: LocalWork) -> bool:
    return work.batch_size is None and (work.epochs or work.steps or 0) < MIN_TRACED_FULL_BATCHES


class Stack:
    """Every tensor that a step reads or writes is allocated once, so that the step can be replayed."""

    def __init__(
        self,
        learner: Learner,
        pool: Examples,
        work: LocalWork,
        slots: int,
        largest_batch: int,
        level: Level,
        checked: bool,
    ) -> None:
        """If `checked`, each kernel and each captured step is checked for equivalence at its first use."""
        self.slots, self.device = slots, learner.device
        self._learner, self._pool, self.work = learner, pool, work
        self._tables: tuple[Any, Tensor] = pool.tensors
        self._weights = [empty_stack(parameter.detach(), slots) for parameter in learner.parameters]
        self._optimizer = StackedOptimizer(work, self._weights)
        self._buffers = {
            name: buffer.new_empty((slots, *buffer.shape)) for name, buffer in learner.buffers().items()
        }
        like = self._weights[0]
        self._flat_weights = like.new_empty((slots, sum(learner.layers)))
        self._loss_sums = like.new_empty(slots)
        self._counts = torch.arange(largest_batch + 1).to(like)
        self._largest_batch = largest_batch
        self._step_kind = StepKind.PLAIN
        self._general_setup: TaskSetup | None = None
        self._own_loss: OwnLoss | None = None
        self._values: ClientValues = {}  # What the own loss sees, with a row for each slot.
        self._values_by_shapes: dict[Hashable, ClientValues] = {}
        self._stride = STEPS_PER_GPU_GRAPH if self.device.type == "cuda" else 1
        self._rows = torch.empty(self._stride * slots * largest_batch, dtype=torch.int64, device=self.device)
        warm_up = math.inf if level is Level.WITHOUT_REPLAY else STEPS_BEFORE_CAPTURE
        self._replayer = Replayer(self.device, warm_up)
        kernels = kernel_rules(self.device) if level is Level.OWN_KERNELS else {}
        kernels = checked_kernels(kernels) if checked else kernels
        general = checked_general_rules() if checked else RULES
        # It must not refer to this object, whose memory is freed as soon as a run steps down from it.
        self._rules_for = partial(_rules_for, kernels, general, self.device, slots, largest_batch)
        self._graphs = StepGraphs(learner, self._rules_for)
        self._checked = checked

    def trace(self, batch_size: int) -> None:
        """Make a graph for batches of this size. Raises if the model cannot be traced."""
        rows = torch.from_numpy(self._pool.rows[np.arange(batch_size) % len(self._pool)])[None].to(
            self.device
        )
        form = self._form(rows)
        self._graphs.find(form, 1, partial(self._inputs, form, slice(0, 1), rows))
        self.require_traced(batch_size)

    def require_traced(self, batch_size: int) -> None:
        """Raise the error of any step of this size that could not be traced."""
        if batch_size in self._graphs.errors:
            raise self._graphs.errors.pop(batch_size)

    @cached_property
    def _spare(self) -> list[Tensor]:
        """Stacks like the weights, for a correction's c or the point at which a gradient is taken."""
        return [empty_stack(parameter.detach(), self.slots) for parameter in self._learner.parameters]

    def start(self, slots: slice | Tensor, task: ClientTask, clients: Indices) -> None:
        """Put some clients of one task into their slots."""
        setup = task.set_up(clients)
        self._fill(self._weights, slots, setup.start.weights)
        for name, stack in self._buffers.items():
            stack[slots] = setup.start.buffers[name]
        self._general_setup = setup if task.step_kind is StepKind.GENERAL else None
        correction = None if self._general_setup else setup.correction
        self._optimizer.start(slots, task, correction[0] if correction else None)
        if correction:
            self._fill(self._spare, slots, correction[1])
        self._own_loss, self._values = task.own_loss, {}
        if task.own_loss:
            self._fill_values(slots, task.client_values(self._learner, self.work, setup, clients))

    def _fill_values(self, slots: slice | Tensor, values: ClientValues) -> None:
        leaves, structure = tree_flatten(values)
        key = str(structure), *((each.shape[1:], each.dtype) for each in leaves)
        if key not in self._values_by_shapes:
            stacks = [each.new_empty((self.slots, *each.shape[1:])) for each in leaves]
            self._values_by_shapes[key] = tree_unflatten(stacks, structure)
        self._values = self._values_by_shapes[key]
        for stack, rows in zip(tree_leaves(self._values), leaves, strict=True):
            stack[slots] = rows

    def _fill(self, stacks: Sequence[Tensor], slots: slice | Tensor, flat: Tensor) -> None:
        for stack, values in zip(stacks, self._learner.unflatten(flat), strict=True):
            stack[slots] = values

    def begin(self, tasks: Sequence[ClientTask]) -> None:
        """Get ready to step the first slots, which were started for these tasks."""
        self._loss_sums[: len(tasks)].zero_()
        self._optimizer.begin(tasks)
        self._step_kind = tasks[0].step_kind

    def results(self, count: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The flat weights, the buffers and the loss sums. The first `count` slots are filled in."""
        pieces = self._learner.unflatten(self._flat_weights[:count])
        for piece, stack in zip(pieces, self._weights, strict=True):
            piece.copy_(stack[:count])
        return self._flat_weights, self._buffers, self._loss_sums

    def take_steps(self, first_slot: int, rows: Indices) -> None:
        """`rows` has shape [steps, clients, batch size]. After `StepFailed`, the stack cannot be used."""
        schedule = torch.from_numpy(rows).to(self.device, non_blocking=True)
        count = rows.shape[1]
        while len(schedule):
            form = self._form(schedule[0])
            with as_step_failure():
                graphs = self._graphs_for(form, slice(first_slot, first_slot + count), schedule[0])
            # Where the widths or the branches can differ from step to step, each step is looked at.
            is_steady = form.width is None and self._graphs.has_one_graph(form)
            steps, schedule = schedule.tensor_split([len(schedule) if is_steady else 1])
            first = 0
            for graph, neighbours in itertools.groupby(graphs):
                last = first + len(list(neighbours))
                self._take(graph, form, slice(first_slot + first, first_slot + last), steps[:, first:last])
                first = last

    def _take(self, graph: StackedGraph | None, form: StepForm, slots: slice, schedule: Tensor) -> None:
        if graph is None:
            for batches in schedule:
                for slot, own in enumerate(batches, slots.start):
                    self._step(None, form, slice(slot, slot + 1), own[None])
            return
        with as_step_failure():
            # A replay would freeze the Python numbers and branches of a gradient transform.
            if self._general_setup or not self._optimizer.can_replay:
                self._stacked_steps(graph, form, slots, schedule.contiguous())
            else:
                self._replayed_steps(graph, form, slots, schedule.contiguous())

    def _replayed_steps(self, graph: StackedGraph, form: StepForm, slots: slice, schedule: Tensor) -> None:
        _, count, batch_size = schedule.shape
        together = len(schedule) - len(schedule) % self._stride
        state = partial(self._state_of, slots) if self._checked else None
        for stride, part in ((self._stride, schedule[:together]), (1, schedule[together:])):
            if len(part):
                current = self._rows[: stride * count * batch_size].view(stride, count, batch_size)
                steps = partial(self._stacked_steps, graph, form, slots, current)
                key = graph, slots.start, current.shape, self._step_kind, self._optimizer.has_weight_decay
                self._replayer.run(key, steps, current, part.view(-1, *current.shape), state)

    def _state_of(self, slots: slice) -> State:
        counters = [self._values["step"]] if self._own_loss else []
        kinds = self._weights, self._optimizer.state, self._buffers.values(), [self._loss_sums, *counters]
        return [[stack[slots] for stack in kind] for kind in kinds]

    def _form(self, rows: Tensor) -> StepForm:
        """`rows` has one step's, with shape [clients, batch size]."""
        width = None
        if self._learner.ignores_padding:
            mask = self._tables[0][MASK]
            width = min(rounded_up(columns_in_use(mask.index_select(0, rows.flatten()))), mask.shape[1])
        return StepForm(rows.shape[1], width, self._own_loss)

    def _graphs_for(self, form: StepForm, slots: slice, rows: Tensor) -> Sequence[StackedGraph | None]:
        """Decided by the step alone, never by what ran before, so that a resumed run takes the same steps."""
        is_lone_odd_batch = len(rows) == 1 and form.batch_size != self.work.batch_size
        is_rare = (
            form.batch_size > LARGEST_TRACED_ODD_BATCH or form.width or takes_few_full_batches(self.work)
        )
        if is_lone_odd_batch and is_rare:
            return [None]
        return self._graphs.find(form, len(rows), partial(self._inputs, form, slots, rows))

    def _inputs(self, form: StepForm, slots: slice, rows: Tensor, look_up: Rule = gather_rows) -> StepInputs:
        inputs, targets = self._tables
        tables = cut_to(inputs, form.width) if form.width else inputs, targets
        values = tree_map(lambda stack: stack[slots], self._values) if form.own_loss else {}
        return values, tree_map(lambda table: look_up(table, rows), tables)

    def _stacked_steps(self, graph: StackedGraph, form: StepForm, slots: slice, schedule: Tensor) -> None:
        for rows in schedule:
            self._step(graph, form, slots, rows)

    def _through_module(self, state: Sequence[Tensor], inputs: StepInputs) -> Sequence[Any]:
        """Does what a graph does, for a stack of one client, by running the module itself."""
        learner = self._learner
        state, (values, batch) = tree_map(lambda stack: stack[0], (state, inputs))
        for tensor, given in zip((*learner.parameters, *learner.buffers().values()), state, strict=True):
            tensor.copy_(given)
        learner.train()
        own_loss = self._own_loss.of_client(learner, values) if self._own_loss else None
        loss, gradients = learner.gradients(learner.without_padding(batch[0]), batch[1], own_loss)
        for given, buffer in zip(state[len(gradients) :], learner.buffers().values(), strict=True):
            given.copy_(buffer)
        return [None if each is None else each[None] for each in (loss, *gradients)]

    def _step(self, graph: StackedGraph | None, form: StepForm, slots: slice, rows: Tensor) -> None:
        kernels = self._rules_for(form.batch_size)[0] if graph else {}
        add = kernels.get(add_scaled, add_scaled)
        weights = [stack[slots] for stack in self._weights]
        buffers = [stack[slots] for stack in self._buffers.values()]
        values, batch = self._inputs(form, slots, rows, kernels.get(gather_rows, gather_rows))

        def differentiate(state: list[Tensor], batch: Pair) -> Sequence[Any]:
            """The loss and the gradients, each with a client axis."""
            if graph:
                return graph([*state, *tree_leaves((values, batch))])
            return self._through_module(state, (values, batch))

        def differentiate_at(point: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
            self._fill(self._spare, slots, point)
            moved = [stack[slots] for stack in self._spare]
            used = buffers if is_first else [buffer.clone() for buffer in buffers]
            loss, *gradients = differentiate([*moved, *used], tree_map(torch.clone, batch))
            pairs = zip(gradients, moved, strict=True)
            return loss, _flat([torch.zeros_like(w) if g is None else multiplied_out(g, w) for g, w in pairs])

        if self._general_setup:
            loss, gradient = self._general_setup.loss_and_gradient(slots, _flat(weights), differentiate_at)
            gradients = self._learner.unflatten(gradient)
        else:
            loss, *gradients = differentiate([*weights, *buffers], batch)
        add(self._loss_sums[slots], loss, self._counts[rows.shape[1]].expand(len(loss)))
        self._optimizer.step(
            slots, gradients, self._spare if self._step_kind is StepKind.CORRECTED else None, add
        )
        if form.own_loss:
            values["step"] += 1


def _rules_for(
    kernels: Rules, general: Rules, device: torch.device, slots: int, largest_batch: int, batch_size: int
) -> tuple[Rules, Rules]:
    """Kernels are compiled and rules are checked for each batch size. Only frequent sizes repay that."""
    if batch_size == largest_batch:
        return kernels, general
    repaid = device.type == "cuda" or (slots >= LARGE_STACK and batch_size <= SMALL_ODD_BATCH)
    return kernels if repaid else {}, RULES


def _flat(stacks: Sequence[Tensor]) -> Tensor:
    return torch.cat([stack.reshape(len(stack), -1) for stack in stacks], 1)
