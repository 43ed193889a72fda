"""Lowering a graph node by node. A result is stored if several nodes read it, and otherwise fused."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from widefed.compiler.graphs import Unsupported, constant
from widefed.compiler.ir.expressions import dense_strides, nodes_of
from widefed.compiler.ir.program import Call, Program
from widefed.compiler.ir.values import Value, constant_tensor, full
from widefed.compiler.lowering import (  # noqa: F401 (importing them fills the table)
    attention,
    convolution,
    division,
    draws,
    elementwise,
    factories,
    indexing,
    losses,
    norms,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    views,
)
from widefed.compiler.lowering.table import LOWERINGS
from widefed.compiler.torch_internals import aten, is_random, leaves_in, mutates

DTYPES = (
    torch.float32,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
LARGEST_EXPRESSION = 64
# These use only the shape and the type of their first argument.
READS_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


def lower_graph(program: Program, graph: fx.Graph, inputs: Sequence[Value]) -> list[Any]:
    """The graph's results. What it writes to its inputs is left in `program.updates`."""
    arguments = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    values: dict[fx.Node, Any] = dict(arguments)

    def current(node: fx.Node) -> Any:
        return program.current(values[node]) if isinstance(values[node], Value) else values[node]

    def assign(node: fx.Node, value: Value) -> None:
        """Only this node's readers see the new value. A clone has the same `Value`, and keeps the old one."""
        if node in arguments:
            program.update(arguments[node], value)
        elif node.target is not aten.repeat.default:  # InstanceNorm's statistics, for each of its rows.
            raise Unsupported("widefed's kernels do not cover running statistics that are computed")
        values[node] = value.to(values[node].dtype).expand(values[node].shape)

    for node in graph.nodes:
        if node.op != "call_function":
            continue
        for source in node.all_input_nodes:
            if _should_store(current(source), source, node):
                program.stored(current(source))
        args, kwargs = fx.map_arg((node.args, node.kwargs), current)
        if node.target is aten.copy_.default and node.args[0] in arguments:
            assign(node.args[0], args[1])
            values[node] = values[node.args[0]]
        elif node.target is aten.native_batch_norm.default:
            # It writes its running statistics without declaring so.
            *values[node], updated = norms.batch_norm(program, *args)
            for running, value in zip(node.args[3:5], updated, strict=False):
                if running is not None:
                    assign(running, value)
        else:
            values[node] = _as_traced(_lower(program, node, args, kwargs), node)
    results: Any = fx.map_arg(graph.output_node().args[0], current)
    return list(results)


def _should_store(value: Any, source: fx.Node, reader: fx.Node) -> bool:
    if not isinstance(value, Value) or not value.expr.args or not _reads(reader, source):
        return False
    if reader.target is aten.convolution.default:  # It chooses the layout, with room for the padding.
        return False
    is_shared = sum(_reads(user, source) for user in source.users) > 1
    return is_shared or len(nodes_of([value.expr])) > LARGEST_EXPRESSION


def _reads(reader: fx.Node, source: fx.Node) -> bool:
    return (
        getattr(reader.target, "overloadpacket", None) not in READS_NO_VALUES or reader.args[0] is not source
    )


def _lower(program: Program, node: fx.Node, args: Any, kwargs: Any) -> Any:
    op = node.target
    if op is operator.getitem:
        return args[0][args[1]]
    if op is constant:
        return constant_tensor(args[0])
    has_empty = any(isinstance(each, Value) and not each.size for each in leaves_in(args))
    if op in LOWERINGS and (not has_empty or op in views.ACCEPT_EMPTY):
        result = LOWERINGS[op](program, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if mutates(op):
        raise Unsupported(f"widefed's kernels do not cover {op}")
    if is_random(op):
        op, args = draws.drawn_by_pytorch(op), (program.key, draws.next_key(program), *args)
    return _call_pytorch(program, node, op, args, kwargs)


def _as_traced(result: Any, node: fx.Node) -> Any:
    if not isinstance(result, Value) or "shape" not in node.meta:
        return result
    if node.meta["dtype"] not in DTYPES:
        raise Unsupported(f"widefed's kernels do not cover {node.meta['dtype']}")
    assert result.shape == node.meta["shape"], f"{node.target} was lowered to the shape {result.shape}"
    return result.to(node.meta["dtype"])


def _call_pytorch(program: Program, node: fx.Node, op: Any, args: Any, kwargs: Any) -> Any:
    traced = {None: node} if "shape" in node.meta else {user.args[1]: user for user in node.users}
    results = {at: full(each.meta["shape"], 0, each.meta["dtype"]) for at, each in traced.items()}
    outputs = {at: program.empty(like.shape, like.dtype) for at, like in results.items() if like.size}
    inputs = [_contiguous(program, each) for each in leaves_in((args, kwargs)) if isinstance(each, Value)]

    def call(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        real: Any = fx.node.map_aggregate(
            (args, kwargs), lambda x: next(given) if isinstance(x, Value) else x
        )
        result = op(*real[0], **real[1])
        return [result if at is None else result[at] for at in outputs]

    if outputs:
        program.stages.append(Call(call, inputs, list(outputs.values())))
    results |= outputs
    return results.get(None, results)


def _contiguous(program: Program, value: Value) -> Value:
    """A whole temporary or constant, from which a tensor can be made once."""
    buffer = value.expr.buffer
    is_whole = buffer and value.is_stored and buffer.size == value.size and not value.expr.offset
    is_usable = is_whole and buffer not in program.arguments and value.strides == dense_strides(value.shape)
    return value if is_usable else program.copied(value)
