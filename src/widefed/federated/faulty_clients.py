"""Which clients the `faults` setting makes faulty, and the rows that they train on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from widefed.algorithms.faults import Fault, LabelFlip
from widefed.data.federation import Examples, Federation, Indices
from widefed.engine.losses.labels import Labels
from widefed.randomness import Purpose, stream


@dataclass(frozen=True)
class FaultyClients:
    fault: Fault | None
    federation: Federation
    labels: Labels
    seed: int

    @cached_property
    def throughout(self) -> Indices:
        """Those that are faulty in every round."""
        clients = len(self.federation.names)
        order = stream(self.seed, Purpose.FAULTY_CLIENTS).permutation(clients)
        return order[: self.fault.count_among(clients) if self.fault else 0]

    def among(self, members: Indices, round_number: int) -> Indices:
        if self.fault is None:
            return members[:0]
        if self.fault.per_round is None:
            return np.intersect1d(members, self.throughout)
        return stream(self.seed, Purpose.FAULTY_CLIENTS, round_number).permutation(members)[
            : self.fault.per_round
        ]

    @cached_property
    def flipped_rows(self) -> Examples | None:
        """The training rows as a client that flips labels has them."""
        if not isinstance(self.fault, LabelFlip):
            return None
        train, counted, classes = self.federation.train, self.labels.counted, self.federation.source.outputs
        if classes - 1 in self.labels.ignored:  # An ignored label such as 255 is not a class.
            classes = 1 + int(train.targets.where(counted(train.targets), 0).max())
        return train.relabelled(lambda y: LabelFlip.flipped(y, classes).where(counted(y), y))

    def by_data(self, clients: Indices, faulty: Indices) -> list[tuple[Examples, Indices]]:
        """The clients, grouped by the rows that they train on."""
        if self.flipped_rows is None:
            groups = [(self.federation.train, clients)]
        else:
            flips = np.isin(clients, faulty)
            groups = [(self.federation.train, clients[~flips]), (self.flipped_rows, clients[flips])]
        return [(data, members) for data, members in groups if len(members)]
