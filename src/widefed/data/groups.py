"""Partitioning and holding out groups of rows, such as a patient's visits, without splitting them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.data.federation import Examples, Groups, evenly_spread
from widefed.data.partitions import Partition, by_client, labels_or_zeros
from widefed.errors import InputError


def partition_groups(
    partition: Partition, pool: Examples, groups: Groups, clients: int, rng: np.random.Generator
) -> Examples:
    """Clients get whole groups, unless there are too few, or the partition uses labels that groups mix."""
    _, first_rows, group_of = np.unique(groups.of_rows[pool.rows], return_index=True, return_inverse=True)
    labels = labels_or_zeros(pool)
    mixes_labels = partition.needs_labels and (labels[first_rows][group_of] != labels).any()
    if len(first_rows) >= 2 * clients and not mixes_labels:
        with suppress(InputError):  # If the groups are too few for this partition, the rows may be enough.
            representatives = partition.split(pool.regroup([pool.rows[first_rows]]), clients, rng)
            client_of = np.zeros(len(groups.names), np.int64)
            client_of[groups.of_rows[representatives.rows]] = representatives.holders
            return by_client(pool, pool.rows, client_of[groups.of_rows[pool.rows]], clients)
    return partition.split(pool, clients, rng)


def hold_out_groups(
    train: Examples, groups: Groups, share: float, streams: Iterator[np.random.Generator], at_least_one: bool
) -> tuple[Examples, Examples]:
    """The rows that the clients keep, and those of the `share` of their groups that they hold out.

    The groups are stratified by label. The first client that has a group draws it for all clients.
    """
    group_of, labels = groups.of_rows[train.rows], labels_or_zeros(train)
    first_rows = np.sort(np.unique(group_of, return_index=True)[1])
    per_client = np.split(first_rows, np.searchsorted(first_rows, train.offsets[1:-1]))
    held_out = np.zeros(len(groups.names), bool)
    for own, rng in zip(per_client, streams, strict=False):
        # Rounding at random keeps the overall share when each client has only a few groups.
        count = max(0, min(int(share * len(own) + rng.random()), len(own) - 1))
        held_out[group_of[evenly_spread(own, labels, count, rng)[1]]] = True
    if at_least_one and not held_out.any():
        held_out[group_of[rng.choice(max(per_client, key=len))]] = True
    # A client that would have nothing left to train on keeps its first group.
    kept = np.bincount(train.holders, ~held_out[group_of], len(train.sizes))
    held_out[group_of[train.offsets[:-1][(kept == 0) & (train.sizes > 0)]]] = False
    return _select(train, ~held_out[group_of]), _select(train, held_out[group_of])


def hold_out_by_hash(
    train: Examples, groups: Groups, share: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """Hold out each group with probability `share`. Only a hash of its name decides, never other rows."""
    held_out = (uniform_by_name(groups.names, rng) < share)[groups.of_rows[train.rows]]
    return _select(train, ~held_out), _select(train, held_out)


def uniform_by_name(names: NDArray[np.object_], rng: np.random.Generator) -> NDArray[np.float64]:
    """A number from 0 to 1 for each name, which depends neither on the other names nor on their order."""
    hashes = pd.util.hash_array(names, hash_key=rng.bytes(8).hex(), categorize=False)
    return np.asarray(hashes / 2.0**64)


def without_groups_of(train: Examples, held: Examples, groups: Groups) -> Examples:
    """The rows of `held` whose group has no row in `train`."""
    return _select(held, ~np.isin(groups.of_rows[held.rows], groups.of_rows[train.rows]))


def _select(train: Examples, mask: NDArray[np.bool_]) -> Examples:
    return by_client(train, train.rows[mask], train.holders[mask], len(train.sizes))
