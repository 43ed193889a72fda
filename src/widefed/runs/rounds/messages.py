"""What passes between the server and one client in a round, in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from widefed.algorithms.views import UPDATE, Named
from widefed.engine.learner import Learner
from widefed.errors import RunError
from widefed.runs.recipe import Recipe
from widefed.runs.rehearsal import Rehearsal
from widefed.runs.rounds.sharing import Sharing


@dataclass(frozen=True)
class Messages:
    shapes: Mapping[str, torch.Size]  # Of the entries of a client's message.
    vectors: frozenset[str]  # Those as long as the weights, of which only the shared part travels.
    shapes_sent: Mapping[str, tuple[int, ...]]
    bytes_down: int
    bytes_up: int  # Where clients bid, of the bid alone.
    bytes_of_winner: int

    @classmethod
    def of(cls, recipe: Recipe, rehearsal: Rehearsal, learner: Learner, sharing: Sharing) -> Self:
        def is_vector(shape: torch.Size) -> bool:
            return shape[-1:] == (sharing.length,)

        def values(shape: torch.Size) -> int:
            return shape[:-1].numel() * sharing.shared_length if is_vector(shape) else shape.numel()

        size, sent = learner.dtype.itemsize, learner.sent_buffers - set(sharing.local_buffers)
        buffers = sum(buffer.nbytes for name, buffer in learner.buffers().items() if name in sent)
        down = size * sharing.shared_length + buffers
        down += sum(values(shape) * dtype.itemsize for shape, dtype in rehearsal.broadcast.values())
        up = recipe.compressor.bytes_sent(sharing.shared_length, size) + (0 if recipe.privacy else buffers)
        up += sum(size * values(shape) for key, shape in rehearsal.message.items() if key != UPDATE)
        vectors = frozenset(key for key, shape in rehearsal.message.items() if is_vector(shape))
        uploads = (size, up) if recipe.algorithm.has_own("bid") else (up, 0)
        sent_shapes = {
            key: (*shape[:-1], sharing.shared_length) if key in vectors else tuple(shape)
            for key, shape in rehearsal.message.items()
        }
        return cls(rehearsal.message, vectors, sent_shapes, down, *uploads)

    def require_usual(self, message: Named, clients: int) -> None:
        if {key: value.shape for key, value in message.items()} != {
            key: (clients, *shape) for key, shape in self.shapes.items()
        }:
            raise RunError(
                "client_update must return the same entries, with the same shapes, in every round."
            )
