"""Providing runs with their data, from a built-in name, from the caller's objects or from files."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from widefed.config.settings import FROM_PYTHON, Settings
from widefed.data.arrays import is_one_set, read_clients, read_one_set, require_same_shapes
from widefed.data.datasets import RandomDatasets
from widefed.data.federation import Examples, Federation, Source
from widefed.data.named import named_source
from widefed.data.preprocessing import ArrayInputs, Preprocessing, Target
from widefed.data.problems import ProblemInstance, is_problem_name, read_problem
from widefed.data.reading import READING_SETTINGS
from widefed.errors import InputError
from widefed.models.builtin import is_built_in
from widefed.randomness import Purpose, seed_global_rngs
from widefed.reporter import Reporter
from widefed.setup.factory import Factory
from widefed.setup.file_data import FileData, from_files
from widefed.setup.losses import LOSSES
from widefed.setup.partitioning import federate, wants_natural
from widefed.setup.secret_rows import require_public_classes


class DataProvider:
    """Reads data once and keeps them on the device, however many runs ask for them.

    With `wants_own_test`, clients that have no test rows of their own hold some out by default. They also
    do so to score personal models, unless they have validation rows or were passed as arrays from Python.
    """

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter, wants_own_test: bool = False) -> None:
        self.factory = Factory(objects)
        self.some_run_personalises = False  # If one run of a study does, all hold out the same rows.
        self._objects, self._reporter, self._wants_own_test = objects, reporter, wants_own_test
        self._files = FileData(objects, reporter)
        self._read: dict[object, Source] = {}

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        """Every client's rows, and the settings with the defaults that this resolved."""
        for_personal = (personalises or self.some_run_personalises) and not settings.validation
        if from_files(settings, self._objects):
            return self._files.federate(settings, device, dtype, self._wants_own_test or for_personal)
        for name in (*READING_SETTINGS, "scale", "public"):
            if getattr(settings, name) is not None:
                raise InputError(f"{name} applies to data from files or a DataFrame, and data is neither.")
        if settings.test not in (None, FROM_PYTHON) or isinstance(self._objects.get("test"), pd.DataFrame):
            raise InputError("test can be a file or a DataFrame only if data is one too.")
        source = self._source(settings, device, dtype)
        if is_problem_name(settings.data):
            return federate(source, settings, wants_test=False)
        if settings.rows_are_secret and "data" in self._objects and "model" not in self._objects:
            require_public_classes(source)
        wants_test = self._wants_own_test or (for_personal and "data" not in self._objects)
        federation, settings = federate(source, settings, wants_test)
        is_split = federation.partitioned or federation.validation or federation.own_test
        if is_split and isinstance(source.train.batch_source, RandomDatasets):
            source.train.batch_source.require_stable_order()
        return federation, settings

    def _source(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> Source:
        real_inputs = is_built_in(settings.model)  # Built-in models take integer inputs as reals.
        loss = settings.loss or "cross-entropy"
        problem_clients = settings.clients if is_problem_name(settings.data) else None
        key = settings.data, problem_clients, wants_natural(settings), loss, device, dtype, real_inputs
        if key not in self._read:
            # The first reading of a random Dataset is the same whatever the run's seed.
            seed_global_rngs(device, 0, Purpose.SETUP)
            source = self._load(settings, loss, dtype)
            self._read[key] = source.to(device, dtype, real_inputs)
        return self._read[key]

    def _load(self, settings: Settings, loss: str, dtype: torch.dtype) -> Source:
        if is_problem_name(settings.data):
            assert settings.clients is not None
            return ProblemInstance(read_problem(settings.data), settings.clients).source()
        if "data" in self._objects:
            data = self._objects["data"]
            names, train = (None, read_one_set(data, "data")) if is_one_set(data) else read_clients(data)
            source = Source(train, names=names)
        else:
            source = named_source(settings.data, wants_natural(settings), dtype, self._reporter.download)
        if "test" in self._objects:
            source = replace(source, test=read_one_set(self._objects["test"], "test"), own_test=None)
        source = source.mapped(lambda examples: _with_plain_labels(examples, loss))
        train = source.train
        if source.test:
            require_same_shapes(source.test.first_rows(1), "test", train.first_rows(1), "data")
        inputs = (
            source.preprocessing.inputs if source.preprocessing else ArrayInputs(shape=train.inputs.shape[1:])
        )
        classes = tuple(source.class_names) if source.class_names and train.has_labels else None
        target = Target(name="y", classes=classes, labels=train.targets.dtype == torch.int64)
        return replace(source, preprocessing=Preprocessing(inputs=inputs, target=target))


class FixedDataProvider(DataProvider):
    """For a run whose rows were read, partitioned and held out elsewhere."""

    def __init__(self, make_federation: Callable[[torch.device, torch.dtype], Federation]) -> None:
        super().__init__({}, Reporter())
        self._make_federation = make_federation

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        return self._make_federation(device, dtype), settings


def _with_plain_labels(examples: Examples, loss: str) -> Examples:
    """Convert labels for the built-in losses. A user's own loss gets the targets as they were given."""
    targets = examples.targets
    if targets.is_floating_point() or loss not in LOSSES:
        return examples
    if loss == "mse":
        return replace(examples, targets=targets.double())
    return replace(examples, targets=targets[:, 0]) if targets.shape[1:] == (1,) else examples
