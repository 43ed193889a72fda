"""Training only a part of a model: its head, the parts that are not frozen, or low-rank adapters."""

import csv
import logging
import re
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from widefed.data.trees import Tree
from widefed.engine.learner import call_module, copy_module
from widefed.errors import InputError, one_line, unknown
from widefed.models.head import has_parameters, head_names, is_inside
from widefed.models.hub import library
from widefed.parts import BelowOne, Count, Part, Positive, parse_part

BACKBONE, ALL = "backbone", "all"
DENSE_OR_CONVOLUTIONAL = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Lora(Part):
    """A frozen layer's Wx becomes Wx + (alpha/rank)·BA·dropout(x), where B starts at 0. Hu et al. 2022."""

    name = "lora"
    rank: Count = 8
    alpha: Positive | None = None  # Twice the rank by default.
    dropout: BelowOne = 0.0
    targets: str | None = None  # The ends of layers' names, joined by +, or all.

    @property
    def parameters(self) -> str:
        return str(self).partition(":")[2]


def read_lora(setting: str) -> Lora:
    if any(pair.strip() and "=" not in pair for pair in setting.split(",")):
        raise InputError(
            f"lora is {setting!r}. Write it as rank=8,alpha=16, and join any targets as in "
            "targets=query+value."
        )
    lora = parse_part("lora", f"lora:{setting}", {Lora.name: Lora})
    return replace(lora, alpha=lora.alpha or 2.0 * lora.rank)


def check_adaptation(lora: str | None, freeze: str | None) -> None:
    """Refuse what is wrong whatever the model."""
    if lora is not None:
        read_lora(lora)
        library("peft", "lora")
        if freeze is not None:
            raise InputError(
                "lora freezes the model already. Leave freeze out, and choose layers with lora's targets."
            )
    if freeze is not None and not _frozen_names(freeze):
        raise InputError("freeze names nothing. Give backbone, or the names of submodules.")


def adapted(module: nn.Module, lora: str | None, freeze: str | None) -> nn.Module:
    """`module`, changed in place, or a peft model around it. Adapters are drawn from the global generator."""
    check_adaptation(lora, freeze)
    if lora is not None:
        return _with_adapters(module, read_lora(lora))
    if freeze is not None:
        _freeze(module, _frozen_names(freeze))
    return module


def trains_only_new_layers(lora: str | None, freeze: str | None) -> bool:
    return lora is not None or BACKBONE in _frozen_names(freeze or "")


@torch.no_grad()
def require_trained_output(template: nn.Module, inputs: Tree) -> None:
    """The head is guessed from the order of definition. This checks it against the order of the calls."""
    model, called = copy_module(template, share_frozen=True), []
    for name, layer in model.named_modules():
        if isinstance(layer, DENSE_OR_CONVOLUTIONAL):
            layer.register_forward_hook(lambda *_, name=name: called.append(name))
    model.eval()
    call_module(model, inputs)
    head = head_names(model)
    if not called or is_inside(called[-1], head):
        return
    if not any(each.requires_grad for each in model.get_submodule(called[-1]).parameters()):
        raise InputError(
            f"The model's head seems to be {', '.join(head)}, but its last layer to run is "
            f"{called[-1]}, which would be frozen. Call that layer head, or name the submodules to freeze."
        )


def _frozen_names(freeze: str) -> list[str]:
    return [name.strip() for row in csv.reader(freeze.splitlines()) for name in row if name.strip()]


def _freeze(module: nn.Module, names: list[str]) -> None:
    layers = dict(module.named_modules(remove_duplicate=False))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in names:
        if name != BACKBONE and name not in layers and name not in parameters:
            raise unknown("submodule to freeze", name, [BACKBONE, *filter(None, layers)])
    chosen = [each for name, each in parameters.items() if is_inside(name, names)]
    parts = [layers[name] for name in names if name in layers]
    # A submodule that is itself named backbone is what its author means by the word.
    if BACKBONE in names and BACKBONE not in layers:
        head = head_names(module)
        in_head = {id(each) for name, each in parameters.items() if is_inside(name, head)}
        backbone = [each for each in parameters.values() if id(each) not in in_head]
        if not backbone:
            raise InputError("freeze is backbone, but the model is only a head. Leave freeze out.")
        chosen += backbone
        parts += _backbone_parts(module, head)
    for parameter in chosen:
        parameter.requires_grad = False
    if not any(each.requires_grad for each in parameters.values()):
        raise InputError("freeze leaves the model nothing to train. Name fewer parts, or use backbone.")
    # In a model that is wholly in evaluation mode, the dropout beside a trained layer would train.
    loose = (layer for part in parts if not has_parameters(part) for layer in part.modules())
    if not module.training and any(isinstance(layer, _DropoutNd) and layer.p for layer in loose):
        module.train()
    for part in parts:
        part.eval()


def _backbone_parts(module: nn.Module, head: list[str], prefix: str = "") -> list[nn.Module]:
    """The largest submodules without the head. Dropout after the last frozen layer belongs to the head."""
    parts: list[nn.Module] = []
    for name, child in module.named_children():
        if not any(is_inside(each, [prefix + name]) for each in head):
            parts.append(child)
        elif prefix + name not in head:
            parts += _backbone_parts(child, head, f"{prefix}{name}.")
    while parts and not parts[-1].state_dict():
        parts.pop()
    return parts


