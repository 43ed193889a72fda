"""Rebuilding a model from model.safetensors, which with preprocessing.json is all that a prediction needs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import nn

from widefed.config.settings import FROM_PYTHON
from widefed.data.preprocessing import Preprocessing
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.result import Result, read_preprocessing
from widefed.models.builtin import is_built_in
from widefed.models.objectives import OBJECTIVES
from widefed.parts import Count, Whole
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs
from widefed.setup.factory import Factory

KEY = "widefed"


class _Description(BaseModel):
    """How to build the model. It holds settings and the form of the data, which are never secret."""

    model: str = FROM_PYTHON  # A user's own model is not named, so the file cannot cause an import.
    dtype: Literal["float32", "float64"]
    seed: Whole = 0
    outputs: Count


def metadata_of(result: Result) -> dict[str, str]:
    settings = result.settings
    described = _Description(
        model=settings["model"] if is_built_in(settings["model"]) else FROM_PYTHON,
        dtype=settings["dtype"],
        seed=settings["seed"],
        outputs=result.summary["outputs"],
    )
    return {KEY: described.model_dump_json()}


def holds_only_a_model(folder: Path) -> bool:
    return (folder / files.MODEL).is_file() and not files.holds_a_run(folder)


def read_published(folder: Path) -> Result:
    """A result with just what predicting needs, and without its model."""
    path, fitted = folder / files.MODEL, read_preprocessing(folder)
    if fitted is None:
        raise InputError(f"{folder} has {files.MODEL}, and needs the run's {files.PREPROCESSING} beside it.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            recorded = json.loads((file.metadata() or {}).get(KEY, "{}"))
            double = any(file.get_slice(name).get_dtype() == "F64" for name in file.keys())  # noqa: SIM118
        inferred = {"dtype": "float64" if double else "float32", "outputs": _outputs(fitted)}
        described = files.as_model(_Description, inferred | recorded, path)
    except InputError:
        raise
    except (OSError, safetensors.SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}).") from None
    model = described.model if is_built_in(described.model) else FROM_PYTHON
    settings = {"data": FROM_PYTHON, "model": model, "dtype": described.dtype, "seed": described.seed}
    summary = {"status": "finished", "input_shape": list(fitted.inputs.shape), "outputs": described.outputs}
    return Result(settings, summary, pd.DataFrame(), None, None, None, folder, fitted)


def _outputs(fitted: Preprocessing) -> int:
    target = fitted.target
    return len(target.classes or "01") if target.labels else len(target.mean)


def with_model(result: Result, model: nn.Module | str | None) -> Result:
    """A built-in model is rebuilt from its name. For any other, `model` supplies the code."""
    assert result.folder is not None
    summary, path = result.summary, result.folder / files.MODEL
    built_in = is_built_in(result.settings["model"]) or result.settings["model"] in OBJECTIVES
    if summary["status"] == "unfinished" or (model is None and not built_in):
        return result
    name = result.settings["model"] if model is None else model if isinstance(model, str) else FROM_PYTHON
    factory = Factory({"model": model})
    cpu = torch.device("cpu")
    with fork_global_rngs(cpu):
        factory.check("model", name)
        # Random values that a model keeps outside its state_dict must be drawn as they were in the run.
        seed_global_rngs(cpu, result.settings["seed"], Purpose.INITIAL_WEIGHTS)
        trained = factory.model(name, summary["input_shape"], summary["outputs"])
    trained.to(getattr(torch, result.settings["dtype"]))
    try:
        # A module's extra state need not be a tensor, and then the file cannot hold it.
        extras = {key: value for key, value in trained.state_dict().items() if not torch.is_tensor(value)}
        trained.load_state_dict(extras | safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {path} into the model ({one_line(error)}).") from error
    return replace(result, model=trained)
