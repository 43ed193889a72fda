"""Fine-tuning jobs. widefed is given the pretrained model by name, and the loop builds its own."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from experiments_models import AdaptedMiniLM, HeadOnResNet
from jobs import IMAGE, Job, split_by_client
from loop_client import Config, Data
from torch import nn


@dataclass(frozen=True)
class PretrainedJob(Job):
    """Its `make_model` takes the `Data`."""

    by_name: dict[str, Any] = field(default_factory=dict)  # The settings that give widefed the same model.

    def model(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return self.make_model(self.data())

    def data(self) -> Data:
        """Texts have log-normal lengths with a median of 14 tokens, as short questions do."""
        data = super().data()
        if not self.vocabulary:
            return replace(data, black=torch.full((3, 1, 1), -2.0), white=torch.full((3, 1, 1), 2.0))
        tokens, labels = data.train
        lengths = 14 * torch.empty(len(tokens), 1).log_normal_(
            0, 0.45, generator=torch.Generator().manual_seed(0)
        )
        mask = (torch.arange(tokens.shape[1]) < lengths).long()
        return replace(data, train=({"input_ids": tokens * mask, "attention_mask": mask}, labels))

    def inputs_of_widefed(self) -> dict[str, Any]:
        return self.by_name | {"data": split_by_client(self.data())}


def adamw(batch_size: int) -> Config:
    return Config(batch_size, "adamw", lr=0.001, weight_decay=0.01)


LORA = PretrainedJob(
    AdaptedMiniLM,
    (64,),
    4,
    64,
    adamw(16),
    vocabulary=30_522,
    by_name={"model": f"hf:{AdaptedMiniLM.NAME}", "lora": "rank=8,alpha=16"},
)
HEAD = PretrainedJob(
    HeadOnResNet,
    IMAGE,
    10,
    96,
    adamw(32),
    by_name={"model": f"timm:{HeadOnResNet.NAME}", "freeze": "backbone", "image_size": HeadOnResNet.SIDE},
)
