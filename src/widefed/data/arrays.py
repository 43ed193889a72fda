"""Data passed from Python as tensors, arrays or Datasets. Their values are never scaled."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from widefed.data.datasets import DatasetReader, RandomDatasets, read_dataset
from widefed.data.federation import Examples, Pair
from widefed.data.reading import BYTES_PER_ROW
from widefed.data.tensors import as_tensor, require_room
from widefed.errors import InputError

# A client's examples, and the reader of its Dataset if the items are random.
Entry = tuple[Pair, DatasetReader | None]


def is_one_set(data: object) -> bool:
    """Whether `data` is a single set of examples, rather than an entry for each client."""
    if isinstance(data, Dataset):
        return True
    return isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")


def read_one_set(data: object, owner: str) -> Examples:
    pair, reader = _read_entry(data, owner)
    if not len(pair[0]):
        raise InputError(f"{owner} has no examples.")
    return _join([(pair, reader)])


def read_clients(data: object) -> tuple[list[str], Examples]:
    if isinstance(data, list | tuple):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        raise InputError(
            "data must be a data set's name, or a list or dict with an (inputs, targets) pair or a "
            f"Dataset for each client, not a {type(data).__name__}."
        )
    names = [str(name) for name in data]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"Two clients are both named {name!r}.")
    read = [_read_entry(entry, f"Client {str(name)!r}") for name, entry in data.items()]
    filled = [(name, pair) for name, (pair, _) in zip(names, read, strict=True) if len(pair[0])]
    if not filled:
        raise InputError("No client has any examples.")
    for name, pair in filled:
        require_same_shapes(pair, f"Client {name!r}", filled[0][1], f"client {filled[0][0]!r}")
    return names, _join(read)


def _read_entry(entry: Any, owner: str) -> Entry:
    reader = None
    if type(entry) is TensorDataset:
        entry = entry.tensors
    elif isinstance(entry, Dataset):
        entry, reader = read_dataset(entry, owner)
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise InputError(f"{owner} must be an (inputs, targets) pair, or a Dataset of such pairs.")
    inputs, targets = as_tensor(entry[0], owner), as_tensor(entry[1], owner)
    if inputs.ndim == 0 or targets.ndim == 0:
        raise InputError(f"{owner} needs inputs and targets with a row for each example, not single numbers.")
    if len(inputs) != len(targets):
        raise InputError(f"{owner} has {len(inputs):,} inputs but {len(targets):,} targets.")
    require_room(len(inputs) * BYTES_PER_ROW)
    return (inputs, targets if targets.is_floating_point() else targets.long()), reader


def require_same_shapes(pair: Pair, owner: str, other: Pair, other_owner: str) -> None:
    def describe(tensor: Tensor) -> str:
        return f"{'reals' if tensor.is_floating_point() else 'integers'} of shape {list(tensor.shape[1:])}"

    for position, role in enumerate(("inputs", "targets")):
        ours, theirs = describe(pair[position]), describe(other[position])
        if ours != theirs:
            raise InputError(f"{owner} has {role} that are {ours}, but {other_owner} has {theirs}.")


def _join(entries: list[Entry]) -> Examples:
    filled = [pair for pair, _ in entries if len(pair[0])]
    require_room(sum(inputs.nbytes + targets.nbytes for inputs, targets in filled))
    inputs, targets = (torch.cat(tensors) for tensors in zip(*filled, strict=True))
    examples = Examples.in_order(inputs, targets, [len(pair[0]) for pair, _ in entries])
    readers = [reader for _, reader in entries]
    return (
        replace(examples, batch_source=RandomDatasets(readers, examples.offsets))
        if any(readers)
        else examples
    )
