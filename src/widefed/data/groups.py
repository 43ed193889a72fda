"""Rows that belong together, such as a patient's visits. A group is held out whole or not at all."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.data.federation import Examples, Groups, Indices, evenly_spread, offsets_of
from widefed.data.partitions import Partition
from widefed.errors import InputError


def partition_groups(
    partition: Partition, pool: Examples, groups: Groups, clients: int, rng: np.random.Generator
) -> Examples:
    """Clients get whole groups, unless there are too few, or the partition goes by labels that groups mix."""
    _, firsts, group_of = np.unique(groups.of_rows[pool.rows], return_index=True, return_inverse=True)
    mixed = (
        partition.needs_labels
        and pool.has_labels
        and (pool.labels()[firsts][group_of] != pool.labels()).any()
    )
    if len(firsts) >= 2 * clients and not mixed:
        with suppress(InputError):  # The rows may still be enough.
            leaders = partition.split(pool.regroup([pool.rows[firsts]]), clients, rng)
            client_of = np.zeros(len(groups.names), np.int64)
            client_of[groups.of_rows[leaders.rows]] = leaders.holders
            owners = client_of[groups.of_rows[pool.rows]]
            sizes = np.bincount(owners, minlength=clients)
            return replace(pool, rows=pool.rows[np.argsort(owners, kind="stable")], offsets=offsets_of(sizes))
    return partition.split(pool, clients, rng)


def hold_out_groups(
    train: Examples, groups: Groups, share: float, streams: Iterator[np.random.Generator], at_least_one: bool
) -> tuple[Examples, Examples]:
    """What the clients keep, and the `share` of their groups that they hold out, evenly over the labels.

    A group with rows at several clients is drawn by the first of them, and the others follow.
    """
    group_of = groups.of_rows[train.rows]
    labels = train.labels() if train.has_labels else np.zeros(len(train), np.int64)
    firsts = np.sort(np.unique(group_of, return_index=True)[1])
    by_client = np.split(firsts, np.searchsorted(firsts, train.offsets[1:-1]))
    held = np.zeros(len(groups.names), bool)
    for own, rng in zip(by_client, streams, strict=False):
        # Rounding at random keeps the share where clients have a few groups each.
        count = max(0, min(int(share * len(own) + rng.random()), len(own) - 1))
        held[group_of[evenly_spread(own, labels, count, rng)[1]]] = True
    if at_least_one and not held.any():
        held[group_of[rng.choice(max(by_client, key=len))]] = True
    kept = np.bincount(train.holders, ~held[group_of], len(train.sizes))
    held[group_of[train.offsets[:-1][(kept == 0) & (train.sizes > 0)]]] = False
    return _divided(train, held[group_of])


def hold_out_by_name(
    train: Examples, groups: Groups, share: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """Each group is held out with the chance `share`, by a hash of its name and nothing else."""
    hashes = pd.util.hash_array(groups.names, hash_key=rng.bytes(8).hex(), categorize=False)
    return _divided(train, (hashes / 2.0**64 < share)[groups.of_rows[train.rows]])


def _divided(train: Examples, held: NDArray[np.bool_]) -> tuple[Examples, Examples]:
    def side(chosen: NDArray[np.bool_]) -> Examples:
        sizes: Indices = np.bincount(train.holders[chosen], minlength=len(train.sizes))
        return replace(train, rows=train.rows[chosen], offsets=offsets_of(sizes))

    return side(~held), side(held)
