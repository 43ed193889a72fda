"""Drawing neurons in the plane: each at |a|·w, on a tanh radial scale, coloured by the sign of a."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from widefed.report import legend
from widefed.report.style import COLOURS, GREY
from widefed.wide import Network
from widefed.wide.arrays import unit

RADIAL_SCALE = 0.5
LAST_FRAME_MILLISECONDS = 1500


def positions(particles: Tensor) -> NDArray[Any]:
    """Where particles [..., 3] are drawn, as [..., 2]."""
    a, w = particles[..., :1], particles[..., 1:]
    return (unit(w) * torch.tanh(RADIAL_SCALE * a.abs() * w.norm(dim=-1, keepdim=True))).cpu().numpy()


def degrees(w: Tensor) -> NDArray[Any]:
    """The angles of vectors [..., 2], from 0 to 360."""
    return (torch.atan2(w[..., 1], w[..., 0]).rad2deg() % 360).cpu().numpy()


def colours(a: Tensor) -> list[str]:
    return [COLOURS[1] if positive else COLOURS[0] for positive in (a > 0).tolist()]


def draw_background(axes: Axes, teacher: Network | None, backwards: bool = False) -> None:
    """Draw the unit circle, where neurons start, and the teacher's directions, perhaps `backwards` too."""
    axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), aspect="equal")
    axes.axis("off")
    if teacher:
        ends = unit(teacher.w).cpu().numpy()
        opacity = min(0.9, (30 / teacher.width) ** 0.6)
        rays = list(np.stack([0 * ends, ends], 1))
        axes.add_collection(LineCollection(rays, colors=colours(teacher.a), ls="--", lw=0.8, alpha=opacity))
        if backwards:
            axes.add_collection(LineCollection([-ray for ray in rays], colors=GREY, ls=":", lw=0.7))
    axes.add_patch(Circle((0, 0), np.tanh(RADIAL_SCALE), fill=False, color="black", linewidth=1, zorder=3))


def add_legend(figure: Figure, with_circle: bool = True) -> None:
    marks = [Line2D([], [], marker="o", linestyle="", color=COLOURS[colour]) for colour in (1, 0)]
    lines = [Line2D([], [], linestyle=style, color="black", linewidth=0.9) for style in ("--", "-")]
    labels = ["a > 0", "a < 0", "teacher", "unit circle"]
    shown = 4 if with_circle else 3
    legend.add_legend(figure, [*marks, *lines][:shown], labels[:shown])


def animation(figure: Figure, frames: Iterable[Any], show: Callable[[Any], None], milliseconds: int) -> bytes:
    """A GIF of `figure` after `show` has set it to each of `frames`."""
    canvas: Any = FigureCanvasAgg(figure)
    images = []
    for frame in frames:
        show(frame)
        canvas.draw()
        figure.set_layout_engine("none")  # The first frame has fixed the layout.
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(64))
    file = io.BytesIO()
    durations = [milliseconds] * (len(images) - 1) + [LAST_FRAME_MILLISECONDS]
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
    return file.getvalue()
