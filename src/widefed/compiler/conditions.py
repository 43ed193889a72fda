"""Deciding, before a graph runs, whether its inputs would take the branches that it was recorded with."""

from collections.abc import Sequence

from torch import Tensor

from widefed.compiler.batching import StackedGraph
from widefed.compiler.graphs import Branch


class Conditions:
    def __init__(self, branches: Sequence[Branch], first: int) -> None:
        """No condition reads any of the graph's inputs before the position `first`."""
        self._branches = [
            (StackedGraph(each.condition, {}), [position - first for position in each.inputs], each.taken)
            for each in branches
        ]

    def __bool__(self) -> bool:
        return bool(self._branches)

    def hold_for(self, stacks: Sequence[Tensor]) -> list[bool]:
        """For each row of the stacks of the inputs from `first` on."""
        holds = [True] * len(stacks[0])
        for condition, positions, taken in self._branches:
            if any(holds):
                values = condition([stacks[position] for position in positions])[0].flatten().tolist()
                holds = [so_far and bool(value) == taken for so_far, value in zip(holds, values, strict=True)]
        return holds
