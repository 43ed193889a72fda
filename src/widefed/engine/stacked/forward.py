"""A model's forward pass for evaluation, with the layouts and kernels of the stacked path."""

from dataclasses import replace

import torch
from torch import Tensor

from widefed.compiler.batching import StackedGraph
from widefed.compiler.graphs import Unsupported
from widefed.compiler.kernels import kernel_rules
from widefed.compiler.rewrites import simplify_forward
from widefed.compiler.rules import empty_stack
from widefed.compiler.torch_internals import is_random, mutates
from widefed.data.federation import Examples
from widefed.data.trees import Tree, tree_leaves
from widefed.engine.learner import Learner, perturbed
from widefed.engine.padding import mask_of
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.python_state.variables import Scope
from widefed.engine.stacked.side_effects import outside_state
from widefed.engine.stacked.tracing import trace_outputs

# Pooling and convolution are vectorised along channels. A narrower model is run as several copies
# side by side, each on a part of the batch, until there are this many.
CHANNELS_WANTED = 32
MAX_COPIES = 16


class StackedForward:
    """Takes batches of exactly `batch_size` rows. Creating one raises if it does not match the module."""

    def __init__(self, learner: Learner, data: Examples, batch_size: int) -> None:
        if mask_of(data.first_rows(1)[0]) is not None:
            raise Unsupported("each batch of texts has its own length and mask")
        narrowest = min((len(p) for p in learner.parameters if p.ndim == 4), default=CHANNELS_WANTED)
        self._copies = min(-(-CHANNELS_WANTED // narrowest), MAX_COPIES, max(1, batch_size // 2))
        self.batch_size = batch_size - batch_size % self._copies
        self._learner = learner
        outside = Snapshot(
            learner.module, learner.loss, lambda each: each.scope is not Scope.OWN, restorable=False
        )
        graph = trace_outputs(learner, data.first_rows(self.batch_size // self._copies)[0])
        # The loss may read what a hook has stored.
        if outside.changed() or any(is_random(node.target) or mutates(node.target) for node in graph.nodes):
            raise Unsupported("the model draws random numbers or changes state in evaluation")
        simplify_forward(graph)
        self._graph = StackedGraph(graph, kernel_rules(learner.device))
        self._state = [empty_stack(tensor.detach(), self._copies) for tensor in self._sources()]
        self._require_agreement(data)
        self.traced_with = outside_state(learner)  # The variables whose values are fixed in the graph.

    def _require_agreement(self, data: Examples) -> None:
        learner = self._learner
        state = learner.state()
        try:
            learner.load(replace(state, weights=perturbed(state.weights)))
            self.refresh()
            ours, theirs = (run(data.first_rows(self.batch_size)[0]) for run in (self, learner.forward))
        finally:
            learner.load(state)
        if not (ours - theirs).norm() <= 200 * torch.finfo(theirs.dtype).eps * theirs.norm():
            raise Unsupported("the stacked forward pass did not match the module")

    def _sources(self) -> list[Tensor]:
        return [*self._learner.parameters, *self._learner.buffers().values()]

    def refresh(self) -> None:
        """Copy the learner's current weights and buffers."""
        for stack, tensor in zip(self._state, self._sources(), strict=True):
            stack.copy_(tensor)

    def __call__(self, inputs: Tree) -> Tensor:
        batch = [torch.unflatten(each, 0, (self._copies, -1)) for each in tree_leaves(inputs)]
        outputs: Tensor = self._graph([*self._state, *batch])[0]
        return outputs.flatten(0, 1)
