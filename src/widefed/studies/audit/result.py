"""What an audit found, in memory and in its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from widefed.io import folder as files
from widefed.report.display import Displayable
from widefed.studies.audit.inversion.result import Inversion
from widefed.studies.audit.membership.result import Membership
from widefed.studies.audit.record import AuditRecord, Findings, InversionScores

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True)
class AuditResult(Displayable):
    """What `audit` found that a run's updates and its model reveal.

    Attributes:
        summary: The content of audit.json.
        reconstructions: Real examples, each with what was rebuilt of it. A loaded result has none. Displaying
            the result never shows them, and `plot` draws them only if it is given their figure's name.
        folder: The audit's folder, or None.
    """

    summary: Mapping[str, Any]
    folder: Path | None
    reconstructions: Inversion | None = field(default=None, compare=False)

    @cached_property
    def record(self) -> AuditRecord:
        return AuditRecord.model_validate(self.summary)

    @property
    def inversion(self) -> InversionScores:
        """How well examples were rebuilt from updates. Its `psnr` is their mean PSNR, in dB."""
        return self.record.inversion

    @property
    def membership(self) -> Membership:
        """How well an attack tells the training rows from others. Its `auroc` is 0.5 by chance."""
        return self.record.membership

    @property
    def epsilon(self) -> float | None:
        """The ε that the run spent, or None without a guarantee."""
        return self.record.epsilon

    @property
    def without_privacy(self) -> Findings | None:
        """The same attacks on the same settings without `privacy`, if the run has it."""
        return self.record.without_privacy

    @property
    def verdict(self) -> str:
        """What the attacks found, in a few sentences."""
        return " ".join(self.record.verdict)

    def _report(self) -> "Report":
        from widefed.studies.audit.conclusions import NO_PROOF
        from widefed.studies.audit.report import audit_report

        report = audit_report(self.record, self.reconstructions)
        # A notebook folds the details away, but this one must be read with the finding.
        details = [each for each in report.subtitle if each != NO_PROOF]
        return replace(report, subtitle=details, cautions=[*report.cautions, NO_PROOF])

    def __repr__(self) -> str:
        return self._repr_with(self.record.verdict[0])


def read_audit(folder: Path) -> AuditResult:
    path = folder / files.AUDIT
    return AuditResult(files.as_model(AuditRecord, files.read_record(path), path).summary(), folder)
