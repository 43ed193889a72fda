"""A Triton kernel for cross-entropy and its gradient, which take PyTorch seven."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows"])
def _cross_entropy(
    scores: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    rows: tl.tensor,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    client = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    sums = tl.zeros((ROWS, WIDTH), losses.dtype.element_ty)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        place, inside = (client * rows + row) * CLASSES + column, (row < rows) & (column < CLASSES)
        values = tl.where(column < CLASSES, tl.load(scores + place, inside, 0.0), float("-inf"))
        shifted = values - tl.max(values, 1, keep_dims=True)
        log_shares = shifted - tl.log(tl.sum(tl.exp(shifted), 1, keep_dims=True))
        named = tl.load(labels + client * rows + row, row < rows, -1) == column
        sums -= tl.where(named, log_shares, 0.0)
        tl.store(gradient + place, (tl.exp(log_shares) - named.to(sums.dtype)) / rows, inside)
    tl.store(losses + client, tl.sum(sums) / rows)


def cross_entropy(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each client, −mean log p_label and its gradient (p − onehot)/B, where p = softmax(scores)."""
    clients, rows, classes = scores.shape
    losses, gradient = scores.new_empty(clients), torch.empty_like(scores)
    width = triton.next_power_of_2(classes)
    _cross_entropy[(clients,)](
        scores, labels, losses, gradient, rows, classes, width, num_warps=1 if width <= 32 else 4
    )
    return losses, gradient
