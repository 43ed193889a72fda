"""Providing runs with their data, from a built-in name, from the caller's objects or from files."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from widefed.config.settings import FROM_PYTHON, Settings
from widefed.data.compact import first_row
from widefed.data.federation import Examples, Federation, Indices, Source
from widefed.data.named import NAMED_SETS, named_source
from widefed.data.objects.collation import describe, mismatch
from widefed.data.objects.pool import RandomDatasets
from widefed.data.objects.validation_split import with_validation_split
from widefed.data.preprocessing import Target
from widefed.data.problems import ProblemInstance, is_problem_name, read_problem
from widefed.data.reading import READING_SETTINGS
from widefed.data.trees import tree_leaves
from widefed.errors import InputError
from widefed.models.builtin import takes_integers_as_reals
from widefed.randomness import Purpose, seed_global_rngs, stream
from widefed.reporter import Reporter
from widefed.setup.dataset_tables import DatasetTable, is_table
from widefed.setup.factory import Factory
from widefed.setup.file_data import FileData, from_files
from widefed.setup.losses import LOSSES
from widefed.setup.model_signature import signature_of
from widefed.setup.object_data import ObjectData, refuse_reading_settings
from widefed.setup.partitioning import federate, wants_natural
from widefed.setup.secret_rows import require_public_classes

NO_ROWS = np.empty(0, np.int64)


class DataProvider:
    """Reads data once and keeps them on the device, however many runs ask for them.

    With `wants_own_test`, clients that have no test rows of their own hold some out by default. They also
    do so to score personal models, unless they have validation rows or were passed as arrays from Python.
    """

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter, wants_own_test: bool = False) -> None:
        self.factory = Factory(objects)
        self.some_run_personalises = False  # If one run of a study does, all hold out the same rows.
        self._objects, self._reporter, self._wants_own_test = objects, reporter, wants_own_test
        self.files = FileData(objects, reporter)
        self._given = ObjectData(objects, reporter)
        self._tables: dict[object, DatasetTable] = {}
        self._read: dict[object, tuple[Source, Indices]] = {}

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        """Every client's rows, and the settings with the defaults that this resolved."""
        for_personal = (personalises or self.some_run_personalises) and not settings.validation
        if from_files(settings, self._objects):
            return self.files.federate(settings, device, dtype, self._wants_own_test or for_personal)
        if settings.test not in (None, FROM_PYTHON) or isinstance(self._objects.get("test"), pd.DataFrame):
            raise InputError("test can be a file or a DataFrame only if data is one too.")
        if table := self._table(settings, device):
            wants_test = self._wants_own_test or for_personal
            federation, settings, validation = table.federate(settings, device, dtype, wants_test)
        else:
            source, validation = self._source(settings, device, dtype)
            federation, settings = self._federate_source(source, settings, for_personal)
        if len(validation):
            rng = stream(settings.seed, Purpose.VALIDATION)
            federation = with_validation_split(federation, validation, rng, not settings.protects_examples)
        return federation, settings

    def _table(self, settings: Settings, device: torch.device) -> DatasetTable | None:
        if "data" not in self._objects:
            return None
        seed_global_rngs(device, 0, Purpose.SETUP)  # An IterableDataset of Hugging Face may draw.
        selection = self._given.select(settings)
        if not is_table(selection, settings):
            return None
        if settings.public not in (None, FROM_PYTHON):
            raise InputError("data is a Hugging Face Dataset, so public must be one too.")
        key = id(selection), settings.text, settings.group
        if key not in self._tables:
            self._tables[key] = DatasetTable(
                selection, settings, self._objects, self._reporter, self._given.spool
            )
        return self._tables[key]

    def _federate_source(
        self, source: Source, settings: Settings, for_personal: bool
    ) -> tuple[Federation, Settings]:
        if is_problem_name(settings.data):
            return federate(source, settings, wants_test=False)
        infers_classes = "data" in self._objects and "model" not in self._objects and not source.class_names
        if settings.rows_are_secret and infers_classes:
            require_public_classes(source)
        wants_test = self._wants_own_test or (for_personal and "data" not in self._objects)
        federation, settings = federate(source, settings, wants_test)
        is_split = federation.partitioned or federation.validation or federation.own_test
        if isinstance(random := source.train.batch_source, RandomDatasets):
            if is_split:
                random.require_stable_order("partitioned or held out")
            if settings.protects_examples:  # One item could otherwise be in a batch twice.
                random.require_stable_order("sampled as dp-sgd needs")
        return federation, settings

    def _source(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> tuple[Source, Indices]:
        """The source, and the rows of a validation split that are among its test rows."""
        real_inputs = takes_integers_as_reals(settings.model)
        loss = settings.loss or "cross-entropy"
        problem_clients = settings.clients if is_problem_name(settings.data) else None
        reading: tuple[object, ...] = ()
        if "data" in self._objects:
            values = (
                getattr(settings, name) for name in (*READING_SETTINGS, "max_length", "scale", "public")
            )
            reading = (
                signature_of(settings.model, self._objects.get("model")),
                settings.rows_are_secret,
                settings.protects_examples,
                *values,
            )
        else:
            refuse_reading_settings(settings, allowed=["scale"] if settings.data in NAMED_SETS else [])
            reading = (settings.scale == "none",)
        key = (
            settings.data,
            problem_clients,
            wants_natural(settings),
            loss,
            device,
            dtype,
            real_inputs,
            reading,
        )
        if key not in self._read:
            # The first reading of a random Dataset is the same whatever the run's seed.
            seed_global_rngs(device, 0, Purpose.SETUP)
            source, validation = self._load(settings, loss, dtype)
            self._read[key] = source.to(device, dtype, real_inputs), validation
        return self._read[key]

    def _load(self, settings: Settings, loss: str, dtype: torch.dtype) -> tuple[Source, Indices]:
        if is_problem_name(settings.data):
            assert settings.clients is not None
            return ProblemInstance(read_problem(settings.data), settings.clients).source(), NO_ROWS
        model = signature_of(settings.model, self._objects.get("model"))
        if "data" in self._objects:
            source, validation = self._given.source(settings, model, dtype)
        else:
            validation = NO_ROWS
            natural, standardise = wants_natural(settings), settings.scale != "none"
            source = named_source(settings.data, natural, dtype, self._reporter.download, standardise)
            if "test" in self._objects:
                source = replace(
                    source, test=self._given.source(settings, model, dtype)[0].train, own_test=None
                )
        source = source.mapped(lambda examples: _with_plain_labels(examples, loss))
        train, fitted = source.train, source.preprocessing
        if source.test:
            _require_same_form(source.test, train)
        assert fitted is not None
        classes = tuple(source.class_names) if source.class_names and train.has_labels else None
        target = Target(name=fitted.target.name, classes=classes, labels=train.targets.dtype == torch.int64)
        return replace(source, preprocessing=fitted.model_copy(update={"target": target})), validation


class FixedDataProvider(DataProvider):
    """For a run whose rows were read, partitioned and held out elsewhere."""

    def __init__(self, make_federation: Callable[[torch.device, torch.dtype], Federation]) -> None:
        super().__init__({}, Reporter())
        self._make_federation = make_federation

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        return self._make_federation(device, dtype), settings


def _require_same_form(test: Examples, train: Examples) -> None:
    for role in ("inputs", "targets"):
        rows = (tree_leaves(first_row(getattr(examples, role))) for examples in (test, train))
        ours, theirs = (" and ".join(map(describe, row)) for row in rows)
        if ours != theirs:
            raise mismatch("test", "data", role, ours, theirs)


def _with_plain_labels(examples: Examples, loss: str) -> Examples:
    """Convert labels for the built-in losses. A user's own loss gets the targets as they were given."""
    targets = examples.targets
    if targets.is_floating_point() or loss not in LOSSES:
        return examples
    if loss == "mse":
        return replace(examples, targets=targets.double())
    return replace(examples, targets=targets[:, 0]) if targets.shape[1:] == (1,) else examples
