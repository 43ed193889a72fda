"""The data and the first model of a run, from names or from the caller's own objects."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from widefed import memory
from widefed.data.arrays import is_one_set, read_clients, read_one_set, require_alike
from widefed.data.federation import Examples, Federation
from widefed.data.named import named_set
from widefed.data.partitions import PARTITIONS
from widefed.engine.internals import has_accumulation_hooks
from widefed.engine.learner import copy_module
from widefed.errors import InputError, one_line
from widefed.models.builtin import architecture
from widefed.parts import parse_part
from widefed.randomness import Purpose, stream
from widefed.runs.observer import Observer
from widefed.runs.settings import FROM_PYTHON, Settings

DEFAULT_CLIENTS = 10


def load_federation(
    settings: Settings, objects: Mapping[str, Any], dtype: torch.dtype, observer: Observer
) -> tuple[Federation, Settings]:
    """Every client's rows, and the settings with `clients` and `partition` spelled out."""
    data = objects.get("data")
    if data is None or is_one_set(data):
        partition = parse_part("partition", settings.partition or "iid", PARTITIONS)
        clients = settings.clients or DEFAULT_CLIENTS
        if data is None:
            named = named_set(settings.data)
            pool, test = named.load(dtype, observer.downloading)
            class_names = named.class_names
        else:
            pool, test, class_names = _with_plain_labels(read_one_set(data, "data"), settings), None, None
        train = partition.split(pool, clients, stream(settings.seed, Purpose.PARTITION))
        federation = Federation([str(k) for k in range(clients)], train, test, class_names=class_names)
        settings = settings.changed(partition=str(partition), clients=clients)
    else:
        names, train = read_clients(data)
        if settings.partition is not None or settings.clients not in (None, len(names)):
            raise InputError(
                f"data already holds {len(names):,} clients, so partition and clients do not apply. "
                "To have rows dealt out, pass one (inputs, targets) pair."
            )
        federation = Federation(names, _with_plain_labels(train, settings))
        settings = settings.changed(clients=len(names))
    if "test" in objects:
        test = _with_plain_labels(read_one_set(objects["test"], "test"), settings)
        require_alike((test.inputs, test.targets), "test", (train.inputs, federation.train.targets), "data")
        federation = replace(federation, test=test)
    if settings.validation:
        federation = federation.hold_out(settings.validation, stream(settings.seed, Purpose.VALIDATION))
        if not federation.validation:
            raise InputError(f"validation={settings.validation} holds out no rows from clients this small.")
    return federation, settings


def _with_plain_labels(examples: Examples, settings: Settings) -> Examples:
    """Labels as the built-in losses need them. A user's own loss gets the targets as they were given."""
    targets = examples.targets
    if targets.is_floating_point() or settings.loss == FROM_PYTHON:
        return examples
    if settings.loss == "mse":
        return replace(examples, targets=targets.double())
    return replace(examples, targets=targets[:, 0]) if targets.shape[1:] == (1,) else examples


def count_outputs(federation: Federation) -> int:
    """Classes run from 0 to the largest label in any split, so train and test always agree on them."""
    targets = federation.train.targets
    if targets.is_floating_point():
        return math.prod(targets.shape[1:])
    if federation.class_names:
        return len(federation.class_names)
    return max(2, 1 + max(int(split.targets.max()) for split in federation.splits))


def build_model(name: str, federation: Federation) -> nn.Module:
    """A built-in model with PyTorch's default initialisation, drawn from the global generator."""
    build = architecture(name)
    shape, outputs = federation.train.inputs.shape[1:], count_outputs(federation)
    with torch.device("meta"):
        needed = sum(parameter.nbytes for parameter in build(shape, outputs).parameters())
    purpose = f"{name} with inputs of shape {list(shape)} and {outputs:,} outputs"
    memory.require(
        4 * needed, torch.device("cpu"), purpose, "Use smaller inputs, and labels that count from 0."
    )
    return build(shape, outputs)


def copy_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InputError(f"model must be a built-in model's name or an nn.Module instance, not {given}.")
    if any(has_accumulation_hooks(parameter) for parameter in model.parameters()):
        raise InputError(
            "Hooks that run after a gradient is accumulated are not supported. Use register_hook."
        )
    try:
        return copy_module(model)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The model cannot be copied ({one_line(error)}).") from error
