"""A federation from Hugging Face Datasets of plain columns or raw text, which are read as a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from widefed.config.settings import FROM_PYTHON, Settings
from widefed.data.federation import Federation, Indices
from widefed.data.objects.arrow import kinds_of
from widefed.data.objects.frames import as_frame
from widefed.data.objects.hugging_face import Spool, has_transform, shared_class_names
from widefed.data.objects.parts import Part, is_hugging_face
from widefed.data.reading import names_in
from widefed.errors import InputError
from widefed.reporter import Reporter
from widefed.setup.file_data import FileData
from widefed.setup.object_data import Selection

CLIENT = "client"


def is_table(selection: Selection, settings: Settings) -> bool:
    """With `text`, the raw texts are read even if the Dataset has tokens too."""
    first = selection.parts[0].examples
    if selection.candidates is None or not is_hugging_face(first) or has_transform(first):
        return False
    has_arrays = not {"image", "array"}.isdisjoint(selection.candidates.values())
    return settings.text is not None or not has_arrays


class DatasetTable:
    def __init__(
        self,
        selection: Selection,
        settings: Settings,
        objects: Mapping[str, Any],
        reporter: Reporter,
        spool: Spool,
    ) -> None:
        parts, target = selection.parts, selection.target
        public = [Part(spool.indexed(objects["public"], "public"), "public")] if "public" in objects else []
        for part in (*parts, *public):
            if not is_hugging_face(part.examples) or has_transform(part.examples):
                raise InputError(
                    f"{part.owner} must be a Hugging Face Dataset without a transform, as data is."
                )
        if kinds_of(parts[0].examples).get(target) not in ("number", "text"):
            raise InputError(f"The target {target!r} of a table or of raw texts must be a number or a class.")
        self._target, self._notes = target, selection.notes
        self._classes = shared_class_names([*parts, *public], target)
        named = (settings.client_column, settings.group, *names_in(settings.text))
        names = {target, *(selection.candidates or ()), *filter(None, named)}
        self._client_column, added = settings.client_column, None
        if parts[0].client is not None:
            self._client_column = added = CLIENT
            while added in names:
                self._client_column = added = f"{added}_"
        held_out = [part for part in parts if part.split != "train"]
        frames = {"data": as_frame([part for part in parts if part.split == "train"], names, target, added)}
        if held_out:
            has_clients = any(part.client is not None for part in held_out)
            frames["test"] = as_frame(held_out, names, target, added if has_clients else None)
        if public:
            frames["public"] = as_frame(public, names, target)
        self._splits = np.repeat([part.split for part in parts], [len(part.examples) for part in parts])
        self._files = FileData({**objects, **frames}, reporter)

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, wants_own_test: bool
    ) -> tuple[Federation, Settings, Indices]:
        """Also the rows of a validation split, which are still among the test rows."""
        as_table = settings.changed(
            test=FROM_PYTHON if (self._splits != "train").any() else None,
            target=self._target,
            client_column=self._client_column,
            drop=None,
            task=settings.task or (self._classes and "classification"),
        )
        federation, resolved = self._files.federate(as_table, device, dtype, wants_own_test)
        if self._classes and resolved.task == "classification":
            federation = _with_classes(federation, self._classes)
        source = replace(federation.source, notes=[*self._notes, *federation.source.notes])
        splits = self._splits if source.left_out is None else np.delete(self._splits, source.left_out)
        given = {name: getattr(settings, name) for name in ("test", "client_column", "drop")}
        return (
            replace(federation, source=source),
            resolved.changed(**given),
            np.flatnonzero(splits == "validation"),
        )


def _with_classes(federation: Federation, classes: list[str]) -> Federation:
    """A table numbers the labels that it finds. A ClassLabel keeps its own numbers, and has names."""
    source = federation.source
    assert source.class_names
    assert source.preprocessing
    found = federation.train.targets
    targets = found.new_tensor([int(name) for name in source.class_names])[found]
    target = source.preprocessing.target.model_copy(update={"classes": tuple(classes)})
    source = replace(
        source, class_names=classes, preprocessing=source.preprocessing.model_copy(update={"target": target})
    )
    return replace(federation, source=source).mapped(lambda examples: replace(examples, targets=targets))
