"""The content of audit.json."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from widefed.io import folder as files
from widefed.studies.audit.membership.result import Membership


class InversionScores(BaseModel):
    """Those of the run's own batch size and privacy. They are None if nothing could be inverted."""

    model_config = ConfigDict(extra="allow")

    psnr: float | None = None
    blind_psnr: float | None = None
    recovered: float | None = None  # The share of a table's cells.
    blind_recovered: float | None = None
    leaks: bool | None = None
    cases: list[dict[str, Any]] = Field(default=[], repr=False)


class Findings(BaseModel):
    inversion: InversionScores
    membership: Membership


class Guarantee(BaseModel):
    """The (ε, δ) that holds for one unit of the membership attack."""

    epsilon: float
    delta: float


class AuditRecord(Findings):
    """audit.json. It holds no example."""

    epsilon: float | None  # None without privacy, or without noise.
    delta: float | None
    bound: Guarantee | None
    without_privacy: Findings | None
    verdict: list[str]
    cautions: list[str]
    options: dict[str, int | None]
    settings: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        return {"format": files.FORMAT, **self.model_dump(mode="json")}
