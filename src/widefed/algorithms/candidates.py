"""What an algorithm's `select` sees of the clients."""

from collections.abc import Iterable
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

Ids = Tensor | NDArray[Any] | Iterable[int]


class Candidates(Protocol):
    """All K clients, as an algorithm's `select` sees them.

    Its length is K. Its tensors are on the CPU, have a row for each id, and cost nothing until they are read.
    """

    @property
    def cohort_size(self) -> int:
        """The most clients that may be selected, which is `per_round` as a count."""

    @property
    def ids(self) -> Tensor:
        """The ids from 0 to K − 1, in the order of clients.csv."""

    @property
    def examples(self) -> Tensor:
        """Each one's number of training rows."""

    @property
    def label_counts(self) -> Tensor:
        """Its training rows of each label, as [K, classes]. Without labels, it has no columns."""

    @property
    def last_round(self) -> Tensor:
        """The latest round in which its update arrived, or 0."""

    @property
    def last_loss(self) -> Tensor:
        """Its mean training loss in that round, or infinity."""

    def __len__(self) -> int: ...

    def sample(self, count: int) -> Tensor:
        """Ids drawn uniformly without replacement, in a time that does not grow with K."""

    def loss(self, ids: Ids) -> Tensor:
        """Send these clients the global model, and get its loss on each one's training rows, or 0 if none."""
