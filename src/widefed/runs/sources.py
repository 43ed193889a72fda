"""The data and the first model of a run, from names or from the caller's own objects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from widefed import memory
from widefed.data.arrays import is_one_set, read_clients, read_one_set, require_alike
from widefed.data.federation import Examples, Federation, Source
from widefed.data.named import named_set
from widefed.data.partitions import PARTITIONS, Partition
from widefed.engine.internals import has_accumulation_hooks
from widefed.engine.learner import copy_module
from widefed.errors import InputError, one_line
from widefed.models.builtin import architecture
from widefed.parts import parse_part
from widefed.randomness import Purpose, seed_globals, stream
from widefed.runs.observer import Observer
from widefed.runs.settings import DEFAULT_PARTITION, FROM_PYTHON, Settings

DEFAULT_CLIENTS = 10


class Sources:
    """Reads data once and keeps them on the device, however many runs ask for them."""

    def __init__(self, objects: Mapping[str, Any], observer: Observer) -> None:
        self._objects, self._observer = objects, observer
        self._read: dict[object, Source] = {}

    def get(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> Source:
        # Built-in models take whole-number inputs as reals.
        real_inputs = settings.model != FROM_PYTHON
        key = settings.data, settings.loss, device, dtype, real_inputs
        if key not in self._read:
            # A Dataset's random transforms are drawn once, and alike whatever the run's seed.
            seed_globals(device, 0, Purpose.SETUP)
            source = self._load(settings, dtype)
            moving = [
                split.inputs
                for split in source.splits
                if (split.inputs.device, split.inputs.dtype) != (device, dtype)
            ]
            needed = sum(tensor.numel() for tensor in moving) * dtype.itemsize
            memory.require(needed, device, "holding the data", "Use fewer or smaller examples.")
            train, test = source.train.to(device, dtype, real_inputs), source.test
            self._read[key] = replace(source, train=train, test=test and test.to(device, dtype, real_inputs))
        return self._read[key]

    def _load(self, settings: Settings, dtype: torch.dtype) -> Source:
        data = self._objects.get("data")
        if data is None:
            named = named_set(settings.data)
            source = Source(*named.load(dtype, self._observer.downloading), class_names=named.class_names)
        else:
            names, train = (None, read_one_set(data, "data")) if is_one_set(data) else read_clients(data)
            source = Source(train, names=names)
        if "test" in self._objects:
            source = replace(source, test=read_one_set(self._objects["test"], "test"))
        train, test = (
            _with_plain_labels(source.train, settings),
            source.test and _with_plain_labels(source.test, settings),
        )
        if test:
            require_alike((test.inputs, test.targets), "test", (train.inputs, train.targets), "data")
        return replace(source, train=train, test=test)


def read_partition(settings: Settings) -> Partition:
    return parse_part("partition", settings.partition or DEFAULT_PARTITION, PARTITIONS)


def federate(source: Source, settings: Settings) -> tuple[Federation, Settings]:
    """Every client's rows, and the settings with `clients` and `partition` spelled out."""
    if source.names is None:
        partition, clients = read_partition(settings), settings.clients or DEFAULT_CLIENTS
        train = partition.split(source.train, clients, stream(settings.seed, Purpose.PARTITION))
        federation = Federation(source, [str(client) for client in range(clients)], train)
        settings = settings.changed(partition=str(partition), clients=clients)
    elif settings.partition is not None or settings.clients not in (None, len(source.names)):
        raise InputError(
            f"data already holds {len(source.names):,} clients, so partition and clients do not apply. "
            "To have rows dealt out, pass one (inputs, targets) pair."
        )
    else:
        federation = Federation(source, source.names, source.train)
        settings = settings.changed(clients=len(source.names))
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


def build_model(name: str, source: Source) -> nn.Module:
    """A built-in model with PyTorch's default initialisation, drawn from the global generator."""
    build = architecture(name)
    shape, outputs = source.train.inputs.shape[1:], source.outputs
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
