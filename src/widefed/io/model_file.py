"""Writing model.safetensors, and rebuilding the model from it.

With preprocessing.json, and the backbone if it leaves that out, it is all that a prediction needs.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pandas as pd
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import nn

from widefed.config.settings import FROM_PYTHON
from widefed.data.preprocessing import Preprocessing
from widefed.engine.learner import Learner
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.adapter import is_peft_model
from widefed.io.frozen import copy_on_write, fixed_buffers, frozen_digest, split_state
from widefed.io.result import RunRecord, load_tensors, read_preprocessing
from widefed.io.tensor_file import write_tensors
from widefed.models.builtin import is_built_in
from widefed.models.objectives import OBJECTIVES
from widefed.models.pretrained import is_pretrained
from widefed.parts import Count, Whole
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs
from widefed.setup.factory import Factory

Record = TypeVar("Record", bound=RunRecord)

KEY = "widefed"


class _Description(BaseModel):
    """How to build the model. It holds settings and the form of the data, which are never secret."""

    model: str = FROM_PYTHON  # A user's own model is not named, so the file cannot cause an import.
    dtype: Literal["float32", "float64"]
    seed: Whole = 0
    outputs: Count
    image_size: Annotated[Count, Field(le=4096)] | None = None
    lora: str | None = None
    freeze: str | None = None
    frozen_digest: str | None = None  # Of the frozen weights, if the file leaves them out.


def needs_no_code(name: str) -> bool:
    """Whether widefed builds this model from its name, without importing a user's code."""
    return is_built_in(name) or is_pretrained(name)


def _named(name: str) -> str:
    return name if needs_no_code(name) else FROM_PYTHON


def _leaves_backbone_out(settings: Mapping[str, Any]) -> bool:
    """A built-in model's frozen weights are drawn at random, so only its folder can be relied on for them."""
    name = settings["model"]
    return is_pretrained(name) or (settings.get("lora") is not None and not is_built_in(name))


def write_model(result: RunRecord, folder: Path) -> None:
    assert result.model is not None
    settings = result.settings
    digest = result.summary.get("frozen_digest") if _leaves_backbone_out(settings) else None
    described = _Description(
        model=_named(settings["model"]),
        outputs=result.summary["outputs"],
        frozen_digest=digest,
        **{key: settings[key] for key in settings.keys() & {"dtype", "seed", "image_size", "lora", "freeze"}},
    )
    frozen, state = split_state(result.model)
    state |= {} if digest else _copies(frozen)
    write_tensors(folder / files.MODEL, state, {KEY: described.model_dump_json(exclude_none=True)})
    (folder / files.FROZEN).unlink(missing_ok=True)


def write_frozen(learner: Learner, folder: Path, settings: Mapping[str, Any]) -> None:
    """Keep frozen weights until the model file has them, since they may exist nowhere else after a crash."""
    if not (_leaves_backbone_out(settings) or file_with_frozen(folder, settings)):
        write_tensors(
            folder / files.FROZEN, _copies(split_state(learner.template)[0]) | fixed_buffers(learner)
        )


def _copies(frozen: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Writing takes a tensor's address, which would end its sharing of memory for good."""
    return {name: each.clone() for name, each in frozen.items()}


def file_with_frozen(folder: Path, settings: Mapping[str, Any]) -> Path | None:
    names = () if _leaves_backbone_out(settings) else (files.FROZEN, files.MODEL)
    return next((folder / name for name in names if (folder / name).is_file()), None)


def other_backbone(name: str) -> str:
    """The likely reason why model `name` has other frozen weights than it had in a run."""
    if is_pretrained(name):
        return f"{name} is now another backbone. Restore the version that the run used."
    if is_built_in(name):
        return f"The seed draws other weights here, and the run's {files.MODEL} or {files.FROZEN} is lost."
    return "It has another backbone, or draws its frozen weights at random without a seed."


def holds_only_a_model(folder: Path) -> bool:
    return (folder / files.MODEL).is_file() and not files.holds_a_run(folder)


def read_published(folder: Path) -> RunRecord:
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
    settings = described.model_dump(exclude_none=True) | {
        "data": FROM_PYTHON,
        "model": _named(described.model),
    }
    summary = {key: settings.pop(key, None) for key in ("outputs", "frozen_digest")}
    summary |= {"status": "finished", "input_shape": list(fitted.inputs.shape)}
    return RunRecord(settings, summary, pd.DataFrame(), None, None, None, folder, fitted)


def _outputs(fitted: Preprocessing) -> int:
    target = fitted.target
    return len(target.classes or "01") if target.labels else len(target.mean)


def with_model(result: Record, model: nn.Module | str | None, factory: Factory | None = None) -> Record:
    """A built-in or pretrained model is rebuilt from its name. For any other, `model` supplies the code.

    A study's runs share one `factory`, of `model`, so that a backbone is read once.
    """
    assert result.folder is not None
    settings, summary, path = result.settings, result.summary, result.folder / files.MODEL
    is_named = needs_no_code(settings["model"]) or settings["model"] in OBJECTIVES
    if summary["status"] == "unfinished" or (model is None and not is_named):
        return result
    name = settings["model"] if model is None else model if isinstance(model, str) else FROM_PYTHON
    trained = _untrained(name, result, factory or Factory({"model": model}))
    frozen, required = split_state(trained)
    digest = summary.get("frozen_digest")
    if digest and _leaves_backbone_out(settings):
        if frozen_digest(trained) != digest:
            raise InputError(
                f"The model's frozen weights differ from those that {path} was trained with. "
                + other_backbone(name)
            )
    else:
        required |= frozen
    try:
        load_tensors(trained, safetensors.torch.load_file(path), required)
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {path} into the model ({one_line(error)}).") from error
    return replace(result, model=copy_on_write(trained))


def _untrained(name: str, result: RunRecord, factory: Factory) -> nn.Module:
    settings, summary, cpu = result.settings, result.summary, torch.device("cpu")
    has_adapters = is_peft_model(factory.objects["model"])  # As a run's own `result.model` has.
    with fork_global_rngs(cpu):
        factory.check("model", name)
        # Random values that a model keeps outside its state_dict must be drawn as they were in the run.
        seed_global_rngs(cpu, settings["seed"], Purpose.INITIAL_WEIGHTS)
        module = factory.model(
            name,
            summary["input_shape"],
            summary["outputs"],
            fitted=result.preprocessing,
            image_size=settings.get("image_size"),
            lora=None if has_adapters else settings.get("lora"),
            freeze=settings.get("freeze"),
        )
    return module.to(getattr(torch, settings["dtype"]))
