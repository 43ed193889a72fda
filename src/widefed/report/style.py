"""The style that all figures share."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from widefed.palette import COLOURS as COLOURS
from widefed.report.fitting import FittingLayout
from widefed.report.fonts import DEFAULT_FAMILY, families_for

DASHES = ("-", "--", ":", "-.")
GREY = "#5b6572"
INK = "#1c232b"
DOTS_PER_INCH = 160
# With this metadata, the same figure always gives the same SVG file.
UNDATED = dict.fromkeys(("Date", "Creator", "Format", "Type"))

STYLE = {
    "font.family": DEFAULT_FAMILY,
    # On a phone, a figure of the usual width shows this size as 11 pixels.
    "font.size": 12,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "legend.borderaxespad": 0.2,
    "legend.columnspacing": 1.1,
    "legend.handlelength": 1.7,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.35,
    "lines.linewidth": 1.7,
    "text.parse_math": False,  # Names come from users, and may hold dollar signs.
    "svg.hashsalt": "widefed",
}


class ReportFigure(Figure):
    """A figure that pyplot does not manage, but that a notebook or a window can still show."""

    def draw(self, renderer: RendererBase) -> None:
        with _quiet_fonts():
            super().draw(renderer)

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot and call `pyplot.show`, which in a script waits for the window."""
        from matplotlib import pyplot

        manager = self.canvas.manager
        if manager is None or not pyplot.fignum_exists(manager.num):
            # Before matplotlib 3.11, pyplot takes only a figure that it has asked for.
            pyplot.figure(FigureClass=cast("type[Figure]", lambda **_: self))
        pyplot.show()

    def _repr_png_(self) -> bytes:
        """IPython prefers its own way of showing figures, but has that only once pyplot is in use."""
        file = io.BytesIO()
        self.savefig(file, format="png", dpi="figure")
        return file.getvalue()


@contextmanager
def _quiet_fonts() -> Iterator[None]:
    """matplotlib logs a warning for each fallback font that has no regular weight."""
    logger = logging.getLogger("matplotlib.font_manager")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def figure_style() -> Iterator[None]:
    with _quiet_fonts(), matplotlib.style.context(["default", STYLE]):
        yield


def new_figure(width: float, height: float) -> Figure:
    return ReportFigure(figsize=(width, height), layout=FittingLayout())


def new_axes(xlabel: str, ylabel: str, height: float = 3.3) -> tuple[Figure, Axes]:
    figure = new_figure(5.4, height)
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def log_axis(axes: Axes, name: Literal["x", "y"]) -> None:
    """Call this after plotting the data. The style has no mathematical text, so ticks are plain numbers."""
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    low, high = sorted(axis.get_view_interval())
    if high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    if sum(low <= tick <= high for tick in axis.get_majorticklocs()) < 2:  # One label gives no scale.
        axis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def line_style(position: int) -> dict[str, Any]:
    """A run keeps the same colour and dashes in all the figures of a page."""
    turn, colour = divmod(position, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[turn % len(DASHES)]}


def percent(share: float, _position: object = None) -> str:
    """A tick's label, without needless decimals."""
    return f"{100 * share:.4g}%"


def choose_fonts(figure: Figure) -> None:
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(families_for(text.get_text()) or DEFAULT_FAMILY)


def png(figure: Figure) -> bytes:
    """This settles the layout, because `savefig` makes a further pass over a figure with a layout engine."""
    choose_fonts(figure)
    figure.set_dpi(DOTS_PER_INCH)
    if layout := figure.get_layout_engine():
        layout.execute(figure)
        figure.set_layout_engine(None)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DOTS_PER_INCH)
    return file.getvalue()


def render(figure: Figure) -> dict[str, bytes]:
    """The figure's files, by extension."""
    raster, svg, pdf = png(figure), io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", dpi=DOTS_PER_INCH, metadata=UNDATED)
    # A path effect turns text into outlines. Publishers refuse matplotlib's Type 3 fonts, and embedding
    # TrueType ones takes as long as drawing the other two files.
    for text in figure.findobj(Text):
        text.set_path_effects([Normal()])
    figure.savefig(pdf, format="pdf", dpi=DOTS_PER_INCH, metadata={"CreationDate": None})
    return {"png": raster, "svg": svg.getvalue(), "pdf": pdf.getvalue()}
