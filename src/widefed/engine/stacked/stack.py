"""Steps in which each operation runs on a stack of clients at once."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from widefed.algorithms.optimizers import add_scaled
from widefed.compiler.batching import StackedGraph
from widefed.compiler.failures import as_step_failure
from widefed.compiler.fusions import fuse_relu
from widefed.compiler.kernel_check import checked_general_rules, checked_kernels
from widefed.compiler.kernels import generates_kernels, kernel_rules
from widefed.compiler.replay import STEPS_BEFORE_CAPTURE, Replayer
from widefed.compiler.rewrites import lay_out_images_once
from widefed.compiler.rules import RULES, Rules
from widefed.data.federation import Examples, Indices
from widefed.data.trees import tree_leaves
from widefed.engine.ladder import Level
from widefed.engine.learner import Learner
from widefed.engine.stacked.joint_steps import joint_steps
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.step_graphs import StepForm, StepGraphs
from widefed.engine.work import LocalWork

# A lone client's odd-sized batch is traced up to this size. Beyond it there may be as many sizes as
# clients, and a step is long enough to hide PyTorch's overhead.
LARGEST_TRACED_ODD_BATCH = 32
# Tracing does not pay for a lone client that takes fewer full batches than this in a round.
MIN_TRACED_FULL_BATCHES = 5
# Launching a CUDA graph takes about as long as a small step, so one graph holds several.
STEPS_PER_GPU_GRAPH = 10


def takes_few_full_batches(work: LocalWork) -> bool:
    return work.batch_size is None and (work.epochs or work.steps or 0) < MIN_TRACED_FULL_BATCHES


class Stack(Slots):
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
        super().__init__(learner, pool, work, slots, largest_batch)
        self._stride = STEPS_PER_GPU_GRAPH if self.device.type == "cuda" else 1
        self._rows = torch.empty(self._stride * slots * largest_batch, dtype=torch.int64, device=self.device)
        warm_up = math.inf if level is Level.WITHOUT_REPLAY else STEPS_BEFORE_CAPTURE
        self._replayer = Replayer(self.device, warm_up)
        kernels = kernel_rules(self.device) if level is Level.OWN_KERNELS else {}
        kernels = checked_kernels(kernels) if checked else kernels
        general = checked_general_rules() if checked else RULES
        # It must not refer to this object, whose memory is freed as soon as a run steps down from it.
        self._rules_for = partial(_rules_for, kernels, general, largest_batch)
        fuse = None
        if kernels and generates_kernels(self.device):
            from widefed.compiler.gpu.runs import fuse_runs  # It needs Triton.

            fuse = partial(fuse_runs, checked=checked)
            self.optimizer.generate_kernels(checked)
        self._graphs = StepGraphs(
            learner, partial(_prepare, self._rules_for, fuse, largest_batch), work.uses_bfloat16
        )
        self._checked = checked

    def trace(self, batch_size: int) -> None:
        """Make a graph for batches of this size. Raises if the model cannot be traced."""
        rows = torch.from_numpy(self.pool.rows[np.arange(batch_size) % len(self.pool)])[None].to(self.device)
        form = self.form(rows)
        self._graphs.find(form, 1, partial(self.inputs, form, slice(0, 1), rows))
        self.require_traced(batch_size)

    def require_traced(self, batch_size: int) -> None:
        """Raise the error of any step of this size that could not be traced."""
        if batch_size in self._graphs.errors:
            raise self._graphs.errors.pop(batch_size)

    def take_blocks(self, blocks: Mapping[int, Indices]) -> None:
        for first_slot, rows in joint_steps(blocks):
            self.take_steps(first_slot, rows)

    def take_steps(self, first_slot: int, rows: Indices) -> None:
        """`rows` has shape [steps, clients, batch size]."""
        schedule = torch.from_numpy(rows).to(self.device, non_blocking=True)
        count = rows.shape[1]
        while len(schedule):
            form = self.form(schedule[0])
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
                    self.step_in_pytorch(self.through_module, form, slice(slot, slot + 1), own[None])
            return
        with as_step_failure():
            if self.needs_python:
                self._stacked_steps(graph, form, slots, schedule.contiguous())
            else:
                self._replayed_steps(graph, form, slots, schedule.contiguous())

    def _replayed_steps(self, graph: StackedGraph, form: StepForm, slots: slice, schedule: Tensor) -> None:
        _, count, batch_size = schedule.shape
        together = len(schedule) - len(schedule) % self._stride
        state = partial(self.state_of, slots) if self._checked else None
        for stride, part in ((self._stride, schedule[:together]), (1, schedule[together:])):
            if len(part):
                current = self._rows[: stride * count * batch_size].view(stride, count, batch_size)
                steps = partial(self._stacked_steps, graph, form, slots, current)
                key = graph, slots.start, current.shape, self.step_kind, self.optimizer.has_weight_decay
                self._replayer.run(key, steps, current, part.view(-1, *current.shape), state)

    def _graphs_for(self, form: StepForm, slots: slice, rows: Tensor) -> Sequence[StackedGraph | None]:
        """Decided by the step alone, never by what ran before, so that a resumed run takes the same steps."""
        is_lone_odd_batch = len(rows) == 1 and form.batch_size != self.work.batch_size
        is_rare = (
            form.batch_size > LARGEST_TRACED_ODD_BATCH or form.width or takes_few_full_batches(self.work)
        )
        if is_lone_odd_batch and is_rare:
            return [None]
        return self._graphs.find(form, len(rows), partial(self.inputs, form, slots, rows))

    def _stacked_steps(self, graph: StackedGraph, form: StepForm, slots: slice, schedule: Tensor) -> None:
        def differentiate(state: list[Tensor], *step: Any) -> Sequence[Any]:
            return graph([*state, *tree_leaves(self.inputs(*step))])

        add = self._rules_for(form.batch_size)[0].get(add_scaled, add_scaled)
        for rows in schedule:
            self.step_in_pytorch(differentiate, form, slots, rows, add)


def _prepare(
    rules_for: Callable[[int], tuple[Rules, Rules]],
    fuse: Callable[[fx.Graph, list[Tensor]], Rules] | None,
    largest_batch: int,
    graph: fx.Graph,
    form: StepForm,
    arguments: list[Tensor],
) -> StackedGraph:
    lay_out_images_once(graph)
    fuse_relu(graph)
    # Run it once without kernels, so that an unstackable operation is not blamed on one of them.
    StackedGraph(graph, {})([tensor.detach()[None] for tensor in arguments])
    kernels, general = rules_for(form.batch_size)
    if fuse and form.batch_size == largest_batch:  # Only the usual batch size repays compiling its kernels.
        kernels = {**kernels, **fuse(graph, arguments)}
    return StackedGraph(graph, kernels, general)


def _rules_for(kernels: Rules, general: Rules, largest_batch: int, batch_size: int) -> tuple[Rules, Rules]:
    """The libraries' kernels are checked for each batch size, which only the usual one repays."""
    return kernels, general if batch_size == largest_batch else RULES
