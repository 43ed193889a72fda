"""The functions that `import widefed` offers. The commands call the same ones."""

from widefed.api.advising import advise
from widefed.api.deploying import deploy
from widefed.api.flow_experiments import flow
from widefed.api.loading import load, predict
from widefed.api.reproducing import reproduce
from widefed.api.resuming import resume
from widefed.api.training import compare, run, sweep
from widefed.federated.callback import Callback
from widefed.io.result import Result
from widefed.research.flow.result import FlowResult
from widefed.research.reproduce.result import Reproduction
from widefed.studies.advise.result import AdviceResult
from widefed.studies.compare.result import CompareResult
from widefed.studies.sweep.result import SweepResult

__all__ = [
    "AdviceResult",
    "Callback",
    "CompareResult",
    "FlowResult",
    "Reproduction",
    "Result",
    "SweepResult",
    "advise",
    "compare",
    "deploy",
    "flow",
    "load",
    "predict",
    "reproduce",
    "resume",
    "run",
    "sweep",
]
