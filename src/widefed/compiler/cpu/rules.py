"""Batching rules that call widefed's CPU kernels. They decline the cases that the libraries do as well.

Images of few channels are contiguous here, so that their rows fill the vectors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Corrected, Gradient, Product, add_scaled
from widefed.compiler.cpu import lookup, loss
from widefed.compiler.cpu.contraction import contract
from widefed.compiler.cpu.images import POOL_WINDOW, max_pool, max_pool_backward, pad
from widefed.compiler.geometry import MANY_CHANNELS, ConvGeometry, Pair, conv_geometry, pool_window
from widefed.compiler.ops import IGNORE_INDEX, cross_entropy_and_gradient, to_conv_layout
from widefed.compiler.rules import dense_rules, gather_rows
from widefed.compiler.torch_internals import aten

MAX_ROWS, MAX_CLASSES = 64, 32
# Beyond this many multiplications, a product that has one thread for each client must keep all busy.
LARGEST_FOR_ONE_THREAD = 4_000_000
# The image kernels unroll a row.
WIDEST_IMAGE = 256
ONES = {dtype: torch.ones((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)}


def _supported(first: Tensor, *others: Tensor | None) -> bool:
    """The kernels read raw memory, so nothing else checks that the types agree."""
    stacks = (each for each in (first, *others) if each is not None)
    return first.dtype in ONES and all(stack.dtype == first.dtype and stack.numel() for stack in stacks)


def _keeps_threads_busy(clients: int, multiplications: int) -> bool:
    """Whether a kernel that gives each client to one thread leaves no thread idle for long."""
    return clients >= torch.get_num_threads() or multiplications <= LARGEST_FOR_ONE_THREAD


def _matmul(
    left: Tensor, right: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, relu: bool = False
) -> Any:
    clients, rows, _ = left.shape
    if rows > MAX_ROWS or not _supported(left, right, bias, mask):
        return NotImplemented
    result = left.new_empty((clients, rows, right.shape[2]))
    epilogue: dict[str, Any] = {"base": None if bias is None else bias[:, None], "mask": mask, "relu": relu}
    if right.stride(1) == 1:
        return contract("cmk,ckn->cmn", result, left.contiguous(), right, lanes="k", tiled="mn", **epilogue)
    if right.stride(2) == 1 and _keeps_threads_busy(clients, rows * right[0].numel()):
        return contract("cmk,ckn->cmn", result, left, right, lanes="n", tiled="m", **epilogue)
    return NotImplemented


RULES = dense_rules(_matmul)


@RULES.register(add_scaled)
def _add_scaled(stack: Tensor, term: Gradient, scales: Tensor) -> None:
    """A correction's offsets have the layout of `stack`."""
    plain, slopes, offsets = term if isinstance(term, Corrected) else (term, None, None)
    epilogue: dict[str, Any] = {"base": stack, "scales": scales, "slopes": slopes, "offsets": offsets}
    if isinstance(plain, Product):
        left, right = plain
        if right.shape[1] <= MAX_ROWS and stack.stride(2) == 1 and _supported(stack, left, right, scales):
            contract("cmk,ckn->cmn", stack, left, right.contiguous(), lanes="n", tiled="m", **epilogue)
            return
    elif (
        stack.shape == plain.shape
        and stack.is_contiguous()
        and plain.is_contiguous()
        and _supported(stack, plain, scales)
        and _keeps_threads_busy(len(stack), stack[0].numel())
    ):
        flat, ones = stack.view(len(stack), -1), ONES[stack.dtype].expand(len(stack))
        epilogue |= {"base": flat, "offsets": None if offsets is None else offsets.view_as(flat)}
        contract("c,cn->cn", flat, ones, plain.view_as(flat), lanes="n", tiled="", **epilogue)
        return
    add_scaled(stack, term, scales)


