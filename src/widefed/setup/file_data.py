"""A federation from a user's files. Scaling and categories are fitted once its training rows are known."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import torch

from widefed import memory
from widefed.config.settings import AT_SITES, FROM_PYTHON, Settings
from widefed.data.compact import Inputs
from widefed.data.federation import Federation, Indices, Source
from widefed.data.files.multi_label import as_multi_label, has_several_labels
from widefed.data.named import NAMED_SETS
from widefed.data.preprocessing import Preprocessing, TableInputs
from widefed.data.problems import PROBLEMS, names_a_problem
from widefed.data.reading import Reading
from widefed.data.records import Records, listed
from widefed.errors import InputError, unknown
from widefed.models.builtin import is_built_in
from widefed.reporter import Reporter
from widefed.setup.losses import BINARY
from widefed.setup.partitioning import federate, read_partition

READING_SETTINGS = tuple(field.name for field in fields(Reading))
TASKS = {"cross-entropy": "classification", BINARY: "classification", "mse": "regression"}


def from_files(settings: Settings, objects: Mapping[str, Any]) -> bool:
    """A DataFrame counts, since it is read as a table is."""
    if "data" in objects:
        return isinstance(objects["data"], pd.DataFrame)
    return settings.data not in NAMED_SETS and not names_a_problem(settings.data)


def reading_of(settings: Settings) -> Reading:
    return Reading(**{name: getattr(settings, name) for name in READING_SETTINGS})


class FileData:
    """Reads files once, however many runs ask for them. Runs that fit the same encoding share its result."""

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter) -> None:
        self._objects, self._reporter = objects, reporter
        self._read: dict[object, tuple[Records, Source, Preprocessing | None]] = {}
        self._encoded: WeakValueDictionary[object, Inputs] = WeakValueDictionary()

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, wants_own_test: bool
    ) -> tuple[Federation, Settings]:
        if settings.rows_are_secret and settings.public is None:
            raise InputError(
                "Under privacy, scaling, categories and classes cannot be taken from the clients' rows. Give "
                "public: a file in the format of data, with rows that are not secret. Made-up rows will "
                "do, if they have every class and category, and typical numbers."
            )
        records, outline, public, settings = self.read(settings)
        if (partition := read_partition(settings)) and partition.needs_inputs and outline.names is None:
            # This encoding only orders the rows. The model's is fitted below.
            inputs = records.features.encode(records.features.fit(outline.train.rows, True), torch.float32)
            outline = replace(outline, train=outline.train.over(inputs, outline.train.targets))
        wants_test = not (outline.own_test if wants_own_test else outline.test)
        federation, settings = federate(outline, settings, wants_test)
        fitted = public or _fit(records, np.sort(federation.train.rows), settings)
        key = id(records), fitted, device, dtype
        if (inputs_here := self._encoded.get(key)) is None:
            inputs_here = records.features.encode(fitted.inputs, dtype)
            memory.require(
                inputs_here.nbytes * (device.type != "cpu"), device, "holding the data", "Use fewer rows."
            )
            inputs_here = self._encoded[key] = inputs_here.to(device)
        targets = records.targets.encode(fitted.target, device, dtype)
        return federation.over(inputs_here, targets, fitted), settings

    def read(self, settings: Settings) -> tuple[Records, Source, Preprocessing | None, Settings]:
        """The rows, their outline, what was fitted on any public ones, and the settings with the task."""
        implied = TASKS.get(settings.loss or "")
        if implied and settings.task not in (None, implied):
            raise InputError(f"The loss {settings.loss} is for {implied}, and task is {settings.task}.")
        reading = replace(reading_of(settings), task=settings.task or implied)
        key = (
            settings.data,
            settings.test,
            is_built_in(settings.model),
            _loss_kind(settings) == "own",
            settings.public and (settings.public, not settings.rows_are_secret, *scalings(settings)),
        )
        if (key, reading) not in self._read:
            records, public = self._records(settings, reading)
            group = records.groups.column if records.groups else reading.group
            outline = records.outline()
            outline = replace(outline, notes=_describe(records, outline))
            for note in outline.notes:
                self._reporter.info(note)
            for each in (reading, replace(reading, task=records.targets.task, group=group)):
                self._read[key, each] = records, outline, public
        records, outline, public = self._read[key, reading]
        group = records.groups.column if records.groups else reading.group
        loss = settings.loss or (BINARY if records.targets.is_multi_label else None)
        return records, outline, public, settings.changed(task=records.targets.task, group=group, loss=loss)

    def _records(self, settings: Settings, reading: Reading) -> tuple[Records, Preprocessing | None]:
        from widefed.data.paths import read_records  # Its libraries are slow to import.
        from widefed.data.public import conformed, read_public, require_no_copies

        test = None if settings.test is None else self._source("test", settings.test)
        data, built_in = self._source("data", settings.data), is_built_in(settings.model)
        if settings.public is None:
            return _labelled(read_records(data, test, reading, built_in), settings), None
        sample = _labelled(
            read_public(self._source("public", settings.public), data, reading, built_in), settings
        )
        public, private = _fit(sample, np.arange(len(sample.tested)), settings), settings.rows_are_secret
        known = public.inputs if isinstance(public.inputs, TableInputs) else None
        records = read_records(
            data, test, replace(reading, task=sample.targets.task), built_in, known, (), private
        )
        if known and records.groups:
            if reading.group is None:  # The few public rows may have taken the group for an input.
                return self._records(settings, replace(reading, group=records.groups.column))
            public = public.model_copy(update={"inputs": known.model_copy(update={"group": reading.group})})
        records = conformed(_labelled(records, settings), sample, reading.letter_case)
        if private:
            require_no_copies(records, sample, public)
        return records, public

    def _source(self, setting: str, value: str) -> Any:
        if value == AT_SITES:
            raise InputError(
                "This run's data are at its sites. To resume or extend it, run its Flower app again."
            )
        if value != FROM_PYTHON:
            path = Path(value)
            if setting == "data" and not path.exists() and path.name == value and not path.suffix:
                raise InputError(
                    f"{unknown('data set', value, [*NAMED_SETS, *PROBLEMS])} There is no such file or "
                    "folder either."
                )
            return path
        if not isinstance(self._objects[setting], pd.DataFrame):
            raise InputError(f"data is read as a file is, so {setting} must be a path or a DataFrame too.")
        return self._objects[setting]


def _loss_kind(settings: Settings) -> str | None:
    return settings.loss if settings.loss in (None, *TASKS) else "own"


def _labelled(records: Records, settings: Settings) -> Records:
    """Rows of 0s and 1s are several labels, unless the task or the loss says otherwise.

    A user's own loss gets real targets as they are.
    """
    is_real, loss = records.targets.task == "regression", _loss_kind(settings)
    may_be = settings.task != "regression" and (loss in (None, BINARY) or (loss == "own" and not is_real))
    if may_be and has_several_labels(records):
        return as_multi_label(records)
    return records


def scalings(settings: Settings) -> tuple[bool, bool]:
    """Whether to standardise the inputs, and the target. A user's own loss gets that in its own units."""
    standardise = settings.scale != "none"
    return standardise, standardise and settings.loss in (None, "mse")


def _fit(records: Records, rows: Indices, settings: Settings) -> Preprocessing:
    inputs, target = scalings(settings)
    return Preprocessing(inputs=records.features.fit(rows, inputs), target=records.targets.fit(rows, target))


def _describe(records: Records, outline: Source) -> list[str]:
    tested = f", and {len(outline.test):,} to test on" if outline.test else ""
    clients = f" from {len(outline.names):,} clients ({listed(outline.names)})" if outline.names else ""
    return [f"Read {len(outline.train):,} rows{clients}{tested}.", records.targets.describe(), *records.notes]
