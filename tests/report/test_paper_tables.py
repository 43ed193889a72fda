"""Intervals over seeds, and tables in Markdown and LaTeX."""

import math

import pandas as pd
import pytest

from widefed.report.intervals import mean_and_margin
from widefed.report.table import Table


def test_intervals_are_students_and_skip_no_value():
    means, margins = mean_and_margin(pd.DataFrame([[1, 2, 6], [1, math.nan, 6]]))
    assert (means[0], margins[0]) == pytest.approx((3, 4.302653 * math.sqrt(7 / 3)))
    assert math.isnan(means[1])
    assert math.isnan(mean_and_margin(pd.DataFrame([[1.0]]))[1][0])


def test_cells_stay_text_in_markdown_and_latex():
    table = Table("95% ±", ["a_b", "n"], [["x|y", r"\input{z} & #"]], bold_rows={0})
    assert r"| **x\|y** | **\\input{z} & #** |" in table.markdown()
    assert r"\textbf{\textbackslash{}input\{z\} \& \#} \\" in table.latex()
    assert r"\caption{95\% $\pm$}" in table.latex()
