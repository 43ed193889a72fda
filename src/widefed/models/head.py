"""Which layers of a model are its head: those that turn its features into its outputs."""

from typing import Any

from torch import nn

HEAD_NAMES = ("head", "classifier")
# The attribute in which a pretrained model lists the layers that its file had no weights for.
NEW_LAYERS = "widefed_new_layers"


def head_names(model: nn.Module) -> list[str]:
    """The names of the head's submodules, in the order of their definition.

    A transformers model's head is everything outside its base model, and a timm model's is its classifier.
    Otherwise it is a child named head or classifier, or else the last layer that has parameters.
    """
    inner = without_peft(model)
    head = _declared_head(inner) or _last_layer(inner)
    return [name for name, layer in model.named_modules() if any(layer is each for each in head)]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_inside(name: str, parts: list[str]) -> bool:
    """Whether the submodule or tensor of this name is one of `parts`, or lies in one."""
    return any(not part or name == part or name.startswith(f"{part}.") for part in parts)


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _declared_head(model: Any) -> list[nn.Module]:
    if hasattr(type(model), "base_model_prefix") and model.base_model is not model:
        new = [model.get_submodule(name) for name in getattr(model, NEW_LAYERS, ())]
        head = [*new, *(child for child in model.children() if child is not model.base_model)]
    elif hasattr(type(model), "get_classifier"):
        classifier = model.get_classifier()  # A distilled model has two.
        head = list(classifier) if isinstance(classifier, tuple) else [classifier]
    else:
        head = [child for name, child in model.named_children() if name in HEAD_NAMES]
    return [each for each in head if isinstance(each, nn.Module) and has_parameters(each)]


def _last_layer(model: nn.Module) -> list[nn.Module]:
    children = list(filter(has_parameters, model.children()))
    # peft's wrappers, and a layer with a parametrisation, keep their weights in submodules.
    is_wrapper = hasattr(type(model), "adapter_layer_names") or nn.utils.parametrize.is_parametrized(model)
    return _last_layer(children[-1]) if children and not is_wrapper else [model]
