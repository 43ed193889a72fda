"""The messages between the server and a site. Their keys are a format: every release must use the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

# The sets of a `Federation` that are held at the sites. A site's scores have a row for each, in this order.
SPLITS = ("train", "validation", "own_test")
SCORES_SHAPE = len(SPLITS), 4  # The columns are the fields of `Scores`.


@dataclass(frozen=True)
class Message:
    fields: Mapping[str, Any] = field(default_factory=dict)  # Values that JSON can hold.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def group(self, name: str) -> dict[str, Tensor]:
        """The tensors that `grouped` put under this name."""
        prefix = f"{name}/"
        return {key.removeprefix(prefix): t for key, t in self.tensors.items() if key.startswith(prefix)}


# The reply of a node that is not one of the app's sites.
NOT_A_SITE = Message({"stranger": True})


def grouped(**groups: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{group}/{name}": each for group, tensors in groups.items() for name, each in tensors.items()}


class Transport(Protocol):
    """How the server reaches the nodes."""

    def online_nodes(self) -> set[int]: ...

    def send_and_receive(self, requests: Mapping[int, Message], timeout: float) -> dict[int, Message | None]:
        """The replies that arrive in time, by node. None is a failure, and an unreadable reply is empty."""
