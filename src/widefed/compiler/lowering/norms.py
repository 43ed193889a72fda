"""Lowering rules for normalisation layers: y = γ (x − μ) / √(σ² + ε) + β, and their gradients.

With x̂ the normalised input and h = γ ∂y, the input's gradient is (h − mean h − x̂ mean(h x̂)) / √(σ² + ε).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

Mean = Callable[[Value], Value]


def _moments(
    program: Program, inputs: Value, axes: Sequence[int], mean_of: Mean, mask: Any = 1
) -> tuple[Value, Value]:
    """`mean_of` turns sums over the axes into means. The variance takes a second pass, so nothing cancels."""
    mean = program.stored(mean_of(program.sum(inputs * mask, axes)))
    centred = inputs - mean
    return mean, mean_of(program.sum(centred * centred * mask, axes))


def _normalised(program: Program, centred: Value, inverse: Value, weight: Any, bias: Any) -> Any:
    outputs = centred * program.stored(inverse if weight is None else inverse * weight)
    return outputs if bias is None else outputs + bias


def _per_channel(like: Value, *values: Value | None) -> list[Any]:
    return [each and each.permute(None, 0, *[None] * (like.ndim - 2)) for each in values]


def _channel_gradients(
    program: Program,
    gradient: Value,
    centred: Value,
    inverse: Value,
    weight: Any,
    axes: Sequence[int],
    mean_of: Mean | None,
) -> tuple[Value, ...]:
    """For a weight that is constant along the axes. Without `mean_of`, the statistics are constants."""
    gradient, weight = program.stored(gradient), 1 if weight is None else weight
    sums, products = program.reduce("sum", [gradient, gradient * centred], axes)
    input_gradient = gradient * program.stored(inverse * weight)
    if mean_of:
        slope = program.stored(mean_of(products * weight) * inverse * inverse * inverse)
        input_gradient = input_gradient - centred * slope - program.stored(mean_of(sums * weight) * inverse)
    channels = gradient.shape[1:2]
    return input_gradient, *(program.sum(each, [0]).reshape(channels) for each in (products * inverse, sums))


def _counted(program: Program, inputs: Value) -> tuple[Any, Value]:
    """A mask of the rows that batch statistics count, and how many values those give each channel."""
    rows, count = program.real_rows, inputs.size // inputs.shape[1]
    if rows is None or rows.shape != inputs.shape[:1]:
        return 1, full((), count, inputs.dtype)
    if "real rows" not in program.cache:
        program.cache["real rows"] = program.sum(rows).permute()
    return rows.permute(0, *[None] * (inputs.ndim - 1)), program.cache["real rows"] * (count // rows.size)


def batch_norm(program: Program, inputs: Value, *args: Any) -> Any:
    """The operation's three results, and then the list of new running statistics."""
    *tensors, training, momentum, eps = args
    weight, bias, running_mean, running_variance = _per_channel(inputs, *tensors)
    if not training:
        inverse, nothing = 1 / (running_variance + eps).sqrt(), full([0], 0, inputs.dtype)
        return _normalised(program, inputs - running_mean, inverse, weight, bias), nothing, nothing, []
    inputs, (mask, count), channels = program.stored(inputs), _counted(program, inputs), inputs.shape[1:2]
    mean, variance = _moments(program, inputs, [0, *range(2, inputs.ndim)], lambda sums: sums / count, mask)
    inverse = program.stored(1 / (variance + eps).sqrt())
    pairs = zip(tensors[2:], (mean, variance * (count / (count - 1).clamp(1))), strict=True)
    updated = [old and old * (1 - momentum) + new.reshape(channels) * momentum for old, new in pairs]
    outputs = _normalised(program, inputs - mean, inverse, weight, bias)
    return outputs, mean.reshape(channels), inverse.reshape(channels), updated


@lowers(aten.native_batch_norm_backward.default)
def _batch_norm_backward(program: Program, gradient: Value, inputs: Value, *args: Any) -> Any:
    weight, running_mean, running_variance, mean, inverse, training, eps, _wanted = args
    if not training:
        mean, inverse = running_mean, 1 / (running_variance + eps).sqrt()
    weight, mean, inverse = _per_channel(inputs, weight, mean, inverse)
    (mask, count), axes = _counted(program, inputs), [0, *range(2, inputs.ndim)]
    mean_of = (lambda sums: sums / count) if training else None
    by_input, *others = _channel_gradients(program, gradient, inputs - mean, inverse, weight, axes, mean_of)
    return by_input * mask, *others


def _for_each_channel(program: Program, by_group: Value, like: Value) -> Value:
    """[batch, group] → [batch, channel, 1, …]."""
    batch, groups = by_group.shape
    repeated = by_group.permute(0, 1, None).expand((batch, groups, like.shape[1] // groups))
    return program.reshape(repeated, (*like.shape[:2], *[1] * (like.ndim - 2)))


def _group_mean(program: Program, like: Value, groups: int) -> Mean:
    """Summing each channel first fills the vectors, however few channels a group has."""

    def mean_of(sums: Value) -> Value:
        total = program.sum(sums.permute(0, 1).split_axis(1, like.shape[1] // groups), [2]).permute(0, 1)
        return _for_each_channel(program, total / (like.size // like.shape[0] // groups), like)

    return mean_of


@lowers(aten.native_group_norm.default)
def _group_norm(program: Program, inputs: Value, weight: Any, bias: Any, *args: Any) -> Any:
    *_sizes, groups, eps = args
    inputs = program.stored(inputs)
    mean, variance = _moments(program, inputs, range(2, inputs.ndim), _group_mean(program, inputs, groups))
    inverse = program.stored(1 / (variance + eps).sqrt())
    saved = (each.permute(0, 1).narrow(1, 0, groups, inputs.shape[1] // groups) for each in (mean, inverse))
    return _normalised(program, inputs - mean, inverse, *_per_channel(inputs, weight, bias)), *saved


@lowers(aten.native_group_norm_backward.default)
def _group_norm_backward(program: Program, gradient: Value, inputs: Value, *args: Any) -> Any:
    mean, inverse = (_for_each_channel(program, saved, inputs) for saved in args[:2])
    (weight,), mean_of = _per_channel(inputs, args[2]), _group_mean(program, inputs, args[-2])
    return _channel_gradients(
        program, gradient, inputs - mean, inverse, weight, range(2, inputs.ndim), mean_of
    )


@lowers(aten.native_layer_norm.default)
def _layer_norm(
    program: Program, inputs: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    inputs = program.stored(inputs)
    mean, variance = _moments(program, inputs, range(-len(shape), 0), lambda sums: sums / math.prod(shape))
    inverse = program.stored(1 / (variance + eps).sqrt())
    outputs = (inputs - mean) * inverse * (1 if weight is None else weight)
    return outputs if bias is None else outputs + bias, mean, inverse


@lowers(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    program: Program, gradient: Value, inputs: Value, shape: Sequence[int], *args: Any
) -> Any:
    mean, inverse, weight, *_ = args
    gradient, normalised = program.stored(gradient), (inputs - mean) * inverse
    scaled = gradient if weight is None else gradient * weight
    totals = program.reduce("sum", [scaled, scaled * normalised], range(-len(shape), 0))
    offset, slope = (program.stored(total / math.prod(shape)) for total in totals)
    by_weight = program.reduce("sum", [gradient * normalised, gradient], range(inputs.ndim - len(shape)))
    return (scaled - offset - normalised * slope) * inverse, *(each.reshape(shape) for each in by_weight)
