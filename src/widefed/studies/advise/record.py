"""The content of advice.json."""

from typing import Any

from widefed.convergence.measurement import Measurement
from widefed.convergence.verdict import Constants, JsonModel, Verdict
from widefed.io import folder as files

RECOMMENDED = "recommended.toml"


class PilotRow(JsonModel):
    """A row of pilot.csv."""

    search: str
    algorithm: str
    local_steps: int
    lr: float
    rounds: int
    loss: float | None  # None if it diverged.
    accuracy: float | None


class Advice(JsonModel):
    """What readers rely on in advice.json."""

    recommended: dict[str, Any]
    safer_lr: float | None = None  # Set if the given learning rate is too high.
    reasons: list[str]
    cautions: list[str]
    round_cost: float
    theory: Verdict  # At the recommended settings.
    bounds: dict[str, Any]  # Empty if no theorem is about this algorithm.
    points: list[Measurement]
    sample: dict[str, int]
    pilot: list[PilotRow]
    scored_on: str
    gradients: dict[str, int]  # Counted in examples.
    settings: dict[str, Any]  # The content of recommended.toml.

    def summary(self) -> dict[str, Any]:
        """The content of advice.json. Its top-level constants are measured, even if exact ones are known."""
        constants = Constants.measured(self.points, self.theory.constants.beta, moved=0)
        measured = constants.model_dump(include={"L", "sigma", "zeta", "beta", "kappa"})
        return {"format": files.FORMAT, **measured, **self.as_json()}
