"""Stacking rules that call widefed's CPU kernels. They decline what the libraries do as well.

Images of few channels are contiguous here, so that their rows fill the vectors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Corrected, Gradient, Product, add_scaled
from widefed.compiler.cpu import lookup, loss, planes
from widefed.compiler.cpu.contraction import contract
from widefed.compiler.fusions import gated_product, rectified_dense
from widefed.compiler.rewrites import IGNORE_INDEX, as_images, cross_entropy_and_gradient
from widefed.compiler.rules import rows_at
from widefed.compiler.windows import MANY_CHANNELS, Pair, Sliding, plain_convolution, tiling_window

aten = torch.ops.aten

MOST_ROWS, MOST_CLASSES = 64, 32
# Beyond this many multiplications, a product that has one thread for each client must keep all busy.
LARGEST_FOR_ONE_THREAD = 4_000_000
# The image kernels unroll a row.
WIDEST_IMAGE = 256
ONES = {dtype: torch.ones((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)}


def _suits(*stacks: Tensor) -> bool:
    """The kernels read raw memory, so nothing else checks that the types agree."""
    dtype = stacks[0].dtype
    return dtype in ONES and all(s.dtype == dtype and s.numel() for s in stacks)


def _matrix_product(left: Tensor, right: Tensor, **finish: Any) -> Any:
    clients, rows, _ = left.shape
    if rows > MOST_ROWS or not _suits(left, right):
        return NotImplemented
    result = left.new_empty((clients, rows, right.shape[2]))
    if right.stride(1) == 1:
        return contract("cmk,ckn->cmn", result, left.contiguous(), right, lanes="k", tiled="mn", **finish)
    if right.stride(2) == 1 and _keeps_threads_busy(clients, rows * right[0].numel()):
        return contract("cmk,ckn->cmn", result, left, right, lanes="n", tiled="m", **finish)
    return NotImplemented


def _dense(bias: Tensor, inputs: Tensor, weights: Tensor, rectify: bool = False, **scales: Any) -> Any:
    if scales or bias.shape[1:] != weights.shape[2:] or not _suits(bias, inputs):
        return NotImplemented
    return _matrix_product(inputs, weights, base=bias.contiguous()[:, None], rectify=rectify)


def _gated_product(gradient: Tensor, weights: Tensor, outputs: Tensor) -> Any:
    if outputs.shape != (*gradient.shape[:2], weights.shape[2]) or not _suits(gradient, outputs):
        return NotImplemented
    return _matrix_product(gradient, weights, gate=outputs.contiguous())


def _add_scaled(stack: Tensor, term: Gradient, scales: Tensor) -> None:
    """A correction's offsets are laid out as `stack` is."""
    plain, slopes, offsets = term if isinstance(term, Corrected) else (term, None, None)
    if isinstance(plain, Product):
        if plain.right.shape[1] <= MOST_ROWS and stack.stride(2) == 1 and _suits(stack, *plain, scales):
            finish: dict[str, Any] = {"base": stack, "scales": scales, "slopes": slopes, "offsets": offsets}
            contract(
                "cmk,ckn->cmn", stack, plain.left, plain.right.contiguous(), lanes="n", tiled="m", **finish
            )
            return
    elif (
        stack.shape == plain.shape
        and stack.is_contiguous()
        and plain.is_contiguous()
        and _suits(stack, plain, scales)
        and _keeps_threads_busy(len(stack), stack[0].numel())
    ):
        flat, ones = stack.view(len(stack), -1), ONES[stack.dtype].expand(len(stack))
        offsets = None if offsets is None else offsets.view_as(flat)
        finish = {"base": flat, "scales": scales, "slopes": slopes, "offsets": offsets}
        contract("c,cn->cn", flat, ones, plain.view_as(flat), lanes="n", tiled="", **finish)
        return
    add_scaled(stack, term, scales)


def _keeps_threads_busy(clients: int, multiplications: int) -> bool:
    """For a kernel that gives each client to one thread."""
    return clients >= torch.get_num_threads() or multiplications <= LARGEST_FOR_ONE_THREAD


def _sum(stack: Tensor, axes: Sequence[int] | None, keep: bool = False, **options: Any) -> Any:
    """A dense layer's bias gradient."""
    if (
        options
        or list(axes or ()) != [0]
        or stack.ndim != 3
        or stack.shape[1] > MOST_ROWS
        or stack.stride(2) != 1
        or not _suits(stack)
    ):
        return NotImplemented
    result, ones = stack.new_empty(stack.shape[::2]), ONES[stack.dtype].expand(stack.shape[:2])
    contract("ck,ckn->cn", result, ones, stack, lanes="n", tiled="")
    return result[:, None] if keep else result


