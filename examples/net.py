"""A small network of one's own, and a loss, for docs/your-model.md."""

from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.convolution = nn.Conv2d(input_shape[0], 12, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(12)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(12 * (input_shape[1] // 2) * (input_shape[2] // 2), outputs)

    def forward(self, images):
        features = F.max_pool2d(self.norm(self.convolution(images)).relu(), 2)
        return self.head(self.dropout(features.flatten(1)))


def smoothed(outputs, targets):
    return F.cross_entropy(outputs, targets, label_smoothing=0.1)
