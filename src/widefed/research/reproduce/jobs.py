"""An experiment is a list of jobs, and a job is one settings file for an ordinary command."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from widefed.config.choices import FlowExperiment
from widefed.config.toml import read_toml
from widefed.errors import InputError
from widefed.reporter import Reporter

SETTINGS_FOLDER = Path(__file__).with_name("settings")
# What a quick version trains on. It needs no download.
QUICK_DATA: dict[str, Any] = {"data": "digits", "clients": 20, "per_round": 5}
CLIENT_CURVES, KAPPA = "client_curves.csv", "kappa.csv"
CURVES, CURVES_SETTINGS = "curves.csv", "curves.toml"
# Millions of multiplications in a forward pass on one image of MNIST. They only put the jobs in order.
MULTIPLICATIONS = {
    "mlp1": 0.159,
    "mlp2": 0.199,
    "cnn1": 0.368,
    "resnet1": 1.36,
    "cnn2": 12.3,
    "resnet2": 52.8,
}
CLIENT_ROWS, TEST_ROWS = 600, 10_000


@dataclass(frozen=True)
class Job:
    name: str
    settings: dict[str, Any]
    flow: FlowExperiment | None = None  # The experiment of `widefed flow` that takes the settings.
    # A sweep stops once one of its runs, or every run, has reached the target accuracy.
    stop_when: Literal["one", "every"] | None = None
    expected_rounds: int | None = None  # When such a sweep is likely to stop, for the estimate of its time.
    depends_on: str | None = None  # Another job, without which this one's claims cannot be judged.
    judged_by: int | None = None  # The round after which no verdict on this run can change.
    scores_clients: bool = False
    measures_kappa: bool = False
    # For a sweep of many tiny runs, which get no folders. It trains them on a device, and returns a row for
    # each round of each.
    curves: Callable[[dict[str, Any], str | None, Reporter], pd.DataFrame] | None = None

    @property
    def command(self) -> str:
        if self.flow:
            return f"flow {self.flow}"
        return "sweep" if "vary" in self.settings else "run"

    @property
    def runs(self) -> int:
        return math.prod(map(len, self.settings.get("vary", {}).values()))

    @property
    def brief(self) -> "Job":
        """The job with only the rounds that its verdicts need."""
        rounds = self.judged_by and min(self.judged_by, self.settings["rounds"])
        return replace(self, settings=self.settings | {"rounds": rounds}) if rounds else self

    @property
    def cost(self) -> float:
        """Millions of multiplications, with a step as three forward passes. It is 0 where that is unknown."""
        settings = self.settings
        if settings.get("model") not in MULTIPLICATIONS or "per_round" not in settings:
            return 0
        steps = settings.get("local_steps")
        rows = steps * settings["batch_size"] if steps else settings.get("local_epochs", 1) * CLIENT_ROWS
        passes = (self.expected_rounds or settings["rounds"]) * (3 * settings["per_round"] * rows + TEST_ROWS)
        return float(self.runs * passes * MULTIPLICATIONS[settings["model"]])

    @property
    def restarts(self) -> bool:
        """Whether it starts again after an interruption, as no checkpoint holds all that it measures."""
        return bool(self.flow or self.curves) or self.scores_clients

    def has_enough(self, runs_at_target: int) -> bool:
        """Whether it stops once this many of its runs have reached the target accuracy."""
        return self.stop_when is not None and runs_at_target >= (1 if self.stop_when == "one" else self.runs)


def packaged_settings(name: str) -> dict[str, Any]:
    return read_toml(SETTINGS_FOLDER / f"{name}.toml")


def split_sweep(sweep: dict[str, Any], *keys: str) -> Iterator[dict[str, Any]]:
    """The settings at each combination of the varied `keys`. The other keys are still varied."""
    base = {key: value for key, value in sweep.items() if key != "vary"}
    rest = {key: values for key, values in sweep["vary"].items() if key not in keys}
    for point in itertools.product(*(sweep["vary"][key] for key in keys)):
        yield base | dict(zip(keys, point, strict=True)) | ({"vary": rest} if rest else {})


def select_jobs(jobs: Sequence[Job], only: Sequence[str]) -> list[Job]:
    """The jobs whose names have all the words of an entry, and their dependencies. The default is all."""

    def matches(entry: str, job: Job) -> bool:
        return set(entry.split("-")) <= set(job.name.split("-"))

    for entry in only:
        if not any(matches(entry, job) for job in jobs):
            words = dict.fromkeys(word for job in jobs for word in job.name.split("-"))
            raise InputError(
                f"only has {entry!r}, which matches no job. Their names, such as {jobs[0].name}, "
                f"are made of: {', '.join(words)}."
            )
    selected = [job for job in jobs if not only or any(matches(entry, job) for entry in only)]
    names = {name for job in selected for name in (job.name, job.depends_on)}
    return [job for job in jobs if job.name in names]
