"""Names, ticks and legends in the room that a figure has. test_in_a_browser.py measures whole pages."""

import pandas as pd
import pytest

from widefed.report import figures
from widefed.report.labels import name_labels, numbering_names
from widefed.report.legend import add_legend
from widefed.report.style import figure_style, log_axis, new_axes


@pytest.fixture(autouse=True)
def numbered():
    with figure_style(), numbering_names() as names:
        yield names


def test_a_long_name_keeps_both_ends_and_names_that_would_look_alike_are_numbered(numbered):
    alike = [f"Regional hospital {each} of the county" for each in "AB"]
    assert name_labels(["Harbour", "Regional hospital 00017", *alike]) == [
        "Harbour",
        "Regional h…00017",
        "[1]",
        "[2]",
    ]
    assert numbered.take_used() == {1: alike[0], 2: alike[1]}


def test_crowded_ticks_are_thinned_evenly_and_keep_zero_and_their_values():
    figure, axes = new_axes("", "")
    axes.set_xticks(range(-7000, 9000, 1000))
    figure.draw_without_rendering()
    ticks = axes.get_xticks().tolist()
    assert 0 in ticks
    assert set(pd.Series(ticks).diff().dropna()) in ({2000}, {3000})
    assert [float(each.get_text().replace("−", "-")) for each in axes.get_xticklabels()] == ticks


def test_an_axis_label_that_is_too_long_takes_two_lines():
    figure, axes = new_axes("Round", "Balanced accuracy on own validation rows", height=2.5)
    figure.draw_without_rendering()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Round", "Balanced accuracy on\nown validation rows")


@pytest.mark.parametrize("label", ["lr=1", "algorithm=fedprox:mu=0.01", "W" * 70])
def test_a_legend_stays_inside_its_figure_and_leaves_the_axes_their_height(label):
    heights = []
    for lines in (1, 14):
        figure, axes = new_axes("", "")
        for _ in range(lines):
            axes.plot([0, 1], label=label)
        add_legend(figure)
        figure.draw_without_rendering()
        assert figure.legends[0].get_window_extent().width <= figure.bbox.width
        heights.append(axes.bbox.height)
    assert heights[0] <= 1.05 * heights[1]


def test_the_spread_over_two_clients_shows_only_their_own_scores():
    figure = figures.client_spread({"run": pd.DataFrame({"accuracy": [0.9, 0.2]})}, "accuracy")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0.2], [50, 0.9], [100, 0.9]]


@pytest.mark.parametrize(("target", "names"), [(0.5, ["run", "target accuracy"]), (0.99, ["run"])])
def test_a_target_is_named_only_if_it_is_in_view(target, names):
    metrics = pd.DataFrame({"round": [1, 2], "test_accuracy": [0.4, 0.6]})
    figure = figures.seed_bands({"run": [metrics]}, "test_accuracy", "", target)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_two_seeds_are_drawn_in_view_and_only_more_get_a_band():
    runs = [pd.DataFrame({"round": [1, 2], "test_loss": [each, each - 0.1]}) for each in (1.0, 2.0, 1.2)]
    two = figures.seed_bands({"run": runs[:2]}, "test_loss", "", None).axes[0]
    assert [list(line.get_ydata()) for line in two.lines] == [[1.5, 1.4], [1.0, 0.9], [2.0, 1.9]]
    assert two.get_ylim()[0] < 0.9 < 2.0 < two.get_ylim()[1]
    three = figures.seed_bands({"run": runs}, "test_loss", "", None).axes[0]
    assert (len(two.collections), len(three.collections), len(three.lines)) == (0, 1, 1)


@pytest.mark.parametrize("ends", [(60, 156), (15, 34), (0.31, 0.33), (2.3, 9), (126, 831), (1e-6, 1)])
def test_a_logarithmic_axis_has_at_least_two_labels_however_short_it_is(ends):
    _, axes = new_axes("", "")
    axes.plot(ends, ends)
    log_axis(axes, "x")
    low, high = axes.get_xlim()
    assert 0.4 * ends[0] < low < ends[0]
    shown = {each.get_text() for each in axes.get_xticklabels() if low <= each.get_position()[0] <= high}
    assert len(shown - {""}) >= 2
