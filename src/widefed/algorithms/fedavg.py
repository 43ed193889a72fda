"""FedAvg, which supplies every function that another algorithm leaves alone.

The functions are pure. Weights are flat vectors on the last axis, so one formula serves any stack of clients.
Only `loss` is written for one client, and the executor stacks it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from widefed.algorithms.candidates import Candidates, Ids
from widefed.algorithms.local_client import LocalClient
from widefed.algorithms.views import UPDATE, Client, Named, Server
from widefed.parts import Part

# (λ, c), which stand for the gradient + λ·w + c. λ is one number, or one for each client.
Correction = tuple[float | Tensor, Tensor]


@dataclass(frozen=True)
class FedAvg(Part):
    """w ← w + α Σ q_k (w_k − w), where client k reaches w_k from w by local steps."""

    name = "fedavg"
    default_server_lr: ClassVar[float] = 1.0
    default_weighting: ClassVar[Literal["examples", "uniform"]] = "examples"
    single_gradient: ClassVar[bool] = False
    # Its formulas treat a client's update as the learning rate times a sum of gradients.
    needs_sgd: ClassVar[bool] = False
    # The server's state must stay the weighted sum of all the clients'.
    tracks_clients: ClassVar[bool] = False
    # `server_update` reads each client's message, so all of a round's are held in memory.
    reads_messages: ClassVar[bool] = False
    # A built-in algorithm sets this to have the global generators seeded. For a user's, they always are.
    draws_random_numbers: ClassVar[bool] = False

    def server_state(self, weights: Tensor) -> Named:
        """What the server remembers at first."""
        return {}

    def client_state(self, weights: Tensor) -> Named:
        """What a client remembers when it first takes part, given the global weights of that time."""
        return {}

    def select(self, server: Server, clients: Candidates) -> Ids:
        """The ids of those who take part in this round, at most `clients.cohort_size` of them."""
        return clients.sample(clients.cohort_size)

    def broadcast(self, state: Named) -> Named:
        """What the server sends beside its weights, given its state."""
        return {}

    def loss(self, client: LocalClient, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        """What a local step minimises, on one batch of one client."""
        return client.criterion(client.outputs(model, inputs), targets)

    def correction(self, client: Client) -> Correction:
        """What is added to every gradient of this round."""
        return 0.0, client.start.new_zeros(client.start.shape[-1])

    def gradient(self, client: Client, weights: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> Tensor:
        """What the optimiser steps along from `weights`. `gradient_at` differentiates this step's batches."""
        return gradient_at(weights)

    def client_update(self, client: Client, trained: Tensor) -> Named:
        """What a client sends."""
        return {UPDATE: trained - client.start}

    def remember(self, client: Client, trained: Tensor, sent: Named) -> Named:
        """A client's next state, once its message is accepted. `sent` is that message as it arrived."""
        return client.state

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        """The next global weights and state. `aggregate` has each entry of the messages, combined."""
        return server.weights.add(aggregate[UPDATE], alpha=server.lr), server.state

    def kept_local(self, model: nn.Module) -> Collection[str]:
        """The names of the parameters and buffers that never leave a client."""
        return ()

    def personal_correction(self, client: Client) -> Correction:
        """If this is replaced, each client also trains a model of its own, with this correction."""
        raise NotImplementedError

    def personal_weights(self, client: Client) -> Tensor:
        """If this is replaced, each client has a model of its own with these weights, which it computes."""
        raise NotImplementedError

    def bid(self, client: Client, trained: Tensor) -> Tensor:
        """If this is replaced, each client first sends this number, and only the highest sends more."""
        raise NotImplementedError

    def has_own(self, function: str) -> bool:
        """Whether it replaces FedAvg's function of that name."""
        return getattr(type(self), function) is not getattr(FedAvg, function)


FUNCTIONS = tuple(
    name for name, value in vars(FedAvg).items() if callable(value) and name[0] != "_" and name != "has_own"
)


@dataclass(frozen=True)
class FedSGD(FedAvg):
    """w ← w − αη Σ q_k ∇F_k(w), which is FedAvg with one plain step on each client."""

    name = "fedsgd"
    single_gradient = True
