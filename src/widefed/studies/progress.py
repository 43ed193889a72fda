"""Reporting the rounds of a study's many runs as one count."""

from collections.abc import Hashable, Mapping

from widefed.reporter import Reporter


class StudyProgress(Reporter):
    """Passes each warning on once. It drops those about single rounds, which the study's tables count."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._rounds_done = 0
        self._warned: set[str] = set()

    def download(self, name: str, received: int, total: int) -> None:
        self._reporter.download(name, received, total)

    def info(self, message: str) -> None:
        self._reporter.info(message)

    def start(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        self._rounds_done = rounds_done
        self._reporter.start(description, rounds_done, rounds, unit)

    def advance(self, rounds: int = 1) -> None:
        if rounds:
            self._rounds_done += rounds
            self._reporter.progress({"round": self._rounds_done})

    def progress(self, metrics: Mapping[str, float]) -> None:
        self.advance()

    def curve(self, run: Hashable, name: str, metrics: Mapping[str, float]) -> None:
        if name:  # Other studies' runs are steps of their method, whose curves would explain nothing.
            self._reporter.curve(run, name, metrics)

    def round_info(self, message: str) -> None:
        pass

    def round_warning(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._reporter.warning(message)
