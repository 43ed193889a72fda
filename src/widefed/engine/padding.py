"""Texts of unequal length are stored padded on the right. A batch needs only its longest's columns."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from widefed.data.federation import Examples, Indices
from widefed.data.lengths import longest_first
from widefed.data.trees import Tree

MASK = "attention_mask"
# The entries that go with the mask. Any other may hold a second sequence, of another length.
PER_TOKEN = (MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds", "special_tokens_mask")
# A stack rounds widths up, so that it traces few of them: to a multiple of 8, and by under a quarter.
SMALLEST_STEP = 8
MASKS_AT_ONCE = 1024


def mask_of(inputs: Tree) -> Tensor | None:
    mask = inputs.get(MASK) if isinstance(inputs, dict) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def columns_in_use(mask: Tensor) -> int:
    """Up to the last one that any row uses."""
    used = mask.any(0).nonzero()
    return int(used[-1]) + 1 if len(used) else 1


def longest(inputs: Any) -> int:
    return columns_in_use(inputs[MASK])


def by_length(data: Examples, rows: Indices) -> tuple[Indices, Indices]:
    """An order of `rows` in which a batch needs little padding, from the longest text, and their lengths."""
    blocks = (rows[first : first + MASKS_AT_ONCE] for first in range(0, len(rows), MASKS_AT_ONCE))
    inputs: Iterator[Any] = (data.take(block)[0] for block in blocks)
    order, lengths = longest_first(each[MASK] for each in inputs)
    return order.numpy(), lengths.numpy()


def rounded_up(width: int) -> int:
    step = max(SMALLEST_STEP, 1 << max(0, width.bit_length() - 3))
    return -(-width // step) * step


def cut_to(inputs: Any, width: int) -> Tree:
    """Views of the first `width` columns of the mask, and of the entries that go with it."""
    columns = inputs[MASK].shape[1:]
    return {
        key: each[:, :width] if key in PER_TOKEN and each.shape[1:2] == columns else each
        for key, each in inputs.items()
    }
