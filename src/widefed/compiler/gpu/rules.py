"""Stacking rules that call widefed's kernels. They come before the general rules, and decline what they
would not speed up. Images keep the layout [client, batch, height, width, channel] in memory.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Corrected, Gradient, Product, add_in_parts, add_scaled
from widefed.compiler.fusions import gated_product, rectified_dense
from widefed.compiler.gpu import convolution, dense, loss, pooling
from widefed.compiler.rewrites import IGNORE_INDEX, as_images, cross_entropy_and_gradient
from widefed.compiler.windows import MANY_CHANNELS, plain_convolution, tiling_window

aten = torch.ops.aten

# From here on cuBLAS has enough rows to fill its tiles.
MOST_ROWS = 32
MOST_CLASSES = 1024
LARGEST_WINDOW = 16  # The pooling kernel unrolls it.
# The kernels count a tensor's values in 32 bits, and CUDA a grid's later axes in 16.
MOST_VALUES, LONGEST_AXIS = 1 << 30, (1 << 16) - 1


def _operation(function: Callable[..., Any], *written: str) -> Callable[..., Any]:
    """As a PyTorch operation, so that a capture can see what the kernel reads and writes."""
    return torch.library.custom_op(f"widefed::{function.__name__}", function, mutates_args=written)


thin_product = _operation(dense.thin_product)
add_outer_products = _operation(dense.add_outer_products, "weights")
convolve = _operation(convolution.convolve)
filter_gradient = _operation(convolution.filter_gradient)
pool, unpool = _operation(pooling.pool), _operation(pooling.unpool)
cross_entropy = _operation(loss.cross_entropy)


def _suits(*stacks: Tensor) -> bool:
    return all(
        s.dtype == torch.float32 and 0 < s.numel() <= MOST_VALUES and max(s.shape) <= LONGEST_AXIS
        for s in stacks
    )


def _matrix_product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, gate: Tensor | None = None, rectify: bool = False
) -> Any:
    if (
        left.shape[1] > MOST_ROWS
        or not _suits(left, right)
        or not (right.is_contiguous() or right.mT.is_contiguous())
    ):
        return NotImplemented
    return thin_product(left.contiguous(), right, None if bias is None else bias.contiguous(), gate, rectify)


def _dense(bias: Tensor, inputs: Tensor, weights: Tensor, rectify: bool = False, **scales: Any) -> Any:
    by_column = bias.shape[1:] == weights.shape[2:]
    return (
        _matrix_product(inputs, weights, bias, rectify=rectify)
        if by_column and not scales
        else NotImplemented
    )


def _gated_product(gradient: Tensor, weights: Tensor, outputs: Tensor) -> Any:
    if outputs.shape != (*gradient.shape[:2], weights.shape[2]) or not _suits(gradient, outputs):
        return NotImplemented
    return _matrix_product(gradient, weights, gate=outputs.contiguous())


def _add_scaled(stack: Tensor, term: Gradient, scales: Tensor) -> None:
    if isinstance(term, Corrected):
        add_in_parts(stack, term, scales, _add_scaled)
    elif (
        isinstance(term, Product)
        and term.right.shape[1] <= MOST_ROWS
        and stack.is_contiguous()
        and _suits(stack, *term)
    ):
        add_outer_products(stack, term.left.mT.contiguous(), term.right.contiguous(), scales.contiguous())
    else:
        add_scaled(stack, term, scales)


def _cross_entropy(scores: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX) -> Any:
    if scores.shape[1] > 8 * MOST_ROWS or scores.shape[2] > MOST_CLASSES or not _suits(scores):
        return NotImplemented
    return cross_entropy(scores.contiguous(), labels.contiguous(), ignored)


def _channels_last(stack: Tensor) -> Tensor:
    return stack.movedim(2, 4).contiguous()


def _narrow(*stacks: Tensor) -> bool:
    """Whether these are images of few channels. Wider ones stay in the layout that cuDNN is given."""
    return all(stack.ndim == 5 and stack.shape[2] < MANY_CHANNELS for stack in stacks) and _suits(*stacks)


def _as_images(stack: Tensor) -> Any:
    return _channels_last(stack).movedim(4, 2) if _narrow(stack) else NotImplemented


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    sliding = plain_convolution(images, options)
    if sliding is None or not _narrow(images, filters) or filters.shape[1] >= MANY_CHANNELS:
        return NotImplemented
    size, plain = sliding.output_size(images.shape[3:], filters.shape[3:]), list(chain(*sliding))
    if len(images) * images.shape[1] * filters.shape[1] * size[0] * size[1] > MOST_VALUES:
        return NotImplemented
    bias = None if bias is None else bias.contiguous()
    return convolve(_channels_last(images), _channels_last(filters), bias, size, plain, False).movedim(4, 2)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, _bias: Any, *options: Any
) -> Any:
    sliding, wanted = plain_convolution(images, options[:-1]), options[-1]
    if sliding is None or not _narrow(gradient, images, filters):
        return NotImplemented
    gradient, plain = _channels_last(gradient), list(chain(*sliding))
    of_images = of_filters = None
    if wanted[0]:
        of_images = convolve(gradient, _channels_last(filters), None, images.shape[3:], plain, True).movedim(
            4, 2
        )
    if wanted[1]:
        of_filters = filter_gradient(_channels_last(images), gradient, filters.shape[3:], plain).movedim(4, 2)
    return of_images, of_filters, gradient.sum((1, 2, 3)) if wanted[2] else None


def _pool(images: Tensor, *options: Any) -> Any:
    window = tiling_window(images, *options)
    if window is None or math.prod(window) > LARGEST_WINDOW or not _narrow(images):
        return NotImplemented
    return tuple(result.movedim(4, 2) for result in pool(_channels_last(images), window))


def _unpool(gradient: Tensor, images: Tensor, *options: Any) -> Any:
    window, places = tiling_window(images, *options[:-1]), options[-1]
    if window is None or math.prod(window) > LARGEST_WINDOW or not _narrow(images):
        return NotImplemented
    return unpool(_channels_last(gradient), _channels_last(places), images.shape[3:], window).movedim(4, 2)


def _relu_backward(gradient: Tensor, outputs: Tensor, threshold: float) -> Any:
    """In the layout of `outputs`, which the next kernel wants."""
    if gradient.shape != outputs.shape:
        return NotImplemented
    return aten.threshold_backward.grad_input(
        gradient, outputs, threshold, grad_input=torch.empty_like(outputs)
    )


RULES: dict[Any, Callable[..., Any]] = {
    add_scaled: _add_scaled,
    as_images: _as_images,
    cross_entropy_and_gradient: _cross_entropy,
    aten.mm.default: _matrix_product,
    aten.addmm.default: _dense,
    rectified_dense: partial(_dense, rectify=True),
    gated_product: _gated_product,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _pool,
    aten.max_pool2d_with_indices_backward.default: _unpool,
    aten.threshold_backward.default: _relu_backward,
}
