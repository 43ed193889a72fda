"""One client's forward and backward pass, as a graph of PyTorch's basic operations."""

import random
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.engine.learner import Learner
from widefed.engine.stacked.recording import Unsupported, mutates, record_graph, run_graph

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def trace_gradients(learner: Learner, inputs: Tensor, targets: Tensor) -> fx.Graph:
    """The graph from (*parameters, *buffers, inputs, targets) to (loss, *gradients), at this batch's shape.

    Its only writes are to buffers.
    """
    learner.module.train()
    buffers = learner.buffers()

    def step(*_arguments: Tensor) -> Sequence[Tensor | None]:
        loss, gradients = learner.gradients(inputs, targets)
        _write_back_replaced_buffers(learner, buffers)
        return loss, *gradients

    arguments = [*learner.parameters, *buffers.values(), inputs, targets]
    before = _python_state(learner)
    recurrent = any(isinstance(module, nn.RNNBase) for module in learner.module.modules())
    # Fused attention and the vendors' own fused layers cannot be stacked; their general forms can.
    with (
        warnings.catch_warnings(action="ignore"),
        torch.backends.mkldnn.flags(enabled=False) if recurrent else nullcontext(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        graph = record_graph(step, arguments)
        if any(mutates(node.target) for node in graph.nodes):
            graph = _without_mutation(graph, [argument.detach().clone() for argument in arguments])
    if _python_state(learner) != before:
        raise Unsupported("the model keeps counts or draws random numbers in Python, outside PyTorch")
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


def _python_state(learner: Learner) -> object:
    """What a graph would freeze without notice: modules' plain numbers, and the other global generators."""
    modules = list(learner.module.modules())
    numbers = [
        {name: repr(value) for name, value in vars(holder).items() if isinstance(value, int | float)}
        for holder in (*modules, learner.loss)
        if hasattr(holder, "__dict__")
    ]
    own_generators = [
        value for module in modules for value in vars(module).values() if isinstance(value, GENERATORS)
    ]
    if own_generators:
        raise Unsupported("the model has a random number generator of its own")
    numpy_state: Any = np.random.get_state()
    return numbers, random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]
