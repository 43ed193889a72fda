"""A run's tables, in memory and as CSV."""

import io
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.errors import InputError, one_line
from widefed.federated.metrics import COUNTS, Row
from widefed.io.csv_text import csv_text

TEXT_COLUMNS = ("client", "label", "personal_model")
WHOLE_NUMBERS = (*COUNTS, "examples", "validation_examples", "test_examples")
REMEDY = "Resuming the run writes it again."
# A spreadsheet would run a cell that starts with one of these, unless it is a plain number.
_RUNS_AS_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z) *[=+\-@\t\r\n']")


def metrics_frame(rows: Sequence[Row], columns: Sequence[str]) -> pd.DataFrame:
    # Each column gets its type at once. `astype` on the frame takes milliseconds, several times in each run.
    return pd.DataFrame(
        {
            column: np.array([row.get(column, math.nan) for row in rows], "i8" if column in COUNTS else "f8")
            for column in columns
        }
    )


def metrics_line(row: Row, columns: Sequence[str]) -> str:
    """One line of metrics.csv, as `to_csv` would write it."""
    values = (row.get(column, math.nan) for column in columns)
    return ",".join("" if math.isnan(value) else str(value) for value in values) + "\n"


def to_csv(frame: pd.DataFrame) -> str:
    """An apostrophe in front keeps text from being run as a formula."""
    guarded = frame.rename(columns=_as_text)
    texts = guarded.select_dtypes(["object", "string"]).columns
    for column in texts:
        if any(_as_text(cell) is not cell for cell in guarded[column].unique().tolist()):
            guarded[column] = guarded[column].map(_as_text)
    # With CRLF as the terminator, the writer quotes a name that holds either character.
    return csv_text(guarded, "\r\n" if len(texts) else "\n")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _RUNS_AS_FORMULA.match(cell) else cell


def _without_prefix(column: str) -> str:
    return column.removeprefix("personal_").removeprefix("validation_").removeprefix("test_")


def parse_csv(text: str, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Without its empty rows. Python reads the numbers, because pandas before 3.1 loses their last digit."""
    cells = pd.read_csv(io.StringIO(text), dtype=object, keep_default_na=False, na_values=[""])
    rows = cells.to_numpy()
    columns = zip(cells.columns, rows[pd.notna(rows).any(axis=1)].T, strict=True)
    return pd.DataFrame({name: each if name in text_columns else _typed(each) for name, each in columns})


def _typed(cells: NDArray[np.object_]) -> NDArray[Any]:
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return cells.astype(kind)
    words, filled = np.char.lower(cells.astype(str)), pd.notna(cells)  # A spreadsheet saves TRUE and FALSE.
    if not set(words[filled]) <= {"true", "false"}:
        return cells
    return np.asarray(words == "true") if filled.all() else np.where(filled, words == "true", cells)


def read_csv(
    path: Path, required: Sequence[str], growing: bool = False, optional: Sequence[str] = ()
) -> pd.DataFrame:
    """Read back what `to_csv` wrote. A `growing` file's last line may still be half written.

    The `required` columns hold numbers, as do the `optional` ones and those of held-out rows with such names.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig")
        frame = parse_csv(text[: text.rfind("\n") + 1] if growing else text, TEXT_COLUMNS)
        for column, kind in zip(frame.columns, frame.dtypes, strict=True):  # Added columns stay as they are.
            # Converting a column takes longer than parsing it, and a sweep has thousands.
            if kind == (np.int64 if column in WHOLE_NUMBERS else np.float64):
                continue
            if column in TEXT_COLUMNS:
                frame[column] = frame[column].fillna("").str.removeprefix("'")
            elif column in required or _without_prefix(column) in (*required, *optional):
                frame[column] = frame[column].astype("float64")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}). {REMEDY}") from None
    for column in required:
        if column not in frame:
            raise InputError(f"{path} has no column {column!r}. {REMEDY}")
    for column in [name for name, kind in frame.dtypes.items() if name in WHOLE_NUMBERS and kind != np.int64]:
        if (frame[column] % 1 != 0).any():
            raise InputError(f"{path} is damaged: column {column!r} should hold whole numbers. {REMEDY}")
        frame[column] = frame[column].astype("int64")
    return frame
