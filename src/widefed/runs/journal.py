"""Keeping a run's folder up to date as the run goes.

The checkpoint is the record. Every other file can be written again from it, and `resume` does so.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch

from widefed.data.assignment import assignment_table
from widefed.engine.choice import Engine
from widefed.runs import folder as files
from widefed.runs.config import as_toml
from widefed.runs.experiment import Experiment
from widefed.runs.model_file import metadata_of
from widefed.runs.result import Result
from widefed.runs.resuming import take_checkpoint
from widefed.runs.rounds.standing import Standing
from widefed.runs.scoring import summarise
from widefed.runs.tables import Row, metrics_frame, metrics_line, to_csv


class Journal:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path, experiment: Experiment) -> None:
        self.folder = folder
        self.checkpoint_seconds = 0.0
        self._experiment = experiment

    def begin(
        self, engine: Engine, standing: Standing, history: Sequence[Row], labels: pd.DataFrame | None
    ) -> None:
        """Also drops any rows of metrics.csv that came after the checkpoint."""
        # A new run starts with its checkpoint, so that a folder with anything in it can resume.
        self.checkpoint(standing, history)
        metrics = metrics_frame(history, self._experiment.metrics_columns)
        files.write_whole(self.folder / files.CONFIG, as_toml(self._experiment.settings))
        files.write_json(
            self.folder / files.SUMMARY, summarise(self._experiment, engine, metrics, "unfinished")
        )
        federation = self._experiment.federation
        if fitted := federation.source.preprocessing:
            files.write_json(
                self.folder / files.PREPROCESSING, {"format": files.FORMAT, **fitted.model_dump()}
            )
        if federation.dealt:
            assignment = assignment_table(federation.source, federation.names, federation.dealt)
            files.write_whole(self.folder / files.PARTITION, to_csv(assignment))
        files.write_whole(self.folder / files.METRICS, to_csv(metrics))
        if labels is not None:
            files.write_whole(self.folder / files.LABELS, to_csv(labels))

    def append(self, row: Row) -> None:
        with (self.folder / files.METRICS).open("a", encoding="utf-8", newline="") as file:
            file.write(metrics_line(row, self._experiment.metrics_columns))

    def checkpoint(self, standing: Standing, history: Sequence[Row]) -> None:
        began = time.monotonic()
        take_checkpoint(self._experiment, standing, history).save(
            self.folder / files.CHECKPOINT, owner_only=bool(standing.secret)
        )
        self.checkpoint_seconds += time.monotonic() - began

    def finish(self, result: Result) -> None:
        assert result.model is not None
        assert result.clients is not None
        _write_tensors(self.folder / files.MODEL, result.model.state_dict(), metadata_of(result))
        for position, name in enumerate(result.clients["client"]):
            if own := result.personal.get(name):
                path = self.folder / files.personal_file(position)
                path.parent.mkdir(exist_ok=True)
                _write_tensors(path, own)
        files.write_whole(self.folder / files.METRICS, to_csv(result.metrics))
        files.write_whole(self.folder / files.CLIENTS, to_csv(result.clients))
        # Last, because it declares the others complete.
        files.write_json(self.folder / files.SUMMARY, result.summary)


def _write_tensors(path: Path, state: Mapping[str, object], metadata: dict[str, str] | None = None) -> None:
    # Tied weights are copied, since the format has no aliases and `load_state_dict` wants every key.
    tensors = {
        name: value.cpu().clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    files.write_whole(path, safetensors.torch.save(tensors, metadata))
