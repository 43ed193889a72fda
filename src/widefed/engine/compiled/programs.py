"""The programs of a stack's traced steps: compiling each at its first use, checking it, and running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from widefed import memory
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.threads import Job, run_jobs
from widefed.compiler.failures import StepFailed, as_step_failure
from widefed.data.federation import Indices
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.compiled.check import require_same_step
from widefed.engine.compiled.short_batches import Padding
from widefed.engine.compiled.step import Arguments, CompiledStep, StepKey, arguments_for_update, compile_step
from widefed.engine.compiled.transformed import transform_arguments, with_transform
from widefed.engine.stacked.joint_steps import joint_steps
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.step_graphs import StepForm
from widefed.engine.stacked.transform_tracing import Transform, trace_transform
from widefed.engine.work import StepKind


@dataclass(eq=False)
class Traced:
    graph: fx.Graph
    form: StepForm
    has_branches: bool = True
    padding: Padding | None = None
    programs: dict[StepKey, CompiledStep] = field(default_factory=dict)
    checked: set[StepKey] = field(default_factory=set)
    failed: set[StepKey] = field(default_factory=set)  # Those with a transform that then runs in Python.
    takes_padding: dict[StepKey, bool] = field(default_factory=dict)


class Programs:
    """It is given the slots at each call, so that their memory is free as soon as a run steps down."""

    def __init__(self, target: Target, has_weight_decay: bool, uses_bfloat16: bool) -> None:
        self._target, self._has_weight_decay = target, has_weight_decay
        self._gradients_only = StepKey(
            updates=False, is_corrected=False, has_weight_decay=False, uses_bfloat16=uses_bfloat16
        )
        self._transform: Transform | None = None
        self._transform_inputs: list[Tensor] = []
        self._stacks: dict[StepKey, list[Tensor]] = {}
        self._results: _Results | None = None

    def begin(self, slots: Slots) -> None:
        """Trace the gradient transform of the clients that are about to train, if they have one."""
        self._transform, self._transform_inputs = None, []
        if slots.general_setup and slots.optimizer.can_replay:
            self._transform = trace_transform(slots.general_setup, slots.flat_weights(slice(0, 1)))
        if self._transform:
            self._transform_inputs = transform_arguments(self._transform, slots.learner, slots.slots)

    def find(
        self, slots: Slots, traced: Traced, kind: StepKind, slot: int, rows: Indices
    ) -> tuple[StepKey, CompiledStep]:
        """The program for a step that this slot is about to take on these rows."""
        key = self._gradients_only
        if slots.optimizer.can_replay and (kind is not StepKind.GENERAL or self._transform):
            transform = self._transform.key if self._transform else ""
            key = StepKey(
                True, kind is StepKind.CORRECTED, self._has_weight_decay, key.uses_bfloat16, transform
            )
        if key not in traced.failed:
            try:
                return key, self._checked(slots, traced, key, slot, rows)
            except StepFailed:
                if not key.transform:
                    raise
                traced.failed.add(key)
        return self._gradients_only, self._checked(slots, traced, self._gradients_only, slot, rows)

    def takes_padding(self, slots: Slots, traced: Traced) -> bool:
        """Whether the program steps on a padded batch as the module does on the short one."""
        if not (traced.padding and traced.padding.maskable):
            return False
        size = traced.form.batch_size
        rows = first_rows(slots, size)
        key, _ = self.find(slots, traced, slots.step_kind, 0, rows)
        if key not in traced.takes_padding:
            try:
                short = rows[: min(size - 1, max(3, size // 3))]
                traced.takes_padding[key] = self._check(slots, traced, key, 0, short)
            except StepFailed:
                traced.takes_padding[key] = False
        return traced.takes_padding[key]

    def take_or_defer(
        self, slots: Slots, traced: Traced, blocks: Mapping[int, Indices]
    ) -> list[tuple[int, Job]]:
        """Steps that need Python are taken now. For the others, it returns the jobs that take them."""
        form, last = traced.form, list(blocks)[-1]  # The graph was traced for the first.
        key, program = self.find(slots, traced, slots.step_kind, last, blocks[last][0])
        if not key.updates:
            for first, schedule in joint_steps(blocks):
                for batches in torch.from_numpy(schedule):
                    self._step_in_python(program, slots, form, slice(first, first + len(batches)), batches)
            return []
        changes_with_task = form.own_loss or key.transform
        stacks = None if changes_with_task else self._stacks.get(key)
        stacks = stacks or tree_leaves(arguments_for_update(slots, form, key, self._transform_inputs))
        if not changes_with_task:
            self._stacks[key] = stacks
        return program.executable.jobs(stacks, slots.learner.arenas, blocks)

    def _checked(self, slots: Slots, traced: Traced, key: StepKey, slot: int, rows: Indices) -> CompiledStep:
        """Compiled at its first use, and checked at each use until a check has shown something."""
        if key not in traced.programs:
            with as_step_failure():
                traced.programs[key] = self._compile(slots, traced, key)
        if key not in traced.checked:
            real = np.where(rows < 0, ~rows, rows)
            if self._check(slots, traced, key, slot, real):
                traced.checked.add(key)
        return traced.programs[key]

    def _compile(self, slots: Slots, traced: Traced, key: StepKey) -> CompiledStep:
        form, maskable = traced.form, traced.padding.maskable if traced.padding else None
        if key.updates:
            stacks = arguments_for_update(slots, form, key, self._transform_inputs)
        else:
            self._results = self._results or _Results(slots)
            stacks = self._results.arguments(slots, [*slots.weights, *slots.buffers.values()], form, slice(1))
        graph = maskable.graph if maskable else traced.graph
        if key.transform and self._transform:
            graph = with_transform(graph, self._transform, slots.learner)
        step = maskable._replace(graph=graph) if maskable else graph
        return compile_step(step, slots, stacks, form, key, self._target)

    def _check(self, slots: Slots, traced: Traced, key: StepKey, slot: int, rows: Indices) -> bool:
        form, program = traced.form, traced.programs[key]
        # Rows that differ from the batch's own show more of what padding could change.
        padding = torch.from_numpy(~first_rows(slots, form.batch_size - len(rows)))[None]

        def step(scratch: Slots, batch: Tensor) -> None:
            batch = torch.cat([batch, padding], 1)
            if key.updates:
                stacks = tree_leaves(arguments_for_update(scratch, form, key, self._transform_inputs))
                run_jobs(program.executable.jobs(stacks, slots.learner.arenas, {0: batch.numpy()}))
            else:
                self._step_in_python(program, scratch, form, slice(0, 1), batch)

        slots.learner.arenas.make_room()
        with as_step_failure():
            has_shown = require_same_step(slots, slot, form, key, rows, step, traced.has_branches)
        memory.return_freed()  # The compiled steps will never reuse what the module's took.
        return has_shown

    def _step_in_python(
        self, program: CompiledStep, slots: Slots, form: StepForm, part: slice, batches: Tensor
    ) -> None:
        def differentiate(state: list[Tensor], *_step: Any) -> Sequence[Any]:
            assert self._results
            arguments = self._results.arguments(slots, state, form, part)
            records = dict(enumerate(batches.numpy()[:, None]))
            run_jobs(program.executable.jobs(tree_leaves(arguments), slots.learner.arenas, records))
            pairs = zip(arguments.gradients, program.has_gradient, strict=True)
            return [arguments.loss.clone(), *(gradient if is_given else None for gradient, is_given in pairs)]

        slots.step_in_pytorch(differentiate, form, part, batches, sizes=(batches >= 0).sum(1))


class _Results:
    """Where a program that does not update leaves the losses and the gradients."""

    def __init__(self, slots: Slots) -> None:
        self._losses = torch.empty_like(slots.loss_sums)
        flat = self._losses.new_empty((slots.slots, sum(slots.learner.layers)))
        self._gradients = slots.learner.unflatten(flat)

    def arguments(self, slots: Slots, state: Sequence[Tensor], form: StepForm, part: slice) -> Arguments:
        gradients = [stack[part] for stack in self._gradients]
        values = tree_map(lambda stack: stack[part], slots.values) if form.own_loss else {}
        weights, buffers = state[: len(gradients)], state[len(gradients) :]
        return Arguments(weights, buffers, values, slots.keys[part], self._losses[part], gradients)


def first_rows(slots: Slots, count: int) -> Indices:
    return slots.pool.rows[np.arange(count) % len(slots.pool)]
