"""Exact simplifications of one client's graph. They match patterns of operations, not kinds of module."""

import operator
from typing import Any

from torch import fx

from widefed.compiler.graphs import Unsupported, constant
from widefed.compiler.ops import MEAN, cross_entropy_and_gradient, lazy_matmul, restride, to_conv_layout
from widefed.compiler.torch_internals import aten, mutates

# Autograd uses these where a model writes into a view.
STRIDED_OPS = (aten.as_strided.default, aten.as_strided_scatter.default)


def simplify(graph: fx.Graph) -> None:
    """Rewrite a training step's graph."""
    simplify_forward(graph)
    for gradient in _calls(graph, aten._log_softmax_backward_data.default):
        _fuse_cross_entropy(graph, gradient)
    for backward in _calls(graph, aten.convolution_backward.default):
        _bias_gradient_before_unpooling(graph, backward)
    _keep_dense_gradients_factored(graph)
    eliminate_dead_code(graph)


def simplify_forward(graph: fx.Graph) -> None:
    """Apply the rewrites that also hold for a graph with no backward pass."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    eliminate_dead_code(graph)
    for node in list(graph.nodes):
        if node.target in STRIDED_OPS:
            _pin_layout(graph, node)
    for pool in _calls(graph, aten.max_pool2d_with_indices.default):
        _pool_before_relu(graph, pool)
    eliminate_dead_code(graph)


def lay_out_images_once(graph: fx.Graph) -> None:
    """For a stack, whose convolutions each want their images in a layout of their own."""
    for convolution in _calls(graph, aten.convolution.default):
        _lay_out_images_once(graph, convolution)


def has_side_effects(node: fx.Node) -> bool:
    """BatchNorm counts too, because it writes its running statistics without declaring so."""
    return mutates(node.target) or node.target is aten.native_batch_norm.default


def eliminate_dead_code(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if node.op == "call_function" and not node.users and not has_side_effects(node):
            graph.erase_node(node)


def _calls(graph: fx.Graph, op: Any) -> list[Any]:
    return [node for node in graph.nodes if node.target is op]


def _results_of(node: fx.Node) -> dict[Any, Any]:
    """The `getitem` nodes that unpack an operation's results, by position."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def _fuse_cross_entropy(graph: fx.Graph, gradient: Any) -> None:
    """Compute the loss and its gradient together, if the loss is the plain cross-entropy of the targets."""
    backward, log_probs = gradient.args[:2]
    forwards = [user for user in log_probs.users if user.target is aten.nll_loss_forward.default]
    if (
        backward.target is not aten.nll_loss_backward.default
        or len(forwards) != 1
        or len(log_probs.users) != 3
    ):
        return
    (forward,) = forwards
    _, labels, weight, reduction, ignored = forward.args
    results, seed = _results_of(forward), backward.args[0]
    plain = weight is None and reduction == MEAN and log_probs.args[1:] in ((1, False), (-1, False))
    is_whole_loss = seed.target is aten.ones_like.default and seed.args[0] is results.get(0)
    targets = list(graph.find_nodes(op="placeholder"))[-1]
    if not (plain and is_whole_loss) or labels is not targets:
        return
    with graph.inserting_before(forward):
        both = graph.call_function(cross_entropy_and_gradient, (log_probs.args[0], labels, ignored))
        for position, replaced in enumerate((results[0], gradient)):
            replaced.replace_all_uses_with(graph.call_function(operator.getitem, (both, position)))


def _bias_gradient_before_unpooling(graph: fx.Graph, backward: Any) -> None:
    """Unpooling only scatters a gradient, so its sum for each channel can be taken while it is small."""
    unpool, wanted, results = backward.args[0], backward.args[-1], _results_of(backward)
    if unpool.target is not aten.max_pool2d_with_indices_backward.default or 2 not in results:
        return
    if len(backward.args[4]) != 2 or not any(wanted[:2]):  # A stride for each axis of the image.
        return
    backward.update_arg(len(backward.args) - 1, [*wanted[:2], False])
    with graph.inserting_before(backward):
        bias_gradient = graph.call_function(aten.sum.dim_IntList, (unpool.args[0], [0, 2, 3]))
    results[2].replace_all_uses_with(bias_gradient)


