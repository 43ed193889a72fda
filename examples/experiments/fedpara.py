"""FedPara (Hyeon-Woo, Ye-Bin and Oh 2022): FedAvg on a network with far fewer weights to send.

A kernel is W = (T₁ ×₁ X₁ ×₂ Y₁) ⊙ (T₂ ×₁ X₂ ×₂ Y₂). Each factor has rank R, and their product can reach R².
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

VGG16 = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # The channels and convolutions of each stage.


class HadamardConv(nn.Module):
    """3×3. `ratio` moves R from the least that allows full rank to the most that saves any weights."""

    def __init__(self, before, after, ratio):
        super().__init__()
        least = math.ceil(math.sqrt(min(before, after)))
        most = math.floor((math.sqrt((before + after) ** 2 + 162 * before * after) - before - after) / 18)
        rank = math.ceil((1 - ratio) * least + ratio * most)
        # With these scales, W has the variance of He's initialisation.
        self.cores = nn.Parameter(torch.randn(2, rank, rank, 3, 3) * (2 / (9 * after)) ** 0.25)
        self.left = nn.Parameter(torch.randn(2, after, rank) / math.sqrt(rank))
        self.right = nn.Parameter(torch.randn(2, before, rank) / math.sqrt(rank))

    def kernel(self):
        first, second = torch.einsum("frshw,for,fis->foihw", self.cores, self.left, self.right)
        return first * second

    def forward(self, images):
        return F.conv2d(images, self.kernel(), padding=1)


def vgg16(input_shape, outputs, ratio=0.1):
    """With group normalisation, for images of 32×32. The dense layers are ordinary ones."""
    layers, before = [], input_shape[0]
    for channels, convolutions in VGG16:
        for _ in range(convolutions):
            layers += [HadamardConv(before, channels, ratio), nn.GroupNorm(2, channels), nn.ReLU()]
            before = channels
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for _ in range(2):
        layers += [nn.Dropout(), nn.Linear(512, 512), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(512, outputs))
