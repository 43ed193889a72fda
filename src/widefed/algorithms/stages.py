"""Update stages: what happens to a client's update between local training and the server's step.

Faults, compression and differential privacy are stages, and the round knows none of them by name.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from widefed.algorithms.aggregation import Aggregator
from widefed.algorithms.requirements import Requirement
from widefed.algorithms.sampling import Sampler
from widefed.parts import Part
from widefed.randomness import Purpose, stream


@dataclass(frozen=True)
class StageContext:
    """What a stage knows of the clients whose updates it transforms. Each client is a row."""

    clients: NDArray[np.int64]
    faulty: NDArray[np.int64]  # The round's faulty clients, which need not be among `clients`.
    seed: int
    round_number: int
    read_state: Callable[[str, Tensor], Tensor]  # From a name and a default row to the clients' rows.
    new_state: dict[str, Tensor] = field(default_factory=dict)  # Kept if the server accepts the update.

    def streams(self, purpose: Purpose, clients: NDArray[np.int64]) -> Iterator[np.random.Generator]:
        return (stream(self.seed, purpose, self.round_number, client) for client in clients.tolist())


@dataclass(frozen=True)
class UpdateStage(Part):
    """Every method has a default that changes nothing."""

    # What the message about a divergence should name beside the learning rate.
    may_cause_divergence: ClassVar[str] = ""

    @property
    def keeps_client_state(self) -> bool:
        return False

    def requirements(self) -> Iterable[Requirement]:
        return ()

    def calibrated(self, sampling_rate: float, rounds: int) -> Self:
        """The stage with any parameter filled in that depends on the size of the run."""
        return self

    def transform(self, updates: Tensor, context: StageContext) -> Tensor:
        """The updates as they go on to the next stage."""
        return updates

    def sampler(self, usual: Sampler) -> Sampler:
        return usual

    def aggregator(self, usual: Aggregator) -> Aggregator:
        return usual

    def metrics(self, sampling_rate: float, rounds: int) -> dict[str, float]:
        """Entries for the row of metrics.csv after this many rounds."""
        return {}

    def summary(self, sampling_rate: float, rounds: int, clients: int) -> dict[str, Any]:
        """Entries for summary.json after this many rounds."""
        return {}
