"""Preparing a study's many runs, of which several often differ only in their learning rate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from widefed.config.settings import Settings
from widefed.federated.experiment import Experiment
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare


class Preparer:
    """Runs that differ only in `lr` share their partition and their validated model.

    It keeps only the latest experiment alive, so its memory does not grow with the study.
    """

    def __init__(self, objects: Mapping[str, Any], sources: DataProvider) -> None:
        self._objects, self._sources = objects, sources
        self._alive: WeakValueDictionary[str, Experiment] = WeakValueDictionary()
        self._latest: Experiment | None = None

    def prepare(self, settings: Settings) -> Experiment:
        """Call this inside `repeatable`."""
        lr = settings.lr
        # `prepare` chooses a missing rate, and may refuse one that is 0 or out of range.
        if not lr or lr > torch.finfo(torch.float32).max:
            return prepare(settings, self._objects, self._sources)
        key = repr({name: getattr(settings, name) for name in sorted(settings.model_fields_set - {"lr"})})
        if like := self._alive.get(key):
            experiment = replace(
                like, settings=like.settings.changed(lr=lr), config=replace(like.config, lr=lr)
            )
            _ = experiment.dry_run  # It may refuse a user's algorithm, which must happen before any training.
        else:
            experiment = self._alive[key] = prepare(settings, self._objects, self._sources)
        self._latest = like or experiment
        return experiment
