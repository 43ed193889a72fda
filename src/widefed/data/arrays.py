"""Data handed over from Python: tensors, arrays and Datasets. Values are never scaled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from widefed import memory
from widefed.data.federation import Examples
from widefed.errors import InputError, one_line

Pair = tuple[Tensor, Tensor]


def is_one_set(data: object) -> bool:
    """Whether `data` is a single set of examples, rather than an entry for each client."""
    if isinstance(data, Dataset):
        return True
    return isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")


def read_one_set(data: object, owner: str) -> Examples:
    pair = _read_pair(data, owner)
    if not len(pair[0]):
        raise InputError(f"{owner} has no examples.")
    return _join([pair])


def read_clients(data: object) -> tuple[list[str], Examples]:
    if isinstance(data, Mapping):
        names, entries = [str(name) for name in data], list(data.values())
    elif isinstance(data, list | tuple):
        names, entries = [str(number) for number in range(len(data))], list(data)
    else:
        raise InputError(
            "data must be a data set's name, or a list or dict with an (inputs, targets) pair or a "
            f"Dataset for each client, not a {type(data).__name__}."
        )
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"Two clients are both named {name!r}.")
    pairs = [_read_pair(entry, f"Client {name!r}") for name, entry in zip(names, entries, strict=True)]
    filled = [(name, pair) for name, pair in zip(names, pairs, strict=True) if len(pair[0])]
    if not filled:
        raise InputError("No client has any examples.")
    for name, pair in filled:
        require_alike(pair, f"Client {name!r}", filled[0][1], f"client {filled[0][0]!r}")
    return names, _join(pairs)


def _read_pair(entry: Any, owner: str) -> Pair:
    if isinstance(entry, Dataset):
        entry = entry.tensors if type(entry) is TensorDataset else _read_dataset(entry, owner)
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise InputError(f"{owner} must be an (inputs, targets) pair, or a Dataset of such pairs.")
    inputs, targets = _tensor(entry[0], owner), _tensor(entry[1], owner)
    if inputs.ndim == 0 or targets.ndim == 0:
        raise InputError(f"{owner} needs inputs and targets with a row for each example, not single numbers.")
    if len(inputs) != len(targets):
        raise InputError(f"{owner} has {len(inputs):,} inputs but {len(targets):,} targets.")
    return inputs, targets if targets.is_floating_point() else targets.long()


def _read_dataset(dataset: Any, owner: str) -> tuple[Any, Any]:
    if isinstance(dataset, IterableDataset):
        items = iter(dataset)
    else:
        items = (dataset[index] for index in range(len(dataset)))
    inputs: list[Tensor] = []
    targets: list[Tensor] = []
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{owner}: each item of a Dataset must be an (input, target) pair.")
        inputs.append(_tensor(item[0], owner))
        targets.append(_tensor(item[1], owner))
        if len(inputs) == 1 and hasattr(dataset, "__len__"):
            _require_room(2 * len(dataset) * (inputs[0].nbytes + targets[0].nbytes))
    if len({(x.shape, y.shape) for x, y in zip(inputs, targets, strict=True)}) > 1:
        raise InputError(f"{owner}: the Dataset's items differ in shape. Pad or resize them to one shape.")
    return (torch.stack(inputs), torch.stack(targets)) if inputs else ([], [])


def _tensor(values: Any, owner: str) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{owner} must hold arrays of numbers ({one_line(error)}).") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(f"{owner} must hold dense arrays of real numbers or integers.")
    return tensor.detach().cpu()


def require_alike(pair: Pair, owner: str, other: Pair, other_owner: str) -> None:
    def describe(tensor: Tensor) -> str:
        return f"{'reals' if tensor.is_floating_point() else 'integers'} of shape {list(tensor.shape[1:])}"

    for role, ours, theirs in zip(("inputs", "targets"), pair, other, strict=True):
        if describe(ours) != describe(theirs):
            raise InputError(
                f"{owner} has {role} that are {describe(ours)}, but {other_owner} has {describe(theirs)}."
            )


def _require_room(needed: int) -> None:
    memory.require(needed, torch.device("cpu"), "holding the data", "Use fewer or smaller examples.")


def _join(pairs: list[Pair]) -> Examples:
    filled = [pair for pair in pairs if len(pair[0])]
    _require_room(sum(inputs.nbytes + targets.nbytes for inputs, targets in filled))

    inputs, targets = (torch.cat(tensors) for tensors in zip(*filled, strict=True))
    return Examples.in_order(inputs, targets, [len(pair[0]) for pair in pairs])
