"""Finding a model's last layers, and reading the features that a layer gets."""

from typing import Any

from torch import Tensor, nn

from widefed.algorithms.local_client import LocalClient
from widefed.errors import InputError
from widefed.models.head import head_names, is_inside


def trained_layers(model: nn.Module) -> list[str]:
    """The names of the submodules with trained parameters of their own, in the order of their definition."""
    return [
        name
        for name, layer in model.named_modules()
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
    ]


def last_layer(model: nn.Module) -> str:
    """The name of the last trained layer of the model's head, or of the model if its head is frozen.

    Example:
        >>> from torch import nn
        >>> from widefed.algorithms import last_layer
        >>> last_layer(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        '2'
    """
    layers, head = trained_layers(model), head_names(model)
    return ([name for name in layers if is_inside(name, head)] or layers)[-1]


def submodule(model: nn.Module, name: str, role: str) -> nn.Module:
    """`role` begins the message if there is none of that name, as in "fedper's head"."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        children = ", ".join(name for name, _ in model.named_children())
        raise InputError(f"{role} is {name!r}, but the model's submodules are: {children}.") from None


def outputs_and_features(client: LocalClient, model: nn.Module, inputs: Any, head: str) -> tuple[Any, Tensor]:
    """Call the model, and return its outputs and the inputs of its submodule `head`.

    Use it in an algorithm's `loss`. The features have the shape [examples, features].
    """
    given: list[Any] = []
    with submodule(model, head, "head").register_forward_pre_hook(
        lambda _, args, kwargs: given.append(next(iter([*args, *kwargs.values()]), None)), with_kwargs=True
    ):
        outputs = client.outputs(model, inputs)
    if not (given and isinstance(given[-1], Tensor)):
        raise InputError(
            f"The model never calls its submodule {head!r} on a tensor, so no features can be read there. "
            "Set the algorithm's head to the name of the layer that gives the outputs."
        )
    return outputs, given[-1].reshape(len(given[-1]), -1)
