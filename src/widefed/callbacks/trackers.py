"""TensorBoard, MLflow and Weights & Biases. Each object is one logged run, and none is the active run."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import filelock
import tomli_w

from widefed.setup.trackers import import_tracker

PROJECT = "widefed"
MLFLOW_DATABASE = "mlflow.db"

Status = Literal["finished", "diverged", "interrupted", "failed"]
# A round, and its values by name.
Step = tuple[int, Mapping[str, float]]


@dataclass(frozen=True)
class LoggedRun:
    name: str
    settings: Mapping[str, Any]
    folder: Path | None
    study: Path | None  # The folder of its sweep or comparison.


class Tracker(ABC):
    id: str  # It differs from `previous` if that run could not be continued.

    @abstractmethod
    def __init__(self, run: LoggedRun, previous: str | None) -> None:
        """Continue the logged run with the id `previous`, or else start one."""

    @abstractmethod
    def write(self, steps: Sequence[Step]) -> None: ...

    @abstractmethod
    def close(self, status: Status) -> None: ...


class TensorBoard(Tracker):
    def __init__(self, run: LoggedRun, previous: str | None) -> None:
        import_tracker("tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        folder = run.folder / "tensorboard" if run.folder else Path("runs", run.name)
        self.id = previous if previous and folder.is_dir() else os.urandom(8).hex()
        self._writer = SummaryWriter(str(folder))
        if self.id != previous:
            # Indented, so that Markdown shows it as it is.
            lines = tomli_w.dumps(run.settings).splitlines()
            self._writer.add_text("settings", "\n".join(f"    {line}" for line in lines), 0)

    def write(self, steps: Sequence[Step]) -> None:
        for number, values in steps:
            for name, value in values.items():
                self._writer.add_scalar(name, value, number)
        self._writer.flush()

    def close(self, status: Status) -> None:
        self._writer.close()


class MLflow(Tracker):
    """Without a tracking URI, it uses a SQLite file, which the runs of a study share."""

    def __init__(self, run: LoggedRun, previous: str | None) -> None:
        self._mlflow = mlflow = import_tracker("mlflow")
        if mlflow.is_tracking_uri_set():
            self._client = mlflow.MlflowClient()
            experiment = self._experiment()
        else:
            home = (run.study or run.folder or Path()).resolve()
            # The ranks of a sweep would otherwise all create the tables.
            with filelock.FileLock(home / f".{MLFLOW_DATABASE}.lock"):
                self._client = mlflow.MlflowClient(
                    f"sqlite:///{quote((home / MLFLOW_DATABASE).as_posix(), '/:')}"
                )
                experiment = self._experiment((home / "mlartifacts").as_uri())
        if previous and self._has_run(previous):
            self.id = previous
            self._client.update_run(self.id, "RUNNING")
        else:
            self.id = self._client.create_run(experiment, run_name=run.name).info.run_id
            params = [mlflow.entities.Param(key, str(value)) for key, value in run.settings.items()]
            self._client.log_batch(self.id, params=params, synchronous=True)

    def _experiment(self, artifacts: str | None = None) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name, artifacts)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another rank may have been first.
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _has_run(self, run_id: str) -> bool:
        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def write(self, steps: Sequence[Step]) -> None:
        now = int(1000 * time.time())
        metrics = [
            self._mlflow.entities.Metric(name, value, now, number)
            for number, values in steps
            for name, value in values.items()
        ]
        self._client.log_batch(self.id, metrics, synchronous=True)

    def close(self, status: Status) -> None:
        self._client.set_tag(self.id, "status", status)
        self._client.set_terminated(
            self.id, {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
        )


class WeightsAndBiases(Tracker):
    """Offline, unless the user has logged in. It records no console output, code or system metrics."""

    def __init__(self, run: LoggedRun, previous: str | None) -> None:
        wandb = import_tracker("wandb")
        chosen = wandb.setup().settings
        mode = chosen.mode
        if mode == "online" and not (wandb.run or wandb.login(prompt=False, verify=False)):
            mode = "offline"
        self.id = previous or os.urandom(8).hex()
        self._run = wandb.init(
            project=chosen.project or PROJECT,
            id=self.id,
            name=run.name,
            group=run.study and run.study.resolve().name,
            dir=run.folder,
            mode=mode,
            reinit="create_new",
            resume="allow" if previous and mode == "online" else None,
            settings=wandb.Settings(
                console="off",
                quiet=True,
                silent=mode != "online",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)

    def write(self, steps: Sequence[Step]) -> None:
        for number, values in steps:
            self._run.log(dict(values), step=number)

    def close(self, status: Status) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status != "finished"))


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}
