"""What an algorithm's functions see of the clients and of the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

# Tensors by name: a message, or what is remembered between rounds.
Named = Mapping[str, Tensor]
# The one entry that every client's message has. It is as long as the weights.
UPDATE = "update"


def _outside_a_run(_argument: object) -> Any:
    raise ValueError("This view was made outside a run, so it has no model and no rows")


@dataclass(frozen=True)
class Client:
    """Several clients at once, as an algorithm's methods see them.

    With n clients and d weights, a vector has the shape [n, d] and a number has the shape [n, 1].
    """

    start: Tensor  #: The weights that local training starts from.
    received: Named  #: What the server broadcast beside them. It has no axis for the clients.
    state: Named  #: What each remembers between rounds.
    examples: Tensor  #: Each one's number of training rows.
    steps: Tensor  #: How many steps each takes in this round.
    effective_steps: Tensor  #: How far a constant gradient of 1 moves a weight, in units of `lr`.
    lr: float  #: The clients' learning rate in this round.
    round: int  #: The current round, from 1.
    layers: tuple[int, ...]  #: Each trained parameter's size, for `vector.split(layers, -1)`.
    scorer: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    #: Each one's position among the clients, from 0.
    id: Tensor = field(default_factory=lambda: torch.zeros(1, 1, dtype=torch.int64))
    #: A copy of the model in evaluation mode, with these [d] weights and the global model's buffers.
    model_with: Callable[[Tensor], nn.Module] = _outside_a_run
    reader: Callable[[int], tuple[Any, Tensor]] = _outside_a_run

    def rows(self) -> list[tuple[Any, Tensor]]:
        """A copy of each client's training inputs and targets, without augmentation."""
        return [self.reader(client) for client in self.id.flatten().tolist()]

    def score(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss and accuracy at `weights`, on its training rows. Accuracy may be NaN."""
        if self.scorer is None:
            raise ValueError("client.score cannot be used within a local step")
        return self.scorer(weights.expand_as(self.start))

    def during_step(self, rows: slice | Tensor) -> Self:
        """Those of the clients that are taking a step."""
        columns = {
            name: getattr(self, name)[rows]
            for name in ("start", "examples", "steps", "effective_steps", "id")
        }
        state = {name: values[rows] for name, values in self.state.items()}
        return replace(self, **columns, state=state, scorer=None)


class AcceptedMessages(NamedTuple):
    """Those of a round, one to a row, in client order."""

    messages: Named
    senders: Tensor
    examples: Tensor


@dataclass(frozen=True)
class Server:
    """The server, as an algorithm's `select` and `server_update` see it.

    `messages`, `senders` and `examples` can be read only in `server_update`, and only if the algorithm sets
    `reads_messages`.
    """

    weights: Tensor  #: The global weights before this round's step, of the shape [d].
    state: Named  #: What it remembers between rounds.
    lr: float  #: The setting `server_lr`.
    round: int  #: The current round, from 1.
    layers: tuple[int, ...]  #: Each trained parameter's size.
    #: The accepted clients' share of all clients' aggregation weight. In `select`, it is the sampling rate.
    share: float
    clients: int = 1  #: How many clients there are in all.
    model_with: Callable[[Tensor], nn.Module] = _outside_a_run  #: As `Client.model_with`.
    accepted: AcceptedMessages | None = None

    @property
    def messages(self) -> Named:
        """Each entry of the accepted messages, with a row for each of the n senders."""
        return self._read().messages

    @property
    def senders(self) -> Tensor:
        """The n senders' ids, in ascending order."""
        return self._read().senders

    @property
    def examples(self) -> Tensor:
        """The n senders' numbers of training rows."""
        return self._read().examples

    def _read(self) -> AcceptedMessages:
        if self.accepted is None:
            raise ValueError("Only server_update sees single messages, and only with reads_messages = True")
        return self.accepted
