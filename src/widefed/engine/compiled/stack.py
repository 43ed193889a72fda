"""Steps in which each core takes whole clients, by compiled programs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from widefed.compiler.cpu.executable import Arenas
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.failures import as_step_failure
from widefed.compiler.graphs import Unsupported
from widefed.data.federation import Examples, Indices
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.compiled.check import require_same_step
from widefed.engine.compiled.step import Arguments, CompiledStep, StepKey, arguments_for_update, compile_step
from widefed.engine.learner import Learner
from widefed.engine.stacked.joint_steps import joint_steps
from widefed.engine.stacked.slots import Slots
from widefed.engine.stacked.step_graphs import StepForm, StepGraphs, StepInputs
from widefed.engine.work import ClientTask, StepKind, Workload
from widefed.errors import one_line
from widefed.randomness import Purpose, stream

# An unusual batch size is compiled from the round by which it is expected to have had this many steps. Until
# then it runs through the module, so a short run compiles little and a long one loses little.
STEPS_TO_REPAY_COMPILING = 40
USUAL_SHARE = 0.25  # Of a round's steps.


@dataclass(eq=False)
class _Traced:
    graph: fx.Graph
    form: StepForm
    programs: dict[StepKey, CompiledStep] = field(default_factory=dict)
    checked: set[StepKey] = field(default_factory=set)


class CompiledStack(Slots):
    """A client's numbers depend on neither the other clients nor the threads."""

    def __init__(
        self,
        learner: Learner,
        pool: Examples,
        workload: Workload,
        slots: int,
        largest_batch: int,
        target: Target,
    ) -> None:
        super().__init__(learner, pool, workload.work, slots, largest_batch)
        self._target, self._arenas = target, Arenas()
        self._graphs = StepGraphs(learner, lambda graph, form, _inputs: _Traced(graph, form))
        self._has_weight_decay = workload.has_weight_decay
        self._steps_by_size = workload.steps_by_batch_size()
        self._steps_in_a_round, self._round = sum(self._steps_by_size.values()), 1

    def prepare(self, workload: Workload) -> None:
        """Compile the usual step before the slots take memory. Raises if it cannot be traced."""
        size = max(self._steps_by_size, key=self._steps_by_size.__getitem__)
        size = size if self._is_compiled(size) else min(size, 4)
        rows = self.pool.rows[np.arange(size) % len(self.pool)][None]
        ((traced, _),) = self._by_graph(0, rows)
        if not traced:
            raise self._graphs.errors[size]
        for kind in workload.step_kinds if self._is_compiled(size) and not workload.own_losses else ():
            self._program(traced, self._key(kind), 0, rows[0])
        if not self._graphs.has_one_graph(traced.form):  # Its check saw only the rows of the trace.
            traced.checked.clear()

    def begin(self, tasks: Sequence[ClientTask], clients: Indices) -> None:
        super().begin(tasks, clients)
        self._round = tasks[0].round_number
        firsts = np.array([_first_key(task.seed, task.round_number) for task in tasks])
        self.keys[: len(tasks)] = torch.from_numpy(firsts + (clients << 32))

    def take_blocks(self, blocks: Mapping[int, Indices]) -> None:
        # Each slot's first run of steps with one graph, then each one's second, and so on.
        runs = {
            slot: self._by_graph(slot, rows) if self._is_compiled(rows.shape[1]) else [(None, rows)]
            for slot, rows in blocks.items()
        }
        for together in itertools.zip_longest(*runs.values(), fillvalue=(None, None)):
            groups: dict[_Traced | None, dict[int, Indices]] = defaultdict(dict)
            for slot, (traced, rows) in zip(runs, together, strict=True):
                if rows is not None:
                    groups[traced][slot] = rows
            self._through_module(groups.pop(None, {}))
            with as_step_failure():
                self._take({traced: own for traced, own in groups.items() if traced})

    def _is_compiled(self, batch_size: int) -> bool:
        """Decided by the round and the data's sizes, never by what ran before, as a resumed run needs."""
        steps = self._steps_by_size.get(batch_size, 0)
        return (
            steps >= USUAL_SHARE * self._steps_in_a_round or steps * self._round >= STEPS_TO_REPAY_COMPILING
        )

    def _by_graph(self, slot: int, rows: Indices) -> list[tuple[_Traced | None, Indices]]:
        """A slot's steps in runs that take the same graph. Steps without one go through the module."""
        form = StepForm(rows.shape[1], None, self.own_loss)
        if self._graphs.has_one_graph(form):
            return [(self._graphs.find(form, 1, partial(self._ahead, form, slot, rows, 0))[0], rows)]
        graphs = []
        for ahead, batch in enumerate(rows):
            form = self.form(torch.from_numpy(batch)[None])
            with as_step_failure():
                graphs += self._graphs.find(form, 1, partial(self._ahead, form, slot, rows, ahead))
        if self.own_loss and rows.shape[1] == self._largest_batch and not all(graphs):
            raise Unsupported(f"with the algorithm's loss, {one_line(self._graphs.errors[rows.shape[1]])}")
        lengths = [(traced, len(list(run))) for traced, run in itertools.groupby(graphs)]
        parts = np.split(rows, np.cumsum([length for _, length in lengths])[:-1])
        return [(traced, part) for (traced, _), part in zip(lengths, parts, strict=True)]

    def _ahead(self, form: StepForm, slot: int, rows: Indices, steps: int) -> StepInputs:
        """What a slot's step will read, this many steps from now."""
        values, batch = self.inputs(form, slice(slot, slot + 1), torch.from_numpy(rows[steps])[None])
        return (values | {"step": values["step"] + steps} if values else values), batch

    def _through_module(self, blocks: Mapping[int, Indices]) -> None:
        for slot, block in blocks.items():
            form = StepForm(block.shape[1], None, self.own_loss)
            for rows in torch.from_numpy(block):
                self.step_in_pytorch(self.through_module, form, slice(slot, slot + 1), rows[None])

    def _key(self, kind: StepKind) -> StepKey:
        if kind is StepKind.GENERAL or not self.optimizer.can_replay:
            return StepKey(updates=False, is_corrected=False, has_weight_decay=False)
        return StepKey(True, kind is StepKind.CORRECTED, self._has_weight_decay)

    def _take(self, groups: Mapping[_Traced, Mapping[int, Indices]]) -> None:
        key, jobs = self._key(self.step_kind), []
        for traced, blocks in groups.items():
            slot, rows = list(blocks.items())[-1]  # The graph was traced for the first.
            program = self._program(traced, key, slot, rows[0])
            if key.updates:
                stacks = tree_leaves(arguments_for_update(self, traced.form, key))
                jobs += program.executable.jobs(stacks, self._arenas, blocks)
                continue
            for first, schedule in joint_steps(blocks):
                for batches in torch.from_numpy(schedule):
                    differentiate = partial(self._differentiate, program, self)
                    self.step_in_pytorch(
                        differentiate, traced.form, slice(first, first + len(batches)), batches
                    )
        run_jobs(jobs)

    @cached_property
    def _results(self) -> tuple[Tensor, list[Tensor]]:
        """Where a program that does not update leaves the losses and the gradients."""
        flat = self.loss_sums.new_empty((self.slots, sum(self.learner.layers)))
        return torch.empty_like(self.loss_sums), self.learner.unflatten(flat)

    def _for_gradients(
        self, owner: Slots, state: Sequence[Tensor], form: StepForm, slots: slice
    ) -> Arguments:
        loss, gradients = tree_map(lambda stack: stack[slots], self._results)
        values = tree_map(lambda stack: stack[slots], owner.values) if form.own_loss else {}
        return Arguments(
            state[: len(gradients)], state[len(gradients) :], values, owner.keys[slots], loss, gradients
        )

    def _differentiate(
        self,
        program: CompiledStep,
        owner: Slots,
        state: list[Tensor],
        form: StepForm,
        slots: slice,
        rows: Tensor,
    ) -> Sequence[Any]:
        arguments = self._for_gradients(owner, state, form, slots)
        run_jobs(
            program.executable.jobs(
                tree_leaves(arguments), self._arenas, dict(enumerate(rows.numpy()[:, None]))
            )
        )
        pairs = zip(arguments.gradients, program.has_gradient, strict=True)
        return [arguments.loss.clone(), *(gradient if is_given else None for gradient, is_given in pairs)]

    def _program(self, traced: _Traced, key: StepKey, slot: int, rows: Indices) -> CompiledStep:
        """Compiled at its first use, and checked at each use until a check has shown something."""
        if key in traced.checked:
            return traced.programs[key]
        form, one = traced.form, slice(0, 1)

        def step(scratch: Slots, batch: Tensor) -> None:
            if key.updates:
                stacks = tree_leaves(arguments_for_update(scratch, form, key))
                run_jobs(program.executable.jobs(stacks, self._arenas, {0: batch.numpy()}))
            else:
                scratch.step_in_pytorch(partial(self._differentiate, program, scratch), form, one, batch)

        with as_step_failure():
            if key.updates:
                stacks = arguments_for_update(self, form, key)
            else:
                stacks = self._for_gradients(self, [*self.weights, *self.buffers.values()], form, one)
            program = traced.programs.get(key) or compile_step(
                traced.graph, self, stacks, form, key, self._target
            )
            has_branches = not self._graphs.has_one_graph(form)
            if require_same_step(self, slot, form, key, rows, step, has_branches):
                traced.checked.add(key)
        traced.programs[key] = program
        return program


@functools.lru_cache(maxsize=4096)
def _first_key(seed: int, round_number: int) -> int:
    """A client's key is this plus 2³² times its number, and each of its steps adds 1."""
    return int(stream(seed, Purpose.LAYERS, round_number).integers(1, 1 << 62))
