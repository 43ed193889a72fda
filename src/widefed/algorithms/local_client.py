"""What an algorithm's `loss` sees of one client, during one local step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from widefed.algorithms.dp_sgd import refuse_reading
from widefed.algorithms.views import Named


@dataclass(frozen=True)
class LocalClient:
    """One client during one local step, as an algorithm's `loss` sees it.

    It has no axis for the other clients. Its numbers are tensors without axes, so that they can be stacked.
    """

    id: Tensor  #: Its position among the clients, from 0.
    label_counts: Tensor  #: Its training rows of each label. It is empty if the targets are not labels.
    examples: Tensor  #: Its number of training rows.
    steps: Tensor  #: How many steps it takes in this round.
    epochs: Tensor  #: How many epochs it begins in this round.
    step: Tensor  #: The current step, from 0 in each round.
    epoch: Tensor  #: The current epoch, from 0 in each round.
    round: Tensor  #: The current round, from 1.
    start: Tensor  #: The flat weights that local training started from.
    state: Named  #: What it remembers between rounds.
    received: Named  #: What the server broadcast beside the weights.
    global_model: nn.Module  #: The model at `start`, in evaluation mode. It takes no gradient.
    model_with: Callable[[Tensor], nn.Module]  #: Another like `global_model`, with these flat weights.
    outputs: Callable[[Callable[..., Any], Any], Any]  #: Calls a model on any inputs, for `criterion`.
    criterion: Callable[[Any, Tensor], Tensor]  #: The run's loss, of outputs and targets.


class PrivateLocalClient(LocalClient):
    """Under DP-SGD, an example's loss may not depend on the client's other rows."""

    def __getattribute__(self, name: str) -> Any:
        if name == "label_counts":
            refuse_reading("the algorithm's loss", "the clients' counts of labels")
        return super().__getattribute__(name)
