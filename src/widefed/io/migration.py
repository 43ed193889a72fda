"""Resuming a run on a table whose columns an earlier release inferred differently from this one."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from widefed.config.settings import AT_SITES, FROM_PYTHON, Settings
from widefed.data.preprocessing import TableInputs
from widefed.data.reading import NO_GROUP, names_in
from widefed.errors import InputError
from widefed.io.result import read_preprocessing
from widefed.reporter import Reporter
from widefed.setup.file_data import FileData, from_files


def columns_as_started(folder: Path, settings: Settings, objects: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that make the run in `folder` read its columns as it did. Usually there are none."""
    saved = None
    with suppress(InputError):  # Resuming writes a damaged file again.
        saved = read_preprocessing(folder)
    if not (saved and isinstance(saved.inputs, TableInputs)) or not from_files(settings, objects):
        return {}
    if settings.data == AT_SITES or (settings.data == FROM_PYTHON and "data" not in objects):
        return {}
    kinds = {column.name: column.kind for column in saved.inputs.columns}
    with suppress(InputError):
        if _inferred_columns(settings, objects) == (kinds, settings.group):
            return {}
    changes: dict[str, Any] = {"group": settings.group or NO_GROUP}
    for setting, kind in (("numeric", "number"), ("categorical", "category")):
        named = [*names_in(getattr(settings, setting)), *(name for name in kinds if kinds[name] == kind)]
        changes[setting] = list(dict.fromkeys(named)) or None
    new = [name for name in _inferred_columns(settings.changed(**changes), objects)[0] if name not in kinds]
    changed = settings.changed(**changes, drop=[*names_in(settings.drop), *new] or None)
    return {key: value for key, value in changed if value != getattr(settings, key)}


def _inferred_columns(settings: Settings, objects: Mapping[str, Any]) -> tuple[dict[str, str], str | None]:
    """The kind of each input column, and the group column, as this release infers them."""
    records, _, public, settings = FileData(objects, Reporter()).read(settings)
    inputs = public.inputs if public else records.features.fit(np.arange(1), False)
    assert isinstance(inputs, TableInputs)
    return {column.name: column.kind for column in inputs.columns}, settings.group
