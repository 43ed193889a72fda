"""How the operations that matter most run on a stack. Every other one goes through `vmap`.

A rule takes the operation's arguments with a leading client axis on each tensor, and returns its
results likewise. Images keep the layout [batch, height, width, client, channel] in memory, so that
convolution, pooling and BatchNorm see one channels-last image with every client's channels, uncopied.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Product
from widefed.compiler.fusions import gated_product, rectified_dense
from widefed.compiler.products import matrix_product
from widefed.compiler.rewrites import (
    MEAN,
    NO_REDUCTION,
    as_images,
    cross_entropy_and_gradient,
    laid_out,
    product,
)

aten = torch.ops.aten

# A rule returns NotImplemented to leave a case to `vmap`.
RULES: dict[Any, Callable[..., Any]] = {
    product: Product,
    cross_entropy_and_gradient: cross_entropy_and_gradient,
    aten.mm.default: matrix_product,
    aten.t.default: lambda stack: stack.mT if stack.ndim == 3 else stack,
    aten.relu.default: torch.relu,
}


def rule(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def empty_stack(like: Tensor, clients: int) -> Tensor:
    """Room for a parameter of every client. Convolutions' filters are channels-last."""
    if like.ndim != 4:
        return like.new_empty((clients, *like.shape))
    outputs, inputs, height, width = like.shape
    return like.new_empty((clients, outputs, height, width, inputs)).permute(0, 1, 4, 2, 3)


def rows_at(table: Tensor, positions: Tensor) -> Tensor:
    """table[positions], through `index_select`, which is faster than indexing."""
    return torch.unflatten(table.index_select(0, positions.flatten()), 0, positions.shape)


def _merge_channels(stack: Tensor) -> Tensor:
    """[client, batch, channel, …] → [batch, client × channel, …], channels-last if these are images."""
    if stack.ndim != 5:
        return stack.transpose(0, 1).flatten(1, 2)
    return stack.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _split_channels(merged: Tensor, clients: int) -> Tensor:
    return torch.unflatten(merged, 1, (clients, -1)).transpose(0, 1)


def _merge_filters(stack: Tensor) -> Tensor:
    return stack.permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)


def _aligned(stack: Tensor, ndim: int) -> Tensor:
    """Add axes behind the clients', so that broadcasting works as it does for one client."""
    return stack[(slice(None), *[None] * (ndim - stack.ndim))]


def _flat(stack: Tensor | None) -> Tensor | None:
    return None if stack is None else stack.contiguous().flatten(0, 1)


