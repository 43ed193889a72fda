"""Arrow's formatting of a table is the same as pandas', byte for byte."""

import numpy as np
import pandas as pd
import pytest

from widefed.io import csv_text


def awkward_columns(rows=2000):
    rng = np.random.default_rng(0)
    powers = 10.0 ** np.arange(-20, 25)
    edges = [0.0, -0.0, np.nan, np.inf, -np.inf, 5e-324, *powers, *np.nextafter(powers, 0), *-powers]
    texts = ["a", "", None, "a,b", 'say "no"', "two\nlines", "back\r", " é ", '"', "end\n"]
    return pd.DataFrame(
        {
            "edges": np.resize(edges, rows),
            "any, size": rng.normal(size=rows) * 10.0 ** rng.integers(-14, 20, rows),
            "count": rng.integers(-(2**62), 2**62, rows),
            "label": pd.array(rng.choice([0, 1, None], rows), "Int64"),
            "text": pd.array([texts[each] for each in rng.integers(len(texts), size=rows)], "str"),
            "other": rng.random(rows) < 0.5,
        }
    )


@pytest.mark.parametrize("columns", [slice(5), slice(6), slice(1), slice(3, 4), slice(4, 5)])
def test_the_text_is_that_of_pandas(columns, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_ROWS", 300)
    frame = awkward_columns().iloc[:, columns]
    expected = frame.to_csv(index=False, lineterminator="\r\n")
    assert csv_text.csv_text(frame, "\r\n").split("\r\n") == expected.split("\r\n")
