"""Floco (Grinwald, Wiesner and Nakajima 2024): learn a simplex of last layers, with a region for each client.

Each step trains the layer Σ α_m θ_m at a random α in the simplex. After round τ, the server places clients
in the simplex by the principal components of their last updates, and each then draws α within ρ of its place.
The global model is the simplex's centre, and a client's own model is its place.
"""

from dataclasses import dataclass

import torch
from torch import nn

from widefed.algorithms import FedAvg

ENDPOINTS = 10


class SimplexNet(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(input_shape[0], 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(32 * (input_shape[1] // 4) * (input_shape[2] // 4), 128), nn.ReLU()),
        )
        self.endpoints = nn.Linear(128, outputs * ENDPOINTS, bias=False)  # The last of the flat weights.
        self.register_buffer("place", torch.full((ENDPOINTS,), 1 / ENDPOINTS))

    def forward(self, images, point=None):
        scores = self.endpoints(self.body(images)).unflatten(1, (-1, ENDPOINTS))
        return (scores * (self.place if point is None else point)).sum(2)


def places(updates):
    """The projection of the principal components onto a simplex whose size gives the least Riesz energy."""
    left, values, _ = torch.linalg.svd(updates - updates.mean(0), full_matrices=False)
    components = nn.functional.pad(left * values, (0, ENDPOINTS))[:, :ENDPOINTS]
    sums = components.sort(descending=True).values.cumsum(1)
    sizes = torch.linspace(1e-3, 1, 1000).to(updates)[:, None, None]
    shifts = ((sums - sizes) / torch.arange(1, ENDPOINTS + 1).to(updates)).amax(2, keepdim=True)
    candidates = nn.functional.normalize((components - shifts).relu(), p=1, dim=2)
    return min(candidates, key=lambda points: torch.pdist(points).clamp(min=1e-4).pow(-2).sum())


@dataclass(frozen=True)
class Floco(FedAvg):
    reads_messages = True
    clients: int = 10  # The run's number.
    classes: int = 10
    tau: int = 250
    rho: float = 0.3

    def kept_local(self, model):
        return ["place"]

    def server_state(self, weights):
        updates = weights.new_zeros(self.clients, 128 * self.classes * ENDPOINTS)
        return {"updates": updates, "places": weights.new_full((self.clients, ENDPOINTS), 1 / ENDPOINTS)}

    def broadcast(self, state):
        return {"places": state["places"]}

    def loss(self, client, model, inputs, targets):
        place = client.received["places"].index_select(0, client.id[None])[0]
        model.place.copy_(place)
        drawn = -(1 - torch.rand_like(place)).log()
        way = drawn / drawn.sum() - place  # To a uniform point of the simplex.
        reach = (self.rho / way.abs().sum()).clamp(max=1).where(client.round > self.tau, 1)
        return client.criterion(model(inputs, place + reach * way), targets)

    def server_update(self, server, aggregate):
        latest = server.messages["update"][:, -server.layers[-1] :]
        updates = server.state["updates"].index_copy(0, server.senders, latest)
        found = places(updates) if server.round == self.tau else server.state["places"]
        return server.weights + server.lr * aggregate["update"], {"updates": updates, "places": found}
