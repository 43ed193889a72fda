"""A reproduction's folder: its record, a settings file for each job, and each job's ordinary folder."""

import importlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

import pandas as pd
import tomli_w
from pydantic import BaseModel

from widefed.config.toml import read_toml
from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.research.reproduce.catalogue import require_experiment
from widefed.research.reproduce.inspection import is_whole
from widefed.research.reproduce.jobs import PACKAGED, Job, chosen


class Record(BaseModel):
    """reproduce.json."""

    format: int = files.FORMAT
    experiment: str
    quick: bool
    only: list[str] = []  # All that has been asked for. No entries mean every job.


@dataclass(frozen=True)
class ReproductionFolder:
    folder: Path
    record: Record

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"widefed.research.reproduce.{self.record.experiment}")

    @cached_property
    def jobs(self) -> Sequence[Job]:
        return list(self.module.jobs(self.record.quick))

    def folder_of(self, job: str) -> Path:
        return self.folder / "jobs" / job

    def has(self, job: str) -> bool:
        """Whether it was done and whole when this shelf first looked."""
        return job in self._whole

    @cached_property
    def _whole(self) -> set[str]:
        return {job.name for job in self.jobs if is_whole(job, self.folder_of(job.name))}

    def left(self, only: Sequence[str]) -> list[Job]:
        return [job for job in chosen(self.jobs, only) if not self.has(job.name)]

    def settings_file(self, job: Job) -> Path:
        return self.folder / "settings" / f"{job.name}.toml"

    def require_unedited(self) -> None:
        """A verdict is about the published settings, and another's settings could name code to run."""
        for job in self.jobs:
            if (path := self.settings_file(job)).exists() and read_toml(path) != job.settings:
                raise InputError(
                    f"{path} was edited. Move it elsewhere, and run it with widefed {job.command}."
                )

    def write_settings(self) -> None:
        files.make_folder(self.folder / "settings")
        for job in self.jobs:
            path = self.settings_file(job)
            files.write_whole(path, f"# widefed {job.command} {path.name}\n{tomli_w.dumps(job.settings)}")
            if (data := PACKAGED / job.settings.get("data", "")).is_file():
                shutil.copyfile(data, path.with_name(data.name))

    def save(self) -> None:
        files.write_json(self.folder / files.REPRODUCTION, self.record.model_dump())

    def table(self, job: str, name: str) -> pd.DataFrame:
        path = self.folder_of(job) / name
        try:
            return pd.read_csv(path)
        except (OSError, ValueError) as error:
            raise self.damaged(job, path, error) from None

    def picture(self, job: str, name: str) -> bytes:
        path = self.folder_of(job) / "figures" / name
        try:
            return path.read_bytes()
        except OSError as error:
            raise self.damaged(job, path, error) from None

    def damaged(self, job: str, path: Path, error: Exception) -> InputError:
        return InputError(
            f"{path} is damaged or unreadable ({one_line(error)}). Delete {self.folder_of(job)} and resume."
        )


def open_reproduction(folder: Path) -> ReproductionFolder:
    path = folder / files.REPRODUCTION
    record = files.as_model(Record, files.read_record(path), path)
    require_experiment(record.experiment)
    return ReproductionFolder(folder, record)
