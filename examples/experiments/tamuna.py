"""TAMUNA (Condat et al. 2023): local steps with control variates, and uploads of only some coordinates.

The c clients of a round take L ~ Geometric(p) steps along ∇f_i − h_i. Each coordinate is then taken from
exactly s of them, by masks q_i, so that x̄ = Σ q_i·x_i / s. Last, h_i ← h_i + (η/γ)·q_i·(x̄ − x_i).

A client would learn x̄ only after its round, so here the server masks the uploads and keeps every h_i. The
iterates are TAMUNA's, but the counts of bytes are not. `local_steps` is the largest L.
"""

from dataclasses import dataclass

import torch
from torch.nn.utils import parameters_to_vector

from widefed.algorithms import FedAvg


@dataclass(frozen=True)
class TAMUNA(FedAvg):
    needs_sgd = True
    reads_messages = True
    clients: int = 10  # At least the run's number.
    sparsity: int = 4  # s
    p: float = 1 / 3
    eta: float = 0.246

    def server_state(self, weights):
        return {"controls": weights.new_zeros(self.clients, len(weights))}

    def broadcast(self, state):
        return {**state, "steps": state["controls"].new_empty(()).geometric_(self.p)}

    def loss(self, client, model, inputs, targets):
        loss = super().loss(client, model, inputs, targets)
        control = client.received["controls"].index_select(0, client.id[None])[0]
        corrected = loss - control @ parameters_to_vector(model.parameters())
        # The value is the loss. The gradient is the corrected one for L steps, and then 0.
        return loss.detach() + (client.step < client.received["steps"]) * (corrected - corrected.detach())

    def client_update(self, client, trained):
        return {"update": trained - client.start, "lr": torch.full_like(client.examples, client.lr)}

    def server_update(self, server, aggregate):
        updates = server.messages["update"]
        cohort, length = updates.shape
        sparsity = min(self.sparsity, cohort)
        places = torch.randperm(cohort)[:, None] - sparsity * torch.arange(length)
        masks = (places % cohort < sparsity).to(updates)
        mean = (masks * updates).sum(0) / sparsity
        change = self.eta / aggregate["lr"] * masks * (mean - updates)
        controls = server.state["controls"].index_add(0, server.senders, change)
        return server.weights + server.lr * mean, {"controls": controls}
