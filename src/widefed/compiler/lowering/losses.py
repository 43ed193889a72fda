"""Lowering rules for the common losses and their gradients."""

from typing import Any

import torch

from widefed.compiler import ops
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full, positions_along, where
from widefed.compiler.lowering.elementwise import log_sigmoid
from widefed.compiler.lowering.indexing import checked, gather
from widefed.compiler.lowering.reductions import fail_where, log_softmax
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

# PyTorch's bounds in the binary cross-entropy, on log p and on p(1 − p).
LOWEST_LOG, LEAST_VARIANCE = -100, 1e-12


def _total(program: Program, losses: Value, reduction: int) -> Any:
    if reduction == ops.NO_REDUCTION:
        return losses
    total = program.sum(losses).permute()
    return total / losses.size if reduction == ops.MEAN else total


def _for_each(program: Program, gradient: Value, outputs: Value, reduction: int) -> Value:
    """The gradient of each element's loss, from that of `_total`."""
    return program.stored(gradient / outputs.size if reduction == ops.MEAN else gradient)


def _labels(
    program: Program, like: Value, labels: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value]:
    """The labels and their weights, with an axis for the classes. An ignored label is 0, with weight 0."""
    column = labels.to(torch.int64).permute(0, None, *range(1, labels.ndim))
    counts = column.ne(ignored)
    valid = checked(program, where(counts, column, 0), like.shape[1])
    if weight is None:
        return valid, counts.to(like.dtype)
    by_class = weight.permute(None, 0, *[None] * (like.ndim - 2)).expand(like.shape)
    return valid, where(counts, gather(program, by_class, 1, valid), 0)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    program: Program, log_probs: Value, labels: Value, weight: Value | None, reduction: int, ignored: int
) -> Any:
    if log_probs.ndim < 2:
        return NotImplemented
    valid, weights = _labels(program, log_probs, labels, weight, ignored)
    losses = where(weights.ne(0), -gather(program, log_probs, 1, valid) * weights, 0)
    if reduction == ops.NO_REDUCTION:
        return losses.select(1, 0), full((), 0, losses.dtype)
    total, count = (each.permute() for each in program.reduce("sum", [losses, weights], range(losses.ndim)))
    return total / count if reduction == ops.MEAN else total, count


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    program: Program,
    gradient: Value,
    log_probs: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    count: Value,
) -> Any:
    if log_probs.ndim < 2:
        return NotImplemented
    valid, weights = _labels(program, log_probs, labels, weight, ignored)
    if reduction == ops.NO_REDUCTION:
        gradient = gradient.permute(0, None, *range(1, gradient.ndim))
    each = where(weights.ne(0), -(gradient / count if reduction == ops.MEAN else gradient) * weights, 0)
    return where(positions_along(log_probs.shape, 1).eq(valid), program.stored(each), 0)


@lowers(ops.cross_entropy_and_gradient)
def _cross_entropy(program: Program, logits: Value, labels: Value, ignored: int) -> tuple[Value, Value]:
    log_probs = program.stored(log_softmax(program, logits, 1))
    loss, count = _nll_loss(program, log_probs, labels, None, ops.MEAN, ignored)
    column = program.stored(labels).to(torch.int64).permute(0, None)
    errors = log_probs.exp() - positions_along(logits.shape, 1).eq(column)
    return loss, where(column.eq(ignored), 0, errors / count)


@lowers(aten.mse_loss.default)
def _mse_loss(program: Program, outputs: Value, targets: Value, reduction: int = ops.MEAN) -> Any:
    errors = outputs - targets
    return _total(program, errors * errors, reduction)


@lowers(aten.mse_loss_backward.default)
def _mse_loss_backward(
    program: Program, gradient: Value, outputs: Value, targets: Value, reduction: int
) -> Any:
    return (outputs - targets) * _for_each(program, gradient * 2, outputs, reduction)


@lowers(aten.huber_loss.default)
def _huber_loss(
    program: Program, outputs: Value, targets: Value, reduction: int = ops.MEAN, delta: float = 1
) -> Any:
    """e²/2 where |e| < δ, and otherwise δ(|e| − δ/2)."""
    size = (outputs - targets).abs()
    return _total(program, where(size < delta, 0.5 * size * size, delta * (size - delta / 2)), reduction)


@lowers(aten.huber_loss_backward.default)
def _huber_loss_backward(
    program: Program, gradient: Value, outputs: Value, targets: Value, reduction: int, delta: float
) -> Any:
    return (outputs - targets).clamp(-delta, delta) * _for_each(program, gradient, outputs, reduction)


@lowers(aten.smooth_l1_loss.default)
def _smooth_l1_loss(
    program: Program, outputs: Value, targets: Value, reduction: int = ops.MEAN, beta: float = 1
) -> Any:
    return _huber_loss(program, outputs, targets, reduction, beta) / beta if beta else NotImplemented


@lowers(aten.smooth_l1_loss_backward.default)
def _smooth_l1_loss_backward(program: Program, gradient: Value, *args: Any) -> Any:
    return _huber_loss_backward(program, gradient / args[-1], *args) if args[-1] else NotImplemented


@lowers(aten.binary_cross_entropy.default)
def _binary_cross_entropy(
    program: Program, chances: Value, targets: Value, weight: Value | None = None, reduction: int = ops.MEAN
) -> Any:
    """−y log p − (1 − y) log(1 − p). PyTorch refuses a p or a y outside [0, 1], and so the step fails."""
    chances = program.stored(chances)
    fail_where(program, ~((chances >= 0) & (chances <= 1) & (targets >= 0) & (targets <= 1)))
    losses = (targets - 1) * (-chances).log1p().clamp(LOWEST_LOG) - targets * chances.log().clamp(LOWEST_LOG)
    return _total(program, losses if weight is None else losses * weight, reduction)


@lowers(aten.binary_cross_entropy_backward.default)
def _binary_cross_entropy_backward(
    program: Program,
    gradient: Value,
    chances: Value,
    targets: Value,
    weight: Value | None = None,
    reduction: int = ops.MEAN,
) -> Any:
    slopes = (chances - targets) / ((1 - chances) * chances).clamp(LEAST_VARIANCE)
    return slopes * (1 if weight is None else weight) * _for_each(program, gradient, chances, reduction)


@lowers(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(
    program: Program,
    logits: Value,
    targets: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = ops.MEAN,
) -> Any:
    """(1 − y)x − (1 + (p − 1)y) log σ(x)."""
    scale = 1 if positive_weight is None else 1 + (positive_weight - 1) * targets
    losses = (1 - targets) * logits - scale * log_sigmoid(logits)
    return _total(program, losses if weight is None else losses * weight, reduction)
