"""Lowering interpolation, padding by reflection or replication, and averages over uneven windows.

Each applies a sparse matrix along each axis of an image, and its gradient applies the transposes. The matrix
is what PyTorch's operation makes of the identity, so its conventions at the edges are not repeated here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, constant_tensor, where
from widefed.compiler.lowering import pooling  # noqa: F401 (its rules for even windows come first)
from widefed.compiler.lowering.indexing import rows_of
from widefed.compiler.lowering.table import lowers_otherwise
from widefed.compiler.torch_internals import aten

# The operation along one axis, which is the last of [1, channel, position].
Along = Callable[[Tensor], Tensor]

LONGEST_AXIS = 2048  # The matrix is dense while it is found.


def _resampled(
    program: Program, value: Value, shape: Sequence[int], by_axis: Sequence[Along], transposed: bool = False
) -> Any:
    """`shape` is that of the forward operation's input, and `by_axis` is for its last axes."""
    sizes = shape[-len(by_axis) :]
    if max(*sizes, *value.shape[-len(by_axis) :]) > LONGEST_AXIS or not value.dtype.is_floating_point:
        return NotImplemented
    for axis, (size, along) in enumerate(zip(sizes, by_axis, strict=True), value.ndim - len(sizes)):
        matrix = along(torch.eye(size, dtype=value.dtype, device="cpu")[None])[0]
        value = _times(program, matrix if transposed else matrix.T, program.stored(value), axis)
    return value


def _times(program: Program, matrix: Tensor, value: Value, axis: int) -> Value:
    """yᵢ = Σⱼ Mᵢⱼ xⱼ along the axis. Each row has as many terms as the fullest, of which some may be 0."""
    is_zero = matrix == 0
    columns = is_zero.argsort(dim=1, stable=True)[:, : max(1, int((~is_zero).sum(1).max()))].contiguous()
    weights = constant_tensor(matrix.gather(1, columns)).permute(0, 1, *[None] * (value.ndim - axis - 1))
    terms = where(weights.eq(0), 0, rows_of(value, constant_tensor(columns), axis) * weights)
    result = program.empty((*terms.shape[: axis + 1], *terms.shape[axis + 2 :]), value.dtype, value.order())
    target = result.permute(*range(axis + 1), None, *range(axis + 1, value.ndim))
    program.write((target, terms.reduced("sum")), reduced=[axis + 1])
    return result


def _interpolation(op: Any, size: Sequence[int], options: Sequence[Any]) -> Sequence[Along]:
    """After the size come any flags, and then each axis's scale, of which the last may be left out."""
    flags = [each for each in options if isinstance(each, bool)]
    scales = [*options[len(flags) :], *[None] * len(size)]
    return [
        partial(lambda length, scale, x: op(x[:, :, None], [1, length], *flags, None, scale)[:, :, 0], *pair)
        for pair in zip(size, scales, strict=False)
    ]


def _interpolate(op: Any, program: Program, images: Value, size: Sequence[int], *options: Any) -> Any:
    return _resampled(program, images, images.shape, _interpolation(op, size, options))


def _interpolate_backward(
    op: Any, program: Program, gradient: Value, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Any:
    return _resampled(program, gradient, shape, _interpolation(op, size, options), transposed=True)


def _padding(mode: str, _result: Sequence[int] | None, widths: Sequence[int]) -> Sequence[Along]:
    return [partial(F.pad, pad=widths[at : at + 2], mode=mode) for at in range(0, len(widths), 2)][::-1]


def _windows(
    ndim: int,
    _result: Sequence[int] | None,
    taps: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Sequence[Along]:
    by_axis = zip(*([*each] * (ndim // len(each)) for each in (taps, stride or taps, padding)), strict=True)

    def pool(window: Sequence[int], x: Tensor) -> Tensor:
        return F.avg_pool1d(x, window[0], window[1], window[2], ceil_mode, counts_padding)

    return [] if divisor else [partial(pool, window) for window in by_axis]


def _adaptive_windows(ndim: int, result: Sequence[int] | None, size: Sequence[int] = ()) -> Sequence[Along]:
    return [partial(F.adaptive_avg_pool1d, output_size=length) for length in (result or size)[-ndim:]]


def _register(name: str, maps: Callable[..., Sequence[Along]]) -> None:
    """`maps` takes the result's shape, if the operation is the backward one, and then the options."""

    @lowers_otherwise(getattr(aten, name).default)
    def forward(program: Program, images: Value, *options: Any) -> Any:
        by_axis = maps(None, *options)
        return _resampled(program, images, images.shape, by_axis) if by_axis else NotImplemented

    @lowers_otherwise(getattr(aten, f"{name}_backward").default)
    def backward(program: Program, gradient: Value, images: Value, *options: Any) -> Any:
        by_axis = maps(gradient.shape, *options)
        return _resampled(program, gradient, images.shape, by_axis, True) if by_axis else NotImplemented


for _ndim in (1, 2, 3):
    _register(f"reflection_pad{_ndim}d", partial(_padding, "reflect"))
    _register(f"replication_pad{_ndim}d", partial(_padding, "replicate"))
for _ndim in (2, 3):
    _register(f"avg_pool{_ndim}d", partial(_windows, _ndim))
    _register(f"_adaptive_avg_pool{_ndim}d", partial(_adaptive_windows, _ndim))
for _op, _names in {
    aten.upsample_nearest2d: ("nearest1d", "nearest2d", "nearest3d"),
    aten.upsample_bilinear2d: ("linear1d", "bilinear2d", "trilinear3d"),
    aten.upsample_bicubic2d: ("bicubic2d",),
}.items():
    for _name in _names:
        lowers_otherwise(getattr(aten, f"upsample_{_name}").default)(partial(_interpolate, _op))
        lowers_otherwise(getattr(aten, f"upsample_{_name}_backward").default)(
            partial(_interpolate_backward, _op)
        )
