"""Neurons in two dimensions on their way to a teacher's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from widefed import wide
from widefed.errors import InputError
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import line_style, log_axis, new_axes, new_figure
from widefed.research.flow import particle_plots, theorems
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.settings import MAX_SPREAD_TEACHER, Trajectories
from widefed.research.flow.teachers import ALIGNED_DEGREES, aligned_share, spread_teacher
from widefed.text import count

SNAPSHOTS, SNAPSHOTS_PER_FRAME = 120, 3
FRAME_MILLISECONDS = 90
# The exact risk takes every pair of neurons, so it is recorded at fewer steps.
SNAPSHOTS_PER_RISK = 4


@dataclass(frozen=True)
class _Run:
    teacher: wide.Network
    history: wide.History
    risks: pd.DataFrame  # Its rows of results.csv.


def run(settings: Trajectories, context: FlowContext) -> Findings:
    teachers, widths = settings.teacher, settings.widths
    if len(teachers) not in (1, len(widths)):
        raise InputError(
            f"widths has {count(len(widths), 'value')}, and teacher has {len(teachers)} "
            f"({', '.join(map(str, teachers))}). Set teacher to one number, or to one for each width."
        )
    context.require_memory(40 * SNAPSHOTS * sum(widths))
    context.start_progress(f"{count(len(widths), 'student')} in two dimensions", len(widths) * settings.steps)
    runs = [_train(teacher, width, settings, context) for teacher, width in zip(cycle(teachers), widths)]
    sentences = [_sentence(each) for each in sorted(runs, key=lambda each: -each.history.network.width)]
    results = pd.concat([each.risks for each in runs], ignore_index=True)
    drawings: dict[str, Callable[[], Any]] = {}
    for number, each in enumerate(runs, 1):
        drawings[f"trajectories_{number}"] = partial(_last_paths_figure, each)
        drawings[f"trajectories_{number}.gif"] = partial(_animation, each)
    return Findings(results, sentences, drawings=drawings)


def _sentence(run: _Run) -> str:
    name, first, last = _name(run.risks), run.risks.iloc[0], run.risks.iloc[-1]
    if not math.isfinite(last["risk"]):
        return f"With {name}, descent diverges, so lower lr."
    risks = f"the risk goes from {significant(first['risk'])} to {significant(last['risk'])}"
    if run.teacher.width > MAX_SPREAD_TEACHER:
        return f"With {name}, {risks}."
    return (
        f"With {name}, {last['aligned']:.0%} of the student's mass ends within {ALIGNED_DEGREES}° of the "
        f"teacher's directions, against {first['aligned']:.0%} at the start, and {risks}."
    )


def _teacher(width: int, settings: Trajectories) -> wide.Network:
    if settings.directions == "spread" or (settings.directions is None and width <= MAX_SPREAD_TEACHER):
        return spread_teacher(width, settings.seed)
    return wide.Network.random(width, 2, seed=settings.seed, scaling="sum")


def _train(teacher_width: int, width: int, settings: Trajectories, context: FlowContext) -> _Run:
    student = wide.Network.random(width, 2, seed=settings.seed).to(context.device, torch.float32)
    teacher = _teacher(teacher_width, settings).to(student.w)
    exact = wide.TeacherRisk(teacher)
    sampled = wide.SampledRisk(teacher, batch_size=settings.batch_size, seed=settings.seed)
    history = wide.simulate(
        student,
        sampled if settings.gradient == "sampled" else exact,
        # The teacher's norm, and so the curvature, grows as the square root of its width.
        wide.Descent(settings.lr or 0.15 / math.sqrt(teacher_width)),
        settings.steps,
        record={"particles": lambda network: network.particles},
        every=np.geomspace(1, settings.steps, SNAPSHOTS).round().astype(int).tolist(),
        on_step=context.advance,
    )
    rows, last = [], len(history.steps) - 1
    for snapshot in (*range(0, last, SNAPSHOTS_PER_RISK), last):
        network = student.with_particles(history["particles"][snapshot])
        measures = {
            "risk": float(exact(network.to(torch.float64))),
            "aligned": float(aligned_share(network, teacher)),
        }
        rows.append({"teacher": teacher_width, "width": width, "step": history.steps[snapshot], **measures})
    return _Run(teacher, history, pd.DataFrame(rows))


def _name(risks: pd.DataFrame) -> str:
    """Of the run that has these rows of results.csv."""
    return f"{count(risks['width'].iloc[0], 'neuron')} and a teacher of {risks['teacher'].iloc[0]:,}"


def _paths_figure(run: _Run) -> tuple[Figure, Callable[[int], None]]:
    """The figure at the last snapshot, and a function that sets it to any other."""
    figure = new_figure(5.4, 4.9)
    axes = figure.add_subplot()
    particle_plots.draw_background(axes, run.teacher, backwards=run.teacher.width <= MAX_SPREAD_TEACHER)
    particle_plots.add_legend(figure)
    particles = run.history["particles"]
    positions = particle_plots.positions(particles)
    crowding = max(1.0, particles.shape[1] / 20)
    trails = LineCollection([], lw=1.2 / crowding**0.25, alpha=0.55 / crowding**0.4, rasterized=crowding > 10)
    trails.set_color(particle_plots.colours(particles[-1, :, 0]))
    axes.add_collection(trails)
    dots = axes.scatter(
        [], [], s=34 / crowding**0.25, linewidths=0.3, edgecolors="black", zorder=4, rasterized=crowding > 10
    )

    def show(snapshot: int) -> None:
        trails.set_segments(list(positions[: snapshot + 1].swapaxes(0, 1)))
        dots.set_offsets(positions[snapshot])
        dots.set_facecolor(particle_plots.colours(particles[snapshot, :, 0]))
        axes.set_title(f"Step {run.history.steps[snapshot]:,}")

    show(len(particles) - 1)
    return figure, show


def _last_paths_figure(run: _Run) -> Figure:
    return _paths_figure(run)[0]


def _animation(run: _Run) -> bytes:
    last = len(run.history.steps) - 1
    figure, show = _paths_figure(run)
    return particle_plots.animation(
        figure, [*range(0, last, SNAPSHOTS_PER_FRAME), last], show, FRAME_MILLISECONDS
    )


def sections(outcome: Outcome, settings: Trajectories) -> Iterator[Section]:
    results = outcome.results
    runs = [risks for _, risks in results.groupby((results["step"] == 0).cumsum())]
    legend = "A neuron is drawn at |a|·w, on a tanh radial scale. In the animation, time runs ever faster."
    if min(settings.teacher) <= MAX_SPREAD_TEACHER:
        legend += (
            " A small teacher's directions are continued backwards in dots, since a neuron that points the "
            "opposite way differs only by a linear function."
        )
    widest_first = sorted(enumerate(runs, 1), key=lambda pair: -pair[1]["width"].iloc[0])
    for position, (number, risks) in enumerate(widest_first):
        name = f"trajectories_{number}"
        yield Section(
            _name(risks),
            legend if position == 0 else "",
            {name: (f"Paths of {_name(risks)}", outcome.drawing(name))},
            pictures=outcome.animation(f"{name}.gif", "Animated"),
        )
    yield Section(
        "The risk",
        theorems.BEYOND_THE_THEOREM,
        {"risk": ("Risk by step", partial(_risk_figure, runs))},
        statements=[theorems.FLOW, theorems.GLOBAL_CONVERGENCE],
    )


def _risk_figure(runs: list[pd.DataFrame]) -> Figure | None:
    curves = [each.query("step > 0 and 1e-30 <= risk <= 1e30") for each in runs]
    if all(curve.empty for curve in curves):
        return None
    figure, axes = new_axes("Step", "Exact risk")
    for position, curve in enumerate(curves):
        axes.plot(curve["step"], curve["risk"], label=_name(runs[position]), **line_style(position))
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure
