"""A user's own model or loss, named as file.py:name or package.module:name."""

import functools
import importlib
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from inspect import Parameter, signature
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from widefed.errors import InputError, one_line, unknown

# The prefix of the name of the module that a user's file becomes.
MODULE_PREFIX = "widefed_imported_"
# hf:NAME and timm:NAME are pretrained models.
REFERENCE = re.compile(r"(?!hf:|timm:)(?P<source>.+\.py|[\w.]+):(?P<name>[\w.]+)")
# What a model's class or function may ask for, by the names of its parameters.
PARAMETER_MEANINGS = {
    **dict.fromkeys(("input_shape", "in_shape", "shape"), "shape"),
    **dict.fromkeys(("outputs", "num_outputs", "n_outputs", "num_classes", "n_classes"), "outputs"),
    **dict.fromkeys(("classes", "out_features", "output_dim", "output_size"), "outputs"),
    **dict.fromkeys(("in_features", "num_features", "n_features", "input_dim"), "features"),
    "input_size": "step",
    "in_channels": "channels",
}


def user_code_location(error: BaseException) -> str | None:
    """The innermost line, in a file that a setting named, through which `error` passed."""
    places = [
        f"line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    ]
    return places[-1] if places else None


def is_reference(text: object) -> bool:
    return isinstance(text, str) and (text.endswith(".py") or REFERENCE.fullmatch(text) is not None)


def file_of(reference: str) -> Path | None:
    parts = REFERENCE.fullmatch(reference)
    return Path(parts["source"]) if parts and parts["source"].endswith(".py") else None


def import_paths(reference: str) -> list[Path]:
    """The files and package folders that importing a reference would use. None of them is run."""
    parts = REFERENCE.fullmatch(reference)
    if file := file_of(reference):
        return [file]
    places: list[Path] = []
    searched = [str(Path.cwd()), *sys.path]
    importlib.invalidate_caches()
    for name in parts["source"].split(".") if parts else ():
        if not name or (spec := PathFinder.find_spec(name, searched)) is None:
            break
        # A namespace package's own list of folders would be recomputed from sys.path.
        folders = [Path(each, name) for each in searched if Path(each, name).is_dir()]
        searched = list(spec.submodule_search_locations or ()) if spec.origin else list(map(str, folders))
        places += [Path(spec.origin)] if spec.origin else folders
    return places


def import_object(reference: str, setting: str) -> Any:
    """Run the file or import the module. Like a script, it can import the modules beside it."""
    parts, file = REFERENCE.fullmatch(reference), file_of(reference)
    if parts is None:
        raise InputError(f"Name the {setting} inside the file, as in {Path(reference).name}:Name.")
    if file and not file.is_file():
        raise InputError(f"{setting} names the file {file}, which does not exist.")
    with _running_user_code(f"Importing {parts['source']}", reference):
        found: Any = _run_file(file) if file else importlib.import_module(parts["source"])
    for name in parts["name"].split("."):
        if not hasattr(found, name):
            own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"In {parts['source']}: {unknown('name', name, own)}")
        found = getattr(found, name)
    return found


def build_imported(reference: str, factory: Any, shape: Sequence[int], outputs: int) -> nn.Module:
    """`factory` is a module, or a class or function that makes one."""
    if not callable(factory):
        raise InputError(
            f"{reference} must be a module, class or function, but its type is {type(factory).__name__}."
        )
    if isinstance(factory, nn.Module):
        return factory
    call = _with_arguments(reference, factory, tuple(shape), outputs)
    with _running_user_code(f"Calling {reference}", reference):
        model = call()
    if not isinstance(model, nn.Module):
        raise InputError(f"{reference} must return an nn.Module, but it returned {type(model).__name__}.")
    return model


def build_imported_loss(reference: str, found: Any) -> Any:
    """A class is called without arguments."""
    with _running_user_code(f"Calling {reference}", reference):
        return found() if isinstance(found, type) else found


def _with_arguments(reference: str, factory: Any, shape: tuple[int, ...], outputs: int) -> Callable[[], Any]:
    values = {"shape": shape, "outputs": outputs, "features": math.prod(shape), "channels": (*shape, 1)[0]}
    values["step"] = shape[1] if len(shape) == 2 else values["features"]  # As recurrent layers mean it.
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    parameters = {
        name: each for name, each in signature(factory).parameters.items() if each.kind not in variadic
    }
    meanings = {name: PARAMETER_MEANINGS[name] for name in parameters if name in PARAMETER_MEANINGS}
    required = [name for name, each in parameters.items() if each.default is each.empty]
    if [meanings.get(name) for name in required] in ([None, None], [None, "outputs"], ["shape", None]):
        meanings |= dict(zip(required, ("shape", "outputs"), strict=True))
    if missing := [name for name in required if name not in meanings]:
        raise InputError(
            f"{reference} needs {', '.join(missing)}, but it can be given only input_shape and outputs. "
            "Add a default value, or name a function that builds the model."
        )
    positional = [name for name in required if parameters[name].kind is Parameter.POSITIONAL_ONLY]
    keywords = {name: values[meaning] for name, meaning in meanings.items() if name not in positional}
    return functools.partial(factory, *(values[meanings[name]] for name in positional), **keywords)


def _run_file(file: Path) -> ModuleType:
    """Run it from source, because cached bytecode can miss an edit made within the same second."""
    module = ModuleType(MODULE_PREFIX + file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses look themselves up there.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _running_user_code(action: str, reference: str) -> Iterator[None]:
    """The current folder is searched only for code that lies in it, so that it cannot shadow a library."""
    file = file_of(reference)
    folders = [str(file.parent if file else Path.cwd())]
    if not file and not PathFinder.find_spec(re.split("[.:]", reference)[0], folders):
        folders = []
    sys.path[:0] = folders
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{action} failed{place} ({one_line(error)}).") from error
    finally:
        for folder in folders:
            sys.path.remove(folder)
