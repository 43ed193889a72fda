"""A federation from a user's files. Scaling and categories are fitted once its training rows are known."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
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
from widefed.data.files.multi_label import with_multi_label_targets
from widefed.data.named import NAMED_SETS
from widefed.data.preprocessing import ArrayInputs, ColumnInputs, Preprocessing, TextInputs
from widefed.data.problems import PROBLEMS, is_problem_name
from widefed.data.reading import READING_SETTINGS, ReadOptions
from widefed.data.records import Records
from widefed.errors import InputError, unknown
from widefed.models.builtin import takes_integers_as_reals
from widefed.reporter import Reporter
from widefed.setup.losses import BINARY
from widefed.setup.partitioning import federate, read_partition
from widefed.setup.secret_rows import no_public_rows, require_no_copies
from widefed.setup.tokenising import load_tokeniser, tokeniser_name
from widefed.text import count, listed

TASKS = {"cross-entropy": "classification", BINARY: "classification", "mse": "regression"}


def from_files(settings: Settings, objects: Mapping[str, Any]) -> bool:
    """A DataFrame counts, since it is read as a table is."""
    if "data" in objects:
        return isinstance(objects["data"], pd.DataFrame)
    return settings.data not in NAMED_SETS and not is_problem_name(settings.data)


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions(**{name: getattr(settings, name) for name in READING_SETTINGS})


def as_secret(reading: ReadOptions, settings: Settings) -> ReadOptions:
    """For the clients' own rows, as opposed to public ones."""
    return replace(
        reading, rows_are_secret=settings.rows_are_secret, protects_examples=settings.protects_examples
    )


class FileData:
    """Reads files once, however many runs ask for them. Runs that fit the same encoding share its result."""

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter) -> None:
        self._objects, self._reporter = objects, reporter
        self._read: dict[object, tuple[Records, Source, Preprocessing | None]] = {}
        self._encoded: WeakValueDictionary[object, Inputs] = WeakValueDictionary()

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, wants_own_test: bool
    ) -> tuple[Federation, Settings]:
        records, federation, public, settings = self.split(settings, wants_own_test)
        fitted = public or _fit(records, np.sort(federation.train.rows), settings)
        key = id(records), fitted, device, dtype
        if (encoded := self._encoded.get(key)) is None:
            encoded = records.features.encode(fitted.inputs, dtype)
            if device.type != "cpu":
                memory.require(encoded.nbytes, device, "holding the data", "Use fewer rows.")
            encoded = self._encoded[key] = encoded.to(device)
        targets = records.targets.encode(fitted.target, device, dtype)
        return federation.over(encoded, targets, fitted), settings

    def split(
        self, settings: Settings, wants_own_test: bool
    ) -> tuple[Records, Federation, Preprocessing | None, Settings]:
        """As `read`, with each client's rows in place of the outline. They have no inputs yet."""
        self.require_public(settings)
        records, outline, public, settings = self.read(settings)
        if (partition := read_partition(settings)) and partition.needs_inputs and outline.names is None:
            # This encoding only orders the rows. The model's is fitted below.
            ordering = records.features.fit(outline.train.rows, True)
            if isinstance(ordering, TextInputs):
                raise InputError(
                    f"The partition {partition.name} orders rows by their numbers, and a text has none. Use "
                    "another, such as dirichlet."
                )
            inputs = records.features.encode(ordering, torch.float32)
            outline = replace(outline, train=outline.train.over(inputs, outline.train.targets))
        wants_test = not (outline.own_test if wants_own_test else outline.test)
        federation, settings = federate(outline, settings, wants_test)
        return records, federation, public, settings

    def require_public(self, settings: Settings) -> None:
        if settings.rows_are_secret and settings.public is None:
            raise no_public_rows(self._public_header(settings))

    def read(self, settings: Settings) -> tuple[Records, Source, Preprocessing | None, Settings]:
        """The rows, their outline, what was fitted on any public ones, and the settings with the task."""
        implied = TASKS.get(settings.loss or "")
        if implied and settings.task not in (None, implied):
            raise InputError(f"The loss {settings.loss} is for {implied}, and task is {settings.task}.")
        built_in = takes_integers_as_reals(settings.model)
        reading = replace(read_options(settings), task=settings.task or implied, built_in_model=built_in)
        if tokeniser := tokeniser_name(settings, self._objects.get("model")):
            # Only a table shows that hf:NAME is to read text, so the tokeniser is loaded by that reader.
            reading = replace(reading, tokeniser=partial(load_tokeniser, tokeniser, settings))
        secrecy = settings.rows_are_secret, settings.protects_examples
        public_key = settings.public and (settings.public, *secrecy, *scalings(settings))
        key = settings.data, settings.test, _has_own_loss(settings), public_key, tokeniser
        if (key, reading) not in self._read:
            records, public = self._records(settings, reading)
            outline = records.without_inputs()
            notes = _describe(records, outline, settings.protects_examples)
            if all(notes != earlier.notes for _, earlier, _ in self._read.values()):
                for note in notes:
                    self._reporter.info(note)
            self._read[key, reading] = records, replace(outline, notes=notes), public
        records, outline, public = self._read[key, reading]
        settings = _with_inferred(settings, records)
        # A later run that is given what was inferred shares this reading.
        inferred = {name: getattr(settings, name) for name in READING_SETTINGS}
        self._read[key, replace(reading, **inferred)] = records, outline, public
        loss = settings.loss or (BINARY if records.targets.is_multi_label else None)
        return records, outline, public, settings.changed(loss=loss)

    def _records(self, settings: Settings, reading: ReadOptions) -> tuple[Records, Preprocessing | None]:
        from widefed.data.paths import read_records  # Its libraries are slow to import.
        from widefed.data.public import read_public, with_public_classes

        test = None if settings.test is None else self._source("test", settings.test)
        if settings.public is None:
            records = read_records(self._source("data", settings.data), test, reading)
            return _detect_multi_label(records, settings), None
        # For an app, the public rows can also show what the sites' data are like.
        data = None if settings.data == AT_SITES else self._source("data", settings.data)
        public = read_public(self._source("public", settings.public), data, reading)
        public = _detect_multi_label(public, settings)
        fitted = _fit(public, np.arange(len(public.is_test)), settings)
        if data is None:
            return public, fitted
        known = fitted.inputs if isinstance(fitted.inputs, ColumnInputs) else None
        as_public = as_secret(replace(reading, task=public.targets.task), settings)
        # Under dp-sgd, one image must not decide the size or the colours at which the others are read.
        form = (
            fitted.inputs if settings.protects_examples and isinstance(fitted.inputs, ArrayInputs) else known
        )
        records = read_records(data, test, as_public, form)
        if known and records.groups:
            if reading.group is None:
                # public may have taken the group for an input. Read both again, as a resumed run will.
                return self._records(settings, replace(reading, group=records.groups.column))
            if reading.group not in known.columns:  # A text is not copied to the predictions.
                fitted = fitted.model_copy(
                    update={"inputs": known.model_copy(update={"group": reading.group})}
                )
        records = with_public_classes(_detect_multi_label(records, settings), public, reading.letter_case)
        if settings.rows_are_secret:
            require_no_copies(records, public, fitted)
        return records, fitted

    def _public_header(self, settings: Settings) -> list[str]:
        from widefed.data.paths import public_columns

        return public_columns(self._source("data", settings.data), read_options(settings))

    def _source(self, setting: str, value: str) -> Any:
        if value == AT_SITES:
            raise InputError("This run's data are at its sites. To continue it, run its Flower app again.")
        if value != FROM_PYTHON:
            path = Path(value)
            if setting == "data" and not path.exists() and path.name == value and not path.suffix:
                error = unknown("data set", value, [*NAMED_SETS, *PROBLEMS])
                raise InputError(f"{error} There is no such file or folder either.")
            return path
        if not isinstance(self._objects[setting], pd.DataFrame):
            raise InputError(f"data is a path or a DataFrame, so {setting} must be one too.")
        return self._objects[setting]


