"""What passes between the server and a site."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

# The holders of these sets are the sites. A site's scores have a row for each, in this order.
SPLITS = ("train", "validation", "own_test")


@dataclass(frozen=True)
class Message:
    fields: Mapping[str, Any] = field(default_factory=dict)  # As JSON can hold them.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def under(self, group: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(f"{group}/"): each
            for name, each in self.tensors.items()
            if name.startswith(f"{group}/")
        }


# A node's answer to an app that is not for it.
STRANGER = Message({"stranger": True})


def grouped(**groups: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{group}/{name}": each for group, tensors in groups.items() for name, each in tensors.items()}


class Link(Protocol):
    """The server's way to the nodes."""

    def nodes(self) -> set[int]:
        """Those that are online."""
        ...

    def ask(self, letters: Mapping[int, Message], seconds: float) -> dict[int, Message | None]:
        """The answers that come in time, by node. None is a failure, and an unreadable answer is empty."""
        ...
