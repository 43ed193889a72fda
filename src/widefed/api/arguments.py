"""The arguments that the public functions share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from rich.console import Console

from widefed.api.interrupted import forgetting_earlier_result
from widefed.api.setting_types import PathLike
from widefed.callbacks.progress_bar import ProgressBar
from widefed.callbacks.user import ProgressFunction, reporting_to
from widefed.config.settings import FROM_PYTHON, OBJECT_SETTINGS
from widefed.config.toml import overlay, read_toml
from widefed.errors import InputError
from widefed.interrupts import interruptible
from widefed.io import folder as files
from widefed.io.paths import anchor, anchored, require_code_outside
from widefed.parts import Part, invalid_value
from widefed.ranks import ALONE, Ranks
from widefed.reporter import Reporter, SilentReporter
from widefed.setup.user_algorithms import as_setting

Progress = bool | ProgressFunction | Reporter
M = TypeVar("M", bound=BaseModel)


def split_objects(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings as a file could hold them, and those of them that are Python objects."""
    if settings.keys() & {"callback", "callbacks"}:
        raise InputError("Callbacks are given as callbacks=[…], and only to run, sweep, compare and resume.")
    given = {key: settings.get(key) for key in OBJECT_SETTINGS}
    objects: dict[str, Any] = {key: value for key, value in given.items() if _is_object(key, value)}
    values = {**settings, **dict.fromkeys(objects, FROM_PYTHON)}
    if "algorithm" in values:
        values["algorithm"] = as_setting(values["algorithm"], objects.setdefault("algorithm", {}))
    if "metrics" in values:
        values["metrics"] = split_metrics(values["metrics"], objects)
    return anchored(values), objects


def split_metrics(metrics: Any, objects: dict[str, Any]) -> Any:
    """The setting as a file could hold it. Functions go into `objects`, by their names."""
    if metrics is None or isinstance(metrics, str):
        return metrics
    entries = []
    for each in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if isinstance(each, str):
            entries.append(each)
            continue
        if not isinstance(each, Mapping):
            raise InputError(
                "metrics should hold names such as 'f1', or functions with their names, as in "
                f"{{'name': function}}, not a value of type {type(each).__name__}."
            )
        for name, function in each.items():
            if not isinstance(name, str) or "," in name or not callable(function):
                raise InputError(
                    f"In metrics, {name!r} should be a plain name, and its value a function of outputs and "
                    "targets. Built-in metrics go beside the dict, as in ['f1', {'name': function}]."
                )
            objects.setdefault("metrics", {})[name.strip()] = function
            entries.append(FROM_PYTHON + name.strip())
    return ",".join(entries) or None


def _is_object(key: str, value: object) -> bool:
    is_part = key in ("augment", "optimizer") and isinstance(value, Mapping | Part)
    return not (is_part or isinstance(value, str | os.PathLike | None))


def split_algorithms(vary: Mapping[str, Any], objects: dict[str, Any]) -> Mapping[str, Any]:
    """The grid as a file could hold it. Algorithms of the user's own go into `objects`."""
    if not isinstance(vary.get("algorithm"), list | tuple):
        return vary
    own = objects.setdefault("algorithm", {})
    return {**vary, "algorithm": [as_setting(each, own) for each in vary["algorithm"]]}


def settings_file(config: object, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A TOML file's keys, if there is one, with its paths made absolute. A run's folder has one.

    Code that lies in a run's folder is refused, unless `overrides` name the code to use.
    """
    if config is None:
        return {}
    if not isinstance(config, str | os.PathLike):
        raise InputError("Settings are given as keywords, as in widefed.run(model=net, data=clients).")
    path = Path(config).expanduser()
    if files.holds_advice(path):
        raise InputError(f"{path} holds advice. To follow it, give {path / 'recommended.toml'}.")
    if files.holds_a_run(path):
        files.require_training(path)
        path /= files.CONFIG
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".npz") or path.is_dir():
        raise InputError(
            f"The first argument is a TOML file of settings. To train on {path}, give it as data."
        )
    values = anchored(read_toml(path), path.parent)
    if "vary" in values:
        values["vary"] = anchored_grid(values["vary"], path.parent)
    records = files.CHECKPOINT, files.SWEEP, files.COMPARISON, files.ADVICE, files.AUDIT
    if path.name in (files.CONFIG, "recommended.toml") and any(
        path.with_name(each).is_file() for each in records
    ):
        varied = values["vary"] if isinstance(values.get("vary"), Mapping) else {}
        for key, value in (*values.items(), *varied.items()):
            for choice in value if isinstance(value, list) else [value]:
                if overrides.get(key) is None:
                    require_code_outside(path.parent, {key: choice})
    return values


def study_options(kind: type[M], in_file: dict[str, Any], keywords: Mapping[str, Any]) -> M:
    """A study's own options, which are taken out of `in_file`. The keywords override them."""
    from_file = {key: in_file.pop(key) for key in keywords if key in in_file}
    try:
        return kind.model_validate(overlay(from_file, keywords))
    except ValidationError as error:
        raise invalid_value(error) from None


def anchored_grid(vary: Any, home: Path | None = None) -> Any:
    if not isinstance(vary, Mapping):
        return vary
    return {
        key: [anchor(key, value, home) for value in values] if isinstance(values, list | tuple) else values
        for key, values in vary.items()
    }


def unused_folder(out: PathLike | None, ranks: Ranks = ALONE) -> Path | None:
    """With several ranks, rank 0's `out` is used."""
    folder = None if out is None else Path(out).expanduser()
    if folder and ranks.is_main:
        files.require_unused(folder)
    return ranks.gather(folder)[0]


@contextmanager
def claiming(folder: Path | None, ranks: Ranks = ALONE) -> Iterator[None]:
    """Hold a new folder's lock. Another process may have taken the folder since it was first checked."""
    if folder is None or not ranks.is_main:
        yield
        return
    with files.sole_writer(folder):
        files.require_unused(folder)
        yield


@contextmanager
def reporting(progress: Progress, ranks: Ranks = ALONE) -> Iterator[Reporter]:
    """What every public function does around its work: it reports progress, and can be interrupted."""
    with forgetting_earlier_result(), interruptible(), _reporter(progress, ranks) as reporter:
        yield reporter


def _reporter(progress: Progress, ranks: Ranks) -> AbstractContextManager[Reporter]:
    if not ranks.is_main:
        return nullcontext(SilentReporter())
    if isinstance(progress, Reporter):
        return nullcontext(progress)
    if not isinstance(progress, bool | np.bool_ | None):
        return reporting_to(progress)
    if not progress:
        return nullcontext(Reporter())
    if Console().is_jupyter:
        from widefed.callbacks.notebook_display import NotebookDisplay  # It imports IPython.

        return NotebookDisplay()
    return ProgressBar(log=False)
