"""A legend below a figure, in as many columns as fit."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from widefed.report.fonts import DEFAULT_FAMILY, families_for

MAX_COLUMNS = 4
LINE_HEIGHT = 1.45  # In multiples of the font's size, as are all widths here.


def add_legend(figure: Figure, handles: Sequence[Artist] = (), labels: Sequence[str] = ()) -> None:
    """By default it shows whatever has a label. The figure grows by its height, so the axes keep theirs."""
    if not handles:
        pairs = [pair for axes in figure.axes for pair in zip(*axes.get_legend_handles_labels(), strict=True)]
        handles, labels = [handle for handle, _ in pairs], [label for _, label in pairs]
    if not handles:
        return
    font_inches = rcParams["font.size"] / 72
    room = figure.get_figwidth() / font_inches - 2 * rcParams["legend.borderpad"]
    sample = rcParams["legend.handlelength"] + rcParams["legend.handletextpad"]
    labels = [_wrapped(label, room - sample) for label in labels]
    columns = _columns([sample + _width(label) for label in labels], room)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    lines = max(each.sum() for each in np.array_split([label.count("\n") + 1 for label in labels], columns))
    figure.set_figheight(figure.get_figheight() + lines * LINE_HEIGHT * font_inches)


def _columns(widths: Sequence[float], room: float) -> int:
    """The fewest columns that give the fewest rows."""
    for rows in range(math.ceil(len(widths) / MAX_COLUMNS), len(widths)):
        columns = math.ceil(len(widths) / rows)
        gaps = (columns - 1) * rcParams["legend.columnspacing"]
        if sum(each.max() for each in np.array_split(widths, columns)) + gaps <= room:
            return columns
    return 1


def _wrapped(label: str, room: float) -> str:
    wrapped, characters = label, len(label)
    while _width(wrapped) > room:
        characters = int(0.9 * characters)
        wrapped = textwrap.fill(label, characters)
    return wrapped


def _width(label: str) -> float:
    font = FontProperties(family=families_for(label) or [DEFAULT_FAMILY], size=100)
    sizes = (text_to_path.get_text_width_height_descent(line, font, False) for line in label.split("\n"))
    return max(width for width, _, _ in sizes) / 100
