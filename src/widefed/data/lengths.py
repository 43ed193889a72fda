"""Ordering padded texts by length, so that a batch of neighbours needs little padding."""

from collections.abc import Iterable

import torch
from torch import Tensor


def longest_first(masks: Iterable[Tensor], at_least: int = 1) -> tuple[Tensor, Tensor]:
    """The texts' positions from the longest to the shortest, and each text's length, both on the CPU.

    `masks` are the attention masks, a block of rows at a time. A text ends after its last token.
    """
    ends = [(mask.bool() * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1) for mask in masks]
    lengths = torch.cat(ends).clamp(min=at_least).cpu()
    return lengths.argsort(descending=True, stable=True), lengths
