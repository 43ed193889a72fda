"""Exact simplifications of one client's graph, found from its operations alone."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from widefed.algorithms.optimizers import Product
from widefed.engine.internals import mutates
from widefed.engine.stacked.graphs import Unsupported

aten = torch.ops.aten

# Autograd uses these where a model writes into a view.
STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    _drop_unused(graph)
    for node in list(graph.nodes):
        if node.target in STRIDED:
            _pin_layout(graph, node)
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        _pool_before_relu(graph, pool)
    _keep_dense_gradients_factored(graph)
    _drop_unused(graph)


def product(left: Tensor, right: Tensor) -> Product:
    """The graph operation for a matrix product that is left to the optimiser."""
    return Product(left, right)


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The graph operation for a copy with these strides."""
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _pin_layout(graph: fx.Graph, node: Any) -> None:
    """A stack is laid out freely, so what is addressed by strides must first get the traced layout back."""
    strides = node.args[0].meta["strides"]
    if strides is None or 0 in strides:
        raise Unsupported("the model addresses part of a tensor by strides")
    with graph.inserting_before(node):
        node.update_arg(0, graph.call_function(laid_out, (node.args[0], strides)))


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        # BatchNorm writes its running statistics without declaring so.
        writes = mutates(node.target) or node.target is aten.native_batch_norm.default
        if node.op == "call_function" and not node.users and not writes:
            graph.erase_node(node)


def _pool_before_relu(graph: fx.Graph, pool: Any) -> None:
    """max(relu(x)) = relu(max(x)), and the second form has fewer values to rectify, forward and backward."""
    relu = pool.args[0]
    users = {user.target: user for user in relu.users}
    unpool = users.get(aten.max_pool2d_with_indices_backward.default)
    mask = users.get(aten.threshold_backward.default)
    picks = {user.args[1]: user for user in pool.users if user.target is operator.getitem}
    if relu.target is not aten.relu.default or len(relu.users) != 3 or unpool is None or mask is None:
        return
    if list(unpool.users) != [mask] or mask.args != (unpool, relu, 0) or len(picks) != 2:
        return
    pooled = picks[0]
    with graph.inserting_after(pooled):
        rectified = graph.call_function(aten.relu.default, (pooled,))
    pooled.replace_all_uses_with(rectified, delete_user_cb=lambda user: user is not rectified)
    with graph.inserting_before(unpool):
        unpool.update_arg(0, graph.call_function(mask.target, (unpool.args[0], rectified, 0)))
    mask.replace_all_uses_with(unpool)
    graph.erase_node(mask)
    relu.replace_all_uses_with(relu.args[0])


def _keep_dense_gradients_factored(graph: fx.Graph) -> None:
    """Hand a gradient that is a matrix product to the optimiser as its two factors."""
    output: Any = graph.output_node()
    loss, *gradients = output.args[0]
    state = set(list(graph.find_nodes(op="placeholder"))[:-2])

    def settled(node: Any) -> Any:
        """Copy a view of a parameter or buffer, which may change before the optimiser reads it."""
        source = node
        while source.target is operator.getitem or _may_alias(source.target):
            source = source.args[0]
        return graph.call_function(aten.clone.default, (node,)) if source in state else node

    def factored(gradient: Any) -> Any:
        source, transposed = gradient, False
        while source.target is aten.t.default and len(source.users) == 1:
            source, transposed = source.args[0], not transposed
        if source.target is not aten.mm.default or len(source.users) != 1:
            return settled(gradient)
        with graph.inserting_before(source):
            factors = [settled(factor) for factor in source.args]
        if transposed:
            factors = [graph.call_function(aten.t.default, (factor,)) for factor in reversed(factors)]
        return graph.call_function(product, tuple(factors))

    with graph.inserting_before(output):
        output.args = ([loss, *(gradient and factored(gradient) for gradient in gradients)],)


def _may_alias(op: Any) -> bool:
    return op is aten._unsafe_view.default or getattr(op, "is_view", False)
