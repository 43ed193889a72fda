"""Algorithms that correct client drift.

Client k goes from w to w_k at learning rate η, and Δ_k = w_k − w. A bar is the cohort's weighted mean, s is
the cohort's share of all clients' weight, and α is `server_lr`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.algorithms.fedavg import Correction, FedAvg
from widefed.algorithms.views import UPDATE, Client, Named, Server
from widefed.parts import NonNegative, Positive


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg with a proximal term, which keeps each client near the global weights.

    Client k minimises

        F_k(v) + (μ/2)‖v − w‖²

    over its weights v. From Li et al. 2020.

    Args:
        mu: The strength μ of the proximal term. At 0, this is FedAvg.

    Example:
        >>> import widefed
        >>> algorithm = widefed.algorithms.FedProx(mu=0.1)
        >>> widefed.run(algorithm=algorithm, model="linear", rounds=2).settings["algorithm"]
        'fedprox:mu=0.1'
    """

    name = "fedprox"
    mu: NonNegative = 0.01

    def correction(self, client: Client) -> Correction:
        return self.mu, -self.mu * client.start


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """SCAFFOLD, which corrects client drift with control variates.

    The server holds a control variate c, and client k holds c_k. The client steps along g − c_k + c in
    place of the gradient g. Then

        δ_k = −Δ_k/(ηa_k) − c,   c_k ← c_k + δ_k,   c ← c + s·δ̄,

    where a_k is its effective number of steps. Sending the control variates doubles the bytes. This is
    option II of Karimireddy et al. 2020.
    """

    name = "scaffold"
    needs_sgd = True
    tracks_clients = True

    def server_state(self, weights: Tensor) -> Named:
        return {"control": torch.zeros_like(weights)}

    def client_state(self, weights: Tensor) -> Named:
        return {"control": torch.zeros_like(weights)}

    def broadcast(self, state: Named) -> Named:
        return {"control": state["control"]}

    def correction(self, client: Client) -> Correction:
        return 0.0, client.received["control"] - client.state["control"]

    def client_update(self, client: Client, trained: Tensor) -> Named:
        update = trained - client.start
        change = torch.addcdiv(-client.received["control"], update, -client.lr * client.effective_steps)
        return {UPDATE: update, "control": change}

    def remember(self, client: Client, trained: Tensor, sent: Named) -> Named:
        return {"control": client.state["control"] + sent["control"]}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        control = server.state["control"] + server.share * aggregate["control"]
        return server.weights + server.lr * aggregate[UPDATE], {"control": control}


@dataclass(frozen=True)
class FedNova(FedAvg):
    """Normalised averaging, for clients that take unequal numbers of steps.

        w ← w + α·ā·mean(Δ_k/a_k)

    Here a_k is client k's effective number of steps. From Wang et al. 2020.
    """

    name = "fednova"
    needs_sgd = True

    def client_update(self, client: Client, trained: Tensor) -> Named:
        return {UPDATE: (trained - client.start) / client.effective_steps, "steps": client.effective_steps}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        return server.weights + server.lr * aggregate["steps"] * aggregate[UPDATE], {}


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """FedAvg with a dynamic regulariser, which aligns the clients' optima with the global one.

    Client k holds g_k, and minimises

        F_k(v) − ⟨g_k, v⟩ + (a/2)‖v − w‖².

    The server holds h. After local training,

        g_k ← g_k − aΔ_k,   h ← h − a·s·Δ̄,   w ← w + α(Δ̄ − h/a).

    From Acar et al. 2021.

    Args:
        alpha: The strength a of the regulariser.
    """

    name = "feddyn"
    tracks_clients = True
    alpha: Positive = 0.1

    def server_state(self, weights: Tensor) -> Named:
        return {"gradient": torch.zeros_like(weights)}

    def client_state(self, weights: Tensor) -> Named:
        return {"gradient": torch.zeros_like(weights)}

    def correction(self, client: Client) -> Correction:
        return self.alpha, -client.state["gradient"].add(client.start, alpha=self.alpha)

    def remember(self, client: Client, trained: Tensor, sent: Named) -> Named:
        # From what arrived, so that h stays the mean of the g_k under compression too.
        return {"gradient": client.state["gradient"].sub(sent[UPDATE], alpha=self.alpha)}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        gradient = server.state["gradient"] - self.alpha * server.share * aggregate[UPDATE]
        step = aggregate[UPDATE] - gradient / self.alpha
        return server.weights + server.lr * step, {"gradient": gradient}
