"""model.safetensors, which with preprocessing.json is all that a prediction needs."""

import json
from pathlib import Path
from typing import Literal

import pandas as pd
import safetensors
from pydantic import BaseModel

from widefed.config.settings import FROM_PYTHON
from widefed.data.preprocessing import Preprocessing
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.result import Result, read_preprocessing
from widefed.models.builtin import is_built_in
from widefed.parts import Count, Whole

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
