"""Reading new examples for a trained model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import Inputs
from widefed.data.files import images
from widefed.data.files.features import ArrayFeatures, arranged
from widefed.data.files.idx import read_idx_images
from widefed.data.layout import format_of, hive_tables
from widefed.data.paths import read_bundles
from widefed.data.preprocessing import ArrayInputs, TableInputs
from widefed.data.reading import Reading
from widefed.data.tables.applying import read_new_table
from widefed.errors import InputError


@dataclass(frozen=True)
class Unlabelled:
    inputs: Inputs
    identifiers: pd.DataFrame  # A row for each example, perhaps without columns.
    notes: list[str]


def read_unlabelled(
    data: Any, fitted: TableInputs | ArrayInputs, reading: Reading, dtype: torch.dtype
) -> Unlabelled:
    """`data` is a path, a DataFrame, or an array with a row for each example."""
    kind = format_of(data) if isinstance(data, Path | pd.DataFrame) else "npz"
    if isinstance(fitted, TableInputs):
        if isinstance(data, Path) and data.is_dir():
            splits = hive_tables(data)
            data = splits.get("test") or splits.get("train")
        if kind != "table" or data is None:
            raise InputError("The model was trained on a table, so it needs one table to predict from.")
        features, identifiers, notes = read_new_table(data, fitted, reading)
        return Unlabelled(features.encode(fitted, dtype), identifiers, notes)
    shape, names = list(fitted.shape), {}
    if kind == "table" or (
        kind == "images"
        and (len(shape) != 3 or shape[0] not in (1, 1 + 2 * fitted.pixels) or not fitted.mean)
    ):
        raise InputError(f"The model takes arrays of shape {shape}, so give it those, as x in an .npz file.")
    values: NDArray[Any]
    if kind == "images":
        files = list(images.image_files(data)) if data.is_dir() else [data]
        values = images.read_images(files, images.Form(shape[0], shape[1], shape[2], deep=not fitted.pixels))
        names = {
            "file": [file.relative_to(data if data.is_dir() else data.parent).as_posix() for file in files]
        }
    elif not isinstance(data, Path):
        values = data.detach().cpu().numpy() if isinstance(data, Tensor) else np.asarray(data)
    else:
        bundles = (
            [read_idx_images(data)] if kind == "idx" and data.is_file() else read_bundles(data, kind, reading)
        )
        chosen = [bundle for bundle in bundles if bundle.tested] or bundles
        values = np.concatenate([bundle.inputs for bundle in chosen]) if chosen else np.empty(0)
    values = _in_shape(values, fitted, data if isinstance(data, Path) else "the array")
    identifiers = pd.DataFrame(names, index=range(len(values)))
    return Unlabelled(ArrayFeatures(values).encode(fitted, dtype), identifiers, [])


def _in_shape(values: NDArray[Any], fitted: ArrayInputs, origin: object) -> NDArray[Any]:
    if not values.ndim or not len(values):
        raise InputError(f"There are no examples in {origin}.")
    if values.shape[1:] != fitted.shape or values.dtype.kind not in "uif":
        values = arranged(values, len(fitted.shape) == 3, origin)
    if values.shape[1:] != fitted.shape or (values.dtype.kind == "U") != (fitted.alphabet is not None):
        raise InputError(
            f"The model takes examples of shape {list(fitted.shape)}, and those in {origin} have "
            f"{list(values.shape[1:])}."
        )
    return values
