"""Neurons in two dimensions on their way to a teacher's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from widefed import wide
from widefed.errors import InputError
from widefed.report.page import Section
from widefed.report.style import line_style, log_axis, new_axes
from widefed.research.flow import particles
from widefed.research.flow.common import Findings, Lab
from widefed.research.flow.settings import Trajectories

SNAPSHOTS, SNAPSHOTS_PER_FRAME = 120, 3
# The exact risk takes every pair of neurons, so it is recorded at fewer steps.
SNAPSHOTS_PER_RISK = 4


@dataclass(frozen=True)
class _Run:
    teacher: wide.Network
    history: wide.History

    @property
    def name(self) -> str:
        return f"{self.history.network.width:,} neurons, teacher of {self.teacher.width:,}"


def run(settings: Trajectories, lab: Lab) -> Findings:
    teachers, widths = settings.teacher, settings.widths
    if len(teachers) not in (1, len(widths)):
        raise InputError(
            f"There are {len(widths)} widths, and {len(teachers)} teachers "
            f"({', '.join(map(str, teachers))}). Set teacher to one number, or to one for each width."
        )
    lab.require_room(40 * SNAPSHOTS * sum(widths))
    lab.begin(
        f"{len(widths)} student{'s' * (len(widths) > 1)} in two dimensions", len(widths) * settings.steps
    )
    runs = [
        _train(settings, lab, *pair)
        for pair in zip(np.resize(teachers, len(widths)).tolist(), widths, strict=True)
    ]
    rows = []
    for each in runs:
        steps, risk, network = each.history.steps, wide.TeacherRisk(each.teacher), each.history.network
        for at in sorted({*range(0, len(steps), SNAPSHOTS_PER_RISK), len(steps) - 1}):
            value = float(risk(network.with_particles(each.history["particles"][at]).to(torch.float64)))
            rows.append(
                {"teacher": each.teacher.width, "width": network.width, "step": steps[at], "risk": value}
            )
    results = pd.DataFrame(rows)
    curves = [table["risk"] for _, table in results.groupby((results["step"] == 0).cumsum())]
    sentences = [
        f"With {each.name}, the risk went from {risks.iloc[0]:.3g} to {risks.iloc[-1]:.2g}."
        if math.isfinite(risks.iloc[-1])
        else f"With {each.name}, descent diverged. Lower lr."
        for each, risks in zip(runs, curves, strict=True)
    ]
    return Findings(results, sentences, lambda: _sections(runs, results))


def _train(settings: Trajectories, lab: Lab, neurons: int, width: int) -> _Run:
    teacher = wide.Network.random(
        neurons, 2, seed=settings.seed, scaling="sum", dtype=torch.float32, device=lab.device
    )
    student = wide.Network.random(width, 2, seed=settings.seed, dtype=torch.float32, device=lab.device)
    sampled = wide.SampledRisk(teacher, batch_size=settings.batch_size, seed=settings.seed)
    history = wide.simulate(
        student,
        sampled if settings.gradient == "sampled" else wide.TeacherRisk(teacher),
        # The teacher's size, and so the curvature, grows as the root of its neurons.
        wide.Descent(settings.lr or 0.15 / math.sqrt(neurons)),
        settings.steps,
        record={"particles": lambda network: network.particles},
        every=np.geomspace(1, settings.steps, SNAPSHOTS).round().astype(int).tolist(),
        on_step=lab.tick,
    )
    return _Run(teacher, history)


def _picture(run: _Run) -> tuple[Figure, Callable[[int], None]]:
    """The figure at the last snapshot, and what sets it to any other."""
    figure = Figure(figsize=(4.6, 4.9), layout="constrained")
    axes, path = figure.add_subplot(), run.history["particles"]
    particles.stage(axes, run.teacher)
    particles.add_key(figure)
    spots, crowd = particles.places(path), max(1.0, path.shape[1] / 20)
    trails = LineCollection(
        [],
        colors=particles.colours(path[-1, :, 0]),
        linewidths=1.2 / crowd**0.25,
        alpha=0.7 / crowd**0.2,
        rasterized=crowd > 10,
    )
    axes.add_collection(trails)
    dots = axes.scatter(
        spots[0, :, 0], spots[0, :, 1], s=26 / crowd**0.45, linewidths=0, zorder=4, rasterized=crowd > 10
    )

    def show(snapshot: int) -> None:
        trails.set_segments(list(spots[: snapshot + 1].swapaxes(0, 1)))
        dots.set_offsets(spots[snapshot])
        dots.set_facecolor(particles.colours(path[snapshot, :, 0]))
        axes.set_title(f"Step {run.history.steps[snapshot]:,}", fontsize=10)

    show(len(path) - 1)
    return figure, show


def _sections(runs: list[_Run], results: pd.DataFrame) -> Iterator[Section]:
    for position, each in enumerate(runs, 1):
        last = len(each.history.steps) - 1
        figure, show = _picture(each)
        film = particles.animation(figure, [*range(0, last, SNAPSHOTS_PER_FRAME), last], show)
        yield Section(
            each.name,
            "A neuron is drawn at |a|·w, on a tanh radial scale. In the animation, time runs ever faster."
            * (position == 1),
            {f"trajectories_{position}": ("Paths", _picture(each)[0])},
            pictures={f"trajectories_{position}.gif": ("Animated", film)},
        )
    figure, axes = new_axes("Step", "Exact risk", height=3.2 + 0.2 * len(runs))
    for position, (each, (_, curve)) in enumerate(
        zip(runs, results.groupby((results["step"] == 0).cumsum()), strict=True)
    ):
        shown = curve[(curve["step"] > 0) & curve["risk"].between(1e-30, 1e30)]
        axes.plot(shown["step"], shown["risk"], label=each.name, **line_style(position))
    drawn = any(len(np.asarray(line.get_xdata())) for line in axes.lines)
    for name in ("x", "y") if drawn else ():
        log_axis(axes, name)
    figure.legend(loc="outside lower center")
    yield Section("The risk", "", {"risk": ("Risk by step", figure if drawn else None)})
