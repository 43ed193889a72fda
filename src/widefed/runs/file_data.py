"""A federation from a user's files. Scaling and categories are fitted once its training rows are known."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from widefed import memory
from widefed.data.federation import Federation, Indices, Source
from widefed.data.named import NAMED_SETS
from widefed.data.preprocessing import Preprocessing
from widefed.data.reading import Reading
from widefed.data.records import Records, listed
from widefed.errors import InputError, unknown
from widefed.models.builtin import MODELS
from widefed.runs.dealing import federate, read_partition
from widefed.runs.observer import Observer
from widefed.runs.settings import FROM_PYTHON, Settings

READING_SETTINGS = tuple(field.name for field in fields(Reading))
TASKS = {"cross-entropy": "classification", "mse": "regression"}


def from_files(settings: Settings, objects: Mapping[str, Any]) -> bool:
    """A DataFrame counts, since it is read as a table is."""
    return isinstance(objects["data"], pd.DataFrame) if "data" in objects else settings.data not in NAMED_SETS


class FileData:
    """Reads files once, however many runs ask for them. Runs that fit the same encoding share its result."""

    def __init__(self, objects: Mapping[str, Any], observer: Observer, wants_own_test: bool) -> None:
        self._objects, self._observer, self._wants_own_test = objects, observer, wants_own_test
        self._read: dict[object, tuple[Records, Source]] = {}
        self._encoded: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype
    ) -> tuple[Federation, Settings]:
        records, outline, settings = self._records(settings)
        if (partition := read_partition(settings)) and partition.needs_inputs and outline.names is None:
            # This encoding only orders the rows. The model's is fitted below.
            inputs = records.features.encode(records.features.fit(outline.train.rows, True), torch.float32)
            outline = replace(outline, train=outline.train.over(inputs, outline.train.targets))
        wants_test = not (outline.own_test if self._wants_own_test else outline.test)
        federation, settings = federate(outline, settings, wants_test)
        fitted = _fit(records, np.sort(federation.train.rows), settings)
        key = id(records), fitted, device, dtype
        if (inputs_here := self._encoded.get(key)) is None:
            inputs_here = records.features.encode(fitted.inputs, dtype)
            memory.require(
                inputs_here.nbytes * (device.type != "cpu"), device, "holding the data", "Use fewer rows."
            )
            inputs_here = self._encoded[key] = inputs_here.to(device)
        targets = records.targets.encode(fitted.target)
        targets = targets.to(device, dtype if targets.is_floating_point() else torch.int64)
        return federation.over(inputs_here, targets, fitted), settings

    def _records(self, settings: Settings) -> tuple[Records, Source, Settings]:
        implied = TASKS.get(settings.loss or "")
        if implied and settings.task not in (None, implied):
            raise InputError(f"The loss {settings.loss} is for {implied}, and task is {settings.task}.")
        reading = Reading(**{name: getattr(settings, name) for name in READING_SETTINGS})
        reading = replace(reading, task=settings.task or implied)
        key = settings.data, settings.test, settings.model in MODELS
        if (key, reading) not in self._read:
            from widefed.data.paths import read_records  # Its libraries are slow to import.

            test = None if settings.test is None else self._source("test", settings.test)
            records = read_records(
                self._source("data", settings.data), test, reading, settings.model in MODELS
            )
            outline = records.outline()
            outline = replace(outline, notes=_describe(records, outline))
            for note in outline.notes:
                self._observer.inform(note)
            for each in (reading, replace(reading, task=records.targets.task)):
                self._read[key, each] = records, outline
        records, outline = self._read[key, reading]
        return records, outline, settings.changed(task=records.targets.task)

    def _source(self, setting: str, value: str) -> Any:
        if value != FROM_PYTHON:
            path = Path(value)
            if setting == "data" and not path.exists() and path.name == value and not path.suffix:
                raise InputError(
                    f"{unknown('data set', value, NAMED_SETS)} There is no such file or folder either."
                )
            return path
        if not isinstance(self._objects[setting], pd.DataFrame):
            raise InputError("data is read as a file is, so test must be a path or a DataFrame too.")
        return self._objects[setting]


def _fit(records: Records, rows: Indices, settings: Settings) -> Preprocessing:
    standardise = settings.scale != "none"
    # A user's own loss is given the target in its own units.
    target = records.targets.fit(rows, standardise and settings.loss in (None, "mse"))
    return Preprocessing(inputs=records.features.fit(rows, standardise), target=target)


def _describe(records: Records, outline: Source) -> list[str]:
    tested = f", and {len(outline.test):,} to test on" if outline.test else ""
    clients = f" from {len(outline.names):,} clients ({listed(outline.names)})" if outline.names else ""
    return [f"Read {len(outline.train):,} rows{clients}{tested}.", records.targets.describe(), *records.notes]
