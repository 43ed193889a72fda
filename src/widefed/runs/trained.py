"""A finished run's model, rebuilt from its folder."""

from dataclasses import replace

import safetensors.torch
import torch
from torch import nn

from widefed.data.records import listed
from widefed.engine.learner import copy_module
from widefed.errors import InputError, one_line
from widefed.models.builtin import is_built_in
from widefed.models.objectives import OBJECTIVES
from widefed.randomness import Purpose, private_globals, seed_globals
from widefed.runs import folder as files
from widefed.runs.makers import Makers
from widefed.runs.result import Result
from widefed.runs.settings import FROM_PYTHON
from widefed.runs.tables import REMEDY


def with_model(result: Result, model: nn.Module | str | None) -> Result:
    """Only a built-in model is rebuilt unasked. For any other, `model` supplies the code."""
    assert result.folder is not None
    summary, path, cpu = result.summary, result.folder / files.MODEL, torch.device("cpu")
    ours = is_built_in(result.settings["model"]) or result.settings["model"] in OBJECTIVES
    if summary["status"] == "unfinished" or (model is None and not ours):
        return result
    name = result.settings["model"] if model is None else model if isinstance(model, str) else FROM_PYTHON
    makers = Makers({"model": model})
    with private_globals(cpu):
        makers.check("model", name)
        # What a model draws and keeps outside its state_dict comes out as it did in the run.
        seed_globals(cpu, result.settings["seed"], Purpose.INITIAL_WEIGHTS)
        trained = makers.model(name, summary["input_shape"], summary["outputs"])
    trained.to(getattr(torch, result.settings["dtype"]))
    try:
        # A module's extra state need not be a tensor, and then the file cannot hold it.
        extras = {
            key: value for key, value in trained.state_dict().items() if not isinstance(value, torch.Tensor)
        }
        trained.load_state_dict(extras | safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {path} into the model ({one_line(error)}).") from error
    return replace(result, model=trained)


def personal_model(result: Result, client: str) -> nn.Module:
    if result.model is None or result.clients is None:
        raise InputError("This result has no model. Finish the run, or pass your own model to widefed.load.")
    if "personal_model" not in result.clients:
        raise InputError("This run has no personal models. They come from finetune, fedper, fedbn and ditto.")
    names = result.clients["client"].tolist()
    if client not in names:
        raise InputError(f"This run has no client {client!r}. Its clients are {listed(names)}.")
    model, position = copy_module(result.model), names.index(client)
    if client in result.personal:
        model.load_state_dict(model.state_dict() | dict(result.personal[client]))
    elif result.folder and result.clients["personal_model"][position]:
        path = result.folder / files.personal_file(position)
        try:
            model.load_state_dict(model.state_dict() | safetensors.torch.load_file(path))
        except (OSError, safetensors.SafetensorError, RuntimeError) as error:
            raise InputError(f"Cannot load {path} into the model ({one_line(error)}). {REMEDY}") from error
    return model
