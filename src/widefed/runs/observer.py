"""What a run tells whoever is watching."""

import warnings
from collections.abc import Mapping

from widefed.errors import RunWarning


class Observer:
    """Silent, except that notes become Python warnings."""

    def downloading(self, name: str, received: int, total: int) -> None:
        pass

    def inform(self, message: str) -> None:
        """What was inferred from the data, which the summary also holds."""

    def started(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        pass

    def round_done(self, metrics: Mapping[str, float]) -> None:
        pass

    def mishap(self, message: str) -> None:
        """Something went amiss in a round, which the metrics also count."""
        self.note(message)

    def note(self, message: str) -> None:
        warnings.warn(message, RunWarning, stacklevel=2)


class Mute(Observer):
    """For the ranks that leave the talking to the lead."""

    def note(self, message: str) -> None:
        pass
