"""A user's loss that takes a model's whole output, but reads only its logits. Such a model can be scored."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widefed.engine.learner import Loss, logits_of


class _OnlyLogits:
    """Stands for the whole output. Asking for anything else raises an error that `hasattr` does not hide."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def __getitem__(self, key: object) -> Tensor:
        if key != "logits":
            raise RuntimeError(f"the loss reads the output's {key!r} only at times")
        return self.logits

    def __getattr__(self, name: str) -> Any:
        return self[name]


def _applied(loss: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    return loss(_OnlyLogits(logits), targets)


def on_logits(loss: Loss) -> Loss:
    return partial(_applied, loss)


def uses_only_logits(loss: Loss, outputs: object, targets: Tensor) -> bool:
    logits = logits_of(outputs)
    if logits is outputs or not isinstance(logits, Tensor):
        return False
    # On a GPU, a label out of range would end the process before it could be reported.
    labels = torch.zeros_like(targets)
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = loss(outputs, labels)
            return torch.equal(whole, _applied(loss, logits.detach().requires_grad_(), labels))
    except Exception:
        return False
