"""An experiment is a list of jobs, and a job is one settings file for an ordinary command."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from widefed.config.toml import read_toml
from widefed.errors import InputError

PACKAGED = Path(__file__).with_name("settings")
# What a quick version trains on. It needs no download.
SMALL_DATA: dict[str, Any] = {"data": "digits", "clients": 20, "per_round": 5}
CLIENT_CURVES, KAPPA = "client_curves.csv", "kappa.csv"


@dataclass(frozen=True)
class Job:
    name: str
    settings: dict[str, Any]
    flow: str | None = None  # The experiment of `widefed flow` that takes the settings.
    # `any` or `all`: a sweep stops once so many of its runs have reached the target accuracy.
    until: Callable[[Iterable[bool]], bool] | None = None
    expected_rounds: int | None = None  # Of a sweep that stops so. Only the estimate of its time uses it.
    needs: str | None = None  # A job without which this one settles no claim.
    follows_clients: bool = False
    measures_kappa: bool = False

    @property
    def command(self) -> str:
        return f"flow {self.flow}" if self.flow else "sweep" if "vary" in self.settings else "run"

    @property
    def runs(self) -> int:
        return math.prod(map(len, self.settings.get("vary", {}).values()))

    @property
    def restarts(self) -> bool:
        """Whether it keeps no checkpoint of all that it measures. Such jobs are short."""
        return bool(self.flow) or self.follows_clients


def packaged(name: str) -> dict[str, Any]:
    return read_toml(PACKAGED / f"{name}.toml")


def taken_apart(sweep: dict[str, Any], *keys: str) -> Iterator[dict[str, Any]]:
    """The settings at each combination of the varied `keys`. Whatever else varies still does."""
    base = {key: value for key, value in sweep.items() if key != "vary"}
    rest = {key: values for key, values in sweep["vary"].items() if key not in keys}
    for point in itertools.product(*(sweep["vary"][key] for key in keys)):
        yield base | dict(zip(keys, point, strict=True)) | ({"vary": rest} if rest else {})


def chosen(jobs: Sequence[Job], only: Sequence[str]) -> list[Job]:
    """Those whose names have all the words of some entry, and what they need. With no entries, all."""

    def matches(entry: str, job: Job) -> bool:
        return set(entry.split("-")) <= set(job.name.split("-"))

    for entry in only:
        if not any(matches(entry, job) for job in jobs):
            words = dict.fromkeys(word for job in jobs for word in job.name.split("-"))
            raise InputError(
                f"only has {entry!r}, which matches no job. Their names, such as {jobs[0].name}, "
                f"are made of: {', '.join(words)}."
            )
    picked = [job for job in jobs if not only or any(matches(entry, job) for entry in only)]
    names = {name for job in picked for name in (job.name, job.needs)}
    return [job for job in jobs if job.name in names]
