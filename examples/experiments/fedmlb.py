"""FedMLB (Kim, Kim and Han 2022), for the built-in ResNets.

Hybrid path m runs the client's first m blocks, and then the global model's others. With the local
prediction q and the paths' q_m, the loss is CE(q) + λ₁·mean CE(q_m) + λ₂·mean KL(q_m ‖ q).
"""

from dataclasses import dataclass

from torch.nn import functional as F

from widefed.algorithms import FedAvg


def blocks_of(resnet):
    return [
        lambda images: resnet.maxpool(resnet.bn1(resnet.conv1(images)).relu()),
        *(getattr(resnet, name) for name in resnet.stages),
        lambda hidden: resnet.fc(hidden.mean((2, 3))),
    ]


@dataclass(frozen=True)
class FedMLB(FedAvg):
    lambda1: float = 1.0
    lambda2: float = 1.0

    def loss(self, client, model, inputs, targets):
        local, hybrids = inputs, []
        for level, (own, shared) in enumerate(
            zip(blocks_of(model), blocks_of(client.global_model), strict=True)
        ):
            hybrids = [shared(each) for each in (*hybrids, local)] if level else []
            local = own(local)
        penalties = [
            self.lambda1 * client.criterion(each, targets)
            + self.lambda2
            * F.kl_div(local.log_softmax(1), each.log_softmax(1), reduction="batchmean", log_target=True)
            for each in hybrids
        ]
        return client.criterion(local, targets) + sum(penalties) / len(penalties)
