"""Algorithms that leave each client with a model of its own."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.algorithms.fedavg import Correction, FedAvg
from widefed.algorithms.layers import submodule, trained_layers
from widefed.algorithms.local_client import LocalClient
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


def _is_frozen(layer: nn.Module) -> bool:
    """Whether training changes neither its parameters nor its statistics."""
    trains = [parameter.requires_grad for parameter in layer.parameters()]
    return bool(trains) and not any(trains) and not layer.training


@dataclass(frozen=True)
class FedPer(FedAvg):
    """Each client keeps its own last layers, and the rest of the model is averaged.

    From Arivazhagan et al. 2019.

    Args:
        layers: How many of the last layers with trained parameters stay on each client.
        head: The name of a submodule to keep instead, for a model that does not define its layers in order.
    """

    name = "fedper"
    layers: Count = 1
    head: str | None = None

    def kept_local(self, model: nn.Module) -> Collection[str]:
        if self.head is not None:
            return _tensors_of(
                submodule(model, self.head, f"{self.name}'s head").named_modules(prefix=self.head)
            )
        return _tensors_of(
            (name, model.get_submodule(name)) for name in trained_layers(model)[-self.layers :]
        )


@dataclass(frozen=True)
class FedRep(FedPer):
    """Each client trains its own head with the body frozen, and then the shared body alone.

    A client with a single step trains both. From Collins et al. 2021.

    Args:
        layers: As for `FedPer`.
        head: As for `FedPer`.
        body_epochs: The body gets the steps of this many last epochs. If there are no more epochs than
            that, it gets the second half of the steps.
    """

    name = "fedrep"
    body_epochs: Count = 1

    def loss(self, client: LocalClient, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        head_epochs = client.epochs - self.body_epochs
        head_steps = torch.where(
            head_epochs > 0, client.steps * head_epochs // client.epochs, client.steps // 2
        )
        frozen: list[nn.Parameter] = []
        if client.steps > 1:
            trains_head = bool(client.step < head_steps.clamp(min=1))
            head = {id(attrgetter(name)(model)) for name in self.kept_local(model)}
            frozen = [p for p in model.parameters() if p.requires_grad and (id(p) in head) != trains_head]
        # A parameter without a gradient is left alone by momentum and weight decay too.
        try:
            for parameter in frozen:
                parameter.requires_grad = False
            return client.criterion(client.outputs(model, inputs), targets)
        finally:
            for parameter in frozen:
                parameter.requires_grad = True


@dataclass(frozen=True)
class FedBN(FedAvg):
    """Each client keeps its own BatchNorm scales, shifts and statistics.

    From Li et al. 2021.
    """

    name = "fedbn"

    def kept_local(self, model: nn.Module) -> Collection[str]:
        layers = [each for each in model.named_modules() if isinstance(each[1], _BatchNorm)]
        names = _tensors_of(layers)
        if not names:
            raise InputError(
                "fedbn keeps BatchNorm layers on the clients, and this model has none. Use fedavg."
            )
        if all(_is_frozen(layer) for _, layer in layers):
            raise InputError(
                "fedbn keeps BatchNorm layers on the clients, and this model's are all frozen. Let them "
                "train, or use fedavg or fedper."
            )
        return names


@dataclass(frozen=True)
class Ditto(FedAvg):
    """Each client also trains a personal model, which a penalty keeps near FedAvg's.

    Client k's personal weights v_k minimise

        F_k(v_k) + (λ/2)‖v_k − w‖².

    From Li et al. 2021.

    Args:
        lam: The strength λ of the penalty. At 0, each personal model trains alone.
    """

    name = "ditto"
    lam: NonNegative = 0.1

    def personal_correction(self, client: Client) -> Correction:
        return self.lam, -self.lam * client.start
