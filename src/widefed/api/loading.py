"""Loading the results of any command, and predicting with a trained model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import pandas as pd
from torch import nn

from widefed.api.arguments import Progress, reporting
from widefed.api.keywords import FileSettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import run_keywords, showing_settings
from widefed.config.settings import FILE_SETTINGS, FROM_PYTHON, read_settings
from widefed.data.reading import ReadOptions
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.model_file import holds_only_a_model, needs_no_code, read_published, with_model
from widefed.io.paths import anchor, require_code_outside
from widefed.io.result import RunRecord, read_result
from widefed.report.result import Result
from widefed.reporter import Reporter
from widefed.research.flow.result import FlowResult, read_flow
from widefed.research.reproduce.folder import open_reproduction
from widefed.research.reproduce.judgement import judge_reproduction
from widefed.research.reproduce.result import Reproduction
from widefed.setup.factory import Factory
from widefed.studies.advise.result import AdviceResult, read_advice
from widefed.studies.audit.result import AuditResult, read_audit
from widefed.studies.compare.result import CompareResult, read_comparison
from widefed.studies.folder import run_folder
from widefed.studies.sweep.folder import read_sweep
from widefed.studies.sweep.result import SweepResult
from widefed.text import count

AnyResult = Result | SweepResult | CompareResult | AdviceResult | AuditResult | FlowResult | Reproduction
# A union would make every caller test the type. So a type checker takes the one that the caller names, or
# else a run's.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Loaded = TypeVar("Loaded", bound=AnyResult, default=Result)
else:
    Loaded = AnyResult


@borrowing_model
def load(folder: PathLike, *, model: nn.Module | PathLike | None = None) -> Loaded:  # type: ignore[type-var]
    """Read the folder that any command wrote. No code that it names is run.

    A built-in or pretrained model comes back trained, on the CPU. `result.model` is None for an unfinished
    run, and for a model of your own unless you pass it.

    Args:
        folder: The folder of a run, a study, an experiment of `flow` or a reproduction.
        model: Your own model, or its `file.py:name`, of which you get a trained copy. If a pretrained model's
            folder has moved, its new name.

    Returns:
        What the command's function returns, such as a `Result` for a run or a `SweepResult` for a sweep.

    Raises:
        InputError: The folder holds no results, or they are damaged, or the weights do not fit `model`.

    Example:
        >>> import widefed
        >>> _ = widefed.run(rounds=2, out="runs/saved", progress=False)
        >>> widefed.load("runs/saved").summary["rounds"]
        2
    """
    return cast(Loaded, _read_folder(Path(folder).expanduser(), anchor("model", model)))


def _read_folder(folder: Path, own: nn.Module | str | None) -> AnyResult:
    factory = Factory({"model": own})
    if files.holds_a_reproduction(folder):
        return Reproduction.of(judge_reproduction(open_reproduction(folder))[0])
    if files.holds_a_flow(folder):
        return read_flow(folder)
    if files.holds_advice(folder):
        return read_advice(folder)
    if files.holds_an_audit(folder):
        return read_audit(folder)
    if files.holds_a_comparison(folder):
        comparison = read_comparison(folder)
        return replace(
            comparison,
            results=[with_model(result, own, factory) for result in comparison.results],
            own_results=[result and with_model(result, own, factory) for result in comparison.own_results],
        )
    if files.holds_a_sweep(folder):
        sweep = SweepResult.of(read_sweep(folder))
        return replace(
            sweep, results=[result and with_model(result, own, factory) for result in sweep.results]
        )
    return with_model(Result.of(read_result(folder)), own)


@showing_settings(run_keywords())
@borrowing_model
def predict(
    trained: PathLike | Result | CompareResult,
    data: Any,
    *,
    out: PathLike | None = None,
    model: nn.Module | PathLike | None = None,
    client: str | int | None = None,
    progress: Progress = True,
    **settings: Unpack[FileSettings],
) -> pd.DataFrame:
    """Apply a run's preprocessing and model to new examples.

    The settings say how to read the new file, which may differ from the training file.

    Args:
        trained: A run's result or folder, which needs only model.safetensors and preprocessing.json. Of a
            comparison, the first seed's federated model is used, or with `client` the one for its own rows.
        data: A file or folder in the format of the training data, a DataFrame, or an array.
        out: A CSV file to write the predictions to.
        model: As for `load`. A run that named its model as `file.py:name` imports that by default.
        client: Whose personal model to use, in place of the global one.
        progress: As for `run`. A function is called once, at the end.
        **settings: `encoding`, `sheet`, `decimal`, `dates` and `missing`.

    Returns:
        A row for each example, with its identifiers, `prediction` and `probability_<class>`.

    Raises:
        InputError: The run has no finished model, or the examples are unlike its training data.

    Example:
        >>> import widefed
        >>> result = widefed.run(data="examples/clinics.csv", target="readmitted", rounds=2, progress=False)
        >>> "prediction" in widefed.predict(result, "examples/clinics.csv", progress=False)
        True
    """
    from widefed.io import prediction  # Its readers are slow to import.

    if extra := settings.keys() - set(FILE_SETTINGS):
        raise InputError(f"predict takes the settings {', '.join(FILE_SETTINGS)}, not {min(extra)}.")
    parsed = read_settings(settings)
    reading = ReadOptions(**{name: getattr(parsed, name) for name in FILE_SETTINGS})
    source = Path(data).expanduser() if isinstance(data, str | os.PathLike) else data
    path = None if out is None else Path(out).expanduser()
    if path:
        prediction.require_replaceable(path)
        if isinstance(source, Path) and path.resolve() == source.resolve():
            raise InputError(f"out is the file to predict from, {path}. Choose another name.")
    with reporting(progress) as reporter:
        trained, client = _first_run_of_comparison(trained, client, reporter)
        result = _result_with_model(trained, model, reporter)
        if client is not None:
            result = replace(result, model=result.personal_model(client))
        elif result.clients is not None and "personal_model" in result.clients:
            untrained = ", whose local layers are untrained" if result.summary["kept_local"] else ""
            reporter.info(f"Using the global model{untrained}. To use a personal one, name its client.")
        table = prediction.predictions(result, source, reading, reporter)
    if path:
        prediction.write_predictions(table, path)
    return table


def _first_run_of_comparison(
    trained: Any, client: str | int | None, reporter: Reporter
) -> tuple[Any, str | int | None]:
    """Anything else is left as it is. Tuning may have found the global model best for a client's rows."""
    if isinstance(trained, str | os.PathLike) and files.holds_a_comparison(
        folder := Path(trained).expanduser()
    ):
        trained = read_comparison(folder)
    if not isinstance(trained, CompareResult):
        return trained, client
    if client is None and trained.own_results[0]:
        reporter.info("Using the model for everyone's rows. For a client's own rows, name that client.")
    run = trained.results[0] if client is None else trained.own_results[0] or trained.results[0]
    is_known = run.clients is not None and str(client) in run.clients["client"].tolist()
    return (
        run,
        None if run.clients is not None and is_known and "personal_model" not in run.clients else client,
    )


