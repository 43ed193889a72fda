"""Running a comparison: for each seed one split, and on it the three ways and the reference models."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from widefed.algorithms.newton import Newton
from widefed.config.settings import Settings, read_settings
from widefed.config.toml import as_table
from widefed.errors import Diverged, InputError
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.setup.resolve import with_own_lr
from widefed.studies.compare import new_clients
from widefed.studies.compare.candidates import STEP_SETTINGS, Candidates
from widefed.studies.compare.cautions import cautions
from widefed.studies.compare.federated import train_federated
from widefed.studies.compare.findings import Findings
from widefed.studies.compare.progress import StagedProgress
from widefed.studies.compare.record import ComparisonRecord
from widefed.studies.compare.references import train_references
from widefed.studies.compare.result import CompareResult, compare_result
from widefed.studies.compare.serverless import train_alone, train_pooled
from widefed.studies.compare.tuning import STACK_BYTES
from widefed.text import count
from widefed.trainer import describe

MAX_SEEDS = 100
# Small data sets get more seeds, because their splits are noisier and they cost less to repeat.
SMALL_DATA_ROWS, SEEDS_FOR_SMALL_DATA, SEEDS_FOR_LARGE_DATA = 10_000, 10, 5
# Each client that trains alone is one more model to train, and to score on everyone's rows.
MAX_LOCAL_CLIENTS = 100
STAGES = 2  # A way is tuned, and then trained on all its rows.


class Comparison:
    """The constructor checks the settings, the data and the model. Use it inside `repeatable`."""

    def __init__(
        self,
        settings: Settings,
        seeds: object,
        tune: object,
        objects: Mapping[str, Any],
        reporter: Reporter,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        if seeds is not None and (type(seeds) is not int or not 1 <= seeds <= MAX_SEEDS):
            raise InputError(f"seeds should be a count from 1 to {MAX_SEEDS} (got {seeds!r}).")
        if not isinstance(tune, bool):
            raise InputError(f"tune should be true or false (got {tune!r}).")
        if settings.keep == "best" or settings.patience:
            raise InputError("compare chooses for itself when each way stops. Leave out keep and patience.")
        self._tunes, self._progress, self._callbacks = tune, StagedProgress(reporter), callbacks
        self._objects, self._sources = objects, DataProvider(objects, reporter, wants_own_test=True)
        self._first = first = self._prepare(settings)
        federation = first.federation
        if federation.own_test is None:
            raise InputError("compare scores each client on its own test rows. Set test_share above 0.")
        clients = np.flatnonzero(federation.train.sizes)
        if len(clients) < 2:
            raise InputError("compare needs at least two clients with training rows.")
        shuffled = np.random.default_rng(0).permutation(clients)
        tested_first = np.argsort(federation.own_test.sizes[shuffled] == 0, kind="stable")
        self._local = np.sort(shuffled[tested_first[:MAX_LOCAL_CLIENTS]]).tolist()
        default = SEEDS_FOR_SMALL_DATA if len(federation.train) <= SMALL_DATA_ROWS else SEEDS_FOR_LARGE_DATA
        self.seeds = [settings.seed + offset for offset in range(seeds or default)]
        self._given = self._fixed_settings(settings)

    def _prepare(self, settings: Settings) -> Experiment:
        """Tuning chooses the round, so every run ends with its last."""
        return prepare(settings.changed(keep=None), self._objects, self._sources)

    def _fixed_settings(self, settings: Settings) -> Settings:
        """What no seed and no candidate may change."""
        first = self._first
        # Every seed uses the same partition, or a client's scores over the seeds would mean nothing.
        draws_clients = settings.test_clients or str(first.settings.partition).startswith("natural")
        if (first.federation.partitioned is not None or draws_clients) and settings.partition_seed is None:
            settings = settings.changed(partition_seed=settings.seed)
        if not isinstance(first.config.algorithm, Newton):
            return with_own_lr(settings, self._objects.get("optimizer"))
        if not self._tunes:
            raise InputError(
                f"{first.config.algorithm_name} has no learning rate for the other ways, so they must be "
                "tuned."
            )
        return read_settings(
            {key: getattr(settings, key) for key in settings.model_fields_set - STEP_SETTINGS}
        )

    @property
    def plan(self) -> dict[str, Any]:
        """The content of config.toml. A default that it spelled out would count as given."""
        given = self._given.model_fields_set
        table = {key: value for key, value in as_table(self._given).items() if key in given}
        return table | {"seeds": len(self.seeds), "tune": self._tunes}

    def train(self, folder: Path | None) -> CompareResult:
        progress, rounds, first = self._progress, self._given.rounds, self._candidates(self.seeds[0])
        leaves_out = new_clients.can_leave_out(first)
        total = STAGES * rounds * (3 * len(self.seeds) + leaves_out * new_clients.MAX_FOLDS)
        progress.start(self._description(), 0, total)
        findings, runs = Findings(self._first, self._local), []
        for seeds in self._batches(first):
            progress.stage_rounds, each_seed = rounds * len(seeds), list(seeds.values())
            federated = train_federated(seeds, folder, self._callbacks, progress)
            pooled, local = train_pooled(each_seed, progress), train_alone(each_seed, self._local, progress)
            for seed, outcome, *others in zip(each_seed, federated, pooled, local, strict=True):
                ways = dict(zip(("federated", "pooled", "local"), (outcome.way, *others), strict=True))
                findings.add(
                    seed.default, ways | (train_references(seed) if seed.tabular else {}), outcome.shared
                )
                runs.append((outcome.result, outcome.own_result))
        if len(findings.diverged) == len(self._local):
            raise Diverged("Every client diverged when it trained alone. Most likely lr is too high.")
        if leaves_out:
            progress.stage_rounds = rounds * new_clients.MAX_FOLDS
            findings.add_left_out(first.default, new_clients.models_without_each(first, progress))
        progress.end_stage()
        results, own_results = zip(*runs, strict=True)
        record = ComparisonRecord(
            settings=results[0].settings,
            seeds=self.seeds,
            data_notes=list(self._first.federation.source.notes),
            cautions=list(cautions(first, findings, results)),
            corrected_for_clients=True,
            **findings.entries(),
        )
        return compare_result(record, results, own_results, folder)

    def _description(self) -> str:
        seeds = count(len(self.seeds), "seed")
        if not self._tunes:
            return f"Federated, pooled and alone, for {seeds}. {describe(self._first)}"
        clients = count(len(self._first.federation.names), "client")
        return f"Tuning and training federated, pooled and alone, for {clients} and {seeds}."

    def _candidates(self, seed: int) -> Candidates:
        given = self._given.changed(seed=seed)
        return Candidates(given, self._prepare(given), self._prepare, self._sources.factory, self._tunes)

    def _batches(self, first: Candidates) -> Iterator[dict[int, Candidates]]:
        """By position, as many seeds as fit in memory together with their data and their clients' models."""
        default = first.default
        size = (
            2 * default.federation.train.inputs.nbytes + 4 * len(self._local) * default.start.weights.nbytes
        )
        size = max(1, STACK_BYTES // size)
        for start in range(0, len(self.seeds), size):
            seeds = enumerate(self.seeds[start : start + size], start)
            yield {position: self._candidates(seed) if position else first for position, seed in seeds}
