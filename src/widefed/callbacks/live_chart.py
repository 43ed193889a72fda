"""The curves that a notebook shows during training.

They are written as SVG, because matplotlib takes longer to import and to draw one frame than many runs take.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from html import escape

from widefed.callbacks.progress_bar import SHOWN_SCORES, shown_score
from widefed.errors import printable
from widefed.palette import COLOURS

WIDTH, HEIGHT = 560, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 530, 26, 212
MAX_CURVES = 64
MAX_POINTS = 150
# Black would vanish in a dark theme. This grey can be read in both.
STYLES = [(colour, line) for line in ("solid", "dashed") for colour in COLOURS if colour != "#000000"]
GREY = "#7d8590"

Points = list[tuple[float, float]]


@dataclass
class _Curve:
    name: str
    points: defaultdict[str, Points] = field(default_factory=lambda: defaultdict(list))  # By score.


class LiveChart:
    """The latest runs' curves of the score that the progress bar shows. Runs of one name look the same."""

    def __init__(self) -> None:
        self._curves: dict[Hashable, _Curve] = {}

    def add(self, run: Hashable, name: str, metrics: Mapping[str, float]) -> None:
        if (score := shown_score(metrics)) and math.isfinite(value := metrics[score]):
            self._curves.setdefault(run, _Curve(name)).points[score].append((metrics["round"], value))

    def html(self, rounds: int | None = None) -> str:
        """The round axis reaches `rounds`, or else the longest curve's end."""
        curves = list(self._curves.values())[-MAX_CURVES:]
        score = next((name for name in SHOWN_SCORES if any(name in each.points for each in curves)), None)
        if score is None:
            return ""
        curves = [each for each in curves if score in each.points]
        names = list(dict.fromkeys(each.name for each in curves))
        has_legend = any(names) and len(names) <= len(STYLES)
        styles = dict(zip(names, STYLES, strict=False)) if has_legend else dict.fromkeys(names, STYLES[0])
        lines = [(_thinned(each.points[score]), styles[each.name]) for each in curves]
        title = score.replace("_", " ").capitalize()
        svg = "".join(_drawing(lines, title, score.endswith("accuracy"), rounds))
        # Jupyter removes an inline SVG from a notebook that it does not trust, but keeps an image.
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        image = f'<img src="{source}" alt="{title} by round" width="{WIDTH}" style="max-width:100%">'
        legend = " ".join(_legend_entry(name, *style) for name, style in styles.items()) if has_legend else ""
        if len(self._curves) > MAX_CURVES:
            legend += f" The last {MAX_CURVES} runs are shown."
        return f'<div>{image}</div><div style="font-size:90%;max-width:{WIDTH}px">{legend}</div>'


def _thinned(points: Points) -> Points:
    return [*points[: -1 : math.ceil(len(points) / MAX_POINTS)], points[-1]]


def _legend_entry(name: str, colour: str, line: str) -> str:
    sample = f"display:inline-block;width:22px;vertical-align:middle;border-top:2px {line} {colour}"
    text = escape(printable(name))
    return f'<span style="display:inline-block;margin-right:1em"><span style="{sample}"></span> {text}</span>'


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers, of which the first is at most `low` and the last at least `high`."""
    rough = max((high - low) / 5, abs(high) / 1000, least_step, 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _drawing(
    lines: list[tuple[Points, tuple[str, str]]], title: str, is_share: bool, rounds: int | None
) -> Iterator[str]:
    values = [value for points, _ in lines for _, value in points]
    low, high = min(values), max(values)
    is_log = not is_share and 0 < 30 * low < high
    if is_log:
        ticks = _ticks(math.log10(low), math.log10(high), least_step=1)
        labels = [f"1e{tick:.0f}" if abs(tick) > 3 else f"{10**tick:g}" for tick in ticks]
    elif is_share:
        ticks = _ticks(min(low, 0.99), max(high, 0.01), least_step=0.001)
        labels = [f"{100 * tick:.4g}%" for tick in ticks]
    else:
        ticks = _ticks(low, high if high or low else 1)
        labels = [f"{tick:.4g}" for tick in ticks]
    last_round = max(rounds or 1, *(points[-1][0] for points, _ in lines))

    def x(number: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * number / last_round:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]):.1f}"

    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
    yield f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{GREY}">'
    yield f'<text x="{LEFT}" y="14">{title}</text>'
    for tick, label in zip(ticks, labels, strict=True):
        yield f'<path d="M{LEFT} {y(tick)}H{RIGHT}" stroke="{GREY}" opacity="0.3"/>'
        yield f'<text x="{LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{label}</text>'
    for tick in _ticks(0, last_round, least_step=1):
        if tick <= last_round:
            yield f'<text x="{x(tick)}" y="{BOTTOM + 16}" text-anchor="middle">{tick:,.0f}</text>'
    yield f'<text x="{x(last_round / 2)}" y="{HEIGHT - 5}" text-anchor="middle">Round</text>'
    for points, (colour, line) in lines:
        places = [(x(number), y(math.log10(value) if is_log else value)) for number, value in points]
        dashes = "5 3" if line == "dashed" else "none"
        yield f'<polyline fill="none" stroke="{colour}" stroke-width="1.7" stroke-dasharray="{dashes}" '
        yield f'points="{" ".join(map(",".join, places))}"/>'
        yield f'<circle cx="{places[-1][0]}" cy="{places[-1][1]}" r="2.5" fill="{colour}"/>'
    yield "</svg>"
