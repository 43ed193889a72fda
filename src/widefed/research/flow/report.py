"""An experiment's report."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from widefed.errors import unknown
from widefed.report.page import Report, Section
from widefed.report.run_report import settings_table
from widefed.research.flow.experiment import Outcome, experiment_module
from widefed.research.flow.settings import EXPERIMENTS


def flow_report(outcome: Outcome) -> Report:
    summary = outcome.summary
    name, used = summary["experiment"], summary["settings"]
    if name not in EXPERIMENTS:
        raise unknown("experiment", str(name), EXPERIMENTS)
    settings = EXPERIMENTS[name].model_construct(**used)

    def sections() -> Iterator[Section]:
        yield from experiment_module(name).sections(replace(outcome, summary=_with_nan(summary)), settings)
        shown = {key: ", ".join(map(str, each)) for key, each in used.items() if isinstance(each, list)}
        yield Section("Settings", "", table=settings_table(used | shown), is_result=False)

    finding, *details = summary["findings"]
    return Report(str(settings.__doc__).rstrip("."), finding, details, sections, summary["cautions"])


def _with_nan(value: Any) -> Any:
    """JSON has no NaN, so flow.json has null."""
    if isinstance(value, dict):
        return {key: _with_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_nan, value))
    return math.nan if value is None else value
