"""Trying the model, the loss and the data together, so that a misfit is named before training starts."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.data.federation import Examples, Federation
from widefed.engine.evaluation import IGNORED_LABEL
from widefed.engine.learner import Learner
from widefed.engine.work import LocalWork
from widefed.errors import InputError, one_line

# The start of the warning that PyTorch's losses give before they broadcast.
BROADCAST_WARNING = "Using a target size"


def materialise(template: nn.Module, data: Examples) -> None:
    """Give lazy layers their shapes."""
    if not any(nn.parameter.is_lazy(tensor) for tensor in (*template.parameters(), *template.buffers())):
        return
    modes = {module: module.training for module in template.modules()}
    with torch.no_grad():
        _forward(template.eval(), data.first_rows(2)[0])
    for module, training in modes.items():
        module.training = training


def preflight(learner: Learner, federation: Federation, work: LocalWork) -> None:
    _check_parameters(learner)
    train = federation.train
    with torch.no_grad():
        outputs = _forward(learner.module.eval(), train.first_rows(2)[0])
    _check_labels(learner, federation, outputs)
    _try_a_step(learner, train, 3)
    sizes = train.sizes[train.sizes > 0]
    last_of_one = work.epochs and work.batch_size and (sizes % work.batch_size == 1).any()
    if last_of_one or work.largest_batch(sizes.min()) == 1:
        _try_a_step(learner, train, 1)


def _check_parameters(learner: Learner) -> None:
    for name, parameter in learner.module.named_parameters():
        if parameter.requires_grad and (parameter.is_complex() or not parameter.isfinite().all()):
            raise InputError(f"The model's parameter {name!r} must hold finite real numbers.")


def _forward(module: nn.Module, inputs: Tensor) -> object:
    try:
        return module(inputs)
    except Exception as error:
        raise InputError(
            f"The model failed on a batch of shape {list(inputs.shape)} and type {inputs.dtype} "
            f"({one_line(error)})."
        ) from error


def _check_labels(learner: Learner, federation: Federation, outputs: object) -> None:
    loss = learner.loss
    by_class = loss in (F.cross_entropy, F.nll_loss) or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
    if not by_class or federation.train.targets.is_floating_point() or not isinstance(outputs, Tensor):
        return
    classes = outputs.shape[1] if outputs.ndim > 1 else 1
    if classes < 2:
        raise InputError(
            "Integer targets are class labels, but the model has one output. Give it one for each class, "
            "or pass real-valued targets or your own loss."
        )
    for split in federation.splits:
        labels = split.targets[split.targets != getattr(loss, "ignore_index", IGNORED_LABEL)]
        strays = labels[(labels < 0) | (labels >= classes)]
        if len(strays):
            raise InputError(
                f"The data hold the label {int(strays[0])}, but the model has {classes} outputs, "
                f"so labels must run from 0 to {classes - 1}."
            )


@torch.enable_grad()
def _try_a_step(learner: Learner, data: Examples, rows: int) -> None:
    inputs, targets = data.first_rows(rows)
    outputs = _forward(learner.module.train(), inputs)
    shape = (
        f"of shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"in a {type(outputs).__name__}"
    )
    pairing = f"outputs {shape} and {targets.dtype} targets of shape {list(targets.shape)}"
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if rows > 1 else "ignore", BROADCAST_WARNING)
        try:
            loss = learner.loss(outputs, targets)
            one_number = isinstance(loss, Tensor) and loss.numel() == 1
            if one_number:
                torch.autograd.grad(loss, learner.parameters, allow_unused=True)
        except Exception as error:
            if str(error).startswith(BROADCAST_WARNING):
                raise InputError(
                    f"The loss would broadcast {pairing}, and so compare each output with other rows' "
                    "targets. Give them the same shape."
                ) from None
            raise InputError(f"The loss failed on {pairing} ({one_line(error)}).") from error
    if not one_number or getattr(learner.loss, "reduction", None) == "sum":
        raise InputError("The loss must return one number as a tensor: the mean over the batch.")