def _lay_out_images_once(graph: fx.Graph, convolution: Any) -> None:
    """Convert a convolution's input to its layout once, for both the forward and the backward pass."""
    images = convolution.args[0]
    is_frozen = convolution.args[1].target is constant  # It then takes the stack as one batch.
    if is_frozen or images.target is to_conv_layout or any(mutates(user.target) for user in images.users):
        return
    with graph.inserting_before(convolution):
        converted = graph.call_function(to_conv_layout, (images,))
    convolutions = (aten.convolution.default, aten.convolution_backward.default)
    for user in list(images.users):
        if user.target in convolutions and user > converted:
            user.replace_input_with(images, converted)


def _pin_layout(graph: fx.Graph, node: Any) -> None:
    """Restore the traced layout before an operation that uses strides, since a stack may have any layout."""
    strides = node.args[0].meta["strides"]
    if strides is None or 0 in strides:
        raise Unsupported("the model addresses part of a tensor by strides")
    with graph.inserting_before(node):
        node.update_arg(0, graph.call_function(restride, (node.args[0], strides)))


def _pool_before_relu(graph: fx.Graph, pool: Any) -> None:
    """max(relu(x)) = relu(max(x)), and the second form applies ReLU to fewer values, in both passes."""
    relu = pool.args[0]
    users = {user.target: user for user in relu.users}
    unpool = users.get(aten.max_pool2d_with_indices_backward.default)
    mask = users.get(aten.threshold_backward.default)
    results = _results_of(pool)
    forward_only = list(relu.users) == [pool] and list(results) == [0]
    with_backward = (
        len(relu.users) == 3
        and len(results) == 2
        and unpool
        and mask
        and list(unpool.users) == [mask]
        and mask.args == (unpool, relu, 0)
    )
    if relu.target is not aten.relu.default or not (forward_only or with_backward):
        return
    pooled = results[0]
    with graph.inserting_after(pooled):
        activated = graph.call_function(aten.relu.default, (pooled,))
    pooled.replace_all_uses_with(activated, delete_user_cb=lambda user: user is not activated)
    if unpool and mask:
        with graph.inserting_before(unpool):
            unpool.update_arg(0, graph.call_function(mask.target, (unpool.args[0], activated, 0)))
        mask.replace_all_uses_with(unpool)
        graph.erase_node(mask)
    relu.replace_all_uses_with(relu.args[0])


def _keep_dense_gradients_factored(graph: fx.Graph) -> None:
    """Hand a gradient that is a matrix product to the optimiser as its two factors."""
    output: Any = graph.output_node()
    loss, *gradients = output.args[0]
    state = set(list(graph.find_nodes(op="placeholder"))[:-2])

    def unaliased(node: Any) -> Any:
        """Copy a view of a parameter or buffer, which may change before the optimiser reads it."""
        source = node
        while source.target is operator.getitem or may_alias(source.target):
            source = source.args[0]
        return graph.call_function(aten.clone.default, (node,)) if source in state else node

    def factored(gradient: Any) -> Any:
        source, transposed = gradient, False
        while source.target is aten.t.default and len(source.users) == 1:
            source, transposed = source.args[0], not transposed
        if source.target is not aten.mm.default or len(source.users) != 1:
            return unaliased(gradient)
        with graph.inserting_before(source):
            factors = [unaliased(factor) for factor in source.args]
        if transposed:
            factors = [graph.call_function(aten.t.default, (factor,)) for factor in reversed(factors)]
        return graph.call_function(lazy_matmul, tuple(factors))

    with graph.inserting_before(output):
        output.args = ([loss, *(gradient and factored(gradient) for gradient in gradients)],)


def may_alias(op: Any) -> bool:
    return op is aten._unsafe_view.default or getattr(op, "is_view", False)
