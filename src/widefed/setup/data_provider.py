"""What runs draw on: data from a name, from the caller's objects or from files, and the user's code."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from widefed import memory
from widefed.config.settings import FROM_PYTHON, Settings
from widefed.data.arrays import is_one_set, read_clients, read_one_set, require_alike
from widefed.data.datasets import RandomDatasets
from widefed.data.federation import Examples, Federation, Source
from widefed.data.named import NAMED_SETS
from widefed.data.preprocessing import ArrayInputs, Preprocessing, Target
from widefed.data.problems import Instance, names_a_problem, read_problem
from widefed.errors import InputError
from widefed.models.builtin import is_built_in
from widefed.randomness import Purpose, seed_globals
from widefed.reporter import Reporter
from widefed.setup.factory import Factory
from widefed.setup.file_data import READING_SETTINGS, FileData, from_files
from widefed.setup.losses import LOSSES
from widefed.setup.partitioning import federate


class DataProvider:
    """Reads data once and keeps them on the device, however many runs ask for them.

    With `wants_own_test`, clients hold test rows out by default unless they have some of their own.
    So they do to score personal models, unless they have validation rows or came as Python's own arrays.
    """

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter, wants_own_test: bool = False) -> None:
        self.factory = Factory(objects)
        self.some_run_personalises = False  # Then all of a study's runs hold out alike.
        self._objects, self._reporter, self._wants_own_test = objects, reporter, wants_own_test
        self._files = FileData(objects, reporter)
        self._read: dict[object, Source] = {}

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        """Every client's rows, and the settings with what that decided spelled out."""
        for_personal = (personalises or self.some_run_personalises) and not settings.validation
        if from_files(settings, self._objects):
            return self._files.federate(settings, device, dtype, self._wants_own_test or for_personal)
        for name in (*READING_SETTINGS, "scale", "public"):
            if getattr(settings, name) is not None:
                raise InputError(f"{name} applies to data from files or a DataFrame, and data is neither.")
        if settings.test not in (None, FROM_PYTHON) or isinstance(self._objects.get("test"), pd.DataFrame):
            raise InputError("test can be a file or a DataFrame only if data is one too.")
        source = self._source(settings, device, dtype)
        if names_a_problem(settings.data):
            return federate(source, settings, wants_test=False)
        if settings.rows_are_secret and "data" in self._objects and "model" not in self._objects:
            _require_public_classes(source)
        wants_test = self._wants_own_test or (for_personal and "data" not in self._objects)
        federation, settings = federate(source, settings, wants_test)
        divided = federation.partitioned or federation.validation or federation.own_test
        if divided and isinstance(source.train.redraw, RandomDatasets):
            source.train.redraw.require_stable_order()
        return federation, settings

    def _source(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> Source:
        # Built-in models take whole-number inputs as reals.
        real_inputs, loss = is_built_in(settings.model), settings.loss or "cross-entropy"
        key = (
            settings.data,
            names_a_problem(settings.data) and settings.clients,
            loss,
            device,
            dtype,
            real_inputs,
        )
        if key not in self._read:
            # The first reading of a random Dataset is the same whatever the run's seed.
            seed_globals(device, 0, Purpose.SETUP)
            source = self._load(settings, loss, dtype)
            moving = [
                split.inputs
                for split in source.splits
                if (split.inputs.device, split.inputs.dtype) != (device, dtype)
            ]
            needed = sum(
                each.shape.numel() * (dtype if each.dtype.is_floating_point else each.dtype).itemsize
                for each in moving
            )
            memory.require(needed, device, "holding the data", "Use fewer or smaller examples.")
            train, test = source.train.to(device, dtype, real_inputs), source.test
            self._read[key] = replace(source, train=train, test=test and test.to(device, dtype, real_inputs))
        return self._read[key]

    def _load(self, settings: Settings, loss: str, dtype: torch.dtype) -> Source:
        if names_a_problem(settings.data):
            assert settings.clients is not None
            return Instance(read_problem(settings.data), settings.clients).source()
        data = self._objects.get("data")
        if data is None:
            named = NAMED_SETS[settings.data]
            source = Source(*named.load(dtype, self._reporter.download), class_names=named.class_names)
            scaling: dict[str, Any] = {
                "pixels": True,
                "mean": (named.mean * named.brightest,),
                "deviation": (named.deviation * named.brightest,),
            }
        else:
            names, train = (None, read_one_set(data, "data")) if is_one_set(data) else read_clients(data)
            source, scaling = Source(train, names=names), {}
        if "test" in self._objects:
            source = replace(source, test=read_one_set(self._objects["test"], "test"))
        train, test = (
            _with_plain_labels(source.train, loss),
            source.test and _with_plain_labels(source.test, loss),
        )
        if test:
            require_alike(test.first_rows(1), "test", train.first_rows(1), "data")
        inputs = ArrayInputs.model_validate({"shape": tuple(train.inputs.shape[1:]), **scaling})
        classes = source.class_names if train.has_labels else None
        target = Target(
            name="y", classes=tuple(classes) if classes else None, labels=train.targets.dtype == torch.int64
        )
        return replace(
            source, train=train, test=test, preprocessing=Preprocessing(inputs=inputs, target=target)
        )


class FixedDataProvider(DataProvider):
    """For a run whose rows were read, dealt and held out elsewhere."""

    def __init__(self, placed: Callable[[torch.device, torch.dtype], Federation]) -> None:
        super().__init__({}, Reporter())
        self._placed = placed

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        return self._placed(device, dtype), settings


def _require_public_classes(source: Source) -> None:
    """A model that is sized from the data would give their largest label away."""
    known = max(2, 1 + int(source.test.targets.max())) if source.test else 2
    if not source.train.targets.is_floating_point() and source.outputs > known:
        raise InputError(
            "Under privacy, the number of classes cannot be taken from the clients' rows. Pass the model as "
            "an nn.Module, or a test set that has the largest label."
        )


def _with_plain_labels(examples: Examples, loss: str) -> Examples:
    """Labels as the built-in losses need them. A user's own loss gets the targets as they were given."""
    targets = examples.targets
    if targets.is_floating_point() or loss not in LOSSES:
        return examples
    if loss == "mse":
        return replace(examples, targets=targets.double())
    return replace(examples, targets=targets[:, 0]) if targets.shape[1:] == (1,) else examples
