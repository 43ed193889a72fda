"""Which of the theorems' assumptions an experiment meets."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn
from torch.nn import functional as F

from widefed.algorithms.optimizers import SGD
from widefed.algorithms.schedules import Constant
from widefed.compiler.torch_internals import Intercept
from widefed.config.settings import NONE
from widefed.data.problems import names_a_problem
from widefed.federated.experiment import Experiment
from widefed.setup.losses import squared_error

Theorem = Literal["convex", "nonconvex"]
BOTH: list[Theorem] = ["convex", "nonconvex"]

PLAIN, EVERYONE = "It is plain FedAvg, with SGD at one rate", "Every client takes part in every round"

# Operations with a kink, by their names without a closing underscore.
KINKED = (
    "relu",
    "leaky_relu",
    "prelu",
    "hardtanh",
    "threshold",
    "abs",
    "clamp",
    "maximum",
    "amax",
    "max",
    "hardswish",
)
CONVEX_LOSSES = (F.cross_entropy, F.mse_loss, squared_error, F.binary_cross_entropy_with_logits)
CONVEX_MODULES = (nn.CrossEntropyLoss, nn.MSELoss, nn.BCEWithLogitsLoss)
RESHAPING = (nn.Sequential, nn.Flatten, nn.Unflatten, nn.Identity)


class Assumption(BaseModel):
    name: str
    holds: bool | None  # None where it cannot be told.
    why: str
    needed_by: list[Theorem] = BOTH


def assumptions_of(experiment: Experiment, exact: bool) -> list[Assumption]:
    """`exact` says that the constants are known, not measured. Each bound adds its own limit on the rate."""
    why = (
        "They are known for this problem."
        if exact
        else "They were measured at a few points, and may be larger elsewhere."
    )
    everywhere = Assumption(name="The constants hold everywhere", holds=exact or None, why=why)
    return [*_of_losses(experiment), everywhere, *_of_training(experiment)]


def _of_losses(experiment: Experiment) -> Iterator[Assumption]:
    learner, convex, smooth = (
        experiment.learner,
        "Each client's loss is convex",
        "Each client's loss is smooth",
    )
    layers = [layer for layer in learner.template.modules() if type(layer) not in RESHAPING]
    known_loss = learner.loss in CONVEX_LOSSES or isinstance(learner.loss, CONVEX_MODULES)
    linear = known_loss and [type(layer) for layer in layers] == [nn.Linear]
    if linear or names_a_problem(experiment.settings.data):
        why = (
            "The model is linear, and its loss is convex and smooth."
            if linear
            else "The problem was made so."
        )
        yield Assumption(name=convex, holds=True, why=why, needed_by=["convex"])
        yield Assumption(name=smooth, holds=True, why=why)
        return
    deep = sum(parameter.ndim > 1 for parameter in learner.parameters) > 1
    unknown = "It cannot be told for this model and loss."
    yield Assumption(
        name=convex,
        holds=False if deep else None,
        why="The model has several trained layers." if deep else unknown,
        needed_by=["convex"],
    )
    kinks = _kinks(experiment)
    why = f"The gradient jumps at the kinks of {' and '.join(kinks)}." if kinks else unknown
    yield Assumption(name=smooth, holds=False if kinks else None, why=why)


def _kinks(experiment: Experiment) -> list[str]:
    """Those that lie between the weights and the loss."""
    found: set[str] = set()

    def note(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        if (name in KINKED or "max_pool" in name) and args[0].requires_grad:
            found.add("max-pooling" if "max_pool" in name else name)
        return op(*args, **kwargs)

    experiment.learner.load(experiment.start)
    experiment.learner.module.eval()
    with torch.enable_grad(), Intercept(note):
        experiment.learner.batch_loss(*experiment.federation.train.first_rows(2))
    return sorted(found)


def _of_training(experiment: Experiment) -> Iterator[Assumption]:
    settings, config, population = experiment.settings, experiment.config, experiment.population
    holding = population.steps > 0
    steps, weights = population.steps[holding], experiment.population.weights[holding]
    departures = {
        "algorithm": settings.algorithm not in ("fedavg", "fedsgd"),
        "server_lr": settings.server_lr != 1,
        "optimizer": config.work.optimizer != SGD(),
        "lr_schedule": config.schedule != Constant(),
        "start": settings.start != "shared",
        "aggregate": not config.aggregator.is_weighted_sum,
        **{name: getattr(settings, name) != NONE for name in ("compress", "privacy", "faults")},
    }
    changed = [name for name, departs in departures.items() if departs]
    why = f"It departs from that in: {', '.join(changed)}." if changed else "It is."
    yield Assumption(name=PLAIN, holds=not changed, why=why)
    absences = bool(settings.client_dropout or population.late.any())
    why = f"{experiment.cohort_size:,} of {len(holding):,} are drawn{', and some do not reply' * absences}."
    everyone = experiment.cohort_size == len(holding) and not absences
    yield Assumption(
        name=EVERYONE,
        holds=everyone,
        why=why + " That adds noise which the bounds leave out." * (not everyone),
    )
    equal = not np.ptp(steps)
    why = (
        f"Each takes {steps[0]:,}."
        if equal
        else f"They take from {steps.min():,} to {steps.max():,}. Set local_steps."
    )
    yield Assumption(name="Clients take equally many steps", holds=equal, why=why)
    equal = not np.ptp(weights)
    why = "They do." if equal else "They count by their examples, which differ. Set weighting to uniform."
    yield Assumption(name="Clients count equally", holds=equal, why=why, needed_by=["convex"])
    whole = config.work.batch_size is None or (
        not config.work.replacement and config.work.batch_size >= experiment.federation.train.sizes.max()
    )
    why = (
        "Batches are full."
        if whole
        else "Rows are drawn with replacement."
        if config.work.replacement
        else "Rows are taken in turn. Set sampling to replacement."
    )
    yield Assumption(
        name="Minibatches are independent", holds=bool(whole or config.work.replacement), why=why
    )
    sizes = experiment.federation.train.sizes
    uneven = config.work.epochs and any(
        size % config.work.largest_batch(size) for size in set(sizes.tolist()) - {0}
    )
    why = (
        "An epoch's last batch is smaller, and so noisier than σ. Set local_steps." if uneven else "They do."
    )
    yield Assumption(name="A client's batches have one size", holds=not uneven, why=why)
