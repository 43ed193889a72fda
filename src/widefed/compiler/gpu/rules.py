"""Batching rules that call the Triton kernels for small products and convolutions. They decline the others.

Images keep the layout [client, batch, height, width, channel] in memory.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Gradient, Product, add_scaled
from widefed.compiler.geometry import MANY_CHANNELS, conv_geometry
from widefed.compiler.gpu import convolution, dense
from widefed.compiler.ops import to_conv_layout
from widefed.compiler.rules import dense_rules
from widefed.compiler.torch_internals import aten, map_tensors

# Beyond this, cuBLAS has enough rows to fill its tiles.
MAX_ROWS = 32
# The kernels index a tensor in 32 bits, and CUDA indexes a grid's later axes in 16.
MAX_VALUES, LONGEST_AXIS = 1 << 30, (1 << 16) - 1


def _custom_op(function: Callable[..., Any], *written: str) -> Callable[..., Any]:
    """Register a kernel as a PyTorch operation, so that a capture sees what it reads and writes."""
    return torch.library.custom_op(f"widefed::{function.__name__}", function, mutates_args=written)


small_matmul = _custom_op(dense.small_matmul)
add_outer_products = _custom_op(dense.add_outer_products, "weights")
convolve = _custom_op(convolution.convolve)
filter_gradient = _custom_op(convolution.filter_gradient)


def _supported(*stacks: Tensor | None) -> bool:
    return all(
        stack.dtype == torch.float32 and 0 < stack.numel() <= MAX_VALUES and max(stack.shape) <= LONGEST_AXIS
        for stack in stacks
        if stack is not None
    )


def _matmul(
    left: Tensor, right: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, relu: bool = False
) -> Any:
    is_dense = right.is_contiguous() or right.mT.is_contiguous()
    if left.shape[1] > MAX_ROWS or not is_dense or not _supported(left, right, bias, mask):
        return NotImplemented
    return small_matmul(left.contiguous(), right, bias, mask, relu)


RULES = dense_rules(_matmul)


@RULES.register(add_scaled)
def _add_scaled(stack: Tensor, term: Gradient, scales: Tensor) -> None:
    if (
        isinstance(term, Product)
        and term.right.shape[1] <= MAX_ROWS
        and stack.is_contiguous()
        and _supported(stack, *term)
    ):
        add_outer_products(stack, term.left.mT.contiguous(), term.right.contiguous(), scales.contiguous())
    else:
        add_scaled(stack, term, scales)


def _channels_last(stack: Tensor) -> Tensor:
    return stack.movedim(2, 4).contiguous()


def _channels_first(stacks: Any) -> Any:
    return map_tensors(lambda stack: stack.movedim(4, 2), stacks)


def _supported_images(*stacks: Tensor) -> bool:
    """Whether these are images of few channels. Wider ones stay in the layout that cuDNN is given."""
    return all(stack.ndim == 5 and stack.shape[2] < MANY_CHANNELS for stack in stacks) and _supported(*stacks)


@RULES.register(to_conv_layout)
def _to_conv_layout(stack: Tensor) -> Any:
    return _channels_first(_channels_last(stack)) if _supported_images(stack) else NotImplemented


@RULES.register(aten.convolution.default)
def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    conv = conv_geometry(images, options)
    if conv is None or not _supported_images(images, filters) or filters.shape[1] >= MANY_CHANNELS:
        return NotImplemented
    size = conv.output_size(images.shape[3:], filters.shape[3:])
    if len(images) * images.shape[1] * filters.shape[1] * size[0] * size[1] > MAX_VALUES:
        return NotImplemented
    bias = None if bias is None else bias.contiguous()
    result = convolve(_channels_last(images), _channels_last(filters), bias, size, [*chain(*conv)], False)
    return _channels_first(result)


@RULES.register(aten.convolution_backward.default)
def _convolution_backward(gradient: Tensor, images: Tensor, filters: Tensor, _: Any, *options: Any) -> Any:
    conv, wanted = conv_geometry(images, options[:-1]), options[-1]
    if conv is None or not _supported_images(gradient, images, filters):
        return NotImplemented
    gradient = _channels_last(gradient)
    geometry = [*chain(*conv)]
    image_grad = filter_grad = None
    if wanted[0]:
        image_grad = convolve(gradient, _channels_last(filters), None, images.shape[3:], geometry, True)
    if wanted[1]:
        filter_grad = filter_gradient(_channels_last(images), gradient, filters.shape[3:], geometry)
    return *_channels_first((image_grad, filter_grad)), gradient.sum((1, 2, 3)) if wanted[2] else None
