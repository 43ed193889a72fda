"""One client's forward and backward pass, as a graph of PyTorch's basic operations."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.compiler.graphs import Unsupported, record_graph, run_graph
from widefed.compiler.torch_internals import mutates, overridden
from widefed.data.trees import Tree, tree_leaves
from widefed.engine.learner import Learner
from widefed.engine.stacked.side_effects import PythonState


def trace_gradients(learner: Learner, inputs: Tree, targets: Tensor) -> fx.Graph:
    """The graph from (*parameters, *buffers, *inputs, targets) to (loss, *gradients), at this batch's shape.

    Its only writes are to buffers.
    """
    learner.train()
    buffers = learner.buffers()

    def step(*_arguments: Tensor) -> Sequence[Tensor | None]:
        loss, gradients = learner.gradients(inputs, targets)
        _write_back_replaced_buffers(learner, buffers)
        return loss, *gradients

    return _trace(learner, step, [*learner.parameters, *buffers.values(), *tree_leaves(inputs), targets])


def trace_outputs(learner: Learner, inputs: Tree) -> fx.Graph:
    """The graph from (*parameters, *buffers, *inputs) to (outputs,) in evaluation mode."""
    learner.eval()
    arguments = [*learner.parameters, *learner.buffers().values(), *tree_leaves(inputs)]
    return _trace(learner, lambda *_arguments: [learner.forward(inputs)], arguments)


def _trace(
    learner: Learner, step: Callable[..., Sequence[Tensor | None]], arguments: list[Tensor]
) -> fx.Graph:
    before = PythonState(learner)
    recurrent = any(isinstance(module, nn.RNNBase) for module in learner.module.modules())
    # Fused attention and the vendors' own fused layers cannot be stacked; their general forms can.
    with (
        warnings.catch_warnings(action="ignore"),
        overridden(torch.backends.mkldnn, enabled=False) if recurrent else nullcontext(),
        sdpa_kernel(SDPBackend.MATH),
        overridden(torch.backends.cudnn, enabled=False),
    ):
        graph = record_graph(step, arguments)
        before.require_unchanged(graph)
        if any(mutates(node.target) for node in graph.nodes):
            graph = _without_mutation(graph, [argument.detach().clone() for argument in arguments])
    trained = list(graph.find_nodes(op="placeholder"))[: len(learner.parameters)]
    if any(mutates(node.target) and node.args[0] in trained for node in graph.nodes):
        raise Unsupported("the model changes its own parameters in the forward pass")
    return graph


@torch.no_grad()
def _without_mutation(graph: fx.Graph, arguments: list[Tensor]) -> fx.Graph:
    """A stack's tensors are laid out freely, which is safe only if nothing writes through a view."""
    return record_graph(torch.func.functionalize(lambda *values: run_graph(graph, values)), arguments)


@torch.no_grad()
def _write_back_replaced_buffers(learner: Learner, originals: dict[str, Tensor]) -> None:
    """Turn `self.buffer = value` into a write to the buffer, which a graph can express."""
    replaced = {name: now.clone() for name, now in learner.buffers().items() if now is not originals[name]}
    for name, value in replaced.items():
        owner, _, attribute = name.rpartition(".")
        setattr(learner.module.get_submodule(owner), attribute, originals[name].copy_(value))
