"""Exact simplifications of one client's graph, found from its operations alone."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from widefed.algorithms.optimizers import Product
from widefed.compiler.graphs import Unsupported
from widefed.compiler.torch_internals import mutates

aten = torch.ops.aten

NO_REDUCTION, MEAN = 0, 1
IGNORE_INDEX = -100  # PyTorch's default.
# Autograd uses these where a model writes into a view.
STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)


def simplify(graph: fx.Graph) -> None:
    """Rewrite a training step's graph."""
    simplify_forward(graph)
    for gradient in _calls(graph, aten._log_softmax_backward_data.default):
        _fuse_cross_entropy(graph, gradient)
    for backward in _calls(graph, aten.convolution_backward.default):
        _bias_gradient_before_unpooling(graph, backward)
    _keep_dense_gradients_factored(graph)
    drop_unused(graph)


def simplify_forward(graph: fx.Graph) -> None:
    """The rewrites that also serve a graph with no backward pass."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    drop_unused(graph)
    for node in list(graph.nodes):
        if node.target in STRIDED:
            _pin_layout(graph, node)
    for pool in _calls(graph, aten.max_pool2d_with_indices.default):
        _pool_before_relu(graph, pool)
    for convolution in _calls(graph, aten.convolution.default):
        _lay_out_images_once(graph, convolution)
    drop_unused(graph)


def _calls(graph: fx.Graph, op: Any) -> list[Any]:
    return [node for node in graph.nodes if node.target is op]


def _picks(node: fx.Node) -> dict[Any, Any]:
    """The nodes that take an operation's several results, by position."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def product(left: Tensor, right: Tensor) -> Product:
    """The graph operation for a matrix product that is left to the optimiser."""
    return Product(left, right)


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The graph operation for a copy with these strides."""
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def as_images(tensor: Tensor) -> Tensor:
    """The graph operation that gives a stack the layout of convolutions."""
    return tensor


def cross_entropy_and_gradient(
    scores: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX
) -> tuple[Tensor, Tensor]:
    """−mean log p_label, and its gradient (p − onehot)/n, where p = softmax(scores), on any stack.

    Only the n rows whose label is not `ignored` count. `gather` refuses any other label that is out of range.
    """
    skipped = (labels == ignored)[..., None]
    index, count = labels[..., None].masked_fill(skipped, 0), (~skipped).sum(-2, keepdim=True)
    log_shares = scores.log_softmax(-1)
    loss = log_shares.gather(-1, index).masked_fill_(skipped, 0).sum((-2, -1)).div_(-count[..., 0, 0])
    errors = log_shares.exp_().scatter_(-1, index, -1, reduce="add")
    return loss, errors.div_(torch.where(skipped, torch.inf, count))


def _fuse_cross_entropy(graph: fx.Graph, gradient: Any) -> None:
    """Where the loss is the plain cross-entropy of the targets."""
    backward, log_shares = gradient.args[:2]
    forwards = [user for user in log_shares.users if user.target is aten.nll_loss_forward.default]
    if (
        backward.target is not aten.nll_loss_backward.default
        or len(forwards) != 1
        or len(log_shares.users) != 3
    ):
        return
    (forward,) = forwards
    _, labels, weight, reduction, ignored = forward.args
    results, seed = _picks(forward), backward.args[0]
    plain = weight is None and reduction == MEAN and log_shares.args[1:] in ((1, False), (-1, False))
    is_whole_loss = seed.target is aten.ones_like.default and seed.args[0] is results.get(0)
    targets = list(graph.find_nodes(op="placeholder"))[-1]
    if not (plain and is_whole_loss) or labels is not targets:
        return
    with graph.inserting_before(forward):
        both = graph.call_function(cross_entropy_and_gradient, (log_shares.args[0], labels, ignored))
        for position, replaced in enumerate((results[0], gradient)):
            replaced.replace_all_uses_with(graph.call_function(operator.getitem, (both, position)))


def _bias_gradient_before_unpooling(graph: fx.Graph, backward: Any) -> None:
    """Unpooling only scatters a gradient, so its sum for each channel can be taken while it is small."""
    unpool, wanted, results = backward.args[0], backward.args[-1], _picks(backward)
    if unpool.target is not aten.max_pool2d_with_indices_backward.default or 2 not in results:
        return
    if len(backward.args[4]) != 2 or not any(wanted[:2]):  # A stride for each axis of the image.
        return
    backward.update_arg(len(backward.args) - 1, [*wanted[:2], False])
    with graph.inserting_before(backward):
        results[2].replace_all_uses_with(
            graph.call_function(aten.sum.dim_IntList, (unpool.args[0], [0, 2, 3]))
        )


def _lay_out_images_once(graph: fx.Graph, convolution: Any) -> None:
    """The backward pass reads the same images, and must not pay for changing their layout again."""
    images = convolution.args[0]
    if images.target is as_images or any(mutates(user.target) for user in images.users):
        return
    with graph.inserting_before(convolution):
        arranged = graph.call_function(as_images, (images,))
    convolutions = (aten.convolution.default, aten.convolution_backward.default)
    for user in list(images.users):
        if user.target in convolutions and user > arranged:
            user.replace_input_with(images, arranged)


def _pin_layout(graph: fx.Graph, node: Any) -> None:
    """A stack is laid out freely, so what is addressed by strides must first get the traced layout back."""
    strides = node.args[0].meta["strides"]
    if strides is None or 0 in strides:
        raise Unsupported("the model addresses part of a tensor by strides")
    with graph.inserting_before(node):
        node.update_arg(0, graph.call_function(laid_out, (node.args[0], strides)))


def writes(node: fx.Node) -> bool:
    """BatchNorm writes its running statistics without declaring so."""
    return mutates(node.target) or node.target is aten.native_batch_norm.default


def drop_unused(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if node.op == "call_function" and not node.users and not writes(node):
            graph.erase_node(node)


def _pool_before_relu(graph: fx.Graph, pool: Any) -> None:
    """max(relu(x)) = relu(max(x)), and the second form has fewer values to rectify, forward and backward."""
    relu = pool.args[0]
    users = {user.target: user for user in relu.users}
    unpool = users.get(aten.max_pool2d_with_indices_backward.default)
    mask = users.get(aten.threshold_backward.default)
    picks = _picks(pool)
    forward_only = list(relu.users) == [pool] and list(picks) == [0]
    with_backward = (
        len(relu.users) == 3
        and len(picks) == 2
        and unpool
        and mask
        and list(unpool.users) == [mask]
        and mask.args == (unpool, relu, 0)
    )
    if relu.target is not aten.relu.default or not (forward_only or with_backward):
        return
    pooled = picks[0]
    with graph.inserting_after(pooled):
        rectified = graph.call_function(aten.relu.default, (pooled,))
    pooled.replace_all_uses_with(rectified, delete_user_cb=lambda user: user is not rectified)
    if unpool and mask:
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