@RULES.register(aten.sum.dim_IntList)
def _bias_gradient(stack: Tensor, axes: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    sums_rows = not options and list(axes or ()) == [0] and stack.ndim == 3
    if not sums_rows or stack.shape[1] > MAX_ROWS or stack.stride(2) != 1 or not _supported(stack):
        return NotImplemented
    result, ones = stack.new_empty(stack.shape[::2]), ONES[stack.dtype].expand(stack.shape[:2])
    contract("ck,ckn->cn", result, ones, stack, lanes="n", tiled="")
    return result[:, None] if keepdim else result


@RULES.register(gather_rows)
def _gather_rows(table: Tensor, positions: Tensor) -> Tensor:
    supported = table.is_contiguous() and positions.is_contiguous() and table.numel()
    return lookup.gather_rows(table, positions) if supported else gather_rows(table, positions)


@RULES.register(cross_entropy_and_gradient)
def _cross_entropy(logits: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX) -> Any:
    if logits.shape[2] > MAX_CLASSES or labels.dtype != torch.int64 or not _supported(logits):
        return NotImplemented
    return loss.cross_entropy(logits.contiguous(), labels.contiguous(), ignored)


def _supported_images(images: Tensor, *others: Tensor | None) -> bool:
    small = images.ndim == 5 and images.shape[2] < MANY_CHANNELS and images.shape[4] <= WIDEST_IMAGE
    return small and _supported(images, *others)


@RULES.register(to_conv_layout)
def _to_conv_layout(stack: Tensor) -> Any:
    return stack.contiguous() if _supported_images(stack) else NotImplemented


def _geometry(images: Tensor, filters: Tensor, options: Sequence[Any]) -> ConvGeometry | None:
    """None unless the kernel supports this convolution and its backward pass."""
    conv = conv_geometry(images, options)
    if conv is None or not _supported_images(images, filters) or filters.shape[1] >= MANY_CHANNELS:
        return None
    return conv if conv.stride == (1, 1) and min(_backward_padding(filters, conv)) >= 0 else None


def _backward_padding(filters: Tensor, conv: ConvGeometry) -> Pair:
    down, across = (conv.dilation[k] * (filters.shape[3 + k] - 1) - conv.padding[k] for k in (0, 1))
    return down, across


def _patches(images: Tensor, padding: Pair, filter_size: Sequence[int], dilation: Pair) -> Tensor:
    """A view with axes [client, batch, channel, y, x, filter row, filter column]."""
    patches = pad(images.contiguous(), padding)
    for axis, taps, gap in zip((3, 4), filter_size, dilation, strict=True):
        patches = patches.unfold(axis, gap * (taps - 1) + 1, 1)[..., ::gap]
    return patches


def _correlate(images: Tensor, filters: Tensor, bias: Tensor | None, padding: Pair, dilation: Pair) -> Tensor:
    patches = _patches(images, padding, filters.shape[3:], dilation)
    result = images.new_empty((*images.shape[:2], filters.shape[1], *patches.shape[3:5]))
    base = None if bias is None else bias[:, None, :, None, None]
    return contract("coikl,cbiyxkl->cboyx", result, filters, patches, lanes="x", tiled="oy", base=base)


@RULES.register(aten.convolution.default)
def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    conv = _geometry(images, filters, options)
    if conv is None or not _supported(images, bias):
        return NotImplemented
    return _correlate(images, filters, bias, conv.padding, conv.dilation)


@RULES.register(aten.convolution_backward.default)
def _convolution_backward(gradient: Tensor, images: Tensor, filters: Tensor, _: Any, *options: Any) -> Any:
    conv, wanted = _geometry(images, filters, options[:-1]), options[-1]
    if conv is None or not _supported(gradient, images):
        return NotImplemented
    gradient = gradient.contiguous()
    image_grad = filter_grad = None
    if wanted[0]:
        flipped = filters.flip(3, 4).transpose(1, 2)
        image_grad = _correlate(gradient, flipped, None, _backward_padding(filters, conv), conv.dilation)
    if wanted[1]:
        patches = _patches(images, conv.padding, filters.shape[3:], conv.dilation)
        filter_grad = filters.new_empty(filters.shape)
        contract("cboyx,cbiyxkl->coikl", filter_grad, gradient, patches, lanes="x", tiled="ol")
    return image_grad, filter_grad, gradient.sum((1, 3, 4)) if wanted[2] else None


def _supported_pooling(images: Tensor, options: Sequence[Any]) -> bool:
    return pool_window(*options) == POOL_WINDOW and _supported_images(images) and images.is_contiguous()


@RULES.register(aten.max_pool2d_with_indices.default)
def _max_pool(images: Tensor, *options: Any) -> Any:
    return max_pool(images) if _supported_pooling(images, options) else NotImplemented


@RULES.register(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(gradient: Tensor, images: Tensor, *options: Any) -> Any:
    if not _supported_pooling(images, options[:-1]) or not _supported(gradient, images):
        return NotImplemented
    return max_pool_backward(gradient.contiguous(), options[-1].contiguous(), images.shape)