def _rows_at(table: Tensor, positions: Tensor) -> Tensor:
    plain = table.is_contiguous() and positions.is_contiguous() and table.numel()
    return lookup.rows_at(table, positions) if plain else rows_at(table, positions)


def _cross_entropy(scores: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX) -> Any:
    if scores.shape[2] > MOST_CLASSES or labels.dtype != torch.int64 or not _suits(scores):
        return NotImplemented
    return loss.cross_entropy(scores.contiguous(), labels.contiguous(), ignored)


def _narrow(images: Tensor) -> bool:
    return (
        images.ndim == 5
        and images.shape[2] < MANY_CHANNELS
        and images.shape[4] <= WIDEST_IMAGE
        and _suits(images)
    )


def _as_images(stack: Tensor) -> Any:
    return stack.contiguous() if _narrow(stack) else NotImplemented


def _sliding(images: Tensor, filters: Tensor, options: Sequence[Any]) -> Sliding | None:
    sliding = plain_convolution(images, options)
    if (
        sliding is None
        or not (_narrow(images) and _suits(images, filters))
        or filters.shape[1] >= MANY_CHANNELS
    ):
        return None
    return sliding if sliding.stride == (1, 1) and min(_backward_margins(filters, sliding)) >= 0 else None


def _backward_margins(filters: Tensor, sliding: Sliding) -> Pair:
    down, across = (
        gap * (taps - 1) - pad
        for taps, gap, pad in zip(filters.shape[3:], sliding.dilation, sliding.padding, strict=True)
    )
    return down, across


def _patches(images: Tensor, margins: Pair, taps: Sequence[int], dilation: Pair) -> Tensor:
    """A view with axes [client, batch, channel, y, x, tap down, tap across]."""
    patches = planes.padded(images.contiguous(), margins)
    for axis, count, gap in zip((3, 4), taps, dilation, strict=True):
        patches = patches.unfold(axis, gap * (count - 1) + 1, 1)[..., ::gap]
    return patches


def _correlate(images: Tensor, filters: Tensor, bias: Tensor | None, margins: Pair, dilation: Pair) -> Tensor:
    patches = _patches(images, margins, filters.shape[3:], dilation)
    result = images.new_empty((*images.shape[:2], filters.shape[1], *patches.shape[3:5]))
    base = None if bias is None else bias[:, None, :, None, None]
    return contract("coikl,cbiyxkl->cboyx", result, filters, patches, lanes="x", tiled="oy", base=base)


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    sliding = _sliding(images, filters, options)
    if sliding is None or (bias is not None and not _suits(images, bias)):
        return NotImplemented
    return _correlate(images, filters, bias, sliding.padding, sliding.dilation)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, _bias: Any, *options: Any
) -> Any:
    sliding, wanted = _sliding(images, filters, options[:-1]), options[-1]
    if sliding is None or not _suits(gradient, images):
        return NotImplemented
    gradient = gradient.contiguous()
    of_images = of_filters = None
    if wanted[0]:
        reversed_filters = filters.flip(3, 4).transpose(1, 2)
        of_images = _correlate(
            gradient, reversed_filters, None, _backward_margins(filters, sliding), sliding.dilation
        )
    if wanted[1]:
        patches = _patches(images, sliding.padding, filters.shape[3:], sliding.dilation)
        of_filters = filters.new_empty(filters.shape)
        contract("cboyx,cbiyxkl->coikl", of_filters, gradient, patches, lanes="x", tiled="ol")
    return of_images, of_filters, gradient.sum((1, 3, 4)) if wanted[2] else None


def _pools_planes(images: Tensor, options: Sequence[Any]) -> bool:
    return tiling_window(images, *options) == planes.WINDOW and _narrow(images) and images.is_contiguous()


def _pool(images: Tensor, *options: Any) -> Any:
    return planes.pool(images) if _pools_planes(images, options) else NotImplemented


def _unpool(gradient: Tensor, images: Tensor, *options: Any) -> Any:
    if not _pools_planes(images, options[:-1]) or not _suits(gradient, images):
        return NotImplemented
    return planes.unpool(gradient.contiguous(), options[-1].contiguous(), images.shape)


RULES: dict[Any, Callable[..., Any]] = {
    add_scaled: _add_scaled,
    rows_at: _rows_at,
    aten.sum.dim_IntList: _sum,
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
}
