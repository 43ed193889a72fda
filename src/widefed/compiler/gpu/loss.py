"""A Triton kernel for cross-entropy and its gradient, for which PyTorch launches seven kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from widefed.compiler.ops import IGNORE_INDEX

ROWS = tl.constexpr(16)


# Without `debug`, Triton leaves the assertion out.
@triton.jit(do_not_specialize=["rows"], debug=True)
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    rows: tl.tensor,
    IGNORED: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    client = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    labels += client * rows
    counts = tl.zeros((ROWS, 1), losses.dtype.element_ty)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        label = tl.load(labels + row, row < rows, IGNORED)
        in_range = (label >= 0) & (label < CLASSES)
        tl.device_assert(in_range | (label == IGNORED), "A target is out of bounds.")
        # Where assertions are off, as in the interpreter, such a label makes the loss and the gradient NaN.
        counts += tl.where(label == IGNORED, 0.0, tl.where(in_range, 1.0, float("nan")))
    count = tl.sum(counts)
    sums = tl.zeros((ROWS, WIDTH), losses.dtype.element_ty)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        offset, inside = (client * rows + row) * CLASSES + column, (row < rows) & (column < CLASSES)
        values = tl.where(column < CLASSES, tl.load(logits + offset, inside, 0.0), float("-inf"))
        shifted = values - tl.max(values, 1, keep_dims=True)
        log_probs = shifted - tl.log(tl.sum(tl.exp(shifted), 1, keep_dims=True))
        label = tl.load(labels + row, row < rows, IGNORED)
        is_label = (label == column) & (label != IGNORED)
        sums -= tl.where(is_label, log_probs, 0.0)
        divisor = tl.where(label == IGNORED, float("inf"), count)
        tl.store(gradient + offset, (tl.exp(log_probs) - is_label.to(sums.dtype)) / divisor, inside)
    tl.store(losses + client, tl.sum(sums) / count)


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX) -> tuple[Tensor, Tensor]:
    """`cross_entropy_and_gradient` for each client. A label out of range fails an assertion on the device."""
    clients, rows, classes = logits.shape
    losses, gradient = logits.new_empty(clients), torch.empty_like(logits)
    width = triton.next_power_of_2(classes)
    _cross_entropy[(clients,)](
        *(logits, labels, losses, gradient, rows, ignored, classes, width),
        num_warps=1 if width <= 32 else 4,
        sanitize_overflow=False,  # `debug` would also check every addition.
    )
    return losses, gradient
