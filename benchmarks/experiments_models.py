"""The plain loop's models, for `experiments.py` and `targets.py`. Each is made from the loop's `Data`."""

import torch
from job_models import char_lstm, convolution, pooled_head
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *convolution(before, after, 3, stride), nn.ReLU(inplace=True), *convolution(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*convolution(before, after, 1, stride) if stride > 1 else ())

    def forward(self, images):
        return self.body(images).add_(self.skip(images)).relu_()


def resnet20(data):
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        *convolution(3, 16, 3, 1),
        nn.ReLU(inplace=True),
        *map(Block, widths, widths[1:]),
        *pooled_head(64),
    )
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return model


class MoonNet(nn.Module):
    """LeNet with a projection head. Pooling before ReLU gives the same values sooner."""

    def __init__(self, data):
        super().__init__()
        self.body = nn.Sequential(
            *(
                nn.Conv2d(3, 6, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
                nn.Conv2d(6, 16, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
            *(nn.Linear(84, 84), nn.ReLU(), nn.Linear(84, 256)),
        )
        self.head = nn.Linear(256, data.classes)

    def forward(self, images):
        return self.head(self.body(images))


def logistic_regression(data):
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, data.classes))


def character_lstm(data):
    return char_lstm(data.classes + 1, data.classes)  # 0 stands for an unknown character.


class AdaptedMiniLM(nn.Module):
    NAME = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, data):
        import peft
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            self.NAME, num_labels=data.classes, use_safetensors=True
        )
        self.model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    def train(self, mode=True):
        """As in widefed, the parts that are wholly frozen have no dropout."""
        super().train(mode)
        for part in self.modules():
            if list(part.parameters()) and not any(each.requires_grad for each in part.parameters()):
                part.eval()
        return self

    def forward(self, texts):
        return self.model(**texts).logits


class HeadOnResNet(nn.Module):
    NAME, SIDE = "resnet18.a1_in1k", 64

    def __init__(self, data):
        import timm

        super().__init__()
        self.backbone = timm.create_model(self.NAME, pretrained=True, num_classes=0)
        self.backbone.requires_grad_(False)
        self.head = nn.Linear(self.backbone.num_features, data.classes)
        mean, deviation = (
            torch.tensor(self.backbone.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
        )
        self.scale = 1 / ((data.white - data.black) * deviation)
        self.shift = -data.black * self.scale - mean / deviation

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images):
        images = F.interpolate(images * self.scale + self.shift, (self.SIDE, self.SIDE), mode="bilinear")
        return self.head(self.backbone(images))