def _result_with_model(trained: object, model: nn.Module | PathLike | None, reporter: Reporter) -> RunRecord:
    if isinstance(trained, str | os.PathLike):
        folder = Path(trained).expanduser()
        folder = folder.parent if folder.name == files.MODEL else folder
        if files.holds_a_sweep(folder):
            raise InputError(
                f"{folder} holds a sweep. Name one of its runs, such as {run_folder(folder, 0)}."
            )
        trained = read_published(folder) if holds_only_a_model(folder) else read_result(folder)
    if not isinstance(trained, RunRecord):
        raise InputError(f"predict needs a run's result or folder, not a {type(trained).__name__}.")
    if trained.summary["status"] == "unfinished":
        if trained.model is None:
            raise InputError(f"The run in {trained.folder} is unfinished. Resume it first.")
        reporter.info(f"This run was interrupted after {count(len(trained.metrics), 'round')}.")
    if trained.summary["status"] == "diverged" or trained.summary.get("failure"):
        raise InputError(f"A run that diverged cannot be used to predict. {trained.summary['failure']}")
    if trained.model is not None:
        return trained
    name = trained.settings["model"]
    if model is None and name == FROM_PYTHON:
        if trained.folder and holds_only_a_model(trained.folder):
            raise InputError(
                f"{files.MODEL} does not name a built-in model. Give model, such as mlp1 or file.py:name."
            )
        raise InputError(
            "This run's model was a Python object. Give its code as model, such as file.py:name."
        )
    if model is None and not needs_no_code(name):
        assert trained.folder is not None
        require_code_outside(trained.folder, {"model": name})
        reporter.info(f"Importing the model from {name}.")
    return with_model(trained, name if model is None else anchor("model", model))
