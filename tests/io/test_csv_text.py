"""Arrow's formatting of a table is the same as pandas', byte for byte, and it is read back exactly."""

import numpy as np
import pandas as pd
import pytest

from widefed.io import csv_text
from widefed.io.tables import read_csv, to_csv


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
            "text": [texts[each] for each in rng.integers(len(texts), size=rows)],
            "other": rng.random(rows) < 0.5,
        }
    )


@pytest.mark.parametrize("columns", [slice(5), slice(6), slice(1), slice(3, 4), slice(4, 5)])
def test_the_text_is_that_of_pandas(columns, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_ROWS", 300)
    frame = awkward_columns().iloc[:, columns]
    expected = frame.to_csv(index=False, lineterminator="\r\n")
    assert csv_text.csv_text(frame, "\r\n").split("\r\n") == expected.split("\r\n")


def test_numbers_are_read_back_to_their_last_digit(tmp_path):
    frame = awkward_columns()[["edges", "any, size", "count", "other"]]
    (tmp_path / "table.csv").write_text(to_csv(frame))
    pd.testing.assert_frame_equal(read_csv(tmp_path / "table.csv", []), frame, check_exact=True)


def test_booleans_beside_an_empty_cell_are_not_read_as_texts(tmp_path):
    (tmp_path / "table.csv").write_text("round,kept\n1,False\n2,\n3,TRUE\n")
    assert read_csv(tmp_path / "table.csv", [])["kept"].dropna().tolist() == [False, True]
