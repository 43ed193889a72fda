"""What passes between the server and one client in a round: its shapes, and its size in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from widefed.algorithms.views import UPDATE, Named
from widefed.engine.learner import Learner
from widefed.errors import RunError
from widefed.federated.dry_run import DryRun
from widefed.federated.local_parameters import LocalParameters
from widefed.federated.resolved_config import ResolvedConfig


@dataclass(frozen=True)
class MessageSpec:
    local: LocalParameters
    shapes: Mapping[str, torch.Size]  # Of the entries that `client_update` returns.
    vectors: frozenset[str]  # The entries as long as the weights. Only their shared part is sent.
    shapes_sent: Mapping[str, tuple[int, ...]]
    merged_buffers: list[str]  # The buffers that the server aggregates.
    bytes_of_model: int
    bytes_down: int  # The model and the broadcast.
    bytes_up: int  # Where clients bid, this is the bid alone.
    bytes_of_winner: int

    @classmethod
    def of(cls, config: ResolvedConfig, dry_run: DryRun, learner: Learner) -> Self:
        local = LocalParameters.of(learner, dry_run.kept_local)

        def sent_shape(shape: torch.Size) -> torch.Size:
            return torch.Size((*shape[:-1], local.shared_length)) if shape[-1:] == (local.length,) else shape

        size, shapes, merges = (
            learner.dtype.itemsize,
            dry_run.message,
            config.server_aggregator.merges_buffers,
        )
        buffers = {name: each for name, each in learner.buffers().items() if name not in local.local_buffers}
        buffer_bytes = sum(each.nbytes for name, each in buffers.items() if name in learner.sent_buffers)
        down = model = size * local.shared_length + buffer_bytes
        down += sum(sent_shape(shape).numel() * dtype.itemsize for shape, dtype in dry_run.broadcast.values())
        up = config.compressor.bytes_sent(local.shared_length, size) + (buffer_bytes if merges else 0)
        up += sum(size * sent_shape(shape).numel() for key, shape in shapes.items() if key != UPDATE)
        vectors = frozenset(key for key, shape in shapes.items() if shape[-1:] == (local.length,))
        sent = {key: tuple(sent_shape(shape)) for key, shape in shapes.items()}
        uploads = (size, up) if config.algorithm.has_own("bid") else (up, 0)
        return cls(local, shapes, vectors, sent, list(buffers) if merges else [], model, down, *uploads)

    def as_sent(self, message: Named, clients: int) -> dict[str, Tensor]:
        """What `client_update` returned, without the parameters that stay local."""
        expected = {key: (clients, *shape) for key, shape in self.shapes.items()}
        if {key: value.shape for key, value in message.items()} != expected:
            raise RunError(
                "client_update must return the same entries, with the same shapes, in every round."
            )
        return {
            key: self.local.shared_part(value) if key in self.vectors else value
            for key, value in message.items()
        }

    def as_received(self, message: Named) -> Named:
        """With zeros in place of the parameters that stay local."""
        return {
            key: self.local.zero_padded(value) if key in self.vectors else value
            for key, value in message.items()
        }
