"""Replacing each run of operations between a graph's products and convolutions with generated kernels."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from widefed.compiler import ops
from widefed.compiler.batching import StackedGraph, stacked_nodes
from widefed.compiler.geometry import MANY_CHANNELS
from widefed.compiler.gpu.executable import can_render
from widefed.compiler.gpu.fused import LANES, Fused
from widefed.compiler.graphs import Unsupported, Values, evaluate, run_graph
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value
from widefed.compiler.lowering import attention, convolution, products, recurrent
from widefed.compiler.lowering.graph import DTYPES, lower_graph
from widefed.compiler.lowering.table import LOWERINGS
from widefed.compiler.rewrites import STRIDED_OPS, may_alias
from widefed.compiler.rules import Rules
from widefed.compiler.torch_internals import aten

# The operations that these modules lower are left to cuBLAS, cuDNN and the kernels for small shapes.
LIBRARY_MODULES = {module.__name__ for module in (attention, convolution, products, recurrent)}
LEFT_TO_PYTORCH = {
    *(ops.restride, ops.to_conv_layout, *STRIDED_OPS),  # They are about a stack's layout.
    # PyTorch asserts on the device that their arguments are probabilities.
    *(aten.bernoulli.default, aten.bernoulli.Tensor),
    *(aten.binary_cross_entropy.default, aten.binary_cross_entropy_backward.default),
}
CONVOLUTIONS = ops.to_conv_layout, aten.convolution.default, aten.convolution_backward.default
BATCH_NORMS = aten.native_batch_norm.default, aten.native_batch_norm_backward.default
LONGEST_NAME = 3  # The operations of a run that an error names.


def fuse_runs(graph: fx.Graph, arguments: Sequence[Tensor], checked: bool) -> Rules:
    """Rewrite the graph, and return the rules for its new operations. `arguments` has one client's inputs."""
    stacked, lowerable = stacked_nodes(graph), _lowerable(graph, arguments)
    runs: list[dict[fx.Node, None]] = [{}]
    for node in graph.nodes:
        reads_run = not runs[-1].keys().isdisjoint(node.all_input_nodes)
        if not reads_run and (node not in stacked or _is_view(node)):
            continue  # The run takes place where it ends, so what does not need it may come first.
        if node in lowerable or (reads_run and node.target is operator.getitem):
            runs[-1][node] = None
        elif runs[-1]:
            runs.append({})
    fused = [_replace(graph, list(run), stacked, checked) for run in runs if run]
    return {each: each for each in fused}


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or may_alias(node.target)


def _lowerable(graph: fx.Graph, arguments: Sequence[Tensor]) -> set[fx.Node]:
    """The operations that can join a run. This also notes the shapes of the nodes that rewrites added."""
    found = set()

    def call(node: fx.Node, values: Values) -> Any:
        result = _on_one_client(node, values)
        if isinstance(result, Tensor):
            node.meta.update(shape=tuple(result.shape), dtype=result.dtype)
        if _can_lower(node, values, result, arguments[0].device):
            found.add(node)
        return result

    with torch.no_grad():
        run_graph(graph, [each.detach() for each in arguments], call)
    return found


def _on_one_client(node: fx.Node, values: Values) -> Any:
    """Rewrites change layouts, which `view` would refuse."""
    if node.target in (aten.view.default, aten._unsafe_view.default):
        source: Any = node.args[0]
        return values[source].reshape(node.args[1])
    return evaluate(node, values)


def _can_lower(node: fx.Node, values: Values, result: Any, device: torch.device) -> bool:
    """A rule may decline its arguments, so the operation is lowered alone to see."""
    if node.target is aten.native_batch_norm.default:
        if node.args[5] and not all(map(_is_private, node.args[3:5])):
            return False
    elif (
        node.target not in LOWERINGS
        or node.target in LEFT_TO_PYTORCH
        or LOWERINGS[node.target].__module__ in LIBRARY_MODULES
    ):
        return False
    given = [values[source] for source in node.all_input_nodes]
    read = _read_results(node, result)
    if not all(isinstance(each, Tensor) and each.dtype in DTYPES for each in (*given, *read.values())):
        return False
    if not all(each.numel() and each.device == device for each in (*given, *read.values())):
        return False
    program = Program(LANES)
    program.key = program.argument(torch.empty(1, dtype=torch.int64, device="meta"))
    inputs = [program.argument(each[None]) for each in given]
    try:
        (lowered,) = lower_graph(program, _subgraph([node], node.all_input_nodes, [node]), inputs)
    except Unsupported:
        return False
    ours = _read_results(node, lowered)
    return all(map(can_render, program.stages)) and all(
        isinstance(ours[at], Value) and ours[at].shape == each.shape for at, each in read.items()
    )


def _is_private(statistic: Any) -> bool:
    """A run writes running statistics at a time of its own, so only BatchNorm may read them."""
    return statistic is None or (
        statistic.op == "placeholder" and all(user.target in BATCH_NORMS for user in statistic.users)
    )


def _read_results(node: fx.Node, result: Any) -> dict[Any, Any]:
    if isinstance(result, Tensor | Value):
        return {None: result}
    return {user.args[1]: result[user.args[1]] for user in node.users}


def _subgraph(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return graph


def _replace(graph: fx.Graph, run: list[fx.Node], stacked: set[fx.Node], checked: bool) -> Fused:
    members = set(run)
    inputs = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in members))
    if stacked.isdisjoint(inputs):  # It only draws, and still needs to know the number of clients.
        inputs.append(next(iter(graph.nodes)))
    results = [node for node in run if not members.issuperset(node.users)]
    subgraph = _subgraph(run, inputs, results)
    fused = Fused(
        _name_of(run),
        lambda program, values: lower_graph(program, subgraph, values),
        StackedGraph(subgraph, {}).run if checked else None,
        [at for at, node in enumerate(results) if _goes_to_cudnn(node)],
    )
    with graph.inserting_before(run[-1].next):
        call = graph.call_function(fused, tuple(inputs))
        stacked.add(call)
        for at, node in enumerate(results):
            stacked.add(result := graph.call_function(operator.getitem, (call, at)))
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in members)
    for node in reversed(run):
        graph.erase_node(node)
    return fused


def _name_of(run: Sequence[fx.Node]) -> str:
    names = [
        node.target.__name__.split(".")[0] for node in run if callable(node.target) and not _is_view(node)
    ]
    return "+".join(names[:LONGEST_NAME] + ["…"] * (len(names) > LONGEST_NAME))


def _goes_to_cudnn(node: fx.Node) -> bool:
    """Whether these are images for a grouped convolution, which has the clients' channels side by side."""
    shape = node.meta["shape"]
    return (
        len(shape) == 4
        and shape[1] >= MANY_CHANNELS
        and any(user.target in CONVOLUTIONS for user in node.users)
    )
