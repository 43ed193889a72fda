"""Reading new examples for a model that was trained on data from Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from widefed.data.compact import Inputs, as_inputs
from widefed.data.files.images import PixelFormat
from widefed.data.objects.arrays import input_columns, rows_of
from widefed.data.objects.arrow import ArrowColumns
from widefed.data.objects.collation import MASK, TOKENS, Collation, ModelSignature, lead_among
from widefed.data.objects.columns import LABEL_KEYS, Sequences, values_of
from widefed.data.objects.frames import as_frame
from widefed.data.objects.hugging_face import Spool, has_transform
from widefed.data.objects.hugging_face_entries import choose_inputs, visible_kinds
from widefed.data.objects.parts import DATASET_DICTS, Part, is_a, is_hugging_face
from widefed.data.preprocessing import ArrayInputs, FittedInputs, TensorInputs
from widefed.data.trees import tree_map
from widefed.errors import InputError
from widefed.text import listed

OWNER = "data"


def as_new_examples(data: Any, fitted: FittedInputs) -> Any:
    """A Hugging Face Dataset as the DataFrame, array or dict that `fitted` takes. Others are unchanged."""
    if is_a(data, *DATASET_DICTS):
        raise InputError(f"Give one split to predict: one of {listed(map(str, data))}.")
    if not is_hugging_face(data):
        return data
    spool = Spool()
    dataset = spool.indexed(data, OWNER)
    if not len(dataset):
        raise InputError("There are no examples in data.")
    kinds = {name: kind for name, kind in visible_kinds(dataset).items() if name not in LABEL_KEYS}
    if not isinstance(fitted, ArrayInputs | TensorInputs):
        return as_frame([Part(dataset, OWNER)], dataset.column_names)
    keywords = fitted.names if isinstance(fitted, TensorInputs) else None
    names = choose_inputs(kinds, ModelSignature(OWNER, keywords))
    if keywords is None and len(names) > 1:
        raise InputError(
            f"The model takes one input, and data has {listed(names)}. Remove the other columns."
        )
    has_images = any(kinds[name] == "image" for name in names)
    if has_images and (has_transform(dataset) or not (isinstance(fitted, ArrayInputs) and fitted.pixels)):
        raise InputError("The model was not trained on such images. Give them as the tensors that it took.")
    columns: dict[Any, Any]
    if has_transform(dataset):
        items = list(dataset)
        columns = {name: [item[name] for item in items] for name in names}
    else:
        pixel_format = PixelFormat._make((*fitted.shape, False)) if has_images else None
        columns = ArrowColumns(dataset, names, OWNER).read(np.arange(len(dataset)), pixel_format)
    return columns if keywords else columns[names[0]]


def read_new_inputs(data: Any, fitted: TensorInputs, dtype: torch.dtype) -> Inputs:
    """Sequences are padded as they were in training, to the longest of these."""
    if fitted.names and isinstance(data, Mapping):
        data = {name: data[name] for name in fitted.names if name in data} or data
    elif fitted.names == (MASK, TOKENS) and isinstance(data, list | np.ndarray | torch.Tensor):
        data = {TOKENS: data}
    expected = fitted.names or (range(len(fitted.shapes)) if isinstance(data, tuple) else [None])
    form = f"a dict of {listed(fitted.names)}" if fitted.names else f"{len(fitted.shapes)} of them in a tuple"
    wrong = InputError(
        "The model takes tensors from Python: "
        f"{form if len(fitted.shapes) > 1 or fitted.names else 'one, or a list of sequences'}."
    )
    if not isinstance(data, Mapping | tuple | list | np.ndarray | torch.Tensor | Sequences):
        raise wrong
    given = input_columns(data, OWNER)
    if {*given} | ({MASK} & {*expected}) != {*expected} or len(expected) != len(fitted.shapes):
        raise wrong
    counts = {len(column) for column in given.values()}
    if len(counts) > 1 or 0 in counts:
        raise InputError("Each of the inputs needs a row for each example, and there must be at least one.")
    columns = rows_of(given, np.arange(counts.pop()), OWNER)
    adds_mask = MASK in expected and MASK not in columns
    ragged = [key for key, column in columns.items() if isinstance(column, Sequences)]
    if ragged and MASK not in expected and len(expected) > 1:
        raise InputError("The examples differ in length, and the model was trained without a mask.")
    padded = ragged or ([TOKENS if TOKENS in columns else next(iter(columns))] if adds_mask else [])
    lead = lead_among(padded)
    widths = {key: values_of(columns[key]).shape[1] for key in padded}
    inputs = Collation(widths, lead, fitted.pad_id, adds_mask).inputs(columns)
    return as_inputs(tree_map(lambda each: each.to(dtype) if each.is_floating_point() else each, inputs))
