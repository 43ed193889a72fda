"""How the server samples a round's cohort."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from widefed.randomness import Purpose, stream


@dataclass(frozen=True)
class Sampler:
    """Samples a fixed number of clients uniformly, without replacement."""

    may_be_empty: ClassVar[bool] = False

    def new_secret(self, seed: int) -> bytes:
        """A key that replaces the seed in every draw of a round. It is empty if draws need not be secret."""
        return b""

    def sample(
        self, seed: int, secret: bytes, round_number: int, clients: int, size: int
    ) -> NDArray[np.int64]:
        """The cohort, in client order."""
        if size == clients:
            return np.arange(clients, dtype=np.int64)
        return np.sort(stream(seed, Purpose.COHORT, round_number).choice(clients, size, replace=False))
