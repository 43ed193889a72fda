"""Applying a trained model to new examples, with the predictions in the data's own labels and units."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from widefed.data.compact import Inputs
from widefed.data.preprocessing import ArrayInputs, TableInputs, Target
from widefed.data.problems import is_problem_name
from widefed.data.reading import ReadOptions
from widefed.data.unlabelled import read_unlabelled
from widefed.engine.learner import copy_module
from widefed.engine.losses.binary import ends_in_sigmoid
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.result import Result
from widefed.io.tables import REMEDY, to_csv
from widefed.models.builtin import is_built_in
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs
from widefed.reporter import Reporter

PREDICTION = "prediction"
BATCH_SIZE = 512


def predictions(result: Result, data: Any, reading: ReadOptions, reporter: Reporter) -> pd.DataFrame:
    """A row for each example: its identifiers, the prediction, and each class's probability."""
    assert result.model is not None
    if is_problem_name(result.settings["data"]):
        raise InputError("A generated problem has nothing to predict. Its weights are in the model, as w.")
    if result.preprocessing is None:
        raise InputError(f"{result.folder} has no {files.PREPROCESSING}. {REMEDY}")
    dtype = getattr(torch, result.settings["dtype"])
    fitted, target = result.preprocessing.inputs, result.preprocessing.target
    assert isinstance(fitted, TableInputs | ArrayInputs)
    features, identifiers, notes = read_unlabelled(data, fitted, reading)
    inputs = features.encode(fitted, dtype)
    for note in notes:
        reporter.warning(note)
    input_type = dtype if is_built_in(result.settings["model"]) else inputs.dtype
    predicted = _prediction_columns(_outputs(result.model, inputs, input_type, target), target)
    table = pd.concat([identifiers.drop(columns=predicted.columns, errors="ignore"), predicted], axis=1)
    return table.set_axis(data.index) if isinstance(data, pd.DataFrame) else table


@torch.no_grad()
def _outputs(model: nn.Module, inputs: Inputs, dtype: torch.dtype, target: Target) -> Tensor:
    """The model's outputs, which for classes are logits."""
    device = next(model.parameters()).device
    model = copy_module(model)
    model.eval()  # An overridden `train` need not return the module.
    outputs = None
    with fork_global_rngs(device):
        seed_global_rngs(device, 0, Purpose.EVALUATION)
        for first in range(0, len(inputs), BATCH_SIZE):
            batch = inputs[first : first + BATCH_SIZE].to(device, dtype)
            rows = torch.cat([batch, batch]) if len(batch) == 1 else batch  # Many models mishandle one row.
            try:
                output = model(rows)
            except Exception as error:
                raise InputError(f"The model failed on these examples ({one_line(error)}).") from error
            if not isinstance(output, Tensor) or output.shape[:1] != rows.shape[:1]:
                raise InputError("To predict, the model must return one tensor with a row for each example.")
            if outputs is None:  # Small tensors kept between large batches would fragment the heap.
                outputs = torch.empty((len(inputs), *output.shape[1:]), dtype=torch.float64)
            outputs[first : first + len(batch)] = output[: len(batch)]
        assert outputs is not None
        is_binary = target.labels and (target.multi_label or outputs[0].numel() == 1)
        return outputs.logit(1e-12) if is_binary and ends_in_sigmoid(model, rows[:2]) else outputs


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
    named = pd.Series(np.array(classes, object)[softmax.argmax(1)], dtype="str")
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
