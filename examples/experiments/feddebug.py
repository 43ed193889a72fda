"""FedDebug (Gill, Anwar and Gulzar 2023): find faulty clients by differential testing, with no test data.

Every client's model runs on the same random inputs. For each input, the suspect is the client without which
the others have the most active neurons in common. The most frequent suspect is left out of the average.
"""

from dataclasses import dataclass

import torch
from torch import nn

from widefed.algorithms import FedAvg


@torch.no_grad()
def active_neurons(model, inputs, threshold):
    """[inputs, neurons]"""
    outputs = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(
                lambda _layer, _given, output: outputs.append(output.flatten(1) > threshold)
            )
    model(inputs)
    return torch.cat(outputs, 1)


@dataclass(frozen=True)
class FedDebug(FedAvg):
    reads_messages = True
    faulty: int = 1  # How many to look for.
    inputs: int = 10
    threshold: float = 0.0
    channels: int = 1
    side: int = 28

    def server_update(self, server, aggregate):
        updates = server.messages["update"]
        inputs = torch.randn(self.inputs, self.channels, self.side, self.side).to(updates)
        models = (server.model_with(server.weights + update) for update in updates)
        active = torch.stack([active_neurons(model, inputs, self.threshold) for model in models])
        kept = list(range(len(updates)))
        for _ in range(min(self.faulty, len(kept) - 1)):
            inactive = ~active[kept]
            # Leaving a client out adds the neurons that it alone has inactive.
            gained = (inactive & (inactive.sum(0) == 1)).sum(2)
            del kept[gained.argmax(0).bincount().argmax()]
        mean = server.examples[kept] @ updates[kept] / server.examples[kept].sum()
        return server.weights + server.lr * mean, {}
