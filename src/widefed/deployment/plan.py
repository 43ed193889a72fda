"""What a Flower app holds of an experiment: its settings and the form of its data, but no rows."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from widefed.algorithms.dp_sgd import DPSGD
from widefed.config.settings import CODE_KEYS, Settings, read_settings, short_name
from widefed.data.preprocessing import ArrayInputs, Preprocessing, TableInputs, Target
from widefed.deployment import PLAN_FILE
from widefed.deployment.array_form import ArrayForm
from widefed.errors import InputError, one_line
from widefed.io.paths import anchored
from widefed.parts import Positive, by_name, parse_part
from widefed.setup.file_data import scalings
from widefed.version import __version__


class Plan(BaseModel):
    """The content of plan.json. The fields and their order are a format, which `identity` hashes."""

    version: str
    key: str  # Random, so that a site keeps the state of different apps apart.
    settings: dict[str, Any]
    sites: list[str]
    wait: Positive
    form: Preprocessing
    is_fitted: bool  # Whether `form` is complete. Otherwise the sites' sums give its scaling.
    categories: dict[str, tuple[str, ...]]  # By column, the only values that a site may count.
    secure_aggregation: bool = False
    arrays: ArrayForm | None = None  # None for a table.

    @classmethod
    def read(cls, app: Path) -> Self:
        try:
            plan = cls.model_validate_json((app / PLAN_FILE).read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{app / PLAN_FILE} is damaged, unreadable or from another widefed ({one_line(error)}). "
                "Write the app again with widefed deploy."
            ) from None
        if plan.version != __version__:
            raise InputError(
                f"The app was made by widefed {plan.version}, and this is {__version__}. Install the same "
                "version on every machine."
            )
        return plan.model_copy(update={"settings": plan.settings | anchored(plan.code, app)})

    @property
    def code(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key in CODE_KEYS}

    @property
    def identity(self) -> str:
        """A hash that changes with any edit of the plan, but not with where Flower unpacks it."""
        settings = self.settings | {key: short_name(value) for key, value in self.code.items()}
        portable = self.model_copy(update={"settings": settings})
        # Older apps lack the fields that have defaults, and must keep their identity.
        unused = {name for name, field in Plan.model_fields.items() if getattr(self, name) == field.default}
        return hashlib.sha256(portable.model_dump_json(exclude=unused).encode()).hexdigest()

    @property
    def table(self) -> TableInputs:
        assert isinstance(self.form.inputs, TableInputs)
        return self.form.inputs

    @property
    def class_names(self) -> Sequence[str] | None:
        """They fix the number of the model's outputs, whichever labels a site has."""
        count = self.arrays and self.arrays.label_count
        return [str(label) for label in range(count)] if count else self.form.target.classes

    @property
    def dp_sgd(self) -> DPSGD | None:
        """As it was written, so perhaps without its noise."""
        settings = self.settings_with()
        return parse_part("privacy", settings.privacy, by_name(DPSGD)) if settings.protects_examples else None

    def settings_with(self, /, **changes: Any) -> Settings:
        return read_settings({**self.settings, **changes})


def require_wait(seconds: float) -> None:
    if not 0 < seconds < np.inf:
        raise InputError(f"wait should be a number of seconds above 0 (got {seconds}).")


def scaled_by_rows(inputs: object) -> bool:
    """Whether these are arrays that are standardised on the training rows. Bytes have a fixed scaling."""
    return isinstance(inputs, ArrayInputs) and inputs.mean is not None and not inputs.pixels


def standardises_target(target: Target, settings: Settings) -> bool:
    return not target.labels and scalings(settings)[1]
