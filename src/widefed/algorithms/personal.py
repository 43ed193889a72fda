"""Algorithms that leave each client with a model of its own."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.algorithms.fedavg import Correction, FedAvg
from widefed.algorithms.views import Client
from widefed.errors import InputError
from widefed.parts import Count, NonNegative


def _tensors_of(layers: Iterable[tuple[str, nn.Module]]) -> list[str]:
    return [
        name
        for prefix, layer in layers
        for name, _ in (
            *layer.named_parameters(prefix, recurse=False),
            *layer.named_buffers(prefix, recurse=False),
        )
    ]


@dataclass(frozen=True)
class FedPer(FedAvg):
    """The last `layers` layers with trained parameters stay on each client. Arivazhagan et al. 2019.

    `head` names a submodule to keep instead, for a model that does not define its layers in order.
    """

    name = "fedper"
    layers: Count = 1
    head: str | None = None

    def kept_local(self, model: nn.Module) -> Collection[str]:
        modules = dict(model.named_modules())
        if self.head is not None:
            if self.head not in modules:
                children = ", ".join(name for name, _ in model.named_children())
                raise InputError(
                    f"fedper's head is {self.head!r}, but the model's submodules are: {children}."
                )
            return _tensors_of(modules[self.head].named_modules(prefix=self.head))
        trained = [
            (name, layer)
            for name, layer in modules.items()
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
        ]
        return _tensors_of(trained[-self.layers :])


@dataclass(frozen=True)
class FedBN(FedAvg):
    """BatchNorm's scales, shifts and statistics stay on each client. Li et al. 2021."""

    name = "fedbn"

    def kept_local(self, model: nn.Module) -> Collection[str]:
        names = _tensors_of(each for each in model.named_modules() if isinstance(each[1], _BatchNorm))
        if not names:
            raise InputError(
                "fedbn keeps BatchNorm layers on the clients, and this model has none. Use fedavg."
            )
        return names


@dataclass(frozen=True)
class Ditto(FedAvg):
    """Beside FedAvg's w, client k trains v_k on F_k(v_k) + (lam/2)‖v_k − w‖². Li et al. 2021."""

    name = "ditto"
    lam: NonNegative = 0.1

    def personal_correction(self, client: Client) -> Correction:
        return self.lam, -self.lam * client.start
