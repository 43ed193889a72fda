"""Partitioning the rows among the clients, and holding out their test and validation rows."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from widefed.config.settings import DEFAULT_PARTITION, Settings
from widefed.data.assignment import is_partition_file, read_assignment
from widefed.data.federation import Federation, Source
from widefed.data.groups import hold_out_by_hash, hold_out_groups, partition_groups
from widefed.data.partitions import PARTITIONS, Partition
from widefed.errors import InputError
from widefed.parts import parse_part
from widefed.randomness import Purpose, stream

DEFAULT_CLIENTS = 10
DEFAULT_TEST_SHARE = 0.2


def read_partition(settings: Settings) -> Partition | None:
    """None if a file says who holds which row."""
    if is_partition_file(settings.partition):
        return None
    return parse_part("partition", settings.partition or DEFAULT_PARTITION, PARTITIONS)


def wants_natural(settings: Settings) -> bool:
    """Whether the clients are a built-in data set's own writers or roles."""
    return bool(settings.partition == "natural")


def federate(
    source: Source, settings: Settings, wants_test: bool, is_whole: bool = True
) -> tuple[Federation, Settings]:
    """Every client's rows, and the settings with the defaults that this resolved.

    With `wants_test`, clients hold test rows out unless `test_share` says otherwise. `is_whole` is false
    for one site of a deployment, which may be too small to hold any out.
    """
    federation, settings = _partition(source, settings)
    if settings.test_share is None and wants_test:
        settings = settings.changed(test_share=DEFAULT_TEST_SHARE)
    if settings.test_share:
        if source.own_test:
            raise InputError("The test set already has rows for each client, so test_share does not apply.")
        federation = _hold_out(federation, settings, "test_share", is_whole)
    if settings.validation:
        federation = _hold_out(federation, settings, "validation", is_whole)
    return federation, settings


def _hold_out(federation: Federation, settings: Settings, setting: str, is_whole: bool) -> Federation:
    """Move the share that `setting` gives of each client's training rows to its test or validation rows."""
    share, groups = getattr(settings, setting), federation.source.groups
    is_test = setting == "test_share"
    split, purpose = ("own_test", Purpose.TEST) if is_test else ("validation", Purpose.VALIDATION)
    streams = _streams(federation.source, settings, purpose)
    if groups is None:
        federation = (federation.hold_out_test if is_test else federation.hold_out)(share, streams)
    else:
        if settings.rows_are_secret:
            train, held = hold_out_by_hash(federation.train, groups, share, stream(settings.seed, purpose))
        else:
            train, held = hold_out_groups(federation.train, groups, share, streams, at_least_one=is_whole)
        splits: dict[str, Any] = {"train": train, split: held}
        federation = replace(federation, **splits)
    if is_whole and not (federation.train and getattr(federation, split)):
        if groups:
            raise InputError(
                f"{setting}={share} cannot hold out whole groups of {groups.column!r} and leave the clients "
                "others to train on. Set group to another column or to none, or give a test set."
            )
        raise InputError(f"{setting}={share} holds out no rows from clients this small.")
    return federation


def _streams(source: Source, settings: Settings, purpose: Purpose) -> Iterator[np.random.Generator]:
    """A generator for each client. With a shared one, a client's size affects the next client's split.

    That must not happen to secret rows, and a real site could not then repeat a simulation's split.
    """
    if not settings.rows_are_secret and source.names is None:
        return itertools.repeat(stream(settings.seed, purpose))
    return (stream(settings.seed, purpose, client) for client in itertools.count())


def _partition(source: Source, settings: Settings) -> tuple[Federation, Settings]:
    if source.names is not None:
        if settings.partition is not None or settings.clients not in (None, len(source.names)):
            raise InputError(
                f"data already holds {len(source.names):,} clients, so partition and clients do not "
                "apply. To partition the rows, pass one table without client_column, or one "
                "(inputs, targets) pair, or name a Hive folder's key in categorical or drop."
            )
        federation = Federation(source, source.names, source.train, own_test=source.own_test)
        return federation, settings.changed(clients=len(source.names))
    if partition := read_partition(settings):
        clients = settings.clients or DEFAULT_CLIENTS
        seed = settings.seed if settings.partition_seed is None else settings.partition_seed
        rng = stream(seed, Purpose.PARTITION)
        if source.groups:
            partitioned = partition_groups(partition, source.train, source.groups, clients, rng)
        else:
            partitioned = partition.split(source.train, clients, rng)
        names = [str(client) for client in range(clients)]
        settings = settings.changed(partition=str(partition))
    else:
        names, partitioned = read_assignment(Path(settings.partition), source)
        if settings.clients not in (None, len(names)):
            raise InputError(
                f"{settings.partition} names {len(names):,} clients, and clients is {settings.clients:,}."
            )
    federation = Federation(source, names, partitioned, partitioned=partitioned)
    return federation, settings.changed(clients=len(names))
