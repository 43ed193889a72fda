"""Combinations that would run, but not do what their parts promise. Each is refused with its reason."""

from collections.abc import Iterator

import numpy as np
import torch

from widefed.algorithms.compression import TopK
from widefed.algorithms.faults import LabelFlip
from widefed.algorithms.fedavg import FUNCTIONS
from widefed.algorithms.neurons import ByNeurons
from widefed.algorithms.optimizers import SGD
from widefed.algorithms.participation import FedBuff
from widefed.algorithms.robust import Median, Robust, TrimmedMean
from widefed.algorithms.views import UPDATE
from widefed.data.records import listed
from widefed.errors import InputError
from widefed.runs.experiment import Experiment
from widefed.runs.recipe import Recipe
from widefed.runs.settings import NONE, Settings
from widefed.runs.two_layers import require_two_layers


def require_sound_recipe(recipe: Recipe, settings: Settings) -> None:
    """What can be told before any data are read. `settings` are resolved."""
    for reason in (
        *_of_parts(recipe, settings),
        *_of_privacy(recipe, settings),
        *_of_reordering(recipe, settings),
    ):
        raise InputError(reason)


def require_sound_experiment(experiment: Experiment) -> None:
    """Call this after a trial step in training mode, which shows the buffers that training changes."""
    recipe, size = experiment.recipe, experiment.updates_per_round
    recipe.aggregator.check_cohort(size)
    for reason in (
        *_of_clients(experiment),
        *_of_layers(experiment),
        *(_of_private_model(experiment) if recipe.privacy else ()),
    ):
        raise InputError(reason)


def _of_parts(recipe: Recipe, settings: Settings) -> Iterator[str]:
    algorithm, name, rule = recipe.algorithm, recipe.algorithm_name, recipe.aggregator.name
    robust, bids = isinstance(recipe.aggregator, Robust), algorithm.has_own("bid")
    if algorithm.needs_sgd and not isinstance(recipe.work.optimizer, SGD):
        yield f"{name} takes a client's change to be lr times a sum of gradients, which holds only for sgd."
    if algorithm.tracks_clients:
        need = f"{name} needs the server's state to stay the sum of the clients'"
        if algorithm.needs_sgd and not recipe.lr:
            yield f"{name} divides by lr, so lr must be above 0."
        if robust:
            yield f"{need}, and {rule} is no sum. Use aggregate mean, or another algorithm."
        if recipe.privacy:
            yield (
                f"{need}, and the noise of privacy would pile up in it. Use fedavg, fedprox or a server "
                "optimiser."
            )
        if isinstance(algorithm, FedBuff) or bids:
            yield f"{need}, which takes every member's update, at full weight and in its own round."
    if robust and settings.weighting == "examples":
        yield (
            f"{rule} counts each client once, since a faulty one could claim any size. Set weighting to "
            "uniform."
        )
    sparse = isinstance(recipe.compressor, TopK) and recipe.compressor.fraction < 1
    if sparse and isinstance(recipe.aggregator, Median | TrimmedMean):
        yield (
            f"Under topk most clients send 0 for any one entry, so {rule} would discard what the rest send. "
            "Use geometric-median, krum or quantize."
        )
    if bids and (robust or isinstance(algorithm, FedBuff)):
        yield (
            f"{name} takes one update a round, so there is nothing for {rule if robust else 'a buffer'} to "
            "combine."
        )
    if settings.watch and (isinstance(algorithm, FedBuff) or algorithm.has_own("kept_local")):
        yield f"watch follows clients that start from one model, and under {name} they do not."
    if settings.deadline and settings.speed is None and settings.bandwidth is None:
        yield "deadline is in simulated seconds, so it needs speed or bandwidth."
    if settings.stragglers and not settings.deadline:
        yield "stragglers says what happens at the deadline, so it needs one."


