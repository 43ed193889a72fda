"""What every experiment is given, and what it returns.

Each is a module with `run(settings, context)`, and with `sections(outcome, settings)` for its report.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
import torch

from widefed import memory
from widefed.errors import import_optional
from widefed.report.page import FIGURES, Drawing
from widefed.report.plotting import saved_figure
from widefed.reporter import Reporter
from widefed.research.flow.settings import FlowSettings

MAX_PROGRESS_UPDATES = 500
# The optional libraries that experiments need, so that a missing one is reported before any work.
LIBRARIES = {
    "jko": ["ot", "torchdiffeq"],
    "limit": ["ot", "torchdiffeq"],
    "neural-ode": ["torchdiffeq"],
    "polar": ["torchdiffeq"],
}


@dataclass
class FlowContext:
    """The device that an experiment computes on, and the reporter of its progress."""

    device: torch.device
    reporter: Reporter
    _done: int = 0
    _total: int = 1

    def start_progress(self, description: str, total: int, unit: str = "Step") -> None:
        self._done, self._total = 0, total
        self.reporter.start(description, 0, total, unit)

    def advance(self, amount: int = 1) -> None:
        stride = max(1, self._total // MAX_PROGRESS_UPDATES)
        self._done += amount
        if self._done // stride > (self._done - amount) // stride or self._done == self._total:
            self.reporter.progress({"round": self._done})

    def require_memory(self, floats: int) -> None:
        memory.require(8 * floats, self.device, "this experiment", "Use fewer repeats or neurons.")


@dataclass(frozen=True)
class Findings:
    results: pd.DataFrame
    sentences: list[str]  # The first is the main finding, with which the report opens.
    summary: dict[str, Any] = field(default_factory=dict)  # Further entries of flow.json.
    cautions: list[str] = field(default_factory=list)
    # By name, what draws each figure or animation that needs the networks, which no folder holds. They are
    # partial functions, so that a result can be pickled.
    drawings: Mapping[str, Callable[[], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """What a report is made from, whether the experiment has just run or was loaded."""

    results: pd.DataFrame
    summary: Mapping[str, Any]  # The content of flow.json.
    drawings: Mapping[str, Callable[[], Any]]
    folder: Path | None

    def drawing(self, name: str) -> Drawing:
        """One of `drawings`. A loaded result has none, and shows the picture that its report saved."""
        if self.drawings or not self.folder:
            return self.drawings[name]
        return partial(saved_figure, self.folder / FIGURES / f"{name}.png")

    def animation(self, name: str, caption: str) -> dict[str, tuple[str, Callable[[], bytes]]]:
        return {name: (caption, self.drawings[name])} if self.drawings else {}


def experiment_module(name: str) -> ModuleType:
    return importlib.import_module(f"widefed.research.flow.{name.replace('-', '_')}")


def require_libraries(name: str) -> None:
    for library in LIBRARIES.get(name, []):
        import_optional(library, f"The experiment {name}", "wide")


def run_experiment(name: str, settings: FlowSettings, context: FlowContext) -> Findings:
    findings: Findings = experiment_module(name).run(settings, context)
    return findings


def table_by_repeat(columns: Mapping[str, torch.Tensor], **labels: Any) -> pd.DataFrame:
    """A row for each repeat: the labels, the repeat's number, and its entry of each column."""
    arrays = {name: values.cpu().numpy() for name, values in columns.items()}
    return pd.DataFrame({**labels, "repeat": range(len(next(iter(arrays.values())))), **arrays})
