"""What trained clients return to the server."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from widefed.algorithms.aggregation import all_finite, finite_rows
from widefed.algorithms.views import Named
from widefed.data.federation import Indices


@dataclass(frozen=True)
class Replies:
    """Each tensor has a row for each of `clients`."""

    clients: Indices
    message: Named
    buffers: Named
    new_state: Named  # The clients keep this if the server accepts their message.
    local_parameters: Named  # They keep these even if their bid loses.
    scalars: Named  # "loss_sums", and "bid" if the algorithm has one.

    def finite(self) -> NDArray[np.bool_]:
        """For each client, whether its message and what it keeps are finite, and its bid is a number."""
        finite = np.ones(len(self.clients), bool)
        for stack in (*self.message.values(), *self.new_state.values(), *self.local_parameters.values()):
            if not all_finite(stack):
                finite &= finite_rows(stack).cpu().numpy()
        return finite & ~self.scalars["bid"].isnan().cpu().numpy() if "bid" in self.scalars else finite

    def only(self, chosen: NDArray[np.bool_] | Indices) -> Self:
        """A copy of the chosen rows."""
        rows = torch.from_numpy(chosen)
        groups = self.message, self.buffers, self.new_state, self.local_parameters, self.scalars
        return type(self)(
            self.clients[chosen], *({name: each[rows] for name, each in group.items()} for group in groups)
        )

    def as_sent(self, device: torch.device | str) -> Self:
        """A copy without what stays on the clients."""
        message, buffers, scalars = (
            {name: each.to(device, copy=True) for name, each in group.items()}
            for group in (self.message, self.buffers, self.scalars)
        )
        return type(self)(self.clients, message, buffers, {}, {}, scalars)
