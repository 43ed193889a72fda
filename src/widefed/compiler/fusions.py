"""Joining ReLU to the dense layer beside it, so that a kernel can do both in one pass."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from widefed.compiler.rewrites import drop_unused, writes

aten = torch.ops.aten


def rectified_dense(bias: Tensor, inputs: Tensor, weights: Tensor) -> Tensor:
    """The graph operation for relu(inputs @ weights + bias)."""
    return torch.addmm(bias, inputs, weights).relu()


def gated_product(gradient: Tensor, weights: Tensor, outputs: Tensor) -> Tensor:
    """The graph operation for gradient @ weights, set to 0 where a ReLU's `outputs` are."""
    result: Tensor = aten.threshold_backward.default(gradient @ weights, outputs, 0)
    return result


def fuse_rectifiers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.relu.default and _feeds_only(node, aten.addmm.default):
            fused: Any = rectified_dense
            arguments = node.args[0].args
        elif (
            node.target is aten.threshold_backward.default
            and _feeds_only(node, aten.mm.default)
            and not node.args[2]
        ):
            fused, arguments = gated_product, (*node.args[0].args, node.args[1])
        else:
            continue
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(fused, arguments))
    drop_unused(graph)


def _feeds_only(node: Any, op: Any) -> bool:
    """Whether the first argument of `node` is `op` on a client's own weights, and has no other reader."""
    layer = node.args[0]
    if layer.target is not op or len(layer.users) != 1 or layer.kwargs:
        return False
    weights = layer.args[-1]
    while weights.target is aten.t.default:
        weights = weights.args[0]
    # The fused operation runs in the place of `node`, so its operands must not have changed by then.
    between = itertools.takewhile(lambda each: each is not node, _following(layer))
    return weights.op == "placeholder" and not any(writes(each) for each in between)


def _following(node: fx.Node) -> Iterator[fx.Node]:
    while True:
        node = node.next
        yield node
