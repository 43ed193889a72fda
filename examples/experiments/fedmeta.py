"""FedMeta with MAML (Chen et al. 2018): learn weights that one step adapts well to any client.

A client splits a batch into support and query rows, and sends the gradient of L_query(w − α∇L_support(w)),
second derivatives included. The server's optimiser is Adam. Use it with one local step.
"""

from dataclasses import dataclass

from torch.func import functional_call, grad

from widefed.algorithms import FedAdam


@dataclass(frozen=True)
class FedMeta(FedAdam):
    alpha: float = 0.001
    support: float = 0.2
    tau: float = 1e-9  # An update is a gradient times lr, so FedAdam's own τ would swamp it.

    def loss(self, client, model, inputs, targets):
        def loss_at(weights, rows):
            return client.criterion(functional_call(model, weights, inputs[rows]), targets[rows])

        cut = max(1, round(self.support * len(targets)))
        weights = dict(model.named_parameters())
        slopes = grad(loss_at)(weights, slice(cut))
        adapted = {name: weight - self.alpha * slopes[name] for name, weight in weights.items()}
        return loss_at(adapted, slice(min(cut, len(targets) - 1), None))
