"""An entry that is given as tensors, arrays or a PyTorch Dataset. Its values are never scaled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, TensorDataset

from widefed.data.federation import Indices
from widefed.data.objects.columns import (
    Columns,
    Key,
    Sequences,
    as_column,
    by_key,
    has_rows,
    label_key,
    length_range,
    named,
    without_labels,
)
from widefed.data.objects.datasets import Allowance, DatasetReader
from widefed.data.objects.entry import Entry
from widefed.data.reading import BYTES_PER_ROW
from widefed.data.tensors import as_tensor, require_room
from widefed.errors import InputError


def is_one_set(data: Any) -> bool:
    """Whether `data` is a single set of examples, rather than an entry for each client."""
    if isinstance(data, Mapping):
        key = label_key(data)
        return key is not None and has_rows(data[key]) and not _may_be_entry(data[key])
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return isinstance(data, Dataset | DataLoader)
    inputs, targets = data
    if hasattr(inputs, "ndim") or (isinstance(inputs, Mapping) and not label_key(inputs)):
        return True
    return has_rows(inputs) and has_rows(targets) and not _may_be_entry(targets)


def _may_be_entry(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and (isinstance(value[0], Mapping | Dataset) or has_rows(value[0]))


def read_entry(entry: Any, owner: str, allowance: Allowance) -> Entry:
    if type(entry) is TensorDataset:
        *tensors, last = entry.tensors
        entry = (tuple(tensors), last) if len(tensors) > 1 else entry.tensors
    elif isinstance(entry, Dataset):
        return DatasetReader(entry, owner).entry(allowance)
    elif isinstance(entry, DataLoader):
        raise InputError(
            f"{owner} is a DataLoader, but widefed makes the batches itself. Give its dataset, with any "
            "sampler's rows as a Subset, and set batch_size."
        )
    is_record = isinstance(entry, Mapping)
    if is_record:
        entry = without_labels(entry, owner)
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise InputError(
            f"{owner} must be an (inputs, targets) pair, a dict with labels, or a Dataset. Write several "
            "inputs as ((a, b), targets)."
        )
    inputs, targets = entry[0], as_column(entry[1], owner)
    _require_rows(targets, owner)
    # Like zip(*pairs), a tuple may list the examples rather than the model's arguments.
    is_listing = isinstance(inputs, tuple) and len(inputs) == len(targets)
    if is_listing and not all(has_rows(each) and len(each) == len(targets) for each in inputs):
        inputs = list(inputs)
    columns = input_columns(inputs, owner)
    for key, column in columns.items():
        if len(column) != len(targets):
            raise InputError(
                f"{named(owner, key)} has {len(column):,} {'inputs' if key is None else 'rows'} but "
                f"{len(targets):,} targets."
            )
    require_room(len(targets) * BYTES_PER_ROW)
    lengths = {key: length_range(column) for key, column in columns.items()}
    return Entry(owner, targets, lambda rows: rows_of(columns, rows, owner), lengths, is_record)


def input_columns(inputs: Any, owner: str) -> dict[Key, Any]:
    """Columns, or arrays of numbers. Those are not copied, since they may be mapped from a large file."""
    columns = {}
    for key, values in by_key(inputs, owner).items():
        is_array = isinstance(values, np.ndarray) and values.dtype.kind in "buif"
        columns[key] = values if is_array else as_column(values, named(owner, key))
        _require_rows(columns[key], owner)
    return columns


def rows_of(columns: dict[Key, Any], rows: Indices, owner: str) -> Columns:
    taken = {key: column[rows] for key, column in columns.items()}
    return {
        key: as_tensor(each, owner) if isinstance(each, np.ndarray) else each for key, each in taken.items()
    }


def _require_rows(column: Any, owner: str) -> None:
    if not isinstance(column, Sequences) and column.ndim == 0:
        raise InputError(f"{owner} needs inputs and targets with a row for each example, not single numbers.")
