"""Reporting a comparison's stages, whose lengths depend on what tuning chooses, as one count."""

from collections.abc import Mapping

from widefed.studies.progress import StudyProgress


class StagedProgress(StudyProgress):
    """Each stage counts as `stage_rounds`, however many steps it takes."""

    stage_rounds = 0
    _rounds = _reported = _steps = _taken = 0

    def begin_stage(self, steps: int) -> None:
        self.end_stage()
        self._rounds, self._reported, self._steps, self._taken = self.stage_rounds, 0, steps, 0

    def progress(self, metrics: Mapping[str, float]) -> None:
        self._taken += 1
        self._report(min(self._rounds, self._rounds * self._taken // max(1, self._steps)))

    def end_stage(self) -> None:
        self._report(self._rounds)

    def _report(self, rounds: int) -> None:
        self.advance(rounds - self._reported)
        self._reported = rounds
