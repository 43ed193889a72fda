"""Fast federated learning experiments on your own PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from widefed.errors import Diverged, InputError, RunError, RunWarning
from widefed.imports import importing
from widefed.version import __version__

if TYPE_CHECKING:
    from widefed import algorithms, theory, wide
    from widefed.api.advising import advise
    from widefed.api.auditing import audit
    from widefed.api.comparing import compare
    from widefed.api.deploying import deploy
    from widefed.api.flow_keywords import flow
    from widefed.api.interrupted import interrupted_result
    from widefed.api.keywords import RunSettings
    from widefed.api.loading import load, predict
    from widefed.api.reproducing import reproduce
    from widefed.api.resuming import resume
    from widefed.api.training import run, sweep
    from widefed.federated.callback import Callback
    from widefed.report.result import Result
    from widefed.research.flow.result import FlowResult
    from widefed.research.reproduce.result import Reproduction
    from widefed.studies.advise.result import AdviceResult
    from widefed.studies.audit.result import AuditResult
    from widefed.studies.compare.result import CompareResult
    from widefed.studies.sweep.result import SweepResult

__all__ = [
    "AdviceResult",
    "AuditResult",
    "Callback",
    "CompareResult",
    "Diverged",
    "FlowResult",
    "InputError",
    "Reproduction",
    "Result",
    "RunError",
    "RunSettings",
    "RunWarning",
    "SweepResult",
    "__version__",
    "advise",
    "algorithms",
    "audit",
    "compare",
    "deploy",
    "flow",
    "interrupted_result",
    "load",
    "predict",
    "reproduce",
    "resume",
    "run",
    "sweep",
    "theory",
    "wide",
]

# Each name is imported on first use, so that `--help` does not wait for PyTorch, nor a run for the studies.
_SUBPACKAGES = ("algorithms", "theory", "wide")
_DEFINED_IN = {
    "AdviceResult": "studies.advise.result",
    "AuditResult": "studies.audit.result",
    "Callback": "federated.callback",
    "CompareResult": "studies.compare.result",
    "FlowResult": "research.flow.result",
    "Reproduction": "research.reproduce.result",
    "Result": "report.result",
    "RunSettings": "api.keywords",
    "SweepResult": "studies.sweep.result",
    "advise": "api.advising",
    "audit": "api.auditing",
    "compare": "api.comparing",
    "deploy": "api.deploying",
    "flow": "api.flow_experiments",
    "interrupted_result": "api.interrupted",
    "load": "api.loading",
    "predict": "api.loading",
    "reproduce": "api.reproducing",
    "resume": "api.resuming",
    "run": "api.training",
    "sweep": "api.training",
}


def __getattr__(name: str) -> Any:
    with importing():
        if name in _SUBPACKAGES:
            return importlib.import_module(f"widefed.{name}")
        if name in _DEFINED_IN:
            return getattr(importlib.import_module(f"widefed.{_DEFINED_IN[name]}"), name)
    raise AttributeError(f"module 'widefed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