def _of_privacy(recipe: Recipe, settings: Settings) -> Iterator[str]:
    if not recipe.privacy:
        return
    name = recipe.algorithm_name
    if not recipe.aggregator.is_weighted_sum:
        yield (
            f"The noise of privacy hides one client's part in a sum, and {recipe.aggregator.name} is no sum."
        )
    if settings.weighting == "examples":
        yield (
            "privacy needs weighting uniform: a larger client would move the model by more than the noise "
            "hides."
        )
    if isinstance(recipe.algorithm, FedBuff):
        yield f"ε rests on Poisson cohorts, and under {name} the fastest clients fill the buffer."
    if recipe.algorithm.has_own("bid"):
        yield f"{name} chooses a client by a score from its rows, which privacy does not cover."
    if recipe.faults and recipe.faults.per_round:
        yield (
            "With per_round faults, one client's presence changes another's update, which ε does not "
            "cover. Use share."
        )


def _of_reordering(recipe: Recipe, settings: Settings) -> Iterator[str]:
    """Where an update is no small step from the global weights, nothing may treat it as one."""
    by_neurons, apart = isinstance(recipe.aggregator, ByNeurons), settings.start == "independent"
    if not (by_neurons or apart):
        return
    fine = {"gradient"} if apart else {"gradient", "correction"}
    algorithm = recipe.algorithm
    obstacles = {
        recipe.algorithm_name: isinstance(algorithm, FedBuff)
        or any(map(algorithm.has_own, set(FUNCTIONS) - fine)),
        "a server_lr other than 1": settings.server_lr != 1,
        f"compress {recipe.compressor.name}": apart and settings.compress != NONE,
        f"the error feedback of {recipe.compressor.name}": recipe.compressor.feeds_back,
        "privacy": recipe.privacy,
        "watch": apart and settings.watch,
    }
    cause = (
        "With start independent, the first updates lead from one random network to another"
        if apart
        else f"{recipe.aggregator.name} reorders the neurons"
    )
    for obstacle in filter(obstacles.get, obstacles):
        yield f"{cause}, so it cannot go with {obstacle}, which takes an update to be a step."


def _of_layers(experiment: Experiment) -> Iterator[str]:
    rule = experiment.recipe.aggregator
    if experiment.starts_apart(1) and torch.equal(experiment.own_start(0), experiment.own_start(1)):
        yield (
            "With start independent, each client calls the layers' reset_parameters, and that draws "
            "nothing for this model."
        )
    if isinstance(rule, ByNeurons):
        require_two_layers(experiment, rule)


def _of_clients(experiment: Experiment) -> Iterator[str]:
    faults, size, fleet = experiment.recipe.faults, experiment.updates_per_round, experiment.fleet
    able = np.count_nonzero((fleet.steps > 0) & ~fleet.late)
    if isinstance(experiment.recipe.algorithm, FedBuff) and size > able:
        yield (
            f"A buffer of {size:,} would never fill: only {able:,} clients have examples and can reply in "
            "time."
        )
    if isinstance(faults, LabelFlip) and experiment.federation.train.targets.is_floating_point():
        yield "label-flip needs class labels, and the targets are real numbers. Use sign-flip or noise."
    if faults and (faults.per_round or 0) > size:
        yield f"faults has per_round={faults.per_round}, but a round has only {size:,} updates."
    if faults and faults.share and not len(experiment.always_faulty):
        yield (
            f"A share of {faults.share:g} of {len(fleet.steps):,} clients is none of them. Raise the share "
            "of faults."
        )


def _of_private_model(experiment: Experiment) -> Iterator[str]:
    learner, start = experiment.learner, experiment.start
    if extras := experiment.rehearsal.message.keys() - {UPDATE}:
        yield (
            f"{experiment.recipe.algorithm_name} sends {listed(sorted(extras))} beside its update, which "
            "privacy does not cover."
        )
    changed = [
        name
        for name, buffer in learner.buffers().items()
        if name in learner.sent_buffers
        and name not in experiment.sharing.local_buffers
        and not torch.allclose(buffer, start.buffers[name], 0, 0, equal_nan=True)
    ]
    if changed:
        yield (
            f"Training changes the model's buffer {changed[0]!r}, which privacy does not cover. For "
            "BatchNorm, use GroupNorm, track_running_stats=False, or the algorithm fedbn, which keeps it "
            "on the clients."
        )
