"""Ways to deal one data set out to clients. Each uses every row exactly once."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from widefed.data.compact import row_bytes
from widefed.data.federation import Examples, Indices
from widefed.errors import InputError
from widefed.parts import Count, NonNegative, Part, Positive, by_name

ROWS_FOR_DIRECTION, POWER_ITERATIONS = 5_000, 50
BYTES_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class Partition(Part):
    needs_labels: ClassVar[bool] = False
    needs_inputs: ClassVar[bool] = False

    @property
    def fewest_rows(self) -> int:
        """What each client must be able to get."""
        return 1

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        """Each client's row numbers."""
        raise NotImplementedError

    def order(self, pool: Examples, rng: np.random.Generator) -> Indices:
        """The order in which `deal` sees the rows."""
        return np.arange(len(pool))

    def split(self, pool: Examples, clients: int, rng: np.random.Generator) -> Examples:
        if clients * self.fewest_rows > len(pool):
            raise InputError(
                f"Partition {self} needs at least {clients * self.fewest_rows:,} rows for {clients:,} "
                f"clients, and the data have {len(pool):,}. Use fewer clients."
            )
        if self.needs_labels and not pool.has_labels:
            raise InputError(f"Partition {self.name} needs one integer class label for each row.")
        labels = pool.labels() if pool.has_labels else np.zeros(len(pool), np.int64)
        order = self.order(pool, rng)
        return pool.regroup([pool.rows[order[held]] for held in self.deal(labels[order], clients, rng)])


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
class Labels(Partition):
    """Each client holds exactly `per_client` labels, and a label's rows are shared equally by its holders."""

    name = "labels"
    needs_labels = True
    per_client: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.per_client

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        counts = np.unique(labels, return_counts=True)[1]
        if self.per_client > len(counts) or clients * self.per_client < len(counts):
            raise InputError(
                f"The data have {len(counts):,} labels, so for {clients:,} clients per_client must be from "
                f"{math.ceil(len(counts) / clients):,} to {len(counts):,}."
            )
        if np.minimum(counts, clients).sum() < clients * self.per_client:
            raise InputError(
                f"Some labels have too few rows for {clients:,} clients to hold {self.per_client} each."
            )
        # Each label's number of holders is as even as its rows allow.
        holders = np.zeros_like(counts)
        while spare := clients * self.per_client - holders.sum():
            holders[rng.permutation(np.flatnonzero(holders < np.minimum(counts, clients)))[:spare]] += 1
        by_label = np.split(_shuffled_within(labels, rng), np.cumsum(counts)[:-1])
        pieces = [np.array_split(rows, count) for rows, count in zip(by_label, holders, strict=True)]
        hands = []
        for _ in range(clients):  # Taking the labels with the most pieces left never runs into a corner.
            chosen = np.argsort(-(holders + rng.random(len(holders))))[: self.per_client]
            holders[chosen] -= 1
            hands.append(np.concatenate([pieces[label].pop() for label in chosen]))
        return hands


@dataclass(frozen=True)
class Features(Partition):
    """Every client gets the same mix of labels, but from its own stretch of the inputs.

    Each label's rows are ordered by ρ·z + √(1 − ρ²)·ε and cut into equal runs. Here ρ is the strength, ε is
    noise, and z is a row's standard score on the first principal component of the inputs within labels.
    """

    name = "features"
    needs_inputs = True
    strength: Annotated[NonNegative, Field(le=1)] = 1.0

    def order(self, pool: Examples, rng: np.random.Generator) -> Indices:
        labels = np.unique(pool.labels() if pool.has_labels else np.zeros(len(pool)), return_inverse=True)[1]

        def flat(places: Indices) -> NDArray[np.float32]:
            inputs = pool.take(pool.rows[places])[0]
            return inputs.reshape(len(places), -1).float().nan_to_num(0, 0, 0).cpu().numpy()

        def in_blocks(places: Indices) -> list[Indices]:
            return np.array_split(
                places, min(len(places), 1 + len(places) * row_bytes(pool.inputs) // BYTES_AT_ONCE)
            )

        by_label = (np.flatnonzero(labels == label) for label in range(labels.max() + 1))
        means = np.stack([sum(flat(block).sum(0) for block in in_blocks(own)) / len(own) for own in by_label])

        def centred(places: Indices) -> NDArray[np.float32]:
            inputs: NDArray[np.float32] = flat(places) - means[labels[places]]
            return inputs

        sample = centred(rng.permutation(len(pool))[:ROWS_FOR_DIRECTION]).astype(np.float64)
        direction: np.ndarray = rng.standard_normal((sample.shape[1],))
        for _ in range(POWER_ITERATIONS):
            direction = sample.T @ (sample @ direction)
            direction /= np.linalg.norm(direction) or 1
        blocks = in_blocks(np.arange(len(pool)))
        scores = np.concatenate([centred(block) @ direction.astype(np.float32) for block in blocks])
        noise = math.sqrt(1 - self.strength**2) * rng.standard_normal(len(scores))
        return np.argsort(self.strength * scores / (scores.std() or 1) + noise, kind="stable")

    def deal(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        rank = np.empty(len(labels))
        for label in np.unique(labels):
            count = int((labels == label).sum())
            rank[labels == label] = (np.arange(count) + rng.random()) / count
        return np.array_split(np.argsort(rank, kind="stable"), clients)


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


PARTITIONS = by_name(IID, Shards, Labels, Dirichlet, Unbalanced, Features)
