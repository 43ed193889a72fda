"""Refusing combinations that would run, but would not do what their parts promise."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.algorithms.aggregation import Mean
from widefed.algorithms.faults import LabelFlip
from widefed.algorithms.fedavg import FUNCTIONS
from widefed.algorithms.neurons import ByNeurons
from widefed.algorithms.newton import Newton
from widefed.algorithms.optimizers import SGD
from widefed.algorithms.requirements import (
    Breaks,
    Needs,
    Property,
    Requirement,
    needs_small_steps,
    require_compatible,
)
from widefed.algorithms.views import UPDATE
from widefed.config.settings import NONE, Settings
from widefed.engine.learner import Learner
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.federated.resolved_config import ResolvedConfig
from widefed.setup.local_step import dry_run_local_step
from widefed.setup.model_validation import dry_run_single_example
from widefed.setup.newton import check_newton, validate_newton
from widefed.setup.two_layers import require_two_layers
from widefed.text import listed

PERSONAL_REMEDY = "For personal models, use fedper or fedrep instead."
# The functions that a client runs by itself, within its own training.
LOCAL_FUNCTIONS = {"loss", "gradient", "correction", "client_state", "remember"}


def validate_config(config: ResolvedConfig, settings: Settings) -> None:
    """The checks that need no data. `settings` are resolved."""
    require_compatible([*requirements_of(config), *_of_settings(settings)])
    divides = config.algorithm.tracks_clients and config.algorithm.needs_sgd
    if (divides or config.strategy.tracks_gradients) and not config.lr:
        raise InputError(f"{config.algorithm_name} divides by the learning rate, so lr must be above 0.")
    if isinstance(config.algorithm, Newton):
        check_newton(settings, config.algorithm_name)
    if settings.deadline and settings.speed is None and settings.bandwidth is None:
        raise InputError("deadline is in simulated seconds, so it needs speed or bandwidth.")
    if settings.stragglers and not (settings.deadline or settings.straggler_share):
        raise InputError(
            "stragglers says what happens to a client that cannot finish, so it needs a deadline or a "
            "straggler_share."
        )
    if settings.straggler_share and (settings.deadline or settings.speed is not None):
        raise InputError(
            "straggler_share draws who is slow in each round, while speed and deadline derive that from a "
            "clock. Use one or the other."
        )


def validate_experiment(experiment: Experiment) -> None:
    """Call this after a step in training mode, which shows the buffers that training changes."""
    config, draw = experiment.config, experiment.client_spec.independent_weights
    if isinstance(config.algorithm, Newton):
        validate_newton(experiment)
    config.aggregator.check_cohort(experiment.updates_per_round)
    config.strategy.check(experiment.population)
    _validate_faults(experiment)
    if config.independent_start and torch.equal(draw(0), draw(1)):
        raise InputError(
            "With start independent, each client calls the layers' reset_parameters, and that draws "
            "nothing for this model."
        )
    if isinstance(config.aggregator, ByNeurons):
        require_two_layers(
            experiment.learner, experiment.start, experiment.federation.train, config.aggregator
        )
    require_compatible([*requirements_of(config), *_of_messages(experiment)])
    if config.dp_sgd:
        of_loss = _of_loss(experiment.learner, experiment.federation.train.targets)
        require_compatible([*requirements_of(config), *_of_model(experiment.learner), *of_loss])
        dry_run_single_example(experiment.learner, experiment.federation.train)
    dry_run_local_step(experiment)


def requirements_of(config: ResolvedConfig) -> Iterator[Requirement]:
    yield from _of_algorithm(config)
    yield from config.aggregator.requirements()
    yield from config.strategy.requirements()
    for stage in config.stages:
        yield from stage.requirements()


def _of_algorithm(config: ResolvedConfig) -> Iterator[Requirement]:
    """These follow from its attributes and the functions that it replaces, so users declare nothing."""
    algorithm, name, optimizer = config.algorithm, config.algorithm_name, config.work.optimizer
    if algorithm.needs_sgd:
        yield Needs(
            Property.SGD_STEPS, f"{name} treats an update as the learning rate times a sum of gradients"
        )
    if not isinstance(optimizer, SGD):
        yield Breaks(Property.SGD_STEPS, f"that holds only for sgd, and optimizer is {optimizer.name}")
    if optimizer.needs_closure:
        yield Breaks(Property.ONE_GRADIENT, "this optimizer takes several", "Use one such as sgd or adam.")
    if algorithm.has_own("gradient"):
        remedy = "Put what it adds into loss or correction, or use another algorithm."
        yield Breaks(Property.ONE_GRADIENT, f"{name}.gradient may take several", remedy)
    if algorithm.has_own("personal_correction"):
        clause = f"{name} also trains a model of each client's own on them"
        yield Breaks(Property.NOISY_STEPS_ONLY, clause, PERSONAL_REMEDY)
    if algorithm.has_own("personal_weights"):
        clause = f"{name} also computes a model of each client's own"
        yield Breaks(Property.NOISY_STEPS_ONLY, clause, PERSONAL_REMEDY)
    if isinstance(algorithm, Newton):
        clause = f"{name} needs the sum of the clients' Hessians at one model"
        yield Needs(Property.WEIGHTED_SUM, clause, "Set aggregate to mean.")
        yield Needs(Property.COHORT_BY_ROUND, clause)
    if algorithm.tracks_clients:
        clause = f"{name} needs the server's state to stay the sum of the clients' states"
        yield Needs(Property.WEIGHTED_SUM, clause, "Set aggregate to mean, or use another algorithm.")
        yield from (Needs(Property.NO_NOISE, clause), Needs(Property.WHOLE_COHORT, clause))
    if algorithm.has_own("bid"):
        clause = "only the best client's update is taken in a round"
        yield from (Breaks(Property.WHOLE_COHORT, clause), Breaks(Property.SEVERAL_UPDATES, clause))
        yield Breaks(Property.INDEPENDENT_CLIENTS, f"{name} chooses a client by a score from its rows")
    if algorithm.has_own("kept_local"):
        yield Breaks(Property.COMMON_START, f"under {name} each has layers of its own")
    if algorithm.reads_messages:
        yield Breaks(Property.SUM_ONLY, clause := f"{name} reads each client's message")
        yield Needs(Property.COHORT_BY_ROUND, f"{clause} as an update to this round's model")
    if algorithm.has_own("select"):
        yield Breaks(Property.SAMPLED_COHORT, f"{name} chooses its own clients", "Use only one of the two.")
        yield Needs(Property.COHORT_BY_ROUND, f"{name} chooses each round's cohort", "Leave fedbuff out.")
        yield Needs(Property.SHARED_INITIALISATION, f"{name} chooses its clients for the global model")
    if algorithm.reads_messages or any(map(algorithm.has_own, set(FUNCTIONS) - LOCAL_FUNCTIONS)):
        remedy = "Join gossip only with what changes the local steps, as fedprox and fedlc do."
        yield Needs(Property.SERVER, f"{name} relies on a server's model or step", remedy)
    if algorithm.has_own("loss"):
        yield Needs(Property.SHARED_INITIALISATION, f"{name}'s loss takes the global model as the start")
    if any(map(algorithm.has_own, set(FUNCTIONS) - {"select", "loss", "gradient", "correction"})):
        yield from needs_small_steps(name)
    elif algorithm.has_own("correction"):
        yield Needs(Property.SHARED_INITIALISATION, f"{name} corrects each step using the global weights")


def _of_settings(settings: Settings) -> Iterator[Requirement]:
    if settings.weighting == "examples":
        yield Breaks(Property.EQUAL_WEIGHTS, "weighting is examples", "Set weighting to uniform.")
    if settings.server_lr != 1:
        yield from needs_small_steps("A server_lr other than 1")
        yield Needs(Property.SERVER, "server_lr scales the server's step", "Leave server_lr out.")
    if settings.aggregate != Mean.name:
        yield Needs(Property.SERVER, "aggregate is the server's rule", "Leave aggregate out.")
    if settings.compress != NONE:
        clause = "compress shortens an update to weights that its receiver already has"
        yield Needs(Property.SERVER, clause, "Leave compress out.")
    if settings.client_dropout:
        yield Breaks(Property.NO_ABSENCES, "under client_dropout some do not reply", "Leave it out.")
    if settings.straggler_share and settings.stragglers != "partial":
        yield Breaks(Property.NO_ABSENCES, "straggler_share drops some", "Set stragglers to partial.")
    if settings.straggler_share:
        clause = "under straggler_share, whether one is slow depends on who else is in the cohort"
        yield Breaks(Property.INDEPENDENT_CLIENTS, clause, "Use speed with a deadline, or client_dropout.")
        yield Needs(
            Property.COHORT_BY_ROUND, "straggler_share is a share of each round's cohort", "Use speed."
        )
    if settings.sampling == "replacement":
        yield Breaks(Property.POISSON_BATCHES, "sampling is replacement", "Leave sampling out.")
    if settings.precision == "bf16":
        yield Breaks(Property.FULL_PRECISION, "precision is bf16", "Set precision to full.")
    if settings.finetune:
        yield Breaks(Property.NOISY_STEPS_ONLY, "finetune trains on them again", PERSONAL_REMEDY)
    if settings.watch:
        yield Breaks(Property.NOISY_STEPS_ONLY, "watch measures exact gradients on them", "Leave watch out.")
        clause = "watch follows clients that start from one model"
        yield from (Needs(Property.COMMON_START, clause), Needs(Property.SHARED_INITIALISATION, clause))
    if settings.start == "independent":
        yield Breaks(
            Property.SHARED_INITIALISATION, "with start independent each client draws its own initial weights"
        )


def _of_model(learner: Learner) -> Iterator[Requirement]:
    for name, layer in learner.train().named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            yield Breaks(
                Property.SEPARATE_EXAMPLES,
                f"the BatchNorm layer {name!r} mixes the examples of a batch",
                "Use GroupNorm in its place, as resnet18:norm=group does, or freeze it in evaluation mode.",
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            clause = f"the layer {name!r} also rescales the weights of the tokens in them"
            yield Breaks(Property.NOISY_STEPS_ONLY, clause, "Leave its max_norm out.")
    if changed := _changed_buffers(learner):
        yield Breaks(
            Property.NOISY_STEPS_ONLY,
            f"training also changes the model's buffer {changed[0]!r}",
            "Use a layer without running statistics, such as GroupNorm or LayerNorm.",
        )


def _of_loss(learner: Learner, targets: torch.Tensor) -> Iterator[Requirement]:
    weights = learner.labels.class_weights
    if weights is not None and targets[0].numel() == 1 and len(weights[weights != 0].unique()) > 1:
        yield Breaks(
            Property.SEPARATE_EXAMPLES,
            "the loss divides by the sum of its batch's class weights, which cancels a single example's",
            "Use F.cross_entropy(outputs, targets, weight, reduction='none').mean() in a function of yours.",
        )


def _changed_buffers(learner: Learner) -> list[str]:
    initial = dict(learner.template.named_buffers())
    buffers = learner.buffers().items()
    return [name for name, each in buffers if not torch.allclose(each, initial[name], 0, 0, equal_nan=True)]


def _of_messages(experiment: Experiment) -> Iterator[Requirement]:
    learner, local = experiment.learner, experiment.messages.local.local_buffers
    if extras := experiment.dry_run.message.keys() - {UPDATE}:
        yield Breaks(
            Property.UPDATE_ONLY, f"{experiment.config.algorithm_name} also sends {listed(sorted(extras))}"
        )
    for name in _changed_buffers(learner):
        if name in learner.sent_buffers and name not in local:
            yield Breaks(
                Property.UPDATE_ONLY,
                f"training also changes the model's buffer {name!r}",
                "For BatchNorm, use GroupNorm, track_running_stats=False, or the algorithm fedbn, which "
                "keeps it on the clients.",
            )


def _validate_faults(experiment: Experiment) -> None:
    faults, size = experiment.config.faults, experiment.updates_per_round
    if isinstance(faults, LabelFlip) and experiment.federation.train.targets.is_floating_point():
        raise InputError(
            "label-flip needs class labels, and the targets are real numbers. Use sign-flip or noise."
        )
    if faults and (faults.per_round or 0) > size:
        raise InputError(f"faults has per_round={faults.per_round}, but a round has only {size:,} updates.")
    if faults and faults.share and not len(experiment.faulty.throughout):
        raise InputError(
            f"A share of {faults.share:g} of {len(experiment.population):,} clients is none of them. Raise "
            "the share of faults."
        )
