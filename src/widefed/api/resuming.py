"""Resuming whatever a folder holds."""

from pathlib import Path
from typing import Any

from torch import nn

from widefed.api.arguments import PathLike, Progress, reporting, split_algorithms, split_metrics
from widefed.api.reproducing import run_reproduction
from widefed.api.training import resume_training
from widefed.callbacks.user import Callbacks
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.report.result import Result
from widefed.research.reproduce.folder import open_reproduction
from widefed.research.reproduce.result import Reproduction
from widefed.studies.sweep.result import SweepResult


@borrowing_model
def resume(
    folder: PathLike,
    *,
    rounds: int | None = None,
    device: str | None = None,
    model: nn.Module | None = None,
    data: Any = None,
    test: Any = None,
    public: Any = None,
    loss: Any = None,
    algorithm: Any = None,
    augment: Any = None,
    optimizer: Any = None,
    metrics: Any = None,
    progress: Progress = True,
    callbacks: Callbacks = (),
) -> Result | SweepResult | Reproduction:
    """Continue a run, a sweep or a reproduction, or extend a run or a sweep to a total of `rounds`.

    Pass again whichever of `model`, `data`, `test`, `public`, `loss`, `algorithm`, `augment`, `optimizer` and
    `metrics` the run was given as objects; for a sweep, `algorithm` may be a list. The model supplies its
    code and its frozen weights, which must be the run's. All else comes from the checkpoint. Raises as `run`
    does.
    """
    folder = Path(folder).expanduser()
    given = {"model": model, "data": data, "test": test, "public": public, "loss": loss}
    given |= {"augment": augment, "optimizer": optimizer}
    objects = {key: value for key, value in given.items() if value is not None}
    algorithms = algorithm if isinstance(algorithm, list | tuple) else [algorithm]
    split_algorithms({"algorithm": algorithms}, objects)
    split_metrics(metrics, objects)
    if not files.holds_a_reproduction(folder):
        return resume_training(folder, {"rounds": rounds, "device": device}, objects, progress, callbacks)
    if callbacks or any(value is not None for value in (rounds, algorithm, metrics, *given.values())):
        raise InputError(f"{folder} holds a reproduction, whose settings are fixed. Only device can be set.")
    with reporting(progress) as reporter:
        reproduction = open_reproduction(folder)
        return run_reproduction(reproduction, reproduction.record.only, device, reporter)
