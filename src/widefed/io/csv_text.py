"""A DataFrame as CSV. Arrow formats the usual columns into the same text as pandas, several times as fast."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from widefed.data.tables.table import matches
from widefed.data.threads import map_in_threads

BLOCK_ROWS = 1 << 16
# For fewer, pandas is the faster.
MIN_ROWS = 500


def csv_text(frame: pd.DataFrame, terminator: str) -> str:
    """As `frame.to_csv` without the index. If there are texts, `terminator` must be CRLF."""
    if len(frame) < MIN_ROWS or frame.empty or not all(_is_usual(series) for _, series in frame.items()):
        return frame.to_csv(index=False, lineterminator=terminator)
    columns = [pa.chunked_array(pa.array(series)) for _, series in frame.items()]

    def lines(first: int) -> str:
        cells = [_formatted(column[first : first + BLOCK_ROWS].combine_chunks()) for column in columns]
        if len(cells) == 1:  # Readers skip a blank line.
            cells = [pc.if_else(pc.equal(cells[0], ""), '""', cells[0])]
        rows = pc.binary_join_element_wise(*cells, pa.scalar(",", pa.large_string()))
        return terminator.join([*rows.to_pylist(), ""])

    blocks = map_in_threads(lines, range(0, len(frame), BLOCK_ROWS), len(frame))
    return "".join([frame[:0].to_csv(index=False, lineterminator=terminator), *blocks])


def _is_usual(series: "pd.Series[Any]") -> bool:
    return series.dtype.kind in "iu" or series.dtype == np.float64 or infer_dtype(series) == "string"


def _formatted(values: Any) -> Any:
    texts = values.cast(pa.large_string())
    if pa.types.is_floating(values.type):
        # Both give the fewest digits. They differ in when and how they write an exponent, and in 1.0 or 1.
        numbers = np.asarray(values)
        sizes = np.abs(numbers)
        differs = (sizes == np.floor(sizes)) | (sizes >= 1e9) | ((sizes >= 1e-9) & (sizes < 1e-4))
        by_python = pa.array(map(repr, numbers[differs].tolist()), pa.large_string())
        texts = pc.replace_with_mask(texts, differs, by_python)
    elif not pa.types.is_integer(values.type) and (special := matches(texts, r'[,"\r\n]')).any():
        quoted = pc.replace_substring_regex(pc.replace_substring(texts, '"', '""'), r"(?s)^(.+)$", r'"\1"')
        texts = pc.if_else(special, quoted, texts)
    return texts.fill_null("")
