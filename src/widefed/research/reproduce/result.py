"""The result of a reproduction, as users get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from widefed.report.display import Displayable
from widefed.research.reproduce.judgement import Judgement, tally

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class Reproduction(Judgement, Displayable):
    """What `reproduce` found, beside what was published.

    Attributes:
        experiment: The experiment's name.
        verdicts: A DataFrame with a row for each claim or check, and the columns of verdicts.csv.
        quick: Whether this was the quick form of the experiment.
        cautions: What to bear in mind when reading the verdicts.
        folder: The reproduction's folder.
    """

    def _report(self) -> "Report":
        from widefed.research.reproduce.report import report_with_verdicts_first

        return report_with_verdicts_first(self.folder)

    def __repr__(self) -> str:
        return self._repr_with(f"{self.experiment}: {tally(self)}")
