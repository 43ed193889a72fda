"""Applying a trained model to new examples, with the predictions in the data's own labels and units."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from widefed.data.compact import Inputs
from widefed.data.objects.new_inputs import as_new_examples, read_new_inputs
from widefed.data.preprocessing import FittedInputs, Target, TensorInputs, TextInputs
from widefed.data.problems import is_problem_name
from widefed.data.reading import ReadOptions
from widefed.data.unlabelled import read_unlabelled
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.outputs import model_outputs
from widefed.io.result import RunRecord
from widefed.io.tables import REMEDY, to_csv
from widefed.models.builtin import takes_integers_as_reals
from widefed.models.pretrained import is_pretrained
from widefed.reporter import Reporter
from widefed.setup.tokenising import trained_tokeniser

PREDICTION = "prediction"
BATCH_SIZE = 512
PRETRAINED_BATCH_SIZE = 32


def predictions(result: RunRecord, data: Any, reading: ReadOptions, reporter: Reporter) -> pd.DataFrame:
    """A row for each example: its identifiers, the prediction, and each class's probability."""
    assert result.model is not None
    if is_problem_name(result.settings["data"]):
        raise InputError("A generated problem has nothing to predict. Its weights are in the model, as w.")
    if result.preprocessing is None:
        raise InputError(f"{result.folder} has no {files.PREPROCESSING}. {REMEDY}")
    dtype = getattr(torch, result.settings["dtype"])
    fitted, target = result.preprocessing.inputs, result.preprocessing.target
    inputs, identifiers, notes = _new_inputs(data, fitted, result.model, dtype, reading)
    for note in notes:
        reporter.warning(note)
    name = result.settings["model"]
    batch_size = PRETRAINED_BATCH_SIZE if is_pretrained(name) else BATCH_SIZE
    outputs = model_outputs(
        result.model,
        inputs,
        result.preprocessing,
        batch_size,
        dtype if takes_integers_as_reals(name) else None,
    )
    predicted = _prediction_columns(outputs, target)
    table = pd.concat([identifiers.drop(columns=predicted.columns, errors="ignore"), predicted], axis=1)
    return table.set_axis(data.index) if isinstance(data, pd.DataFrame | pd.Series) else table


def _new_inputs(
    data: Any, fitted: FittedInputs, model: nn.Module, dtype: torch.dtype, reading: ReadOptions
) -> tuple[Inputs, pd.DataFrame, list[str]]:
    """The inputs as the model takes them, a row of identifiers for each example, and any warnings."""
    data = as_new_examples(data, fitted)
    if isinstance(fitted, TensorInputs):
        inputs = read_new_inputs(data, fitted, dtype)
        return inputs, pd.DataFrame(index=range(len(inputs))), []
    if isinstance(fitted, TextInputs):
        reading = replace(reading, tokeniser=partial(trained_tokeniser, fitted, model))
    features, identifiers, notes = read_unlabelled(data, fitted, reading)
    return features.encode(fitted, dtype), identifiers, notes


def _prediction_columns(outputs: Tensor, target: Target) -> pd.DataFrame:
    """Outputs for classes are logits. A single one is the second class's."""
    if not target.labels:
        values = outputs.reshape(len(outputs), -1).numpy() * target.deviation + target.mean
        names = [f"{PREDICTION}_{column}" for column in range(values.shape[1])]
        return pd.DataFrame(values, columns=names if len(names) > 1 else [PREDICTION])
    if target.multi_label:
        sigmoids = pd.DataFrame(outputs.reshape(len(outputs), -1).sigmoid().numpy())
        present = (sigmoids > 0.5).astype("Int64").mask(sigmoids.isna())
        return pd.concat([present.add_prefix(f"{PREDICTION}_"), sigmoids.add_prefix("probability_")], axis=1)
    if outputs.ndim > 2:
        raise InputError("The model predicts several labels for each example, which one table cannot show.")
    scores = outputs.reshape(len(outputs), -1)
    if scores.shape[1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    classes = target.classes or [str(number) for number in range(scores.shape[1])]
    softmax = scores[:, : len(classes)].softmax(1).numpy()
    table = pd.DataFrame(softmax, columns=[f"probability_{name}" for name in classes[: softmax.shape[1]]])
    named = pd.Series(pd.array(list(classes), dtype="str").take(softmax.argmax(1)))
    table.insert(0, PREDICTION, named.where(~np.isnan(softmax).any(1)))
    return table


def require_replaceable(path: Path) -> None:
    """Only a file of earlier predictions may be overwritten."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"out must name a .csv file, not {path}.")
    if path.exists() and path.stat().st_size:
        try:
            names = list(pd.read_csv(path, nrows=0).columns)
        except (OSError, ValueError):
            names = []
        first = next((place for place, name in enumerate(names) if name.startswith(PREDICTION)), None)
        if first is None or not all(name.startswith((PREDICTION, "probability_")) for name in names[first:]):
            raise InputError(f"{path} exists, and does not hold predictions. Choose another name.")


def write_predictions(table: pd.DataFrame, path: Path) -> None:
    files.make_folder(path.parent)
    files.write_whole(path, to_csv(table))
