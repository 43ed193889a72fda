"""The built-in models: ordinary modules, sized from the data. The engine knows none of them by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from widefed.errors import InputError, unknown
from widefed.models.families import FAMILIES
from widefed.models.imported import is_reference
from widefed.models.objectives import OBJECTIVES
from widefed.parts import parse_part


class ResidualBlock(nn.Module):
    """conv5(relu(conv5(x))) + conv1(x), with biases and no normalisation."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.first = _convolution(channels_in, channels_out)
        self.second = _convolution(channels_out, channels_out)
        self.shortcut = nn.Conv2d(channels_in, channels_out, 1)

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(images).relu()) + self.shortcut(images)
        return output


def _convolution(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Conv2d(channels_in, channels_out, 5, padding=2)


def _perceptron(shape: Sequence[int], outputs: int, hidden: Sequence[int]) -> nn.Sequential:
    # A batch of single numbers has no second axis to flatten.
    layers: list[nn.Module] = [nn.Flatten() if shape else nn.Unflatten(0, (-1, 1))]
    width = math.prod(shape)
    for units in hidden:
        layers += [nn.Linear(width, units), nn.ReLU()]
        width = units
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def _convolutional(
    shape: Sequence[int],
    outputs: int,
    block: Callable[[int, int], nn.Module],
    channels: tuple[int, int],
    units: int,
) -> nn.Sequential:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(
            "A convolutional model needs images of shape [channels, height, width], at least 4×4, but an "
            f"example has shape {list(shape)}. Reshape the inputs, or use linear, mlp1 or mlp2."
        )
    layers: list[nn.Module] = []
    for channels_in, channels_out in ((shape[0], channels[0]), channels):
        layers += [block(channels_in, channels_out), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *_perceptron((channels[1], shape[1] // 4, shape[2] // 4), outputs, [units]))


MODELS: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "linear": partial(_perceptron, hidden=[]),
    "mlp1": partial(_perceptron, hidden=[200]),
    "mlp2": partial(_perceptron, hidden=[200, 200]),
    "cnn1": partial(_convolutional, block=_convolution, channels=(5, 10), units=50),
    "cnn2": partial(_convolutional, block=_convolution, channels=(32, 64), units=512),
    "resnet1": partial(_convolutional, block=ResidualBlock, channels=(5, 10), units=50),
    "resnet2": partial(_convolutional, block=ResidualBlock, channels=(32, 64), units=512),
}


def is_built_in(name: object) -> bool:
    """Whether it is a model for data, with any parameters. residual:Net would be a user's."""
    return isinstance(name, str) and (
        name in MODELS or (name.partition(":")[0] in FAMILIES and not is_reference(name))
    )


def architecture(name: str) -> Callable[[Sequence[int], int], nn.Module]:
    """The function that builds model `name` from one example's shape and the number of outputs."""
    plain, family = MODELS | OBJECTIVES, name.partition(":")[0]
    if family in FAMILIES:
        return parse_part("model", name, FAMILIES)
    if family in plain and name != family:
        raise InputError(f"The model {family} has no parameters.")
    if name not in plain:
        raise unknown("model", family, [*plain, *FAMILIES])
    return plain[name]


def spelled_out(name: str) -> str:
    """With every parameter, if it has any."""
    return str(architecture(name)) if is_built_in(name) and name not in MODELS else name
