"""DASHA (Tyurin and Richtárik 2023): compressed gradients, without the variance that compression adds.

Client i sends m_i = C(∇f_i(x) − h_i − a(g_i − h_i)), where h_i is its previous gradient, and sets
g_i ← g_i + m_i. The server keeps the mean g of the g_i, and steps x ← x − γg. C is the setting `compress`,
and γ is `lr` times `server_lr`. All of these start at 0.
"""

from dataclasses import dataclass

import torch

from widefed.algorithms import FedAvg


@dataclass(frozen=True)
class DASHA(FedAvg):
    single_gradient = True  # So an update is −lr·∇f_i(x), and every vector here is in those units.
    tracks_clients = True
    momentum: float = 1 / 19  # a = 1/(2ω + 1), and randk has ω = 1/fraction − 1.

    def client_state(self, weights):
        return {"previous": torch.zeros_like(weights), "estimate": torch.zeros_like(weights)}

    def server_state(self, weights):
        return {"estimate": torch.zeros_like(weights)}

    def client_update(self, client, trained):
        previous, estimate = client.state["previous"], client.state["estimate"]
        return {"update": trained - client.start - previous - self.momentum * (estimate - previous)}

    def remember(self, client, trained, sent):
        return {"previous": trained - client.start, "estimate": client.state["estimate"] + sent["update"]}

    def server_update(self, server, aggregate):
        estimate = server.state["estimate"] + server.share * aggregate["update"]
        return server.weights + server.lr * estimate, {"estimate": estimate}
