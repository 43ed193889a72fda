"""The functions that `import widefed` offers. The commands call the same ones."""

from widefed.api.opening import load, predict
from widefed.api.training import compare, resume, run, sweep
from widefed.runs.result import Result
from widefed.studies.compare.result import CompareResult
from widefed.studies.sweep_result import SweepResult

__all__ = ["CompareResult", "Result", "SweepResult", "compare", "load", "predict", "resume", "run", "sweep"]