def import_peft() -> Any:
    """Before 0.22, peft adapts no model at all beside an old torchao, and Colab has both.

    peft looks for torchao once, so it is hidden for that one look. Later versions ignore it by themselves.
    """
    peft = library("peft", "lora")
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.import_utils.is_torchao_available()
    except ImportError:
        imported = sys.modules.get("torchao")
        sys.modules["torchao"] = None  # type: ignore[assignment]
        peft.import_utils.is_torchao_available()
        del sys.modules["torchao"]
        if imported:
            sys.modules["torchao"] = imported
    return peft


def _with_adapters(module: nn.Module, lora: Lora) -> nn.Module:
    peft = import_peft()
    if hasattr(module, "peft_config"):
        raise InputError("The model has adapters of its own, which train as they are. Leave lora out.")
    head, training = head_names(module), module.training
    targets = _targets(peft, module, head, lora)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    backbone = {id(each) for name, each in parameters.items() if not is_inside(name, head)}
    # A language model's head is often its embedding, which stays frozen.
    head = [name for name in head if backbone.isdisjoint(map(id, module.get_submodule(name).parameters()))]
    # peft finds the modules to save by the ends of their names, and cannot save a container of them.
    is_savable = not any(
        other.endswith(f".{name}" if other in head else name)
        or (other == name and isinstance(layer, nn.ModuleList | nn.ModuleDict))
        for name in head
        for other, layer in module.named_modules()
    )
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="|".join(map(re.escape, targets)),
        modules_to_save=[*head] if head and is_savable else None,  # peft may add to the list.
        task_type="SEQ_CLS" if type(module).__name__.endswith("ForSequenceClassification") else None,
    )
    for name, layer in module.named_modules():
        if isinstance(layer, _NormBase) and not is_inside(name, head):
            layer.eval()
        _keep_calling_layers(layer)
    try:
        with warnings.catch_warnings(action="ignore"):
            model: nn.Module = peft.get_peft_model(module, config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"lora cannot adapt this model ({one_line(error)}).") from error
    for wrapper in list(model.modules()):
        if isinstance(wrapper, peft.utils.ModulesToSaveWrapper):
            # peft would keep a frozen copy of the head, which differs by seed, and which nothing uses.
            del wrapper.original_module  # So that the head's first name is the one that peft saves.
            wrapper.original_module = wrapper.modules_to_save["default"]
    for name in head:
        module.get_submodule(name).requires_grad_()
    logging.getLogger("transformers.configuration_utils").addFilter(_is_meant_for_users)
    return model if training else model.eval()


def _is_meant_for_users(record: logging.LogRecord) -> bool:
    """The forward pass of peft 0.20 reads an attribute that transformers has deprecated."""
    return "`use_return_dict` is deprecated" not in record.getMessage()


def _targets(peft: Any, module: nn.Module, head: list[str], lora: Lora) -> list[str]:
    """By default, the layers that peft adapts in this architecture, or else all that can be adapted."""
    layers = {name: layer for name, layer in module.named_modules() if not is_inside(name, head)}
    adaptable = [name for name, layer in layers.items() if _is_adaptable(layer)]

    def ending_in(ends: list[str], names: list[str]) -> list[str]:
        return [name for name in names if any(f".{name}".endswith(f".{end}") for end in ends)]

    if lora.targets not in (None, ALL):
        ends = str(lora.targets).split("+")
        named = [name for name, layer in layers.items() if name in adaptable or type(layer) is nn.Embedding]
        for end in ends:
            if not ending_in([end], named):
                raise unknown(
                    "layer for lora to adapt", end, dict.fromkeys(name.rpartition(".")[2] for name in named)
                )
        return ending_in(ends, named)
    if not adaptable:
        raise InputError(
            "lora adapts the dense and convolutional layers before the head, and this model has none of "
            "PyTorch's own, such as nn.Linear. Leave lora out."
        )
    kind = getattr(getattr(module, "config", None), "model_type", None)
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, [])
    return adaptable if lora.targets == ALL else ending_in(usual, adaptable) or adaptable


def _is_adaptable(layer: nn.Module) -> bool:
    """A subclass may compute something else, and nn.MultiheadAttention never calls its own dense layer."""
    is_plain = type(layer) in DENSE_OR_CONVOLUTIONAL and getattr(layer, "groups", 1) == 1
    return is_plain or type(layer).__name__ == "Conv1D"  # GPT-2's dense layer.


def _keep_calling_layers(layer: nn.Module) -> None:
    """In evaluation, PyTorch's encoder takes a fused path that would skip adapters, unless it has a hook."""
    if isinstance(layer, nn.TransformerEncoderLayer):
        layer.register_forward_pre_hook(_do_nothing)
    elif isinstance(layer, nn.TransformerEncoder):
        layer.use_nested_tensor = False


def _do_nothing(*_call: object) -> None:
    pass
