"""What an algorithm's functions see of the clients and of the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

# Tensors by name: a message, or what is remembered between rounds.
Named = Mapping[str, Tensor]
# The one entry that every client's message has. It is as long as the weights.
UPDATE = "update"


@dataclass(frozen=True)
class Client:
    """n clients at once, one to a row. With d weights, a vector is [n, d] and a number is [n, 1]."""

    start: Tensor  # The weights that local training starts from.
    received: Named  # What the server broadcast beside them. It has no axis for the clients.
    state: Named  # What each remembers.
    examples: Tensor
    steps: Tensor
    effective_steps: Tensor  # How far a constant gradient of 1 moves a weight, in units of `lr`.
    lr: float
    round: int
    layers: tuple[int, ...]  # Each trained parameter's size, for `vector.split(layers, -1)`.
    scorer: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def score(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss and accuracy at `weights`, on its training rows. Accuracy may be NaN."""
        if self.scorer is None:
            raise ValueError("client.score cannot be used within a local step")
        return self.scorer(weights.expand_as(self.start))

    def during_step(self, rows: slice) -> Self:
        """Those of the clients that are taking a step."""
        columns = {
            name: getattr(self, name)[rows] for name in ("start", "examples", "steps", "effective_steps")
        }
        state = {name: values[rows] for name, values in self.state.items()}
        return replace(self, **columns, state=state, scorer=None)


@dataclass(frozen=True)
class Server:
    weights: Tensor  # [d]
    state: Named
    lr: float  # `server_lr`
    round: int
    layers: tuple[int, ...]
    share: float  # The weight of the clients whose updates were accepted, over that of all clients.
