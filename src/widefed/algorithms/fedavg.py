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
    """Federated averaging, and the base class of every algorithm.

    Client k goes from the global weights w to w_k by local steps. With q_k as its share of the cohort's
    aggregation weight and α as `server_lr`, the server's step is

        w ← w + α Σ q_k (w_k − w).

    To write an algorithm, override the methods that your idea changes. The weights are one flat vector of
    the d trained parameters. Except for `loss`, a client's methods are called for n clients at once, on
    vectors of the shape [n, d]. From McMahan et al. 2017.

    Example:
        >>> import widefed
        >>> class Signs(widefed.algorithms.FedAvg):
        ...     def client_update(self, client, trained):
        ...         return {"update": (trained - client.start).sign()}
        >>> result = widefed.run(algorithm=Signs(), model="linear", server_lr=0.01, rounds=5)
        >>> result.summary["test_accuracy"] > 0.5
        True
    """

    name = "fedavg"
    #: The default of the setting `server_lr`.
    default_server_lr: ClassVar[float] = 1.0
    #: The default of the setting `weighting`.
    default_weighting: ClassVar[Literal["examples", "uniform"]] = "examples"
    #: Whether a client takes exactly one plain step in a round.
    single_gradient: ClassVar[bool] = False
    #: Whether its formulas treat a client's update as the learning rate times a sum of gradients.
    needs_sgd: ClassVar[bool] = False
    #: Whether the server's state must stay the weighted sum of all the clients'.
    tracks_clients: ClassVar[bool] = False
    #: Whether `server_update` reads each client's message, so that all of a round's are held in memory.
    reads_messages: ClassVar[bool] = False
    # A built-in algorithm sets this to have the global generators seeded. For a user's, they always are.
    draws_random_numbers: ClassVar[bool] = False

    def server_state(self, weights: Tensor) -> Named:
        """The server's state before the first round, as tensors by name."""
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
        """A pair (λ, c), by which each gradient g of this round becomes g + λ·weights + c."""
        return 0.0, client.start.new_zeros(client.start.shape[-1])

    def gradient(self, client: Client, weights: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> Tensor:
        """What the optimiser steps along from `weights`. `gradient_at` differentiates this step's batches."""
        return gradient_at(weights)

    def client_update(self, client: Client, trained: Tensor) -> Named:
        """A client's message. Its entry "update" has the shape of the weights, and it may have others."""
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
        """Override this to have each client also train a personal model, with this `correction`."""
        raise NotImplementedError

    def personal_weights(self, client: Client) -> Tensor:
        """Override this to give each client a personal model, with the weights that this returns."""
        raise NotImplementedError

    def bid(self, client: Client, trained: Tensor) -> Tensor:
        """Override this to have each client send a number first. Only the highest bidder then uploads."""
        raise NotImplementedError

    def has_own(self, function: str) -> bool:
        """Whether this algorithm overrides FedAvg's method of that name."""
        return getattr(type(self), function) is not getattr(FedAvg, function)


FUNCTIONS = tuple(
    name for name, value in vars(FedAvg).items() if callable(value) and name[0] != "_" and name != "has_own"
)


@dataclass(frozen=True)
class FedSGD(FedAvg):
    """FedAvg with one plain gradient step on each client.

        w ← w − αη Σ q_k ∇F_k(w)

    With full batches and every client, it is gradient descent on the pooled rows. From McMahan et al. 2017.
    """

    name = "fedsgd"
    single_gradient = True
