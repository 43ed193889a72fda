"""An algorithm's `gradient` as a graph for one client, in which each call of `gradient_at` is one operation.

It is traced anew for each chunk, with the real learning rate, round and state. Its tensors and its Python
numbers then become inputs, so graphs that differ only in those have the same key, and share a program.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from widefed.compiler.graphs import Unsupported, constant, record_graph, run_graph
from widefed.compiler.rewrites import eliminate_dead_code
from widefed.compiler.torch_internals import aten, mutates
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.work import TaskSetup
from widefed.errors import InputError
from widefed.randomness import fork_global_rngs, python_generators

GRADIENT_AT = aten.alias_copy.default  # It stands for the call, because nothing else has a use for it.
# A tensor without axes can take the place of any number in these.
TAKE_NUMBERS = {
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.addcmul, aten.addcdiv, aten.lerp),
    *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.lt, aten.le, aten.gt, aten.ge),
}
# These fill a tensor with their last argument.
FILLS = {aten.scalar_tensor, aten.full, aten.full_like, aten.new_full}


@dataclass(frozen=True)
class Transform:
    graph: fx.Graph  # From (weights, *inputs) to (direction,). The weights have the shape [1, d].
    inputs: list[Tensor]  # Each has a first axis for the clients, which has the size 1 if they share it.
    key: str


def trace_transform(setup: TaskSetup, weights: Tensor) -> Transform | None:
    """None if it needs Python at each step. `weights` has the shape [1, d], and may be overwritten."""
    before = Snapshot(nn.Module(), setup.own_gradient or setup.gradient)
    try:
        with fork_global_rngs(weights.device):
            generators = python_generators()
            graph = _record(setup, weights)
            if before.changed() or before.generators_used() or generators != python_generators():
                raise Unsupported("it keeps state or draws random numbers in Python")
            inputs = _lift_tensors(graph)
            if any(mutates(node.target) for node in graph.nodes):
                graph = _without_mutation(graph, [weights, *(each[0].clone() for each in inputs)])
    except (MemoryError, torch.OutOfMemoryError, InputError):
        raise
    except Exception:  # A real error comes again at the first step.
        before.restore()
        return None
    inputs += _lift_numbers(graph, weights)
    return Transform(graph, inputs, f"{graph}{[(each.shape[1:], each.dtype) for each in inputs]}")


def _record(setup: TaskSetup, weights: Tensor) -> fx.Graph:
    """The client's row is an input, so the graph shows which tensors have a row for each client."""

    def differentiate(point: Tensor, _is_first: bool) -> tuple[Tensor, Tensor]:
        return point, GRADIENT_AT(point.expand_as(weights).to(weights.dtype))

    def direction(weights: Tensor, row: Tensor) -> list[Tensor]:
        result = setup.loss_and_gradient(row, weights, differentiate)[1]
        if result.shape != weights.shape:
            raise Unsupported("its result is not like the weights")
        return [result]

    graph = record_graph(direction, [weights, torch.zeros(1, dtype=torch.int64, device=weights.device)])
    # The first call gives the step's loss, even if its gradient is not used.
    calls = graph.find_nodes(op="call_function", target=GRADIENT_AT)
    output: Any = graph.output_node()
    output.args = ([*output.args[0], min(calls)],)
    eliminate_dead_code(graph)
    return graph


def _new_input(graph: fx.Graph, **meta: Any) -> fx.Node:
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholders[-1]):
        node = graph.placeholder(f"lifted_{len(placeholders)}")
    node.meta.update(meta)
    return node


def _lift_tensors(graph: fx.Graph) -> list[Tensor]:
    row = graph.find_nodes(op="placeholder")[1]
    lifted: list[tuple[Any, Tensor]] = []
    user: Any
    for user in row.users:
        if user.target is not aten.index.Tensor or user.args[0].target is not constant:
            raise Unsupported("it uses the client's position in the stack")
        lifted.append((user, user.args[0].args[0][:, None]))
    for node in graph.nodes:
        if node.target is constant and any(row not in each.all_input_nodes for each in node.users):
            lifted.append((node, node.args[0][None]))
    for node, _ in lifted:
        node.replace_all_uses_with(_new_input(graph, **node.meta))
    eliminate_dead_code(graph)
    graph.erase_node(row)
    return [tensor for _, tensor in lifted]


def _without_mutation(graph: fx.Graph, arguments: list[Tensor]) -> fx.Graph:
    pure = record_graph(torch.func.functionalize(lambda *values: run_graph(graph, values)), arguments)
    if any(mutates(node.target) for node in pure.nodes):
        raise Unsupported("it writes to its weights or its state")
    return pure


def _lift_numbers(graph: fx.Graph, like: Tensor) -> list[Tensor]:
    numbers: list[Tensor] = []

    def lifted(value: Any, dtype: torch.dtype = like.dtype) -> Any:
        if type(value) not in (int, float):
            return value
        numbers.append(like.new_tensor([value], dtype=dtype))
        return _new_input(graph, shape=(), dtype=dtype)

    node: Any
    for node in list(graph.nodes):
        kind = getattr(node.target, "overloadpacket", None)
        if kind in FILLS and node.meta["dtype"].is_floating_point:
            number, node.args = lifted(node.args[-1], node.meta["dtype"]), (*node.args[:-1], 1.0)
            with graph.inserting_after(node):
                filled = graph.call_function(aten.mul.Tensor)
            node.replace_all_uses_with(filled, propagate_meta=True)
            filled.args = node, number
        is_real = kind in TAKE_NUMBERS and getattr(node.args[0], "meta", {}).get("dtype") == like.dtype
        if is_real and not node.kwargs.get("rounding_mode"):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), lifted)
    return numbers
