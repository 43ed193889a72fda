"""A layout in which a figure's labels neither overlap nor leave it."""

import textwrap
from itertools import pairwise

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.transforms import BboxBase

# The least space between two labels of the x axis, in multiples of their height.
TICK_GAP = 0.4


class FittingLayout(ConstrainedLayoutEngine):
    def execute(self, fig: Figure) -> None:
        super().execute(fig)
        every_axis = [axis for axes in fig.axes if axes.axison for axis in (axes.xaxis, axes.yaxis)]
        if clipped := [axis.label for axis in every_axis if _is_clipped(axis, fig.bbox)]:
            for label in clipped:
                _break_in_two(label)
            super().execute(fig)
        for axis in every_axis:
            _thin_ticks(axis)


def _is_clipped(axis: Axis, figure: BboxBase) -> bool:
    """A constrained layout makes room across a label, but not along it."""
    if not axis.label.get_text():
        return False
    box = axis.label.get_window_extent()
    if axis is axis.axes.xaxis:
        return bool(box.x0 < figure.x0 or box.x1 > figure.x1)
    return bool(box.y0 < figure.y0 or box.y1 > figure.y1)


def _break_in_two(label: Text) -> None:
    text = label.get_text()
    splits = (textwrap.wrap(text, width, break_long_words=False) for width in range(1, len(text) + 1))
    label.set_text("\n".join(next(lines for lines in splits if len(lines) <= 2)))


def _thin_ticks(axis: Axis) -> None:
    """matplotlib chooses ticks without measuring their labels, so only every second or third may fit."""
    along = 0 if axis is axis.axes.xaxis else 1
    low, high = sorted(axis.get_view_interval())
    labels = [
        label
        for label in axis.get_majorticklabels()
        if label.get_text() and not label.get_rotation() and low <= label.get_position()[along] <= high
    ]
    places = [label.get_position()[along] for label in labels]
    boxes = [label.get_window_extent() for label in labels]
    if along == 0:
        boxes = [box.padded(TICK_GAP * box.height / 2, 0) for box in boxes]
    anchor = places.index(0) if 0 in places else 0
    for step in range(1, len(labels) + 1):
        kept = slice(anchor % step, None, step)
        if not any(first.overlaps(second) for first, second in pairwise(boxes[kept])):
            if step > 1:
                axis.set_ticks(places[kept], [label.get_text() for label in labels[kept]])
            return