def _with_inferred(settings: Settings, records: Records) -> Settings:
    from widefed.data.tables.texts import TextFeatures

    group = records.groups.column if records.groups else settings.group
    settings = settings.changed(task=records.targets.task, group=group)
    if isinstance(features := records.features, TextFeatures):
        return settings.changed(text=features.columns, max_length=features.tokens.tokeniser.max_length)
    return settings


def _has_own_loss(settings: Settings) -> bool:
    return settings.loss not in (None, *TASKS)


def _detect_multi_label(records: Records, settings: Settings) -> Records:
    """Rows of 0s and 1s are several labels, unless the task or the loss says otherwise.

    A user's own loss gets real targets as they are.
    """
    if settings.task == "regression" or settings.loss in ("cross-entropy", "mse"):
        return records
    if _has_own_loss(settings) and records.targets.task == "regression":
        return records
    return with_multi_label_targets(records)


def scalings(settings: Settings) -> tuple[bool, bool]:
    """Whether to standardise the inputs, and the target. A user's own loss gets the target unscaled."""
    standardise = settings.scale != "none"
    return standardise, standardise and settings.loss in (None, "mse")


def _fit(records: Records, rows: Indices, settings: Settings) -> Preprocessing:
    inputs, target = scalings(settings)
    return Preprocessing(inputs=records.features.fit(rows, inputs), target=records.targets.fit(rows, target))


def _describe(records: Records, outline: Source, protects_examples: bool) -> list[str]:
    rows = count(len(outline.train), "row")
    if protects_examples and (groups := outline.groups):  # The sizes of the groups are secret.
        rows = f"the rows of {count(len(np.unique(groups.of_rows[outline.train.rows])), 'group')}"
    test = f", and {len(outline.test):,} to test on" if outline.test else ""
    clients = f" from {count(len(names), 'client')} ({listed(names)})" if (names := outline.names) else ""
    return [f"Read {rows}{clients}{test}.", records.targets.describe(not protects_examples), *records.notes]
