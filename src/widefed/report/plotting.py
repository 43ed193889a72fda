"""One figure of a report, which stands alone and is drawn whenever its user chooses."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from widefed.errors import InputError, RunWarning
from widefed.report.fonts import families_for
from widefed.report.labels import name_label, numbering_names
from widefed.report.page import Drawing, Report, Section
from widefed.report.style import DOTS_PER_INCH, GREY, choose_fonts, figure_style, new_figure

TITLE_LETTERS_PER_INCH = 10
TITLE_LINE_INCHES = 0.21
FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


class Drawn(NamedTuple):
    section: Section
    caption: str
    figure: Figure


def plot(report: Report, name: str | None) -> Figure:
    with figure_style(), numbering_names() as names:
        drawn = main_figure(report) if name is None else _named_figure(report, name)
        figure = drawn.figure if drawn else _empty_figure()
        _add_title(figure, report.title, drawn.caption if drawn else report.finding)
        choose_fonts(figure)
        # The style turns mathematics off for users' names. A later label or log axis may need it.
        for text in _texts(figure):
            text.set_parse_math("$" not in text.get_text())
    if key := ", ".join(f"[{number}] is {each!r}" for number, each in names.take_used().items()):
        message = f"No installed font can draw some names, so the figure numbers them: {key}."
        warnings.warn(message, RunWarning, stacklevel=3)
    return figure


def main_figure(report: Report) -> Drawn | None:
    """The first that has something to show. No later one is drawn."""
    for section, _, caption, draw in _drawings(report):
        if figure := draw():
            return Drawn(section, caption, figure)
    return None


def _named_figure(report: Report, name: str) -> Drawn:
    wanted = {str(name).removesuffix(suffix) for suffix in FIGURE_SUFFIXES}
    for section, own_name, caption, draw in _drawings(report):
        if own_name in wanted and (figure := draw()):
            return Drawn(section, caption, figure)
    names = [own_name for _, own_name, _, draw in _drawings(report) if draw()]
    choices = f"Choose from: {', '.join(names)}." if names else "It has nothing to draw."
    raise InputError(f"This result has no figure {name!r}. {choices}")


def _drawings(report: Report) -> Iterator[tuple[Section, str, str, Drawing]]:
    for section in report.sections():
        for name, (caption, draw) in section.figures.items():
            yield section, name, caption, draw
        for name, (caption, read) in section.pictures.items():
            if name.endswith(".png"):
                yield section, name.removesuffix(".png"), caption, partial(_picture_figure, read)


def saved_figure(path: Path) -> Figure | None:
    """A figure that shows a report's PNG file, if that is still there."""
    return _picture_figure(path.read_bytes) if path.is_file() else None


def _picture_figure(read: Callable[[], bytes]) -> Figure:
    with Image.open(io.BytesIO(read())) as image:
        figure = new_figure(image.width / DOTS_PER_INCH, image.height / DOTS_PER_INCH)
        axes = figure.add_subplot()
        axes.imshow(np.asarray(image))
    axes.axis("off")
    return figure


def _texts(figure: Figure) -> list[Text]:
    """Listing them creates the first ticks, in the style that is in force. Later ticks copy those."""
    ticks = [tick for axis in figure.findobj(Axis) for tick in (*axis.majorTicks, *axis.minorTicks)]
    return [*figure.findobj(Text), *(tick.label1 for tick in ticks)]


def _empty_figure() -> Figure:
    figure = new_figure(5.4, 1)
    axes = figure.add_subplot()
    axes.axis("off")
    axes.text(0.5, 0.5, "There is nothing to draw.", color=GREY, ha="center", va="center")
    return figure


def _add_title(figure: Figure, *paragraphs: str) -> None:
    """The figure grows, so that its axes keep their size. A name that no font can draw is left out."""
    own = figure.get_suptitle().splitlines()
    letters = int(TITLE_LETTERS_PER_INCH * figure.get_figwidth())
    wrapped = (textwrap.wrap(each, letters, max_lines=3, placeholder=" …") for each in paragraphs)
    lines = [name_label(line, letters) for each in wrapped if families_for("".join(each)) for line in each]
    figure.set_figheight(figure.get_figheight() + TITLE_LINE_INCHES * len(lines))
    figure.suptitle("\n".join([*lines, *own]))
