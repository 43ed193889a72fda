"""The trained models that a comparison scores, and their losses on validation rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.data.compact import BLOCK_BYTES, example_shapes, row_bytes
from widefed.data.federation import Examples
from widefed.engine.auroc import Reals
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Scores
from widefed.engine.learner import ModelState
from widefed.federated.divergence import EXPLODED, DivergenceCheck, Symptom
from widefed.federated.experiment import Experiment
from widefed.federated.personal import PersonalModels
from widefed.setup.newton import has_plain_loss

# The simpler of two models is kept unless the other's mean loss is lower by this many standard errors.
STANDARD_ERRORS = 1.5


def is_tabular(experiment: Experiment) -> bool:
    """Whether each example is a flat row of numbers, with one class or with real targets."""
    train = experiment.federation.train
    shapes, sample = example_shapes(train.inputs), train.first_rows(1)[0]
    is_flat = isinstance(sample, Tensor) and sample.is_floating_point() and len(shapes[0]) == 1
    return is_flat and train.targets.ndim <= 2 and not train.batch_source and has_plain_loss(experiment)


@dataclass(frozen=True)
class Network:
    """A model that widefed's engine trained."""

    experiment: Experiment
    engine: Engine
    state: ModelState

    def outputs(self, data: Examples) -> Tensor:
        outputs = self.experiment.scorer(self.engine).outputs(self.state, data)
        return outputs.reshape(len(data), -1).cpu().double()

    def score(self, data: Examples) -> Scores:
        return self.experiment.scorer(self.engine).score(self.state, data)

    def divergence(self, test_loss: float) -> Symptom | None:
        """Finite weights may still have diverged."""
        if abs(test_loss) <= EXPLODED:
            return None
        return DivergenceCheck(self.experiment, self.engine).check_final_losses(
            self.state, None, {"test": test_loss}
        )


@dataclass(frozen=True)
class Formula:
    """A model of tabular rows, as a function from inputs to outputs, on the CPU and in float64."""

    function: Callable[[Tensor], Tensor]

    def outputs(self, data: Examples) -> Tensor:
        size = max(1, BLOCK_BYTES // row_bytes(data.inputs))
        parts = (data.take(data.rows[first : first + size])[0] for first in range(0, len(data), size))
        return torch.cat([self.function(inputs.cpu().double()) for inputs in parts])


def linear(weights: Tensor) -> Formula:
    """The last column of `weights` is the bias."""
    return Formula(lambda inputs: F.linear(inputs, weights[:, :-1], weights[:, -1]))


Model = Network | Formula
Models = Model | Mapping[int, Model]  # One for all clients, or one for each.
# What tuning chose, by the rows that the model is for and by client. None stands for all clients.
Choices = dict[tuple[str, int | None], dict[str, Any]]


@dataclass(frozen=True)
class Way:
    """The models of one way of training, for one seed."""

    everyone: Models
    own: Models
    choices: Choices = field(default_factory=dict)


def of_each_client(personal: PersonalModels, engine: Engine) -> Mapping[int, Network]:
    experiment = personal.experiment
    return _Lazy(len(experiment.federation.names), lambda k: Network(experiment, engine, personal.of(k)))


@dataclass(frozen=True, eq=False)
class _Lazy(Mapping[int, Network]):
    """Each model is made when it is asked for, because all of them together may not fit in memory."""

    count: int
    make: Callable[[int], Network]

    def __getitem__(self, client: int) -> Network:
        return self.make(client)

    def __contains__(self, client: object) -> bool:
        return client in range(self.count)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def __len__(self) -> int:
        return self.count


def rows_of(data: Examples, client: int) -> Examples:
    return data.regroup([data.held_by(client)])


def outputs_on_own(models: Models, data: Examples) -> Tensor:
    """For each client's tabular rows in turn, the outputs of that client's model."""
    if not isinstance(models, Mapping):
        return models.outputs(data)
    return torch.cat([models[k].outputs(rows_of(data, k)) for k in np.flatnonzero(data.sizes).tolist()])


def targets_of(data: Examples) -> Tensor:
    """On the CPU. Real ones have a column for each output."""
    targets = data.targets[data.rows].cpu()
    return targets.reshape(len(data), -1).double() if targets.is_floating_point() else targets


def row_losses(outputs: Tensor, targets: Tensor) -> Reals:
    if targets.is_floating_point():
        return (outputs - targets).square().mean(1).numpy()
    return F.cross_entropy(outputs, targets, reduction="none").numpy()


def clearly_lower(losses: Reals | None, others: Reals) -> bool:
    """By a paired test on each validation row's losses."""
    if losses is None or len(losses) < 2 or not np.isfinite(losses).all():
        return False
    gains = others - losses
    return bool(gains.mean() > STANDARD_ERRORS * gains.std(ddof=1) / math.sqrt(len(gains)))


def validation_losses(models: Models, data: Examples, tabular: bool) -> Reals:
    """Each row's loss for tabular data, and otherwise just the mean. NaN counts as infinite."""
    if tabular:
        losses = row_losses(outputs_on_own(models, data), targets_of(data))
    else:
        if isinstance(models, Mapping):
            pairs = [(models[k], rows_of(data, k)) for k in np.flatnonzero(data.sizes).tolist()]
        else:
            pairs = [(models, data.pooled())]
        scores = [model.score(rows) for model, rows in pairs if isinstance(model, Network)]
        with np.errstate(invalid="ignore"):
            losses = np.sum([x.loss_sums for x in scores], 0) / np.sum([x.examples for x in scores], 0)
    return np.where(np.isnan(losses), np.inf, losses)
