"""The convolutional networks that the federated literature trains on CIFAR."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from widefed.errors import InputError

Norm = Callable[[int], nn.Module]  # From a number of channels.


def require_images(shape: Sequence[int]) -> None:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(
            "A convolutional model needs images of shape [channels, height, width], at least 4×4, but an "
            f"example has shape {list(shape)}. Reshape the inputs, or use linear, mlp1 or mlp2."
        )


def lenet(shape: Sequence[int], outputs: int, projection: int | None = None) -> nn.Sequential:
    """LeNet-5 with ReLU and max-pooling. `projection` is the width of MOON's projection head."""
    require_images(shape)
    channels, *sides = shape
    layers: list[nn.Module] = []
    # Images under 32×32 are padded, as MNIST's were for the original. Very small ones are padded twice.
    for width, padded_below in ((6, 32), (16, 6)):
        padding = 2 if min(sides) < padded_below else 0
        layers += [nn.Conv2d(channels, width, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
        channels, sides = width, [(side + 2 * padding - 4) // 2 for side in sides]
    layers += [nn.Flatten(), nn.Linear(channels * sides[0] * sides[1], 120), nn.ReLU()]
    layers += [nn.Linear(120, 84), nn.ReLU()]
    if projection:
        layers += [nn.Linear(84, 84), nn.ReLU(), nn.Linear(84, projection)]
    return nn.Sequential(*layers, nn.Linear(projection or 84, outputs))


class BasicBlock(nn.Module):
    """relu(norm(conv3(relu(norm(conv3(x))))) + x). One that widens halves the sides, and projects x."""

    def __init__(self, in_channels: int, channels: int, norm: Norm) -> None:
        super().__init__()
        stride = 1 if in_channels == channels else 2
        self.conv1, self.bn1 = _convolution(in_channels, channels, 3, stride), norm(channels)
        self.conv2, self.bn2 = _convolution(channels, channels, 3, 1), norm(channels)
        projection = [_convolution(in_channels, channels, 1, stride), norm(channels)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(images)).relu()
        return F.relu(self.bn2(self.conv2(hidden)) + self.downsample(images))


class ResNet(nn.Module):
    """He et al. 2016, with a stage of `blocks` blocks for each of `widths`.

    The layers are named and initialised as torchvision's are, so the two can exchange weights.
    """

    def __init__(
        self, channels: int, outputs: int, widths: Sequence[int], blocks: int, norm: Norm, imagenet_stem: bool
    ) -> None:
        super().__init__()
        width = widths[0]
        self.conv1 = _convolution(channels, width, *((7, 2) if imagenet_stem else (3, 1)))
        self.bn1 = norm(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if imagenet_stem else nn.Identity()
        self.stages = tuple(f"layer{number + 1}" for number in range(len(widths)))
        for name, wider in zip(self.stages, widths, strict=True):
            stage = [BasicBlock(wider if block else width, wider, norm) for block in range(blocks)]
            self.add_module(name, nn.Sequential(*stage))
            width = wider
        self.fc = nn.Linear(width, outputs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.maxpool(self.bn1(self.conv1(images)).relu())
        for name in self.stages:
            hidden = getattr(self, name)(hidden)
        outputs: Tensor = self.fc(hidden.mean((2, 3)))
        return outputs


def _convolution(in_channels: int, channels: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, channels, kernel, stride, kernel // 2, bias=False)
