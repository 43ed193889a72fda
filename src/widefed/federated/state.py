"""The state of a run between two rounds, and its form in a checkpoint."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.algorithms.views import Named
from widefed.engine.learner import ModelState
from widefed.federated.client_states import ClientStates
from widefed.randomness import Purpose, secret_seed

NEVER_EXHAUSTED = np.iinfo(np.int64).max


class ServerMessage(NamedTuple):
    """What the server sent out in one round."""

    model: ModelState
    broadcast: Named


class PendingReply(NamedTuple):
    """A client that is still training, in an asynchronous run."""

    due: float
    round_number: int  # In which it was sent the model.
    client: int
    drops_out: bool


class RoundModel(NamedTuple):
    """The global model after a round."""

    round_number: int
    model: ModelState


@dataclass(frozen=True)
class Spending:
    """What the clients have spent under DP-SGD. Each array has an entry for each client."""

    steps: NDArray[np.int64]
    exhausted_in: NDArray[np.int64]  # The round after which its budget allowed no further step.
    epsilon: float  # The largest of the clients'.

    @property
    def has_budget(self) -> NDArray[np.bool_]:
        return np.equal(self.exhausted_in, NEVER_EXHAUSTED)


@dataclass(frozen=True)
class TrainState:
    model: ModelState
    server: Named
    clients: ClientStates
    secret: bytes = field(default=b"", repr=False)  # If set, it replaces the seed in every draw of a round.
    clock: float = 0.0
    pending: tuple[PendingReply, ...] = ()
    sent: Mapping[int, ServerMessage] = field(default_factory=dict)  # By round, for the pending replies.
    # Why the run went back to an earlier model. The other state could not go back, so it cannot resume.
    failure: str | None = None
    # On the validation rows, if keep or patience needs them.
    best_round: int = 0
    lowest_loss_round: int = 0
    best_model: ModelState | None = None  # Unless keep is last.
    spending: Spending | None = None  # Only under DP-SGD.

    def seed_of_round(self, seed: int, round_number: int) -> int:
        """A secret seeds the batches too, because a client's draws can depend on who else trains."""
        return secret_seed(self.secret, Purpose.BATCHES, round_number) if self.secret else seed

    def tensors(self) -> dict[str, Tensor]:
        """Everything but the model, for a checkpoint. They are not copies, and may share memory."""
        tensors = {f"server/{name}": value for name, value in self.server.items()}
        for number, (model, broadcast) in self.sent.items():
            tensors[f"sent/{number}/weights/"] = model.weights
            tensors |= {f"sent/{number}/buffers/{name}": value for name, value in model.buffers.items()}
            tensors |= {f"sent/{number}/broadcast/{name}": value for name, value in broadcast.items()}
        if self.best_round:
            tensors["run/best_round"] = torch.tensor(self.best_round)
            tensors["run/lowest_loss_round"] = torch.tensor(self.lowest_loss_round)
        if self.best_model:
            tensors["best/weights/"] = self.best_model.weights
            tensors |= {f"best/buffers/{name}": value for name, value in self.best_model.buffers.items()}
        if self.spending:
            tensors["spent/steps"] = torch.from_numpy(self.spending.steps)
            tensors["spent/exhausted_in"] = torch.from_numpy(self.spending.exhausted_in)
            tensors["spent/epsilon"] = torch.tensor(self.spending.epsilon, dtype=torch.float64)
        tensors["run/secret"] = torch.tensor(list(self.secret), dtype=torch.uint8)
        if self.failure:
            tensors["run/failure"] = torch.tensor(list(self.failure.encode()), dtype=torch.uint8)
        tensors["run/clock"] = torch.tensor(self.clock, dtype=torch.float64)
        tensors["run/flights"] = torch.tensor(self.pending, dtype=torch.float64)
        for name, (clients, rows) in self.clients.tables().items():
            tensors |= {f"holders/{name}": torch.from_numpy(clients), f"rows/{name}": rows}
        return tensors

    def restored(self, model: ModelState, tensors: Mapping[str, Tensor], is_owned: NDArray[np.bool_]) -> Self:
        """Call this on a run's first state, whose tables are empty. They get the clients `is_owned`."""
        device, groups = model.weights.device, _grouped(tensors)

        def own(named: Named) -> dict[str, Tensor]:
            return {name: value.to(device, copy=True) for name, value in named.items()}

        for name, clients in groups["holders"].items():
            self.clients.restore(name, clients.numpy(), groups["rows"][name], is_owned, device)
        sent = {int(number): _grouped(own(parts)) for number, parts in _grouped(groups["sent"]).items()}
        run, spent = groups["run"], {name: each.numpy().copy() for name, each in groups["spent"].items()}
        return replace(
            self,
            model=model,
            server=own(groups["server"]),
            secret=bytes(run["secret"].tolist()),
            failure=bytes(run["failure"].tolist()).decode() if "failure" in run else None,
            best_round=int(run.get("best_round", 0)),
            lowest_loss_round=int(run.get("lowest_loss_round", 0)),
            best_model=best_model_in(tensors, device),
            spending=self.spending
            and Spending(spent["steps"], spent["exhausted_in"], float(spent["epsilon"])),
            clock=float(run["clock"]),
            pending=tuple(
                PendingReply(due, int(at), int(k), bool(out)) for due, at, k, out in run["flights"].tolist()
            ),
            sent={
                number: ServerMessage(ModelState(parts["weights"][""], parts["buffers"]), parts["broadcast"])
                for number, parts in sent.items()
            },
        )


def best_model_in(tensors: Mapping[str, Tensor], device: torch.device) -> ModelState | None:
    """The model of the best round, from what `TrainState.tensors` gave."""
    parts = _grouped({name: each.to(device, copy=True) for name, each in _grouped(tensors)["best"].items()})
    return ModelState(parts["weights"][""], parts["buffers"]) if parts else None


def _grouped(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """By what stands before a name's first slash."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = value
    return groups
