"""Pytrees: a tensor, or a dict or tuple of pytrees. PyTorch's functions for them are not yet public."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["Tree", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

Tree = Tensor | Any  # Usually a tensor, and type-checked as one.
