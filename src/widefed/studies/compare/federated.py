"""The federated way: tuning it, and then training what was chosen as ordinary runs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from widefed.errors import Diverged
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.result import RunRecord
from widefed.setup.factory import Factory
from widefed.studies.compare import baselines, selection, tuning
from widefed.studies.compare.candidates import LR_FACTORS, Candidates
from widefed.studies.compare.linear import Penalties
from widefed.studies.compare.models import Models, Network, Way, of_each_client
from widefed.studies.compare.progress import StagedProgress
from widefed.studies.compare.result import own_run_folder
from widefed.studies.compare.tuning import Choice, Search
from widefed.studies.folder import run_folder
from widefed.trainer import fit


@dataclass(frozen=True)
class Federated:
    way: Way
    shared: Network  # The global model of `result`.
    result: RunRecord
    own_result: RunRecord | None  # Of a second run, if other settings suit the clients' own rows.


@dataclass(frozen=True)
class _Job:
    experiment: Experiment
    folder: Path | None
    may_lower_lr: bool


def searched(
    seeds: Sequence[Candidates], progress: StagedProgress
) -> tuple[list[list[Experiment]], list[Search]]:
    """Each seed's candidates, and how they did."""
    candidates = [seed.federated() for seed in seeds]
    searches = [
        selection.search_of(seed, own, pools=False, is_on=seed.tunes_federated)
        for seed, own in zip(seeds, candidates, strict=True)
    ]
    tuning.tune(searches, tuning.federated_rounds, progress)
    return candidates, searches


def run_of(seed: Candidates, candidates: Sequence[Experiment], chosen: Penalties | Choice) -> Experiment:
    if isinstance(chosen, Penalties):
        return seed.by_newton(chosen)
    return selection.chosen_run(seed, candidates, chosen)


def train_federated(
    seeds: dict[int, Candidates], folder: Path | None, callbacks: Sequence[Callback], progress: StagedProgress
) -> list[Federated]:
    """`seeds` are by their position. Callbacks and trackers see only the run for everyone's rows."""
    each_seed = list(seeds.values())
    candidates, searches = searched(each_seed, progress)
    linear = [seed.federated_linear for seed in each_seed]
    selections = selection.select(each_seed, searches, linear, candidates, progress)
    main, second = [], {}
    for (position, seed), own, chosen in zip(seeds.items(), candidates, selections, strict=True):
        experiment = run_of(seed, own, chosen.everyone)
        if chosen.finetune:
            experiment = baselines.changed(experiment, seed.factory, finetune=chosen.finetune)
        was_tuned = seed.is_free("lr") and isinstance(chosen.everyone, Choice) and bool(chosen.everyone.model)
        main.append(_Job(experiment, folder and run_folder(folder, position), was_tuned))
        if chosen.own is not chosen.everyone:
            experiment = run_of(seed, own, chosen.own)
            experiment = replace(experiment, settings=experiment.settings.changed(log=None))
            second[len(main) - 1] = _Job(experiment, folder and own_run_folder(folder, position), False)
    progress.begin_stage(sum(job.experiment.settings.rounds for job in (*main, *second.values())))
    trained = dict(_train(main, each_seed[0].factory, callbacks, folder, progress))
    for_own = {
        list(second)[position]: outcome
        for position, outcome in _train(list(second.values()), each_seed[0].factory, (), folder, progress)
    }
    outcomes = []
    for position, (seed, chosen) in enumerate(zip(each_seed, selections, strict=True)):
        run, result = trained[position]
        own_run, own_result = for_own.get(position, (run, None))
        shared = Network(run.experiment, run.engine, run.state.model)
        choices = selection.choices_of(chosen, run.experiment, seed.default.config.finetune)
        choices = choices if seed.tunes_federated and seed.has_choices else {}
        # Personal models that the user asked for are what the clients get from federating, on any rows.
        everyone = _models_of(run) if seed.default.config.personalises else shared
        outcomes.append(Federated(Way(everyone, _models_of(own_run), choices), shared, result, own_result))
    return outcomes


def _models_of(run: Run) -> Models:
    if run.personal:
        return of_each_client(run.personal, run.engine)
    return Network(run.experiment, run.engine, run.state.model)


def _train(
    jobs: Sequence[_Job],
    factory: Factory,
    callbacks: Sequence[Callback],
    study: Path | None,
    progress: StagedProgress,
) -> Iterator[tuple[int, tuple[Run, RunRecord]]]:
    """A tuned learning rate may be at the edge, and diverge on other rows. The run is then repeated once."""
    for stack, engine in tuning.in_stacks([job.experiment for job in jobs], progress):
        with ExitStack() as locks:
            for folder in filter(None, (jobs[position].folder for position in stack)):
                locks.enter_context(files.sole_writer(folder))
            runs = [Run(jobs[position].experiment, engine, jobs[position].folder) for position in stack]
            results = fit(runs, progress, callbacks, study)
        for position, run, result in zip(stack, runs, results, strict=True):
            if not run.failure:
                yield position, (run, result)
            elif jobs[position].may_lower_lr:
                if run.folder:
                    shutil.rmtree(run.folder)
                lr = run.experiment.config.lr * min(LR_FACTORS)
                again = _Job(baselines.changed(run.experiment, factory, lr=lr), run.folder, False)
                yield position, next(_train([again], factory, callbacks, study, progress))[1]
            else:
                error = Diverged(f"Federated, seed {run.experiment.settings.seed}: {run.failure}")
                error.result = result
                raise error
