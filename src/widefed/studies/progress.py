"""Reporting the rounds of a study's many runs as one count."""

from collections.abc import Mapping

from widefed.reporter import Reporter


class StudyProgress(Reporter):
    """A warning is passed on once. Those about rounds are dropped, because the study's tables count them."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.done = 0
        self._warned: set[str] = set()

    def download(self, name: str, received: int, total: int) -> None:
        self._reporter.download(name, received, total)

    def info(self, message: str) -> None:
        self._reporter.info(message)

    def begin(self, description: str, rounds: int, unit: str = "Round") -> None:
        self._reporter.start(description, self.done, rounds, unit)

    def advance(self, rounds: int) -> None:
        if rounds:
            self.done += rounds
            self._reporter.progress({"round": self.done})

    def progress(self, metrics: Mapping[str, float]) -> None:
        self.advance(1)

    def round_warning(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._reporter.warning(message)
