"""What turns a user's rows into a model's inputs, and its outputs back. It is saved beside the model."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from widefed.parts import Positive

# A standardised value is clipped to this, so that one outlier cannot make training diverge.
MAX_DEVIATIONS = 10.0


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NumberColumn(_Record):
    """(x − mean)/deviation, and 0 if missing. If any training cell was missing, [missing] − share follows."""

    kind: Literal["number", "boolean", "date", "duration"]
    name: str
    mean: FiniteFloat
    deviation: Positive
    missing_share: FiniteFloat
    convention: str | None = None  # The decimal mark, or the order of day and month, seen in training.

    @property
    def width(self) -> int:
        return 1 + bool(self.missing_share)


class CategoryColumn(_Record):
    """[x = c] − share_c for each category c. An unseen one is all 0, the average row. Missing is ""."""

    kind: Literal["category"] = "category"
    name: str
    categories: tuple[str, ...]
    shares: tuple[FiniteFloat, ...]

    @property
    def width(self) -> int:
        return len(self.categories)


class TableInputs(_Record):
    kind: Literal["table"] = "table"
    columns: tuple[NumberColumn | CategoryColumn, ...]
    standardised: bool
    identifiers: tuple[str, ...]  # Left out of the inputs, and copied to the predictions.
    group: str | None = None  # It is copied to the predictions too.
    missing: str | None
    letter_case: str | None

    @property
    def shape(self) -> tuple[int]:
        return (sum(column.width for column in self.columns),)


class ArrayInputs(_Record):
    """(x − mean)/deviation along the last axis, and 0 for NaN. Without those, the values are unchanged."""

    kind: Literal["array"] = "array"
    shape: tuple[int, ...]
    mean: tuple[FiniteFloat, ...] | None = None
    deviation: tuple[Positive, ...] | None = None
    pixels: bool = False  # Whether the values are 8-bit pixels.
    alphabet: str | None = None  # For text: a character is its position here plus 1, or 0 if unseen.


class Target(_Record):
    """With `labels`, output k stands for `classes[k]` or for k. Otherwise read output × deviation + mean."""

    name: str
    labels: bool
    classes: tuple[str, ...] | None = None
    multi_label: bool = False  # Whether each output is the logit of a label of its own.
    mean: tuple[FiniteFloat, ...] = (0.0,)  # Along the last axis.
    deviation: tuple[Positive, ...] = (1.0,)


class Preprocessing(_Record):
    inputs: Annotated[TableInputs | ArrayInputs, Field(discriminator="kind")]
    target: Target
