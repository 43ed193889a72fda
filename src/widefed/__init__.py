"""Fast federated learning experiments on your own PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from widefed.errors import Diverged, InputError, RunError, RunWarning
from widefed.version import __version__

if TYPE_CHECKING:
    from widefed import algorithms, theory, wide
    from widefed.api import (
        AdviceResult,
        Callback,
        CompareResult,
        FlowResult,
        Reproduction,
        Result,
        SweepResult,
        advise,
        compare,
        deploy,
        flow,
        load,
        predict,
        reproduce,
        resume,
        run,
        sweep,
    )

__all__ = [
    "AdviceResult",
    "Callback",
    "CompareResult",
    "Diverged",
    "FlowResult",
    "InputError",
    "Reproduction",
    "Result",
    "RunError",
    "RunWarning",
    "SweepResult",
    "__version__",
    "advise",
    "algorithms",
    "compare",
    "deploy",
    "flow",
    "load",
    "predict",
    "reproduce",
    "resume",
    "run",
    "sweep",
    "theory",
    "wide",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes a second to import, which `widefed --help` should not wait for.
    if name in ("algorithms", "theory", "wide"):
        return importlib.import_module(f"widefed.{name}")
    if name in __all__:
        from widefed import api

        return getattr(api, name)
    raise AttributeError(f"module 'widefed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
