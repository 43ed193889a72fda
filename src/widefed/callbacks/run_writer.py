"""Keeping a run's folder up to date as the run goes.

The checkpoint is the record. Every other file can be written again from it, and `resume` does so.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from widefed.config.toml import as_toml
from widefed.data.assignment import assignment_table
from widefed.federated.callback import Callback
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.adapter import write_adapter
from widefed.io.checkpoint import recorded_frozen_digest
from widefed.io.frozen import frozen_digest
from widefed.io.model_file import write_frozen, write_model
from widefed.io.result import RunRecord
from widefed.io.resume import probe_step, take_checkpoint
from widefed.io.summary import opening_summary
from widefed.io.tables import metrics_frame, metrics_line, to_csv
from widefed.io.tensor_file import write_tensors
from widefed.setup.augmentation import probe_augmentation

# Each of the clients' small files waits for the disk, and those waits can overlap.
WRITING_THREADS = 16


class RunWriter(Callback):
    """Every rank has one, because a checkpoint may need the clients of all. Only rank 0 writes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._seconds = folder, 0.0
        self._frozen_digest: str | None = None
        self._step: tuple[str, float] | None = None
        self._augment: float | None = None

    def on_train_begin(self, run: Run) -> None:
        """This also drops any rows of metrics.csv that came after the checkpoint."""
        if run.ranks.is_main:
            self._identify_frozen(run)
            self._step = probe_step(run.experiment)
            self._augment = probe_augmentation(run.experiment.federation.train)
        # A new run starts with its checkpoint, so that a folder with anything in it can resume.
        self.on_checkpoint(run)
        if not run.ranks.is_main:
            return
        folder, federation, metrics = (
            self._folder,
            run.experiment.federation,
            metrics_frame(run.history, run.columns),
        )
        if self._frozen_digest:
            write_frozen(run.experiment.learner, folder, run.settings)
        files.write_whole(folder / files.CONFIG, as_toml(run.experiment.settings))
        files.write_json(folder / files.SUMMARY, opening_summary(run, metrics))
        if fitted := federation.source.preprocessing:
            files.write_json(folder / files.PREPROCESSING, {"format": files.FORMAT, **fitted.model_dump()})
        # Under dp-sgd, it would show the sizes of groups, and a built-in set's labels.
        if federation.partitioned and not run.experiment.settings.protects_examples:
            names = [*federation.names, *federation.unseen_names]
            assignment = assignment_table(federation.source, names, federation.partitioned)
            files.write_whole(folder / files.PARTITION, to_csv(assignment))
        files.write_whole(folder / files.METRICS, to_csv(metrics))
        if run.label_counts is not None:
            files.write_whole(folder / files.LABELS, to_csv(run.label_counts))

    def _identify_frozen(self, run: Run) -> None:
        """A resumed run keeps its digest. If it has none, its frozen weights stay in the checkpoint."""
        path = self._folder / files.CHECKPOINT
        digest = (
            recorded_frozen_digest(path) if path.exists() else frozen_digest(run.experiment.learner.module)
        )
        if digest:
            self._frozen_digest = run.summary_entries["frozen_digest"] = digest

    def on_round_end(self, run: Run) -> None:
        if run.ranks.is_main:
            with (self._folder / files.METRICS).open("a", encoding="utf-8", newline="") as file:
                file.write(metrics_line(run.metrics, run.columns))

    def on_checkpoint(self, run: Run) -> None:
        state = run.state
        if run.experiment.placement.state_is_sharded:
            state = replace(state, clients=state.clients.collected(run.ranks, keep=run.ranks.is_main))
        if run.ranks.is_main:
            began = time.monotonic()
            checkpoint = take_checkpoint(
                run.experiment, state, run.history, self._frozen_digest, self._step, self._augment
            )
            # It holds a digest of the rows, a loss on some of them, and any secret of the noise.
            checkpoint.save(self._folder / files.CHECKPOINT, run.experiment.settings.rows_are_secret)
            self._seconds += time.monotonic() - began
            run.summary_entries["checkpoint_seconds"] = self._seconds


def write_result(result: RunRecord, folder: Path) -> None:
    assert result.model is not None
    assert result.clients is not None
    write_model(result, folder)
    write_adapter(result.model, folder)
    personal = {
        folder / files.personal_file(position): own
        for position, name in enumerate(result.clients["client"])
        if (own := result.personal.get(name))
    }
    if personal:
        next(iter(personal)).parent.mkdir(exist_ok=True)
        with ThreadPoolExecutor(WRITING_THREADS) as pool:
            list(pool.map(write_tensors, personal, personal.values()))
    files.write_whole(folder / files.METRICS, to_csv(result.metrics))
    files.write_whole(folder / files.CLIENTS, to_csv(result.clients))
    # Last, because it declares the others complete.
    files.write_json(folder / files.SUMMARY, result.summary)
