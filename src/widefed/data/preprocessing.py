"""What turns a user's rows into a model's inputs, and its outputs back. It is saved beside the model."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from widefed.parts import Count, Positive, Whole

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
    """(x − mean)/deviation, and 0 for NaN. Without those, the values are unchanged.

    The mean and deviation run along the last axis, or for pixels along the channels.
    """

    kind: Literal["array"] = "array"
    shape: tuple[int, ...]
    mean: tuple[FiniteFloat, ...] | None = None
    deviation: tuple[Positive, ...] | None = None
    pixels: bool = False  # Whether the values are 8-bit pixels.
    white: Positive | None = None  # For a pretrained model: a white pixel's value, before standardising.
    alphabet: str | None = None  # For text: a character is its position here plus 1, or 0 if unseen.


class TextInputs(_Record):
    """The tokens of a text or of a pair of texts, cut to `max_length` and padded on the right to `length`."""

    kind: Literal["text"] = "text"
    columns: Annotated[tuple[str, ...], Field(min_length=1, max_length=2)]
    tokeniser: str  # bytes, or hf:NAME.
    vocabulary: str | None  # The SHA-256 of a pretrained tokeniser's vocabulary.
    padding_id: Whole
    max_length: Count
    length: Count
    identifiers: tuple[str, ...] = ()  # These and the group are copied to the predictions.
    group: str | None = None

    @property
    def shape(self) -> tuple[int]:
        return (self.length,)


class TensorInputs(_Record):
    """A dict or tuple of tensors, or padded sequences, given from Python. The values are unchanged."""

    kind: Literal["tensors"] = "tensors"
    shapes: Annotated[tuple[tuple[int, ...], ...], Field(min_length=1)]  # Of one example, in each tensor.
    names: tuple[str, ...] | None = None  # The keys of a dict.
    pad_id: int | None = None  # The token that sequences were padded with.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]


ColumnInputs = TableInputs | TextInputs  # What a table's columns become.
FittedInputs = ColumnInputs | ArrayInputs | TensorInputs


class Target(_Record):
    """With `labels`, output k stands for `classes[k]` or for k. Otherwise read output × deviation + mean."""

    name: str
    labels: bool
    classes: tuple[str, ...] | None = None
    multi_label: bool = False  # Whether each output is the logit of a label of its own.
    mean: tuple[FiniteFloat, ...] = (0.0,)  # Along the last axis.
    deviation: tuple[Positive, ...] = (1.0,)


class Preprocessing(_Record):
    inputs: Annotated[FittedInputs, Field(discriminator="kind")]
    target: Target
