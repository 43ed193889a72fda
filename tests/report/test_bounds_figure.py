import math

import numpy as np

from widefed.report.bounds import terms_figure
from widefed.theory import Bound


def bound(start, noise):
    return Bound({"start": start, "noise": noise, "drift from noise": 0.0}, {})


def test_vacuous_bounds_and_zero_terms_are_not_drawn():
    figure = terms_figure("Round", "Gap", [1, 2, 3], [bound(8.0, 1.0), bound(4.0, 1.0), bound(2.0, 0.0)], 5)
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    expected = {"bound": [math.nan, 5, 2], "start": [math.nan, 4, 2], "noise": [math.nan, 1, math.nan]}
    np.testing.assert_equal(lines, expected)


def test_there_is_no_figure_if_every_bound_is_vacuous():
    assert terms_figure("Round", "Gap", [1], [bound(8.0, 1.0)], 5) is None
