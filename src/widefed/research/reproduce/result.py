"""The result of a reproduction, as users get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from widefed.report.display import Displayable
from widefed.research.reproduce.judgement import Judgement, tally

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class Reproduction(Judgement, Displayable):
    """What a reproduction found. `verdicts` has the columns of verdicts.csv."""

    def _report(self) -> "Report":
        from widefed.research.reproduce.report import report_with_verdicts_first

        return report_with_verdicts_first(self.folder)

    def __repr__(self) -> str:
        return self._repr_with(f"{self.experiment}: {tally(self)}")
