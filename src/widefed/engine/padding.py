"""Texts of unequal length are stored padded on the right. A batch needs only its longest's columns."""

from typing import Any

from torch import Tensor

from widefed.data.trees import Tree

MASK = "attention_mask"
# The entries that go with the mask. Any other may hold a second sequence, of another length.
PER_TOKEN = (MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds", "special_tokens_mask")
# A stack rounds widths up, so that it traces few of them: to a multiple of 8, and by under a quarter.
SMALLEST_STEP = 8


def mask_of(inputs: Tree) -> Tensor | None:
    mask = inputs.get(MASK) if isinstance(inputs, dict) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def columns_in_use(mask: Tensor) -> int:
    """Up to the last one that any row uses."""
    used = mask.any(0).nonzero()
    return int(used[-1]) + 1 if len(used) else 1


def longest(inputs: Any) -> int:
    return columns_in_use(inputs[MASK])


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
