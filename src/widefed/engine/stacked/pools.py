"""One pool of rows for a stack whose runs have each encoded the same table in their own way."""

from collections.abc import Sequence

import torch

from widefed import memory
from widefed.data.federation import Examples, Indices, offsets_of


class Pools:
    def __init__(self, sets: Sequence[Examples]) -> None:
        self._distinct = {id(each.inputs): each for each in sets}
        pools = list(self._distinct.values())
        starts = offsets_of([len(each.inputs) for each in pools])
        self._starts = dict(zip(self._distinct, starts.tolist(), strict=False))
        self.joined = first = sets[0]
        if len(pools) > 1:
            needed = sum(each.inputs.nbytes for each in pools)
            memory.require(
                needed, first.inputs.device, "holding each seed's data", "Use fewer seeds at once."
            )
            inputs, targets = (
                torch.cat([each.inputs for each in pools]),
                torch.cat([each.targets for each in pools]),
            )
            self.joined = first.over(inputs, targets)

    def held_by(self, data: Examples, client: int) -> Indices:
        """The client's rows, as `joined` numbers them."""
        rows: Indices = data.held_by(client) + self._starts[id(data.inputs)]
        return rows
