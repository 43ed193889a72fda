"""Ways to deal one data set out to clients. Each uses every row exactly once."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from widefed.data.federation import Examples, Indices
from widefed.errors import InputError
from widefed.parts import Count, Part, Positive, by_name


@dataclass(frozen=True)
class Partition(Part):
    needs_labels: ClassVar[bool] = False

    @property
    def fewest_rows(self) -> int:
        """What each client must be able to get."""
        return 1

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        """Each client's row numbers."""
        raise NotImplementedError

    def split(self, pool: Examples, clients: int, rng: np.random.Generator) -> Examples:
        if clients * self.fewest_rows > len(pool):
            raise InputError(
                f"Partition {self} needs at least {clients * self.fewest_rows:,} rows for {clients:,} "
                f"clients, and the data have {len(pool):,}. Use fewer clients."
            )
        if self.needs_labels and not pool.has_labels:
            raise InputError(f"Partition {self.name} needs one integer class label for each row.")
        labels = pool.labels() if pool.has_labels else np.zeros(len(pool), np.int64)
        return pool.regroup([pool.rows[held] for held in self.deal(labels, clients, rng)])


@dataclass(frozen=True)
class IID(Partition):
    """Shuffled rows in equal shares."""

    name = "iid"

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        return np.array_split(rng.permutation(len(labels)), clients)


@dataclass(frozen=True)
class Shards(Partition):
    """Rows sorted by label and cut into equal shards, of which each client draws `per_client`."""

    name = "shards"
    needs_labels = True
    per_client: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.per_client

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        shards = np.array_split(_shuffled_within(labels, rng), clients * self.per_client)
        hands = rng.permutation(len(shards)).reshape(clients, self.per_client)
        return [np.concatenate([shards[shard] for shard in hand]) for hand in hands]


@dataclass(frozen=True)
class Dirichlet(Partition):
    """Each class is shared among the clients in proportions drawn from Dirichlet(α, …, α)."""

    name = "dirichlet"
    needs_labels = True
    alpha: Annotated[Positive, Field(le=1e12)] = 0.5
    minimum: Count = 1

    @property
    def fewest_rows(self) -> int:
        return self.minimum

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        rows = _shuffled_within(labels, rng)
        shares = (
            rng.multinomial(count, rng.dirichlet(np.full(clients, self.alpha)))
            for count in np.unique(labels, return_counts=True)[1]
        )
        owners = np.concatenate([np.repeat(np.arange(clients), share) for share in shares])
        self._top_up(owners, clients, rng)
        ends = np.cumsum(np.bincount(owners, minlength=clients))
        return np.split(rows[np.argsort(owners, kind="stable")], ends[:-1])

    def _top_up(self, owners: Indices, clients: int, rng: np.random.Generator) -> None:
        """Give short clients rows that others can spare. Redrawing until all have enough may never end."""
        sizes = np.bincount(owners, minlength=clients)
        by_owner = _shuffled_within(owners, rng)
        rank = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        takers = np.repeat(np.arange(clients), np.maximum(self.minimum - sizes, 0))
        # `owners` is in label order, so sorting hands each taker few labels and keeps the skew.
        moved = np.sort(rng.choice(by_owner[rank >= self.minimum], len(takers), replace=False))
        owners[moved] = takers


@dataclass(frozen=True)
class Unbalanced(Partition):
    """Shuffled rows in shares that grow geometrically: n_k ∝ ratio^(k/(K−1)), and at least 1."""

    name = "unbalanced"
    ratio: Annotated[Positive, Field(ge=1, le=1e12)] = 100.0

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        shares = np.geomspace(1, self.ratio, clients)
        sizes = np.maximum(1, np.floor(len(labels) * shares / shares.sum())).astype(np.int64)
        if sizes.sum() > len(labels):  # Lifting the smallest to one row took rows that others were due.
            sizes = 1 + np.floor((len(labels) - clients) * shares / shares.sum()).astype(np.int64)
        sizes[clients - (len(labels) - sizes.sum()) :] += 1
        return np.split(rng.permutation(len(labels)), np.cumsum(rng.permutation(sizes))[:-1])


def _shuffled_within(groups: Indices, rng: np.random.Generator) -> Indices:
    """Positions ordered by group, and at random inside each group."""
    order = rng.permutation(len(groups))
    return order[np.argsort(groups[order], kind="stable")]


PARTITIONS = by_name(IID, Shards, Dirichlet, Unbalanced)
