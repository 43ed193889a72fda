"""The weights, buffers and optimiser state of many clients, with a slot for each, and their steps."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Add, Rates, add_scaled
from widefed.data.federation import Examples, Indices
from widefed.engine.learner import Learner
from widefed.engine.stacked.fusions import fuse_rectifiers
from widefed.engine.stacked.kernels import Rules, kernel_rules
from widefed.engine.stacked.lifting import StackedGraph
from widefed.engine.stacked.replay import STEPS_BEFORE_CAPTURE, Replayer
from widefed.engine.stacked.rewrites import simplify
from widefed.engine.stacked.rules import empty_stack, rows_at
from widefed.engine.stacked.tracing import trace_gradients
from widefed.engine.work import Assignment, LocalWork
from widefed.randomness import private_globals

# A lone client's odd-sized batch is traced up to this size. Beyond it there may be as many sizes as
# clients, and a step is long enough to hide PyTorch's overhead.
LARGEST_TRACED_ODD_BATCH = 32
# Nor does tracing pay for a lone client that takes fewer full batches than this in a round.
FEWEST_TRACED_FULL_BATCHES = 5
LARGE_STACK, SMALL_ODD_BATCH = 50, 10
# Launching a CUDA graph takes about as long as a small step, so one graph holds several.
STEPS_PER_GPU_GRAPH = 10


def takes_few_full_batches(work: LocalWork) -> bool:
    return work.batch_size is None and (work.epochs or work.steps or 0) < FEWEST_TRACED_FULL_BATCHES


class Stack:
    """Every tensor that a step reads or writes is allocated once, so that the step can be replayed."""

    def __init__(
        self,
        learner: Learner,
        pool: Examples,
        work: LocalWork,
        slots: int,
        largest_batch: int,
        steps_before_capture: int = STEPS_BEFORE_CAPTURE,
    ) -> None:
        self.slots, self.device = slots, learner.device
        self._learner, self._pool, self._work = learner, pool, work
        self._weights = [empty_stack(parameter.detach(), slots) for parameter in learner.parameters]
        self._optimizer_state = [work.optimizer.new_state(stack) for stack in self._weights]
        self._buffers = {
            name: buffer.new_empty((slots, *buffer.shape)) for name, buffer in learner.buffers().items()
        }
        like = self._weights[0]
        self._flat_weights = like.new_empty((slots, sum(p.numel() for p in learner.parameters)))
        self._loss_sums = like.new_empty(slots)
        self._counts = torch.arange(largest_batch + 1).to(like)
        self._rates = like.new_empty((len(Rates._fields), slots))
        self._decays, self._largest_batch = False, largest_batch
        self._stride = STEPS_PER_GPU_GRAPH if self.device.type == "cuda" else 1
        self._rows = torch.empty(self._stride * slots * largest_batch, dtype=torch.int64, device=self.device)
        self._graphs: dict[int, StackedGraph | None] = {}
        self._replayer = Replayer(self.device, steps_before_capture)

    def trace(self, batch_size: int) -> None:
        """Make the graph for batches of this size. Raises if the model cannot be traced."""
        learner = self._learner
        with private_globals(self.device):
            graph = trace_gradients(learner, *self._pool.first_rows(batch_size))
            simplify(graph, self._pool.targets)
            fuse_rectifiers(graph)
            spare_buffers = [buffer.clone() for buffer in learner.buffers().values()]
            arguments = [*learner.parameters, *spare_buffers, *self._pool.first_rows(batch_size)]
            stacked = StackedGraph(graph, self._kernels_for(batch_size))
            # A dry run finds an operation that cannot be stacked, before a client is halfway through a step.
            stacked([tensor.detach()[None] for tensor in arguments])
        self._graphs[batch_size] = stacked

    def start(self, runs: Sequence[Assignment]) -> None:
        """Start a client of each of `runs` in the first slots."""
        first = 0
        for _, neighbours in itertools.groupby(runs, key=id):
            start, slots = runs[first].start, slice(first, first + len(list(neighbours)))
            for stack, values in zip(self._weights, self._learner.unflatten(start.weights), strict=True):
                stack[slots] = values
            for name, stack in self._buffers.items():
                stack[slots] = start.buffers[name]
            first = slots.stop
        for stack in (self._loss_sums, *itertools.chain(*self._optimizer_state)):
            stack[: len(runs)].zero_()
        rates = [(-run.lr, run.weight_decay, -run.lr * run.weight_decay) for run in runs]
        self._rates[:, : len(runs)] = torch.tensor(rates, dtype=torch.float64).T
        self._decays = any(run.weight_decay for run in runs)

    def results(self, count: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The flat weights, the buffers and the loss sums. The first `count` slots are filled in."""
        for piece, stack in zip(
            self._learner.unflatten(self._flat_weights[:count]), self._weights, strict=True
        ):
            piece.copy_(stack[:count])
        return self._flat_weights, self._buffers, self._loss_sums

    def take_steps(self, first_slot: int, rows: Indices) -> None:
        """`rows` has shape [steps, clients, batch size]."""
        _, count, batch_size = rows.shape
        schedule = torch.from_numpy(rows).to(self.device, non_blocking=True)
        graph = self._graph_for(count, batch_size)
        if graph is None:
            for batches in schedule:
                for offset in range(count):
                    self._plain_step(first_slot + offset, batches[offset])
            return
        slots, together = slice(first_slot, first_slot + count), len(rows) - len(rows) % self._stride
        for stride, part in ((self._stride, schedule[:together]), (1, schedule[together:])):
            if len(part):
                current = self._rows[: stride * count * batch_size].view(stride, count, batch_size)
                steps = partial(self._stacked_steps, graph, slots, current)
                key = first_slot, current.shape, self._decays
                self._replayer.run(key, steps, current, part.view(-1, *current.shape))

    def _graph_for(self, clients: int, batch_size: int) -> StackedGraph | None:
        """Decided by shapes alone, never by what ran before, so that a resumed run takes the same steps."""
        work = self._work
        seldom = takes_few_full_batches(work)
        if (
            clients == 1
            and batch_size != work.batch_size
            and (seldom or batch_size > LARGEST_TRACED_ODD_BATCH)
        ):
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
        """The CPU's kernels are compiled for each batch size. The usual one repays that, or a large stack."""
        repaid = (
            self.device.type == "cuda"
            or batch_size == self._largest_batch
            or (self.slots >= LARGE_STACK and batch_size <= SMALL_ODD_BATCH)
        )
        return kernel_rules(self.device) if repaid else {}

    def _stacked_steps(self, graph: StackedGraph, slots: slice, schedule: Tensor) -> None:
        state = [stack[slots] for stack in (*self._weights, *self._buffers.values())]
        kernels = self._kernels_for(schedule.shape[2])
        look_up, add = kernels.get(rows_at, rows_at), kernels.get(add_scaled, add_scaled)
        for rows in schedule:
            batch = look_up(self._pool.inputs, rows), look_up(self._pool.targets, rows)
            loss, *gradients = graph([*state, *batch])
            self._descend(slots, loss, gradients, rows.shape[1], add)

    def _plain_step(self, slot: int, rows: Tensor) -> None:
        """One client's step through the module itself."""
        learner = self._learner
        for parameter, stack in zip(learner.parameters, self._weights, strict=True):
            parameter.copy_(stack[slot])
        for name, buffer in learner.buffers().items():
            buffer.copy_(self._buffers[name][slot])
        learner.module.train()
        batch = (tensor.index_select(0, rows) for tensor in (self._pool.inputs, self._pool.targets))
        loss, gradients = learner.gradients(*batch)
        for name, buffer in learner.buffers().items():
            self._buffers[name][slot] = buffer
        stacked = [None if gradient is None else gradient[None] for gradient in gradients]
        self._descend(slice(slot, slot + 1), loss[None], stacked, len(rows), add_scaled)

    def _rates_of(self, slots: slice) -> Rates:
        descent, decay, shrink = self._rates[:, slots]
        return Rates(descent, decay, shrink) if self._decays else Rates(descent, None, None)

    def _descend(
        self, slots: slice, loss: Tensor, gradients: Sequence[Any], batch_size: int, add: Add
    ) -> None:
        add(self._loss_sums[slots], loss, self._counts[batch_size].expand(len(loss)))
        rates = self._rates_of(slots)
        for weights, gradient, state in zip(self._weights, gradients, self._optimizer_state, strict=True):
            if gradient is not None:
                self._work.optimizer.step(
                    weights[slots], gradient, [stack[slots] for stack in state], rates, add
                )
