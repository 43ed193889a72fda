"""What Newton's method needs of a run's settings, model and data."""

import math

from torch.nn import functional as F

from widefed.algorithms.linear_models import hessian_entries
from widefed.config.settings import Settings
from widefed.data.compact import example_shapes
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.setup.losses import squared_error

MAX_HESSIAN_ENTRIES = 250_000
# The settings of gradient steps, which it does not take.
UNUSED = ("lr", "weight_decay", "clip_grad", "finetune", "augment", "lora", "freeze", "watch")


def check_newton(settings: Settings, name: str) -> None:
    if settings.model != "linear":
        raise InputError(f"{name} fits only the model linear. Set model to linear.")
    for key in UNUSED:
        if getattr(settings, key):
            raise InputError(
                f"{name} takes no gradient steps, so leave {key} out. Its penalty is {name}:l2=…, and "
                "server_lr scales its step."
            )


def has_plain_loss(experiment: Experiment) -> bool:
    """Whether each row has one class under the cross-entropy, or real targets under the squared error."""
    loss, source = experiment.learner.loss, experiment.federation.source
    if loss is F.cross_entropy:
        return all(split.has_labels and split.targets.min() >= 0 for split in source.splits)
    return loss is squared_error and source.train.targets.is_floating_point()


def entries_sent(experiment: Experiment) -> int:
    """Of one client's Hessians."""
    federation = experiment.federation
    return hessian_entries(math.prod(example_shapes(federation.train.inputs)[0]), federation.source.outputs)


def validate_newton(experiment: Experiment) -> None:
    name = experiment.config.algorithm_name
    if not has_plain_loss(experiment):
        raise InputError(f"{name} needs the loss mse, or cross-entropy with one class for each row.")
    if entries_sent(experiment) > MAX_HESSIAN_ENTRIES:
        raise InputError(
            f"{name} sends Hessians, which would be too large for so many inputs and outputs. Use fedavg."
        )
