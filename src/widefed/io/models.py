"""A finished run's model, rebuilt from its folder."""

from dataclasses import replace

import safetensors.torch
import torch
from torch import nn

from widefed.config.settings import FROM_PYTHON
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.result import Result
from widefed.models.builtin import is_built_in
from widefed.models.objectives import OBJECTIVES
from widefed.randomness import Purpose, private_globals, seed_globals
from widefed.setup.factory import Factory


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
    with private_globals(cpu):
        factory.check("model", name)
        # Random values that a model keeps outside its state_dict must be drawn as they were in the run.
        seed_globals(cpu, result.settings["seed"], Purpose.INITIAL_WEIGHTS)
        trained = factory.model(name, summary["input_shape"], summary["outputs"])
    trained.to(getattr(torch, result.settings["dtype"]))
    try:
        # A module's extra state need not be a tensor, and then the file cannot hold it.
        extras = {key: value for key, value in trained.state_dict().items() if not torch.is_tensor(value)}
        trained.load_state_dict(extras | safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {path} into the model ({one_line(error)}).") from error
    return replace(result, model=trained)
