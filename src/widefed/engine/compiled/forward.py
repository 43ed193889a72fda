"""A model's forward pass for evaluation, as a compiled program. Each core takes whole batches."""

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.cpu.executable import Arenas, Executable
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.graphs import Unsupported
from widefed.compiler.ir.program import Program
from widefed.compiler.lowering.graph import lower_graph
from widefed.compiler.rewrites import simplify_forward
from widefed.compiler.torch_internals import general_attention, is_random, mutates
from widefed.data.federation import Examples, Indices
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.compiled.check import add_noise
from widefed.engine.compiled.step import looked_up
from widefed.engine.learner import Learner, ModelState
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.python_state.variables import Scope
from widefed.engine.stacked.side_effects import outside_state
from widefed.engine.stacked.tracing import trace_outputs

# In units of the type's precision, relative to the outputs' norm.
TOLERANCE = 1000
DECODED_BYTES = 16 << 20  # Of inputs that are not stored as one tensor.


class CompiledForward:
    """Creating one raises if it does not match the module, or if a row's outputs depend on the other rows."""

    def __init__(self, learner: Learner, model: ModelState, sample: Tree, target: Target) -> None:
        """`sample` is one batch of inputs, and gives the batches their size."""
        self._learner, self._arenas = learner, Arenas()
        self._batch_size = len(tree_leaves(sample)[0])
        self._batch_bytes = sum(each.nbytes for each in tree_leaves(sample))
        outside = Snapshot(
            learner.module, learner.loss, lambda each: each.scope is not Scope.OWN, restorable=False
        )
        with general_attention():
            graph = trace_outputs(learner, tree_map(torch.clone, sample))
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
        self._require_agreement(model, sample)
        self.traced_with = outside_state(learner)  # The variables whose values are fixed in the graph.

    def _require_agreement(self, model: ModelState, sample: Tree) -> None:
        """Half of the rows, in another order, so that the rest of the batch is padding."""
        rows = np.arange(self._batch_size)[::-2].copy()
        model = ModelState(
            add_noise(self._learner.new_vector().copy_(model.weights.flatten())), model.buffers
        )
        self._learner.load(model)
        theirs = self._learner.forward(tree_map(lambda each: each[rows], sample))
        ours = self._look_up(model, sample, rows)
        self._learner.unload()
        finite = theirs.isfinite()  # A class may be masked by −∞, and a row may hold a NaN.
        allowed = TOLERANCE * torch.finfo(theirs.dtype).eps * theirs[finite].norm()
        if not (finite.any() and ours.isfinite().equal(finite) and (ours - theirs)[finite].norm() <= allowed):
            raise Unsupported("the compiled forward pass did not match the module")

    def _state(self, model: ModelState) -> list[Tensor]:
        buffers = (model.buffers[name].reshape(like.shape) for name, like in self._learner.buffers().items())
        return [each.contiguous() for each in (*self._learner.unflatten(model.weights.flatten()), *buffers)]

    def outputs(self, model: ModelState, data: Examples, rows: Indices) -> Tensor:
        if isinstance(data.inputs, Tensor) and data.inputs.is_contiguous():
            return self._look_up(model, data.inputs, rows)
        count = self._batch_size * max(torch.get_num_threads(), DECODED_BYTES // self._batch_bytes)
        pieces = (rows[first : first + count] for first in range(0, len(rows), count))
        return torch.cat([self._look_up(model, data.take(each)[0], np.arange(len(each))) for each in pieces])

    def _look_up(self, model: ModelState, inputs: Tree, rows: Indices) -> Tensor:
        """The outputs for these rows of `inputs`."""
        count = -(-len(rows) // self._batch_size)
        batches = np.resize(rows, (count, 1, self._batch_size))
        shared = (*self._state(model), *(each.contiguous() for each in tree_leaves(inputs)))
        outputs = self._like.new_empty((count, *self._like.shape))
        stacks = [*(each.expand(count, *each.shape) for each in shared), outputs]
        run_jobs(self._executable.jobs(stacks, self._arenas, dict(enumerate(batches))))
        return outputs.flatten(0, 1)[: len(rows)]
