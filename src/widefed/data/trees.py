"""Pytrees: a tensor, or a dict or tuple of pytrees. A batch's inputs are one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Tree = Tensor | Any  # Usually a tensor, and type-checked as one.


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each tensor of `tree`, with the tensors at the same place in the `others`."""
    if isinstance(tree, dict):
        return {key: map_tensors(function, tree[key], *(each[key] for each in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_tensors(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]


def with_leaves(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """The inverse of `leaves`: these tensors in the structure of `tree`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
