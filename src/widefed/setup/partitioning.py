"""Partitioning the rows among the clients, and holding out their test and validation rows."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from widefed.config.settings import DEFAULT_PARTITION, Settings
from widefed.data.assignment import is_partition_file, read_assignment
from widefed.data.federation import Examples, Federation, Source
from widefed.data.groups import (
    by_group,
    hold_out_by_hash,
    hold_out_groups,
    partition_groups,
    with_their_groups,
)
from widefed.data.named import NAMED_SETS, no_natural_clients
from widefed.data.partitions import PARTITIONS, Natural, Partition
from widefed.errors import InputError
from widefed.parts import by_name, parse_part
from widefed.randomness import Purpose, stream
from widefed.setup.secret_rows import require_blind_partition, require_whole_groups
from widefed.setup.whole_clients import hold_out_clients, partition_stream, sample_clients

DEFAULT_CLIENTS = 10
DEFAULT_TEST_SHARE = 0.2


def read_partition(settings: Settings) -> Partition | None:
    """None if a file says who holds which row."""
    if is_partition_file(settings.partition):
        return None
    named = NAMED_SETS.get(settings.data)
    default = Natural.name if named and named.natural_by_default else DEFAULT_PARTITION
    return parse_part("partition", settings.partition or default, PARTITIONS | by_name(Natural))


def wants_natural(settings: Settings) -> bool:
    """Whether the clients are the data's own, such as their writers or roles."""
    return isinstance(read_partition(settings), Natural)


def federate(
    source: Source, settings: Settings, wants_test: bool, is_whole: bool = True
) -> tuple[Federation, Settings]:
    """Every client's rows, and the settings with the defaults that this resolved.

    With `wants_test`, clients hold test rows out unless `test_share` says otherwise. `is_whole` is false
    for one site of a deployment, which may be too small to hold any out.
    """
    federation, settings = _partition(source, settings)
    if settings.protects_examples and source.groups:
        require_whole_groups(federation, source.groups)
    if settings.test_clients:
        federation = hold_out_clients(federation, settings)
    if settings.test_share is None and wants_test and not source.own_test:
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
    streams = _streams(federation, settings, purpose)
    if groups is None and is_test:
        # With strata, one row's label would decide which others are held out.
        federation = federation.hold_out_test(share, streams, stratified=not settings.protects_examples)
    elif groups is None:
        federation = federation.hold_out(share, streams)
        if is_whole and not (federation.validation or settings.rows_are_secret):
            federation = _hold_out_across_clients(federation, share, stream(settings.seed, purpose))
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


def _hold_out_across_clients(federation: Federation, share: float, rng: np.random.Generator) -> Federation:
    """For clients so small that each one's share rounds to no rows. Each keeps its first, shuffled row."""
    train = federation.train
    spare = np.delete(train.rows, train.offsets[:-1][train.sizes > 0])
    is_held = np.zeros(len(train.targets), bool)
    is_held[rng.permutation(spare)[: round(share * len(train))]] = True
    return replace(federation, train=train.only(~is_held), validation=train.only(is_held))


def _streams(federation: Federation, settings: Settings, purpose: Purpose) -> Iterator[np.random.Generator]:
    """A generator for each client. With a shared one, a client's size affects the next client's split.

    That must not happen to secret rows, and a real site could not then repeat a simulation's split.
    """
    if not settings.rows_are_secret and federation.partitioned is not None:
        return itertools.repeat(stream(settings.seed, purpose))
    return (stream(settings.seed, purpose, client) for client in itertools.count())


def _own_clients(source: Source, names: list[str], settings: Settings) -> tuple[Federation, Settings]:
    federation = Federation(source, names, source.train, own_test=source.own_test)
    if wants_natural(settings):
        federation, settings = sample_clients(federation, settings), settings.changed(partition=Natural.name)
        named = NAMED_SETS.get(settings.data)
        # A partition file can repeat the run if it has every row, and the clients have no test rows.
        if named and not named.natural_by_default and len(federation.names) == len(names):
            federation = replace(federation, partitioned=source.train)
    elif settings.partition is not None or settings.clients not in (None, len(names)):
        raise InputError(
            f"data already holds {len(names):,} clients, so partition and clients do not "
            "apply. To partition the rows, pass one table without client_column, or one "
            "(inputs, targets) pair, or name a Hive folder's key in categorical or drop. To take a sample "
            "of the clients, set partition to natural."
        )
    return federation, settings.changed(clients=len(federation.names))


def _split_blindly(
    partition: Partition, source: Source, settings: Settings, clients: int, rng: np.random.Generator
) -> Examples:
    """No row's values decide where another goes, and groups stay whole."""
    require_blind_partition(partition, settings)
    if source.groups is None:
        return partition.split(source.train, clients, rng)
    representatives = by_group(source.train, source.groups)[0]
    if len(representatives) < clients:
        raise InputError(
            f"dp-sgd keeps each group of {source.groups.column!r} at one client, and there are only "
            f"{len(representatives):,} groups for {clients:,} clients. Use fewer clients."
        )
    return with_their_groups(partition.split(representatives, clients, rng), source.train, source.groups)


def _partition(source: Source, settings: Settings) -> tuple[Federation, Settings]:
    if source.names is not None:
        return _own_clients(source, source.names, settings)
    if wants_natural(settings):
        raise no_natural_clients("data")
    if partition := read_partition(settings):
        clients = settings.clients or DEFAULT_CLIENTS
        rng = partition_stream(settings, Purpose.PARTITION)
        if settings.protects_examples:
            partitioned = _split_blindly(partition, source, settings, clients, rng)
        elif source.groups:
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
