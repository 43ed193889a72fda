"""Bundles of arrays to train on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.files.bundle import Bundle
from widefed.data.files.features import ArrayFeatures, are_pixels, arranged
from widefed.data.reading import Reading
from widefed.data.records import NO_CLIENT, Records, Targets, natural_order
from widefed.data.tasks import names_classes, require_classes, spell_number
from widefed.errors import InputError


def gather(bundles: list[Bundle], reading: Reading, built_in: bool) -> Records:
    bundles = [bundle for bundle in bundles if len(bundle.inputs)]
    if all(bundle.tested for bundle in bundles):
        raise InputError("The data hold no examples to train on.")
    inputs = [arranged(bundle.inputs, built_in, bundle.origin) for bundle in bundles]
    targets = []
    for bundle, values in zip(bundles, inputs, strict=True):
        if bundle.targets is None:
            raise InputError(
                f"{bundle.origin} has no targets: an array named y, or for IDX a file of labels."
            )
        targets.append(bundle.targets.astype(str) if bundle.targets.dtype.kind == "S" else bundle.targets)
        ours, theirs = _describe(values, targets[-1]), _describe(inputs[0], targets[0])
        if ours != theirs:
            raise InputError(f"{bundle.origin} has examples of {ours}, but {bundles[0].origin} of {theirs}.")
    tested = np.repeat([bundle.tested for bundle in bundles], [len(values) for values in inputs])
    clients, owners = _clients(bundles)
    features = ArrayFeatures(_joined(inputs), built_in)
    notes = [f"Each example has shape {list(features.values.shape[1:])}."]
    return Records(features, _read_targets(np.concatenate(targets), reading), tested, clients, owners, notes)


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """In row-major order, with one copy at most."""
    if len(arrays) == 1:
        return np.ascontiguousarray(arrays[0])
    joined = np.empty(
        (sum(map(len, arrays)), *arrays[0].shape[1:]), np.result_type(*{a.dtype for a in arrays})
    )
    return np.concatenate(arrays, out=joined)


def _describe(inputs: NDArray[Any], targets: NDArray[Any]) -> str:
    def form(values: NDArray[Any]) -> str:
        kind = (
            "text"
            if values.dtype.kind == "U"
            else "bytes"
            if values is inputs and are_pixels(values)
            else "numbers"
        )
        return f"{kind} {list(values.shape[1:])}"

    return f"{form(inputs)} → {form(targets)}"


def _clients(bundles: list[Bundle]) -> tuple[list[str] | None, NDArray[np.int64] | None]:
    training = [bundle for bundle in bundles if not bundle.tested]
    if all(bundle.clients is None for bundle in training):
        return None, None
    for bundle in training:
        if bundle.clients is None:
            raise InputError(f"{bundle.origin} names no clients, though other training files do.")
    clients = natural_order(
        {str(name) for each in bundles if each.clients is not None for name in set(each.clients)}
    )
    places = {name: place for place, name in enumerate(clients)}
    owners = [
        [NO_CLIENT] * len(bundle.inputs)
        if bundle.clients is None
        else [places[name] for name in bundle.clients]
        for bundle in bundles
    ]
    return clients, np.concatenate(owners)


def _read_targets(values: NDArray[Any], reading: Reading) -> Targets:
    """Integers and texts are classes. Reals are judged as a table's numbers are."""
    name = reading.target or "y"
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.dtype.kind == "U" and values.ndim == 1 and reading.task != "regression":
        distinct, codes = np.unique(values, return_inverse=True)
        require_classes(len(distinct), name)
        classes = natural_order(distinct.tolist())
        return Targets(name, np.array([classes.index(each) for each in distinct])[codes], classes)
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise InputError(
            "The targets must be finite numbers, or for classification one text for each example."
        )
    if reading.task == "regression":
        return Targets(name, values.astype(np.float64), None)
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    real = values.dtype.kind == "f"
    if values.ndim > 1:  # Several quantities, or a label for each position of a sequence.
        return Targets(name, values.astype(np.float64 if real and not reading.task else np.int64), None)
    distinct = np.unique(values).astype(np.float64)
    if real and not names_classes(values, reading.task):
        return Targets(name, values.astype(np.float64), None)
    require_classes(len(distinct), name)
    # Labels that count from 0 keep their numbers, which a user's own model expects even if one is absent.
    if distinct[0] == 0 and distinct[-1] < 2 * len(distinct) and not (distinct % 1).any():
        distinct = np.arange(distinct[-1] + 1)
    return Targets(name, np.searchsorted(distinct, values), [spell_number(each) for each in distinct])
