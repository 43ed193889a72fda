"""Taking a user's data apart into sets of examples, each with its split and its client.

Hugging Face's and Flower's objects are recognised by their classes' names, so neither library is imported.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from widefed.data.objects.arrays import is_one_set
from widefed.errors import InputError
from widefed.text import listed

Split = Literal["train", "validation", "test"]
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}
ARROW_DATASET = "datasets.arrow_dataset.Dataset"
ITERABLE_DATASET = "datasets.iterable_dataset.IterableDataset"
DATASET_DICTS = ("datasets.dataset_dict.DatasetDict", "datasets.dataset_dict.IterableDatasetDict")
PARTITIONER = "flwr_datasets.partitioner.partitioner.Partitioner"
FEDERATED_DATASET = "flwr_datasets.federated_dataset.FederatedDataset"


@dataclass(frozen=True)
class Part:
    examples: Any
    owner: str  # What an error calls it.
    split: Split = "train"
    client: str | None = None


def is_a(value: object, *classes: str) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" in classes for kind in type(value).__mro__)


def is_hugging_face(value: object) -> bool:
    return is_a(value, ARROW_DATASET, ITERABLE_DATASET)


def parts_of(data: Any, test: Any, notes: list[str]) -> list[Part]:
    """In the order train, validation, test. `test` replaces any test set that came with the data."""
    parts = [] if data is None else list(_data_parts(data, notes))
    if test is not None:
        if is_a(test, *DATASET_DICTS, PARTITIONER, FEDERATED_DATASET):
            raise InputError(f"test must be one Dataset, such as one split, and not a {type(test).__name__}.")
        parts = [*(part for part in parts if part.split != "test"), Part(test, "test", "test")]
    return sorted(parts, key=lambda part: ("train", "validation", "test").index(part.split))


def _data_parts(data: Any, notes: list[str]) -> Iterator[Part]:
    if is_a(data, FEDERATED_DATASET):
        yield from _federated_parts(data, notes)
    elif is_a(data, PARTITIONER):
        yield from _client_parts(_partitions(data), notes)
    elif _has_splits(data):
        yield from _split_parts(data, None, notes)
    elif is_hugging_face(data) or is_one_set(data):
        yield Part(data, "data")
    else:
        yield from _client_parts(data, notes)


def _has_splits(data: object) -> bool:
    """A dict of Hugging Face Datasets whose keys are not the names of splits has one for each client."""
    if not (isinstance(data, Mapping) and data and all(map(is_hugging_face, data.values()))):
        return False
    if is_a(data, *DATASET_DICTS):
        return len(data) == 1 or any(re.split("[_.-]", str(name))[0] in SPLITS for name in data)
    return all(name in SPLITS for name in data)


def _split_parts(splits: Mapping[Any, Any], client: str | None, notes: list[str]) -> Iterator[Part]:
    names: dict[Split, Any] = {"train": next(iter(splits))} if len(splits) == 1 else {}
    for name in () if names else splits:
        if str(name) in SPLITS:
            names.setdefault(SPLITS[str(name)], name)
    if "train" not in names:
        raise InputError(
            f"None of the splits {listed(map(str, splits))} is named train. Give one as data, and one as "
            "test."
        )
    for split, name in names.items():
        of_client = "" if client is None else f" of client {client!r}"
        yield Part(splits[name], f"The split {str(name)!r}{of_client}", split, client)
    if unread := [str(name) for name in splits if name not in names.values()]:
        notes.append(f"Splits not read: {listed(unread)}.")


def _client_parts(data: object, notes: list[str]) -> Iterator[Part]:
    if isinstance(data, list | tuple):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        raise InputError(
            "data must be a data set's name, or a list or dict with an (inputs, targets) pair or a "
            f"Dataset for each client, not a {type(data).__name__}."
        )
    if not data:
        raise InputError("No client has any examples.")
    for name, count in Counter(map(str, data)).items():
        if count > 1:
            raise InputError(f"Two clients are both named {name!r}.")
    for name, entry in data.items():
        if _has_splits(entry):
            yield from _split_parts(entry, str(name), notes)
        else:
            yield Part(entry, f"Client {str(name)!r}", client=str(name))


def _partitions(partitioner: Any) -> dict[str, Any]:
    """By their natural ids, if they have those."""
    if not partitioner.is_dataset_assigned():
        raise InputError("The Partitioner has no data. Set them with partitioner.dataset = dataset.")
    partitions = [partitioner.load_partition(number) for number in range(partitioner.num_partitions)]
    names = getattr(partitioner, "partition_id_to_natural_id", {})
    return {str(names.get(number, number)): each for number, each in enumerate(partitions)}


def _federated_parts(federated: Any, notes: list[str]) -> Iterator[Part]:
    """A test split that is partitioned as the training split is gives each client its own test rows."""
    partitioners = federated.partitioners
    training = next((name for name in partitioners if SPLITS.get(name) == "train"), next(iter(partitioners)))
    clients = _partitions(partitioners[training])
    yield from _client_parts(clients, notes)
    found = {"train"}
    for name, split in SPLITS.items():
        if name == training or split in found:
            continue
        own = _partitions(partitioners[name]) if name in partitioners else {}
        if own and (
            own.keys() == clients.keys() or hasattr(partitioners[name], "partition_id_to_natural_id")
        ):
            found.add(split)
            for client, each in own.items():
                yield Part(each, f"The split {name!r} of client {client!r}", split, client)
        else:
            with suppress(ValueError):  # It has no such split, and no public way to list those that it has.
                yield Part(federated.load_split(name), f"The split {name!r}", split)
                found.add(split)
