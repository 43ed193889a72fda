"""The calls that lead from a model's features to its outputs, in a form that runs at any batch size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

from torch import Tensor, nn

from widefed.data.trees import tree_leaves, tree_unflatten


class NotSeparable(Exception):
    """The model has no frozen part whose features could be reused."""


@dataclass(frozen=True)
class Computed:
    """A tensor by its number. The features come first, and then what each call writes and returns."""

    number: int


@dataclass(frozen=True)
class Named:
    """One of the model's parameters, buffers or submodules."""

    name: str


@dataclass(frozen=True)
class PerRow:
    """A number that is this multiple of the batch size."""

    factor: int


@dataclass(frozen=True)
class Call:
    target: Named | Callable[..., Any]
    structure: Any  # Of (args, kwargs).
    arguments: Sequence[Any]  # The leaves of that structure.
    written: Sequence[int]  # The positions of the arguments that the call changes.


@dataclass(frozen=True, eq=False)
class Program:
    calls: Sequence[Call]  # The last one returns the outputs.

    def __deepcopy__(self, _memo: object) -> Self:
        """It never changes, and some of PyTorch's methods cannot be copied."""
        return self

    def names(self) -> set[str]:
        leaves = (each for call in self.calls for each in (call.target, *call.arguments))
        return {each.name for each in leaves if isinstance(each, Named)}

    def run(self, module: nn.Module, features: Sequence[Tensor]) -> Any:
        values, rows = list(features), features[0].shape[0]
        written = {call.arguments[position] for call in self.calls for position in call.written}
        # A step may use its batch twice.
        values = [each.clone() if Computed(number) in written else each for number, each in enumerate(values)]

        def resolved(leaf: Any) -> Any:
            if isinstance(leaf, Computed):
                return values[leaf.number]
            if isinstance(leaf, Named):
                return attrgetter(leaf.name)(module)
            return leaf.factor * rows if isinstance(leaf, PerRow) else leaf

        for call in self.calls:
            leaves = [resolved(each) for each in call.arguments]
            args, kwargs = tree_unflatten(leaves, call.structure)
            result = resolved(call.target)(*args, **kwargs)
            values += [leaves[position] for position in call.written]
            values += [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        return result


def for_any_batch(first: Program, second: Program, sizes: tuple[int, int]) -> Program:
    """From recordings at two batch sizes, which may differ only in multiples of those sizes."""

    def merged(ours: Any, theirs: Any) -> Any:
        if ours is theirs or (not isinstance(ours, Tensor) and type(ours) is type(theirs) and ours == theirs):
            return ours
        if type(ours) is type(theirs) is int and divmod(ours, sizes[0]) == (theirs / sizes[1], 0):
            return PerRow(ours // sizes[0])
        raise NotSeparable("the trained part depends on the batch's size or values")

    forms = [[replace(call, arguments=()) for call in each.calls] for each in (first, second)]
    if forms[0] != forms[1]:
        raise NotSeparable("the trained part makes other calls for another batch")
    pairs = zip(first.calls, second.calls, strict=True)
    return Program([replace(a, arguments=list(map(merged, a.arguments, b.arguments))) for a, b in pairs])
