"""Training a comparison: for each seed one split, and on it the federated run and its two baselines."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from widefed.config.settings import Settings
from widefed.config.toml import as_table
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.engine.work import StepKind
from widefed.errors import Diverged, InputError
from widefed.federated.divergence import DivergenceCheck, likely_cause
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.result import Result
from widefed.report.run_text import score_notes
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.setup.stacking import engine_for, stack_key
from widefed.studies.compare import baselines
from widefed.studies.compare.result import Client, CompareResult, Record, summarise, tabulate
from widefed.studies.compare.scoring import SeedScores, score_seed
from widefed.studies.progress import StudyProgress
from widefed.studies.sweep.folder import run_folder
from widefed.trainer import describe, fit

MOST_SEEDS = 100
# Small data have noisier splits, and cost less to repeat.
FEW_ROWS, SEEDS_FOR_FEW, SEEDS_FOR_MANY = 10_000, 10, 5
# Each client that trains alone is a model to train, and to score on everyone's rows.
MOST_ALONE = 100
# Seeds train as one stack while their data and lone models take no more than this.
STACK_BYTES = 1 << 30


class Comparison:
    """Building one checks the settings, the data and the model. Use it inside `repeatable`."""

    def __init__(
        self, settings: Settings, seeds: object, objects: Mapping[str, Any], reporter: Reporter
    ) -> None:
        if seeds is not None and (type(seeds) is not int or not 1 <= seeds <= MOST_SEEDS):
            raise InputError(f"seeds should be a count from 1 to {MOST_SEEDS} (got {seeds!r}).")
        self._objects, self._progress = objects, StudyProgress(reporter)
        self._sources = DataProvider(objects, reporter, wants_own_test=True)
        self._first = first = prepare(settings, objects, self._sources)
        federation = first.federation
        if federation.own_test is None:
            raise InputError(
                "compare scores each client on test rows of its own, so test_share must be above 0."
            )
        holding = np.flatnonzero(federation.train.sizes)
        if len(holding) < 2:
            raise InputError("compare needs at least two clients with training rows.")
        usual = SEEDS_FOR_FEW if len(federation.train) <= FEW_ROWS else SEEDS_FOR_MANY
        self.seeds = [settings.seed + offset for offset in range(seeds or usual)]
        # Dealt rows go to the same clients under every seed, or a client's figures would mean nothing.
        fixed = federation.partitioned is not None and settings.partition_seed is None
        self.settings = first.settings.changed(partition_seed=settings.seed) if fixed else first.settings
        self._lone = np.sort(np.random.default_rng(0).permutation(holding)[:MOST_ALONE]).tolist()
        self._cautions = []
        if len(self._lone) < len(holding):
            self._cautions.append(
                f"Figures for training alone and on own rows are from {MOST_ALONE} of the "
                f"{len(holding):,} clients, drawn at random."
            )
        if len(self.seeds) == 1:
            self._cautions.append(
                "With one seed, the intervals leave out the luck of training. Use more seeds."
            )
        if first.config.personalises:
            self._cautions.append("The federated figures are those of each client's personal model.")
        if first.settings.rows_are_secret:
            self._cautions.append(
                "Only the federated runs use privacy. Each seed's run spends its own ε, and none covers "
                "these figures."
            )
        self._failed: set[int] = set()

    def train(self, folder: Path | None) -> CompareResult:
        first = self._first
        seeds = f"{len(self.seeds)} seed{'s' * (len(self.seeds) > 1)}"
        description = f"Federated, pooled and alone, for {seeds}. {describe(first)}"
        self._progress.begin(description, 3 * len(self.seeds) * self.settings.rounds)
        outcomes: dict[int, tuple[Result, SeedScores]] = {}
        for stack in self._stacks():
            outcomes |= self._train_stack(stack, folder)
        results, scores = zip(*(outcomes[position] for position in sorted(outcomes)), strict=True)
        federation, work = first.federation, baselines.pooled(first).config.work
        assert federation.own_test is not None
        clients = {
            k: Client(
                client=federation.names[k],
                examples=len(federation.train.held_by(k)),
                test_examples=len(federation.own_test.held_by(k)),
            )
            for k in self._lone
            if k not in self._failed
        }
        if self._failed:
            names = ", ".join(repr(federation.names[k]) for k in sorted(self._failed))
            self._cautions.append(f"Training alone diverged for {names}. Their figures are left out.")
        if rejected := sum(result.summary["rejected_updates"] for result in results):
            self._cautions.append(f"Client updates rejected because they were not finite: {rejected:,}.")
        record = Record(
            settings=as_table(self.settings),
            seeds=self.seeds,
            clients=list(clients.values()),
            scores=tabulate(scores, clients),
            data_notes=list(federation.source.notes),
            cautions=self._cautions + score_notes(results),
            pooled_work=f"{work.steps:,} steps a round at batch size {work.batch_size or 'full'}",
        )
        return CompareResult(summarise(record), results, folder)

    def _stacks(self) -> Iterator[dict[int, Experiment]]:
        first = self._first
        size = first.federation.train.inputs.nbytes + 4 * len(self._lone) * first.start.weights.nbytes
        together = max(1, STACK_BYTES // size)
        for start in range(0, len(self.seeds), together):
            stacks: dict[object, dict[int, Experiment]] = {}
            for position, seed in list(enumerate(self.seeds))[start : start + together]:
                experiment = prepare(self.settings.changed(seed=seed), self._objects, self._sources)
                stacks.setdefault(stack_key(experiment), {})[position] = experiment
            yield from stacks.values()

    def _train_stack(
        self, stack: dict[int, Experiment], folder: Path | None
    ) -> dict[int, tuple[Result, SeedScores]]:
        experiments = list(stack.values())
        lone = [baselines.alone(experiment, client) for experiment in experiments for client in self._lone]
        # A lone client's steps have the shape of a member's, so one engine serves both.
        engine = engine_for(lone, self._progress)
        with ExitStack() as held:
            folders = {position: run_folder(folder, position) for position in stack} if folder else {}
            for each in folders.values():
                held.enter_context(files.sole_writer(each))
            federated_engine = (
                engine if self._serves_all(experiments[0]) else engine_for(experiments, self._progress)
            )
            runs = [Run(each, federated_engine, folders.get(position)) for position, each in stack.items()]
            results = fit(runs, self._progress)
        for experiment, run, result in zip(experiments, runs, results, strict=True):
            if run.failure:
                error = Diverged(f"Federated, seed {experiment.settings.seed}: {run.failure}")
                error.result = result
                raise error
        pooled = [baselines.pooled(experiment) for experiment in experiments]
        pooled_models = self._baselines(pooled, engine_for(pooled, self._progress), len(stack))
        lone_models = iter(self._baselines(lone, engine, len(stack)))
        outcomes = {}
        for position, run, result, model in zip(stack, runs, results, pooled_models, strict=True):
            experiment = stack[position]
            if isinstance(model, Diverged):
                raise Diverged(f"Pooled, seed {experiment.settings.seed}: {model}")
            ended = {client: next(lone_models) for client in self._lone}
            sound = {client: each for client, each in ended.items() if isinstance(each, ModelState)}
            shared = {"federated": run.state.model, "pooled": model}
            scores = score_seed(experiment, engine, shared, sound, run.personal)
            self._failed |= ended.keys() - sound.keys()
            self._failed |= _diverged_in_loss(experiment, engine, model, sound, scores)
            if len(self._failed) == len(self._lone):
                raise Diverged("Every client diverged when it trained alone. Most likely lr is too high.")
            outcomes[position] = result, scores
        return outcomes

    def _serves_all(self, experiment: Experiment) -> bool:
        plain = experiment.config.step_kinds == {StepKind.PLAIN} and not experiment.faulty.flipped_rows
        return plain and len(self._lone) == np.count_nonzero(experiment.federation.train.sizes)

    def _baselines(
        self, experiments: list[Experiment], engine: Engine, seeds: int
    ) -> list[ModelState | Diverged]:
        return baselines.train_baselines(experiments, engine, lambda: self._progress.advance(seeds))


def _diverged_in_loss(
    experiment: Experiment,
    engine: Engine,
    pooled: ModelState,
    lone: Mapping[int, ModelState],
    scores: SeedScores,
) -> set[int]:
    """The clients whose own models diverged with finite weights. Raises if the pooled model did."""
    check, diverged = DivergenceCheck(experiment, engine), set()
    losses = [each["loss"].value for each in scores.everyone["pooled"].values()]
    if losses and (symptom := check.of_losses(pooled, None, {"test": losses[0]})):
        cause = likely_cause(experiment, experiment.settings.rounds, [])
        raise Diverged(
            f"Pooled, seed {experiment.settings.seed}: The run diverged: {symptom.text}. Most likely {cause}."
        )
    for client, model in lone.items():
        if check.of_losses(model, None, {"test": scores.everyone["local"][client]["loss"].value}):
            diverged.add(client)
    return diverged