def _by_client(merged: Tensor | None, clients: int) -> Tensor | None:
    return None if merged is None else merged.unflatten(0, (clients, len(merged) // clients))


@rule(aten.view.default, aten._unsafe_view.default)
def _view(stack: Tensor, shape: Sequence[int]) -> Tensor:
    return stack.reshape(len(stack), *shape)


@rule(laid_out)
def _laid_out(stack: Tensor, strides: Sequence[int]) -> Tensor:
    return laid_out(stack, (stack[0].numel(), *strides))


@rule(aten.as_strided.default)
def _strided(
    stack: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    return stack.as_strided((len(stack), *shape), (stack.stride(0), *strides), offset)


@rule(aten.as_strided_scatter.default)
def _strided_scatter(stack: Tensor, values: Tensor, *geometry: Any) -> Tensor:
    # `stack` is the private copy that `laid_out` made. A shared one arrives expanded, and is copied again.
    own = stack if stack.stride(0) else _laid_out(stack, stack.stride()[1:])
    _strided(own, *geometry).copy_(values)
    return own


@rule(aten.slice_scatter.default)
def _slice_scatter(stack: Tensor, values: Tensor, axis: int = 0, *bounds: Any) -> Any:
    return aten.slice_scatter.default(stack.contiguous(), values, axis % (stack.ndim - 1) + 1, *bounds)


@rule(aten.copy.default)
def _copy(stack: Tensor, values: Tensor, *_non_blocking: bool) -> Tensor:
    return stack.new_empty(stack.shape).copy_(_aligned(values, stack.ndim))


@rule(aten.copy_.default)
def _copy_into(stack: Tensor, values: Tensor, *_non_blocking: bool) -> Tensor:
    return stack.copy_(_aligned(values, stack.ndim))


@rule(aten.embedding.default)
def _embedding(tables: Tensor, indices: Tensor, *_for_backward: Any, **_options: Any) -> Tensor:
    """`vmap` joins the tables too, but lets an index out of range read another client's row."""
    clients, rows, _ = tables.shape
    starts = _aligned(torch.arange(0, clients * rows, rows, device=indices.device), indices.ndim)
    inside = (indices >= 0) & (indices < rows)
    return torch.embedding(tables.flatten(0, 1), torch.where(inside, indices + starts, -1))


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(stack: Tensor, axis: int, indices: Tensor, value: Any) -> Tensor:
    """Under `vmap`, an index that is negative or out of range writes into another client's tensor."""
    values = value if isinstance(value, Tensor) else [value] * len(stack)
    return torch.stack(
        [own.index_fill(axis, *fill) for own, *fill in zip(stack, indices, values, strict=True)]
    )


@rule(aten.addmm.default)
def _dense(bias: Tensor, inputs: Tensor, weights: Tensor, **scales: Any) -> Tensor:
    if scales:
        return torch.baddbmm(_aligned(bias, 3), inputs, weights, **scales)
    return matrix_product(inputs, weights, _aligned(bias, 3))


@rule(rectified_dense)
def _rectified_dense(bias: Tensor, inputs: Tensor, weights: Tensor) -> Any:
    return _dense(bias, inputs, weights).relu_()


@rule(gated_product)
def _gated_product(gradient: Tensor, weights: Tensor, outputs: Tensor) -> Any:
    return _relu_backward(matrix_product(gradient, weights), outputs, 0)


@rule(aten.threshold_backward.default)
def _relu_backward(gradient: Tensor, outputs: Tensor, threshold: float) -> Any:
    # A copy and a vectorised kernel are faster than one kernel over two layouts.
    if gradient.ndim == 5 and gradient.stride() != outputs.stride() and gradient.shape == outputs.shape:
        gradient = torch.empty_like(outputs).copy_(gradient)
    return aten.threshold_backward.default(gradient, outputs, threshold)


@rule(as_images)
def _as_images(stack: Tensor) -> Tensor:
    return _split_channels(_merge_channels(stack), len(stack)) if stack.ndim == 5 else stack


@rule(aten.convolution.default)
def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if images.ndim != 5:
        return NotImplemented
    clients = len(images)
    merged = aten.convolution.default(
        _merge_channels(images), _merge_filters(filters), _flat(bias), *options[:-1], options[-1] * clients
    )
    return _split_channels(merged, clients)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, bias_shape: Sequence[int] | None, *options: Any
) -> Any:
    if images.ndim != 5:
        return NotImplemented
    clients = len(images)
    *geometry, groups, wanted = options
    of_images, of_filters, of_bias = aten.convolution_backward.default(
        _merge_channels(gradient),
        _merge_channels(images),
        _merge_filters(filters),
        bias_shape and [bias_shape[0] * clients],
        *geometry,
        groups * clients,
        wanted,
    )
    return (
        _split_channels(of_images, clients) if wanted[0] else None,
        _by_client(of_filters, clients) if wanted[1] else None,
        _by_client(of_bias, clients) if wanted[2] else None,
    )


def _channelwise(op: Any) -> Callable[..., Any]:
    """The rule for an operation that treats each channel of an image alone."""

    def apply(*args: Any) -> Any:
        if args[0].ndim != 5:
            return NotImplemented
        clients = len(args[0])
        result = op(*(_merge_channels(arg) if isinstance(arg, Tensor) else arg for arg in args))
        if isinstance(result, Tensor):
            return _split_channels(result, clients)
        return tuple(_split_channels(merged, clients) for merged in result)

    return apply


RULES |= {
    op: _channelwise(op)
    for op in (
        aten.max_pool2d_with_indices.default,
        aten.max_pool2d_with_indices_backward.default,
        aten.avg_pool2d.default,
        aten.avg_pool2d_backward.default,
    )
}


@rule(aten.native_batch_norm.default)
def _batch_norm(inputs: Tensor, *args: Any) -> Any:
    clients = len(inputs)
    *per_channel, training, momentum, eps = args
    # In training the running statistics are written in place, through these flat views.
    flat = map(_flat, per_channel)
    output, *saved = aten.native_batch_norm.default(_merge_channels(inputs), *flat, training, momentum, eps)
    return _split_channels(output, clients), *(_by_client(statistic, clients) for statistic in saved)


@rule(aten.native_batch_norm_backward.default)
def _batch_norm_backward(gradient: Tensor, inputs: Tensor, *args: Any) -> Any:
    clients = len(inputs)
    *per_channel, training, eps, wanted = args
    flat = map(_flat, per_channel)
    of_inputs, *of_affine = aten.native_batch_norm_backward.default(
        _merge_channels(gradient), _merge_channels(inputs), *flat, training, eps, wanted
    )
    return (
        _split_channels(of_inputs, clients) if wanted[0] else None,
        *(_by_client(merged, clients) for merged in of_affine),
    )


@rule(aten.nll_loss_forward.default)
def _nll_loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if scores.ndim != 3 or weight is not None or reduction != MEAN:
        return NotImplemented
    each, _ = aten.nll_loss_forward.default(_flat(scores), _flat(labels), None, NO_REDUCTION, ignored)
    counted = (labels != ignored).sum(1, dtype=scores.dtype)
    return each.view_as(labels).sum(1) / counted, counted


@rule(aten.nll_loss_backward.default)
def _nll_loss_backward(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    counted: Tensor,
) -> Any:
    if scores.ndim != 3 or weight is not None or reduction != MEAN:
        return NotImplemented
    each = _flat((gradient / counted)[:, None].expand_as(labels))
    merged = aten.nll_loss_backward.default(
        each, _flat(scores), _flat(labels), None, NO_REDUCTION, ignored, counted[0]
    )
    return merged.view(scores.shape)
