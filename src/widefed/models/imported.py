"""A user's own model or loss, named as file.py:name or package.module:name."""

import functools
import importlib
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from widefed.errors import InputError, one_line, unknown

# Starts the name of the module that a user's file becomes.
IMPORTED = "widefed_imported_"
REFERENCE = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<name>[\w.]+)")
# What a model's class or function may ask for, by the names of its parameters.
ASKS_FOR = {
    **dict.fromkeys(("input_shape", "in_shape", "shape"), "shape"),
    **dict.fromkeys(
        ("outputs", "num_outputs", "n_outputs", "num_classes", "n_classes", "classes"), "outputs"
    ),
    **dict.fromkeys(("out_features", "output_dim", "output_size"), "outputs"),
    **dict.fromkeys(("in_features", "num_features", "n_features", "input_dim"), "features"),
    "input_size": "step",
    "in_channels": "channels",
}


def place_in_users_code(error: BaseException) -> str | None:
    """The innermost line, in a file that a setting named, through which `error` passed."""
    places = [
        f"line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(IMPORTED)
    ]
    return places[-1] if places else None


def is_reference(text: object) -> bool:
    return isinstance(text, str) and (text.endswith(".py") or REFERENCE.fullmatch(text) is not None)


def file_of(reference: str) -> Path | None:
    parts = REFERENCE.fullmatch(reference)
    return Path(parts["home"]) if parts and parts["home"].endswith(".py") else None


def places_of(reference: str) -> list[Path]:
    """The files and package folders that importing a reference would use. None of them is run."""
    parts = REFERENCE.fullmatch(reference)
    if file := file_of(reference):
        return [file]
    places, searched = [], [str(Path.cwd()), *sys.path]
    importlib.invalidate_caches()
    for name in parts["home"].split(".") if parts else ():
        if not name or (spec := PathFinder.find_spec(name, searched)) is None:
            break
        # A namespace package's own list of folders would be worked out again from sys.path.
        folders = [Path(each, name) for each in searched if Path(each, name).is_dir()]
        searched = list(spec.submodule_search_locations or ()) if spec.origin else list(map(str, folders))
        places += [Path(spec.origin)] if spec.origin else folders
    return places


def import_object(reference: str, setting: str) -> Any:
    """Runs the file, or imports the module, with its neighbours in reach as they are for a script."""
    parts, file = REFERENCE.fullmatch(reference), file_of(reference)
    if parts is None:
        raise InputError(f"Say what in the file the {setting} is, as in {Path(reference).name}:Name.")
    if file and not file.is_file():
        raise InputError(f"{setting} names the file {file}, which does not exist.")
    with _users_code(f"Importing {parts['home']}", reference):
        found: Any = _run_file(file) if file else importlib.import_module(parts["home"])
    for name in parts["name"].split("."):
        if not hasattr(found, name):
            own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"In {parts['home']}: {unknown('name', name, own)}")
        found = getattr(found, name)
    return found


def build_imported(reference: str, maker: Any, shape: Sequence[int], outputs: int) -> nn.Module:
    """`maker` is a module, or a class or function that makes one."""
    if not callable(maker):
        raise InputError(f"{reference} is a {type(maker).__name__}, not a module, a class or a function.")
    if isinstance(maker, nn.Module):
        return maker
    call = _with_arguments(reference, maker, tuple(shape), outputs)
    with _users_code(f"Calling {reference}", reference):
        model = call()
    if not isinstance(model, nn.Module):
        raise InputError(f"{reference} must return an nn.Module, and it returned a {type(model).__name__}.")
    return model


def build_imported_loss(reference: str, found: Any) -> Any:
    """A class is called without arguments."""
    with _users_code(f"Calling {reference}", reference):
        return found() if isinstance(found, type) else found


def _with_arguments(reference: str, maker: Any, shape: tuple[int, ...], outputs: int) -> Callable[[], Any]:
    facts = {"shape": shape, "outputs": outputs, "features": math.prod(shape), "channels": (*shape, 1)[0]}
    facts["step"] = shape[1] if len(shape) == 2 else facts["features"]  # As recurrent layers mean it.
    parameters = [
        each
        for each in inspect.signature(maker).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    meanings = {each.name: ASKS_FOR[each.name] for each in parameters if each.name in ASKS_FOR}
    required = [each.name for each in parameters if each.default is each.empty]
    if len(required) == 2 and list(map(meanings.get, required)) in (
        [None, None],
        [None, "outputs"],
        ["shape", None],
    ):
        meanings |= dict(zip(required, ("shape", "outputs"), strict=True))
    if unmet := [name for name in required if name not in meanings]:
        raise InputError(
            f"{reference} needs {', '.join(unmet)}, but it can be given only input_shape and outputs. "
            "Give that a default, or name a function that builds the model."
        )
    positional = [
        each.name for each in parameters if each.kind is each.POSITIONAL_ONLY and each.name in required
    ]
    keywords = {name: facts[meaning] for name, meaning in meanings.items() if name not in positional}
    return functools.partial(maker, *(facts[meanings[name]] for name in positional), **keywords)


def _run_file(file: Path) -> ModuleType:
    """From its source, since cached bytecode can miss an edit made within the same second."""
    module = ModuleType(IMPORTED + file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses look themselves up there.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _users_code(doing: str, reference: str) -> Iterator[None]:
    """The current folder is searched only for code that lies in it, so that it replaces no library."""
    file, package = file_of(reference), re.split("[.:]", reference)[0]
    here = str(Path.cwd())
    folders = [str(file.parent)] if file else [here] if PathFinder.find_spec(package, [here]) else []
    sys.path[:0] = folders
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        place = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{doing} failed{place} ({one_line(error)}).") from error
    finally:
        for folder in folders:
            sys.path.remove(folder)
