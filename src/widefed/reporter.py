"""Where a job's messages and progress go. A job has one reporter, however many runs it trains."""

import warnings
from collections.abc import Hashable, Mapping

from widefed.errors import RunWarning


class Reporter:
    """It shows nothing, and raises warnings as Python warnings."""

    def download(self, name: str, received: int, total: int) -> None:
        pass

    def info(self, message: str) -> None:
        """Something that was inferred from the data, which the summary also holds."""

    def start(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        pass

    def progress(self, metrics: Mapping[str, float]) -> None:
        """`metrics` always has `round`, the count so far. A single run adds that round's row."""

    def curve(self, run: Hashable, name: str, metrics: Mapping[str, float]) -> None:
        """A row of one run's metrics, before `progress` counts it. Only a sweep's runs have a `name`."""

    def round_info(self, message: str) -> None:
        """Something expected happened in a round, which the summary also holds."""
        self.info(message)

    def round_warning(self, message: str) -> None:
        """Something went wrong in a round, which the metrics also count."""
        self.warning(message)

    def warning(self, message: str) -> None:
        warnings.warn(message, RunWarning, stacklevel=2)


class SilentReporter(Reporter):
    """For every rank but rank 0."""

    def warning(self, message: str) -> None:
        pass
