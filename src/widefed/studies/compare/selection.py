"""Choosing one model for all clients, and the one that serves their own rows best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from widefed.federated.experiment import Experiment
from widefed.studies.compare import baselines, tuning
from widefed.studies.compare.candidates import Candidates
from widefed.studies.compare.linear import LinearSearch, Penalties
from widefed.studies.compare.models import Choices, Network, clearly_lower, validation_losses
from widefed.studies.compare.progress import StagedProgress
from widefed.studies.compare.tuning import Choice, Search, mean_loss


@dataclass(frozen=True)
class Selection:
    """Each is a linear model's penalties, or a candidate that gradient steps train."""

    everyone: Penalties | Choice
    own: Penalties | Choice
    finetune: int = 0  # The epochs that follow, if `own` is a candidate.


def search_of(seed: Candidates, experiments: Sequence[Experiment], pools: bool, is_on: bool) -> Search:
    """For one model for all clients. Nothing is validated if there is nothing to choose."""
    is_open = len(experiments) > 1 or seed.stops_early or seed.finetune_epochs or seed.linear
    if not (is_on and is_open and seed.split.validation):
        return Search(experiments, {}, stops_early=False, tabular=seed.tabular)
    rows = seed.split.fit.pooled() if pools else seed.split.fit
    trials = [tuning.with_training_rows(each, rows) for each in experiments]
    return Search(trials, {0: seed.split.validation}, seed.stops_early, seed.tabular)


def for_everyone(search: Search, linear: LinearSearch | None) -> Penalties | Choice:
    if linear and not (search.experiments and clearly_lower(search.choice().losses, linear.shared.losses)):
        return linear.shared.penalties
    return search.choice()


def select(
    seeds: Sequence[Candidates],
    searches: Sequence[Search],
    linear: Sequence[LinearSearch | None],
    at_clients: Sequence[Sequence[Experiment]],
    progress: StagedProgress,
) -> list[Selection]:
    """`at_clients` has, for each candidate of each seed, the experiment that would fine-tune it."""
    chosen = [for_everyone(*each) for each in zip(searches, linear, strict=True)]
    selections = [Selection(each, each) for each in chosen]
    losses = [each.losses if isinstance(each, Choice) else None for each in chosen]
    owners, jobs = [], []
    for position, (seed, choice) in enumerate(zip(seeds, chosen, strict=True)):
        if isinstance(choice, Choice) and isinstance(choice.model, Network):
            experiment = tuning.with_training_rows(at_clients[position][choice.candidate], seed.split.fit)
            for epochs in seed.finetune_epochs if experiment.config.lr else ():
                owners.append(position)
                jobs.append((experiment, choice.model.state, epochs))
    for job, models in tuning.fine_tuned(jobs, seeds[0].factory, progress):
        position, seed = owners[job], seeds[owners[job]]
        found = validation_losses(models, seed.split.validation, seed.tabular)
        if found.mean() < mean_loss(losses[position]):
            losses[position] = found
            selections[position] = replace(selections[position], finetune=jobs[job][2])
    for position, exact in enumerate(linear):
        if exact and not clearly_lower(losses[position], exact.for_own_rows.losses):
            selections[position] = Selection(chosen[position], exact.for_own_rows.penalties)
    return selections


def chosen_run(seed: Candidates, experiments: Sequence[Experiment], choice: Choice) -> Experiment:
    """The candidate, on all the training rows and for the chosen number of rounds."""
    experiment = experiments[choice.candidate]
    if choice.rounds == experiment.settings.rounds:
        return experiment
    return baselines.changed(experiment, seed.factory, rounds=choice.rounds)


def described(chosen: Penalties | Experiment) -> dict[str, Any]:
    """The entries of a row of tuning.csv."""
    if isinstance(chosen, Penalties):
        return {"model": "linear", "l2": chosen.l2, "shrinkage": chosen.shrinkage}
    return {key: getattr(chosen.settings, key) for key in ("model", "lr", "weight_decay", "rounds")}


def choices_of(selected: Selection, run: Experiment | None, finetune: int = 0) -> Choices:
    """`run` trained the candidate, if one was selected. `finetune` is the user's own setting."""
    choices: Choices = {}
    for rows, each, epochs in (("everyone", selected.everyone, 0), ("own", selected.own, selected.finetune)):
        if isinstance(each, Penalties):
            choices[rows, None] = described(each)
        elif run:
            choices[rows, None] = described(run) | {"finetune": finetune or epochs}
    return choices
