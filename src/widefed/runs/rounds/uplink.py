"""From trained clients to what reaches the server: the algorithm's message, faults, compression, clipping."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.algorithms.aggregation import finite_rows
from widefed.algorithms.views import UPDATE, Named
from widefed.data.federation import Indices
from widefed.engine.work import Trained
from widefed.randomness import Purpose, stream
from widefed.runs.rounds.errands import REMEMBERED, Errand

# The table of what compression has left out so far.
RESIDUAL = "residual"


@dataclass(frozen=True)
class Replies:
    """Of some clients, one to a row."""

    clients: Indices
    message: Named  # Without the entries that stay local.
    buffers: Named
    remembered: Named  # Their new rows, by table, if the message is accepted.
    kept: Named  # Their new rows, by table, whether or not it is asked for.
    numbers: Named  # The loss_sums, and any bid.

    def finite(self) -> Tensor:
        stacks = [*self.message.values(), *self.remembered.values(), *self.kept.values()]
        sound = torch.stack([finite_rows(stack) for stack in stacks]).all(0)
        return sound & ~self.numbers["bid"].isnan() if "bid" in self.numbers else sound

    def only(self, chosen: NDArray[np.bool_] | Indices) -> Self:
        """A copy."""
        rows = torch.from_numpy(chosen)
        groups = self.message, self.buffers, self.remembered, self.kept, self.numbers
        return type(self)(
            self.clients[chosen], *({name: each[rows] for name, each in group.items()} for group in groups)
        )

    def as_sent(self, device: torch.device | str) -> Self:
        """A copy without what stays on the clients."""
        message, buffers, numbers = (
            {name: each.to(device, copy=True) for name, each in group.items()}
            for group in (self.message, self.buffers, self.numbers)
        )
        return type(self)(self.clients, message, buffers, {}, {}, numbers)


def reply(errand: Errand, trained: Trained, faulty: Indices) -> Replies:
    experiment, clients = errand.experiment, trained.clients
    recipe, sharing, vectors = experiment.recipe, experiment.sharing, experiment.messages.vectors

    def streams(purpose: Purpose, among: Indices) -> Iterator[np.random.Generator]:
        return (stream(errand.seed, purpose, errand.round_number, k) for k in among.tolist())

    client, algorithm = errand.finished(trained), recipe.algorithm
    whole = algorithm.client_update(client, trained.weights)
    experiment.messages.require_usual(whole, len(clients))
    message = {key: sharing.narrowed(value) if key in vectors else value for key, value in whole.items()}
    update, remembered = message[UPDATE], {}
    if recipe.faults and len(faulty) and (wrong := np.isin(clients, faulty)).any():
        rows = torch.from_numpy(np.flatnonzero(wrong)).to(update.device)
        corrupted = recipe.faults.corrupt(update[rows], streams(Purpose.FAULTS, clients[wrong]))
        update = update.index_copy(0, rows, corrupted)
    if recipe.compressor.feeds_back:
        update = update + errand.states.read(RESIDUAL, clients, torch.zeros_like(update[:1]))
    sent = recipe.compressor.apply(update, streams(Purpose.COMPRESSION, clients))
    if recipe.compressor.feeds_back:
        remembered[RESIDUAL] = update - sent
    # Last, so that the bound holds for exactly what is summed.
    message[UPDATE] = recipe.privacy.clipped(sent) if recipe.privacy else sent
    if client.state:
        arrived = {key: sharing.widened(value) if key in vectors else value for key, value in message.items()}
        # The executor reuses its memory, which a state could be a view of.
        state = algorithm.remember(client, trained.weights, arrived)
        remembered |= {
            REMEMBERED + key: value.to(client.state[key], copy=True) for key, value in state.items()
        }
    numbers = {"loss_sums": trained.loss_sums}
    if algorithm.has_own("bid"):
        numbers["bid"] = algorithm.bid(client, trained.weights).flatten()
    kept = sharing.local_rows(trained.weights, trained.buffers)
    return Replies(clients, message, trained.buffers, remembered, kept, numbers)
