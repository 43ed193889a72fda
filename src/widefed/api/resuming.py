"""Resuming whatever a folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from widefed.api.arguments import Progress, reporting, split_algorithms, split_metrics
from widefed.api.reproducing import run_reproduction
from widefed.api.setting_types import (
    Algorithm,
    Augment,
    Data,
    Examples,
    Loss,
    Metrics,
    Model,
    Optimizer,
    PathLike,
    Table,
)
from widefed.api.training import resume_training
from widefed.callbacks.user import Callbacks
from widefed.config.settings import Device
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.report.result import Result
from widefed.research.reproduce.folder import open_reproduction
from widefed.research.reproduce.result import Reproduction
from widefed.studies.sweep.result import SweepResult

Resumable = Result | SweepResult | Reproduction
if TYPE_CHECKING:  # As for `load`.
    from typing_extensions import TypeVar

    Resumed = TypeVar("Resumed", bound=Resumable, default=Result)
else:
    Resumed = Resumable


@borrowing_model
def resume(  # type: ignore[type-var]
    folder: PathLike,
    *,
    rounds: int | None = None,
    device: Device | None = None,
    model: Model | None = None,
    data: Data | None = None,
    test: Examples | None = None,
    public: Table | None = None,
    loss: Loss | None = None,
    algorithm: Algorithm | Sequence[Algorithm | str] | None = None,
    augment: Augment | None = None,
    optimizer: Optimizer | None = None,
    metrics: Metrics | None = None,
    progress: Progress = True,
    callbacks: Callbacks = (),
) -> Resumed:
    """Continue a run, a sweep or a reproduction, or extend a run or a sweep to a total of `rounds`.

    A folder cannot hold Python objects, so pass again those that the run was given. All else comes from the
    checkpoint.

    Args:
        folder: The folder of the run, sweep or reproduction.
        rounds: A new total number of rounds.
        device: The device to move to: auto, cpu or cuda.
        model: The run's module. It supplies its code and its frozen weights, which must be the run's.
        data: The run's data, if they were an object.
        test: The run's test set, if it was an object.
        public: The run's public rows, if they were an object.
        loss: The run's loss, if it was a function.
        algorithm: The run's algorithm, if it was your own class or object. For a sweep, it may be a list.
        augment: The run's augmentation, if it was a function.
        optimizer: The run's optimiser, if it was a class or a function.
        metrics: The run's metrics, if any of them were functions.
        progress: As for `run` or `sweep`.
        callbacks: As for `run`. A checkpoint does not hold them.

    Returns:
        A `Result`, a `SweepResult` or a `Reproduction`, according to what the folder holds.

    Raises:
        InputError: The folder cannot be resumed, or an object is missing or differs from the run's.
        Diverged: As for `run`.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> _ = widefed.run(rounds=2, out="runs/short", progress=False)
        >>> result = widefed.resume("runs/short", rounds=5, progress=False)
        >>> len(result.metrics)
        5
    """
    folder = Path(folder).expanduser()
    given: dict[str, Any] = {"model": model, "data": data, "test": test, "public": public, "loss": loss}
    given |= {"augment": augment, "optimizer": optimizer}
    objects = {key: value for key, value in given.items() if value is not None}
    algorithms = algorithm if isinstance(algorithm, list | tuple) else [algorithm]
    split_algorithms({"algorithm": algorithms}, objects)
    split_metrics(metrics, objects)
    if not files.holds_a_reproduction(folder):
        changes = {"rounds": rounds, "device": device}
        return cast(Resumed, resume_training(folder, changes, objects, progress, callbacks))
    if callbacks or any(value is not None for value in (rounds, algorithm, metrics, *given.values())):
        raise InputError(f"{folder} holds a reproduction, whose settings are fixed. Only device can be set.")
    with reporting(progress) as reporter:
        reproduction = open_reproduction(folder)
        return cast(Resumed, run_reproduction(reproduction, reproduction.record.only, device, reporter))
