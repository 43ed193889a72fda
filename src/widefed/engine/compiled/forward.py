"""A model's forward pass for evaluation, as a compiled program. Each core takes whole batches."""

from operator import itemgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.compiler.conditions import Conditions
from widefed.compiler.cpu.executable import Executable
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.graphs import Branches, Unsupported
from widefed.compiler.ir.program import Program
from widefed.compiler.lowering.graph import lower_graph
from widefed.compiler.rewrites import simplify_forward
from widefed.compiler.torch_internals import general_attention, is_random, mutates
from widefed.data.federation import Indices
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.compiled.check import add_noise
from widefed.engine.compiled.step import looked_up
from widefed.engine.learner import Learner, ModelState
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.python_state.variables import Scope
from widefed.engine.stacked.tracing import trace_outputs

# In units of the type's precision, relative to the outputs' norm.
TOLERANCE = 1000


class CompiledForward:
    """Creating one raises if it does not match the module, or if a row's outputs depend on the other rows."""

    def __init__(self, learner: Learner, model: ModelState, sample: Tree, target: Target) -> None:
        """`sample` is one batch of inputs, and gives the batches their size."""
        self._learner = learner
        self._batch_size = len(tree_leaves(sample)[0])
        branches = Branches()
        outside = Snapshot(
            learner.module, learner.loss, lambda each: each.scope is not Scope.OWN, restorable=False
        )
        with general_attention():
            graph = trace_outputs(learner, tree_map(torch.clone, sample), branches)
        # The loss may read what a hook has stored.
        if outside.changed() or any(is_random(node.target) or mutates(node.target) for node in graph.nodes):
            raise Unsupported("the model draws random numbers or changes state in evaluation")
        simplify_forward(graph)
        program = Program(target.lanes(learner.dtype))
        state = [program.argument(each[None]) for each in self._state(model)]
        rows = program.empty([self._batch_size], torch.int64)
        tables = [program.argument(each.contiguous()[None]) for each in tree_leaves(sample)]
        (outputs,) = lower_graph(
            program, graph, [*state, *(looked_up(program, table, rows) for table in tables)]
        )
        if program.updates:
            raise Unsupported("the model changes its running statistics in evaluation")
        self._like = torch.empty(outputs.shape, dtype=outputs.dtype, device="cpu")
        program.write((program.argument(self._like[None]), outputs))
        self._executable = Executable(program, rows, target)
        self._conditions = Conditions(branches.passed, len(state))
        self._require_agreement(model, sample)

    def _require_agreement(self, model: ModelState, sample: Tree) -> None:
        """The module gets the rows in another order, and in two batches."""
        rows = np.arange(self._batch_size)[::-1].copy()
        model = ModelState(
            add_noise(self._learner.new_vector().copy_(model.weights.flatten())), model.buffers
        )
        self._learner.load(model)
        parts = np.array_split(rows, 2 if len(rows) >= 4 else 1)
        theirs = torch.cat([self._learner.forward(tree_map(itemgetter(part), sample)) for part in parts])
        ours = self(model, sample, np.arange(self._batch_size)[None])[0].flip(0)
        self._learner.unload()
        finite = theirs.isfinite()  # A class may be masked by −∞, and a row may hold a NaN.
        allowed = TOLERANCE * torch.finfo(theirs.dtype).eps * theirs[finite].norm()
        if not (finite.any() and ours.isfinite().equal(finite) and (ours - theirs)[finite].norm() <= allowed):
            raise Unsupported("the compiled forward pass did not match the module")

    def _state(self, model: ModelState) -> list[Tensor]:
        buffers = (model.buffers[name].reshape(like.shape) for name, like in self._learner.buffers().items())
        return [each.contiguous() for each in (*self._learner.unflatten(model.weights.flatten()), *buffers)]

    def suits(self, inputs: Tree, batches: Indices) -> NDArray[np.bool_]:
        """For each batch of these rows of `inputs`, whether the model would take the traced branches."""
        if not self._conditions:
            return np.ones(len(batches), bool)
        return np.array(self._conditions.hold_for([each[batches] for each in tree_leaves(inputs)]))

    def __call__(self, model: ModelState, inputs: Tree, batches: Indices) -> Tensor:
        """The outputs for each batch of these rows of `inputs`, which are contiguous."""
        outputs = self._like.new_empty((len(batches), *self._like.shape))
        shared = (
            each.expand(len(batches), *each.shape) for each in (*self._state(model), *tree_leaves(inputs))
        )
        run_jobs(
            self._executable.jobs([*shared, outputs], self._learner.arenas, dict(enumerate(batches[:, None])))
        )
        return outputs
