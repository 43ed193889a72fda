"""One pool of rows for a stack whose runs have encoded or labelled the same rows in different ways."""

from collections.abc import Sequence

import torch

from widefed import memory
from widefed.data.federation import Examples, Indices


class Pools:
    def __init__(self, sets: Sequence[Examples], rows_per_step: int) -> None:
        self.rows_per_step = rows_per_step
        self._sets = sets  # Kept, so that the identities of their tensors stay theirs.
        self._starts: dict[tuple[int, int], int] = {}
        pools: list[Examples] = []
        for each in sets:
            start = 0
            for pool in pools:
                if each.inputs is pool.inputs and (
                    each.targets is pool.targets or each.targets.equal(pool.targets)
                ):
                    break
                start += len(pool.inputs)
            else:
                pools.append(each)
            self._starts[id(each.inputs), id(each.targets)] = start
        self.joined = first = sets[0]
        if len(pools) > 1:
            needed = sum(each.inputs.nbytes for each in pools)
            memory.require(needed, first.inputs.device, "holding each run's data", "Use fewer runs or rows.")
            inputs, targets = (
                torch.cat([each.inputs for each in pools]),
                torch.cat([each.targets for each in pools]),
            )
            self.joined = first.over(inputs, targets)

    def held_by(self, data: Examples, client: int) -> Indices:
        """The client's rows, as `joined` numbers them."""
        rows: Indices = data.held_by(client) + self._starts[id(data.inputs), id(data.targets)]
        return rows
