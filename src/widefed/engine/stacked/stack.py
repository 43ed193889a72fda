"""The weights, buffers and optimiser state of many clients, with a slot for each, and their steps."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Add, Corrected, add_scaled, multiplied_out
from widefed.compiler.batching import StackedGraph
from widefed.compiler.failures import as_step_failure
from widefed.compiler.fusions import fuse_relu
from widefed.compiler.kernel_check import checked_general_rules, checked_kernels
from widefed.compiler.kernels import kernel_rules
from widefed.compiler.replay import STEPS_BEFORE_CAPTURE, Replayer
from widefed.compiler.replay_check import State
from widefed.compiler.rewrites import simplify
from widefed.compiler.rules import RULES, Rules, empty_stack, gather_rows
from widefed.data.federation import Examples, Indices
from widefed.data.trees import tree_flatten, tree_leaves, tree_unflatten
from widefed.engine.ladder import Level
from widefed.engine.learner import Learner
from widefed.engine.stacked.tracing import trace_gradients
from widefed.engine.work import ClientTask, LocalWork, StepKind, TaskSetup
from widefed.randomness import fork_global_rngs

# A lone client's odd-sized batch is traced up to this size. Beyond it there may be as many sizes as
# clients, and a step is long enough to hide PyTorch's overhead.
LARGEST_TRACED_ODD_BATCH = 32
# Tracing does not pay for a lone client that takes fewer full batches than this in a round.
MIN_TRACED_FULL_BATCHES = 5
# A stack with this many slots repays compiling kernels for odd batches up to this size.
LARGE_STACK, SMALL_ODD_BATCH = 50, 10
# Launching a CUDA graph takes about as long as a small step, so one graph holds several.
STEPS_PER_GPU_GRAPH = 10

# Maps (*weights, *buffers, *inputs, targets) to (loss, *gradients), each with a client axis.
Differentiate = Callable[[Sequence[Tensor]], Sequence[Any]]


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
        self._tables, self._batch_structure = tree_flatten(pool.tensors)
        self._weights = [empty_stack(parameter.detach(), slots) for parameter in learner.parameters]
        self._optimizer_state = [work.optimizer.new_state(stack) for stack in self._weights]
        self._buffers = {
            name: buffer.new_empty((slots, *buffer.shape)) for name, buffer in learner.buffers().items()
        }
        like = self._weights[0]
        self._flat_weights = like.new_empty((slots, sum(learner.layers)))
        self._loss_sums = like.new_empty(slots)
        self._counts = torch.arange(largest_batch + 1).to(like)
        self._neg_lrs, self._slopes = like.new_empty((2, slots))  # −η, and λ with weight decay.
        self._largest_batch = largest_batch
        self._step_kind, self._has_weight_decay = StepKind.PLAIN, False
        self._general_setup: TaskSetup | None = None
        self._stride = STEPS_PER_GPU_GRAPH if self.device.type == "cuda" else 1
        self._rows = torch.empty(self._stride * slots * largest_batch, dtype=torch.int64, device=self.device)
        self._graphs: dict[int, StackedGraph | None] = {}
        warm_up = math.inf if level is Level.WITHOUT_REPLAY else STEPS_BEFORE_CAPTURE
        self._replayer = Replayer(self.device, warm_up)
        kernels = kernel_rules(self.device) if level is Level.OWN_KERNELS else {}
        self._kernels = checked_kernels(kernels) if checked else kernels
        self._checked = checked

    def trace(self, batch_size: int) -> None:
        """Make the graph for batches of this size. Raises if the model cannot be traced."""
        learner = self._learner
        with fork_global_rngs(self.device):
            graph = trace_gradients(learner, *self._pool.first_rows(batch_size))
            simplify(graph)
            fuse_relu(graph)
            spare_buffers = [buffer.clone() for buffer in learner.buffers().values()]
            arguments = [*learner.parameters, *spare_buffers, *tree_leaves(self._pool.first_rows(batch_size))]
            # Run it once without kernels, so that an unstackable operation is not blamed on one of them.
            StackedGraph(graph, {})([tensor.detach()[None] for tensor in arguments])
        general = checked_general_rules() if self._checked and batch_size == self._largest_batch else RULES
        self._graphs[batch_size] = StackedGraph(graph, self._kernels_for(batch_size), general)

    @cached_property
    def _spare(self) -> list[Tensor]:
        """Stacks like the weights, for a correction's c or the point at which a gradient is taken."""
        return [empty_stack(parameter.detach(), self.slots) for parameter in self._learner.parameters]

    def start(self, slots: slice | Tensor, task: ClientTask, setup: TaskSetup) -> None:
        """Put some clients of one task into their slots."""
        self._fill(self._weights, slots, setup.start.weights)
        for name, stack in self._buffers.items():
            stack[slots] = setup.start.buffers[name]
        self._neg_lrs[slots], self._slopes[slots] = -task.lr, task.weight_decay
        self._general_setup = setup if task.step_kind is StepKind.GENERAL else None
        if setup.correction and not self._general_setup:
            slopes, offsets = setup.correction
            self._slopes[slots] += slopes.flatten()
            self._fill(self._spare, slots, offsets)

    def _fill(self, stacks: Sequence[Tensor], slots: slice | Tensor, flat: Tensor) -> None:
        for stack, values in zip(stacks, self._learner.unflatten(flat), strict=True):
            stack[slots] = values

    def begin(self, tasks: Sequence[ClientTask]) -> None:
        """Get ready to step the first slots, which were started for these tasks."""
        for stack in (self._loss_sums, *itertools.chain(*self._optimizer_state)):
            stack[: len(tasks)].zero_()
        self._step_kind = tasks[0].step_kind
        self._has_weight_decay = any(each.weight_decay for each in tasks)

    def results(self, count: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The flat weights, the buffers and the loss sums. The first `count` slots are filled in."""
        pieces = self._learner.unflatten(self._flat_weights[:count])
        for piece, stack in zip(pieces, self._weights, strict=True):
            piece.copy_(stack[:count])
        return self._flat_weights, self._buffers, self._loss_sums

    def take_steps(self, first_slot: int, rows: Indices) -> None:
        """`rows` has shape [steps, clients, batch size]. After `StepFailed`, the stack cannot be used."""
        _, count, batch_size = rows.shape
        schedule = torch.from_numpy(rows).to(self.device, non_blocking=True)
        graph = self._graph_for(count, batch_size)
        if graph is None:
            for batches in schedule:
                for slot, own in enumerate(batches, first_slot):
                    self._step(self._through_module, slice(slot, slot + 1), own[None], {})
            return
        slots = slice(first_slot, first_slot + count)
        with as_step_failure():
            # A replay would freeze the Python numbers and branches of a gradient transform.
            if self._general_setup:
                self._stacked_steps(graph, slots, schedule)
            else:
                self._replayed_steps(graph, slots, schedule)

    def _replayed_steps(self, graph: StackedGraph, slots: slice, schedule: Tensor) -> None:
        _, count, batch_size = schedule.shape
        together = len(schedule) - len(schedule) % self._stride
        state = partial(self._state_of, slots) if self._checked else None
        for stride, part in ((self._stride, schedule[:together]), (1, schedule[together:])):
            if len(part):
                current = self._rows[: stride * count * batch_size].view(stride, count, batch_size)
                steps = partial(self._stacked_steps, graph, slots, current)
                key = slots.start, current.shape, self._step_kind, self._has_weight_decay
                self._replayer.run(key, steps, current, part.view(-1, *current.shape), state)

    def _state_of(self, slots: slice) -> State:
        optimizer_state = itertools.chain(*self._optimizer_state)
        kinds = self._weights, optimizer_state, self._buffers.values(), [self._loss_sums]
        return [[stack[slots] for stack in kind] for kind in kinds]

    def _graph_for(self, clients: int, batch_size: int) -> StackedGraph | None:
        """Decided by shapes alone, never by what ran before, so that a resumed run takes the same steps."""
        is_lone_odd_batch = clients == 1 and batch_size != self.work.batch_size
        if is_lone_odd_batch and (batch_size > LARGEST_TRACED_ODD_BATCH or takes_few_full_batches(self.work)):
            return None
        if batch_size not in self._graphs:
            try:
                self.trace(batch_size)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:  # The model takes another branch at this size.
                self._graphs[batch_size] = None
        return self._graphs[batch_size]

    def _kernels_for(self, batch_size: int) -> Rules:
        """The CPU's kernels are compiled for each batch size. Only frequent sizes repay that."""
        repaid = (
            self.device.type == "cuda"
            or batch_size == self._largest_batch
            or (self.slots >= LARGE_STACK and batch_size <= SMALL_ODD_BATCH)
        )
        return self._kernels if repaid else {}

    def _stacked_steps(self, graph: StackedGraph, slots: slice, schedule: Tensor) -> None:
        for rows in schedule:
            self._step(graph, slots, rows, self._kernels_for(schedule.shape[2]))

    def _through_module(self, arguments: Sequence[Tensor]) -> Sequence[Any]:
        """Does what a graph does, for a stack of one client, by running the module itself."""
        learner, tensors = self._learner, [stack[0] for stack in arguments]
        state, batch = tensors[: -len(self._tables)], tensors[-len(self._tables) :]
        for tensor, values in zip((*learner.parameters, *learner.buffers().values()), state, strict=True):
            tensor.copy_(values)
        learner.train()
        loss, gradients = learner.gradients(*tree_unflatten(batch, self._batch_structure))
        for values, buffer in zip(state[len(gradients) :], learner.buffers().values(), strict=True):
            values.copy_(buffer)
        return [None if each is None else each[None] for each in (loss, *gradients)]

    def _step(self, differentiate: Differentiate, slots: slice, rows: Tensor, kernels: Rules) -> None:
        look_up, add = kernels.get(gather_rows, gather_rows), kernels.get(add_scaled, add_scaled)
        weights = [stack[slots] for stack in self._weights]
        buffers = [stack[slots] for stack in self._buffers.values()]
        batch = [look_up(table, rows) for table in self._tables]

        def differentiate_at(point: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
            self._fill(self._spare, slots, point)
            moved = [stack[slots] for stack in self._spare]
            used = buffers if is_first else [buffer.clone() for buffer in buffers]
            loss, *gradients = differentiate([*moved, *used, *(tensor.clone() for tensor in batch)])
            pairs = zip(gradients, moved, strict=True)
            return loss, _flat([torch.zeros_like(w) if g is None else multiplied_out(g, w) for g, w in pairs])

        if self._general_setup:
            loss, gradient = self._general_setup.loss_and_gradient(slots, _flat(weights), differentiate_at)
            gradients = self._learner.unflatten(gradient)
        else:
            loss, *gradients = differentiate([*weights, *buffers, *batch])
        add(self._loss_sums[slots], loss, self._counts[rows.shape[1]].expand(len(loss)))
        self._optimizer_step(slots, gradients, add)

    def _optimizer_step(self, slots: slice, gradients: Sequence[Any], add: Add) -> None:
        """A correction and weight decay are left to the optimiser, which applies them in the same pass."""
        neg_lrs, slopes = self._neg_lrs[slots], self._slopes[slots]
        for position, gradient in enumerate(gradients):
            weights = self._weights[position][slots]
            if self._step_kind is StepKind.CORRECTED:
                plain = torch.zeros_like(weights) if gradient is None else gradient
                gradient = Corrected(plain, slopes, self._spare[position][slots])
            elif gradient is None:
                continue
            elif self._has_weight_decay:
                gradient = Corrected(gradient, slopes, None)
            state = [stack[slots] for stack in self._optimizer_state[position]]
            self.work.optimizer.step(weights, gradient, state, neg_lrs, add)


def _flat(stacks: Sequence[Tensor]) -> Tensor:
    return torch.cat([stack.reshape(len(stack), -1) for stack in stacks], 1)
