"""Theorems and formulas on a page. matplotlib typesets them, so they need no script, font or network."""

import io
import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from widefed.report.style import INK, UNDATED

POINTS = 13.5  # Computer Modern at this size matches the page's text.
PADDING = 1.5  # In points, for the strokes that overhang a formula's box.
MAX_LINE = 220  # In points. A displayed formula is cut into parts of this width, which fit on a phone.
BRACKETS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


@dataclass(frozen=True)
class Statement:
    """In `text`, $…$ is a formula in the line, and $$…$$ is one on a line of its own.

    Formulas are in matplotlib's mathtext, which is a subset of TeX without environments.
    """

    title: str
    text: str


class Formula(NamedTuple):
    tex: str
    svg: bytes
    depth: float  # How far it reaches below the baseline, in points.


def typeset(statement: Statement) -> list[str | Formula | list[Formula]]:
    """The statement's prose and formulas, in order. A displayed one is a list of parts, which may wrap."""
    pieces: list[str | Formula | list[Formula]] = []
    for piece in filter(None, re.split(r"(\$\$.+?\$\$|\$.+?\$)", " ".join(statement.text.split()))):
        if piece.startswith("$$"):
            pieces.append([_formula(part) for part in _parts(piece.strip("$").replace(r"\frac", r"\dfrac"))])
        else:
            pieces.append(_formula(piece.strip("$")) if piece.startswith("$") else piece)
    return pieces


def _parts(tex: str) -> list[str]:
    """Break a wide formula before an operator that is outside all brackets, or after a wide space."""
    cuts = [
        found.start()
        for found in re.finditer(r" (?=[+=<] |\\[lg]eq )|(?<=\\qquad) ", tex)
        if sum(BRACKETS.get(character, 0) for character in tex[: found.start()]) == 0
    ]
    parts: list[str] = []
    for start, end in pairwise([0, *cuts, len(tex)]):
        term = tex[start:end]
        if parts and _size(parts[-1] + term)[0] <= MAX_LINE:
            parts[-1] += term
        else:  # An operator gets its usual spacing only if something precedes it.
            parts.append(rf"\/{term}" if parts else term)
    return parts


@cache
def _size(tex: str) -> tuple[float, float, float]:
    """The width, the height and the depth below the baseline, in points."""
    return text_to_path.get_text_width_height_descent(f"${tex}$", _font(), ismath=True)


def _font() -> FontProperties:
    return FontProperties(size=POINTS, math_fontfamily="cm")


@cache
def _formula(tex: str) -> Formula:
    width, height, depth = _size(tex)
    figure = Figure(figsize=((width + 2 * PADDING) / 72, (height + 2 * PADDING) / 72))
    origin = PADDING / 72, (depth + PADDING) / 72
    figure.text(
        *origin, f"${tex}$", font=_font(), color=INK, parse_math=True, transform=figure.dpi_scale_trans
    )
    file = io.BytesIO()
    figure.savefig(file, format="svg", transparent=True, metadata=UNDATED)
    return Formula(tex.removeprefix(r"\/ ").replace(r"\dfrac", r"\frac"), file.getvalue(), depth + PADDING)
