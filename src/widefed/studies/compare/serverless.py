"""The two ways without a server, pooled and alone: tuning them, and training what was chosen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from widefed.errors import Diverged
from widefed.federated.divergence import likely_cause
from widefed.federated.experiment import Experiment
from widefed.studies.compare import selection, tuning
from widefed.studies.compare.candidates import Candidates
from widefed.studies.compare.linear import Penalties
from widefed.studies.compare.linear_alone import linear_alone
from widefed.studies.compare.models import Choices, Model, Models, Network, Way, clearly_lower, rows_of
from widefed.studies.compare.progress import StagedProgress
from widefed.studies.compare.tuning import Choice, Search

# Fewer could hardly show that a network beats a client's linear model.
FEWEST_ROWS_TO_TRY_NETWORKS = 20

# An experiment, with the round after which each of its holders stops.
Refit = tuple[Experiment, Mapping[int, int]]


def train_pooled(seeds: Sequence[Candidates], progress: StagedProgress) -> list[Way]:
    candidates, linear = [seed.pooled() for seed in seeds], [seed.linear for seed in seeds]
    searches = [
        selection.search_of(seed, own, pools=True, is_on=seed.is_free())
        for seed, own in zip(seeds, candidates, strict=True)
    ]
    tuning.tune(searches, tuning.rounds_apart, progress)
    at_clients = [seed.alone() for seed in seeds]
    selections = selection.select(seeds, searches, linear, at_clients, progress)
    choices = {k: each.everyone for k, each in enumerate(selections) if isinstance(each.everyone, Choice)}
    runs = {k: selection.chosen_run(seeds[k], candidates[k], choice) for k, choice in choices.items()}
    networks: dict[int, Network] = {}
    refits = [(runs[k], {0: choice.rounds}) for k, choice in choices.items()]
    for k, found in zip(choices, _refitted(refits, progress), strict=True):
        if not isinstance(model := found[0] or choices[k].model, Network):
            raise pooled_divergence(runs[k], "the weights became NaN or infinite")
        networks[k] = model
    jobs = {
        k: (at_clients[k][choice.candidate], networks[k].state, selections[k].finetune)
        for k, choice in choices.items()
        if selections[k].finetune
    }
    tuned = {
        list(jobs)[job]: x for job, x in tuning.fine_tuned(list(jobs.values()), seeds[0].factory, progress)
    }
    ways = []
    for k, (seed, chosen) in enumerate(zip(seeds, selections, strict=True)):
        everyone = _exact(seed, chosen.everyone) or networks[k]
        own = _exact(seed, chosen.own) or tuned.get(k, everyone)
        ways.append(Way(everyone, own, selection.choices_of(chosen, runs.get(k)) if seed.has_choices else {}))
    return ways


def _exact(seed: Candidates, chosen: Penalties | Choice) -> Models | None:
    return seed.linear.fitted(chosen).models if seed.linear and isinstance(chosen, Penalties) else None


def pooled_divergence(experiment: Experiment, symptom: str) -> Diverged:
    cause = likely_cause(experiment, experiment.settings.rounds, [])
    return Diverged(
        f"Pooled, seed {experiment.settings.seed}: The run diverged: {symptom}. Most likely {cause}."
    )


def train_alone(seeds: Sequence[Candidates], clients: Sequence[int], progress: StagedProgress) -> list[Way]:
    """A client whose model diverged has none."""
    candidates = [seed.alone() for seed in seeds]
    searches = [_search_alone(*each, clients) for each in zip(seeds, candidates, strict=True)]
    tuning.tune(searches, tuning.rounds_apart, progress)
    models: list[dict[int, Model]] = [{} for _ in seeds]
    described: list[Choices] = [{} for _ in seeds]
    stops: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # By seed and candidate.
    for k, (seed, search) in enumerate(zip(seeds, searches, strict=True)):
        for client, exact, model in linear_alone(seed.linear, clients) if seed.linear else ():
            if client not in search.best or not clearly_lower(search.best[client].losses, exact.losses):
                models[k][client], described[k]["own", client] = model, selection.described(exact.penalties)
        sizes = seed.default.federation.train.sizes  # A split by groups can leave a client no rows.
        for client in (each for each in clients if sizes[each] and each not in models[k]):
            choice = search.choice(client)
            stops[k, choice.candidate][client] = choice.rounds
            chosen = selection.described(candidates[k][choice.candidate])
            described[k]["own", client] = chosen | {"rounds": choice.rounds}
    refits = [(_only(candidates[k][candidate], list(own)), own) for (k, candidate), own in stops.items()]
    for (k, _), found in zip(stops, _refitted(refits, progress), strict=True):
        for client, refitted in found.items():
            if isinstance(network := refitted or searches[k].choice(client).model, Network):
                models[k][client] = network
    return [
        Way(own, own, choices if seed.has_choices else {})
        for seed, own, choices in zip(seeds, models, described, strict=True)
    ]


def _search_alone(seed: Candidates, experiments: Sequence[Experiment], clients: Sequence[int]) -> Search:
    trying = []
    if experiments and (len(experiments) > 1 or seed.stops_early):
        fewest, split = FEWEST_ROWS_TO_TRY_NETWORKS if seed.linear else 1, seed.split
        trying = [k for k in clients if split.validation.sizes[k] >= fewest and split.fit.sizes[k]]
    if trying:
        experiments = [_only(tuning.with_training_rows(each, seed.split.fit), trying) for each in experiments]
    validation = {k: rows_of(seed.split.validation, k) for k in trying}
    return Search(experiments, validation, seed.stops_early, seed.tabular)


def _only(experiment: Experiment, clients: Sequence[int]) -> Experiment:
    others = np.setdiff1d(np.arange(len(experiment.federation.names)), clients)
    return replace(
        experiment, federation=experiment.federation.without_rows_of(others), cohort_size=len(clients)
    )


def _refitted(refits: Sequence[Refit], progress: StagedProgress) -> list[dict[int, Models | None]]:
    """Each holder's model on all its training rows, or None if its weights are not finite."""
    experiments = [
        replace(experiment, settings=experiment.settings.changed(rounds=max(stops.values())))
        for experiment, stops in refits
    ]
    found: list[dict[int, Models | None]] = [{} for _ in refits]
    progress.begin_stage(sum(each.settings.rounds for each in experiments))
    for stack, engine in tuning.in_stacks(experiments, progress):
        for number, model_of in enumerate(tuning.rounds_apart([experiments[k] for k in stack], engine), 1):
            for row, position in enumerate(stack):
                progress.progress({})
                for holder in (holder for holder, stop in refits[position][1].items() if stop == number):
                    found[position][holder] = model_of(row, holder)
    return found
