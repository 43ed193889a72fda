"""The local models and their average as particles, round by round, with the global model's certificate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from widefed import wide
from widefed.algorithms.accounting import rounded_up
from widefed.data.federation import Indices
from widefed.engine.work import StepHook
from widefed.federated.experiment import Experiment
from widefed.report.digits import with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import log_axis, new_axes, new_figure
from widefed.research.flow import particle_plots, theorems
from widefed.research.flow.experiment import Findings, Outcome
from widefed.research.flow.federated.training import (
    FederatedSetup,
    SeedStack,
    half_square,
    result_rows,
)
from widefed.research.flow.plots import integer_x_axis, plot_means
from widefed.research.flow.settings import Federated
from widefed.research.flow.statistics import mean_with_margin

CLIENTS, ROWS, TEACHER_WIDTH = 3, 6000, 4
LOCAL_WORK = {"local_steps": 30, "batch_size": 100, "lr": 0.05}
MAX_FRAMES, FRAME_MILLISECONDS = 60, 400


@dataclass(frozen=True)
class _Frame:
    round_number: int
    networks: list[wide.Network]  # The clients', and then their average.
    risk: float
    certificate: float


def answer(setup: FederatedSetup) -> Findings:
    settings = setup.settings
    setup.context.start_progress("Local models as particles", settings.rounds, "Round")
    teacher = setup.teacher(TEACHER_WIDTH, 2)
    risk = wide.TeacherRisk(teacher)
    # Each client has the inputs of one sector, so together they are Gaussian again.
    x = setup.gaussian(ROWS, 2, 3)
    sectors = (torch.atan2(x[:, 1], x[:, 0]) % (2 * math.pi) * CLIENTS / (2 * math.pi)).long()
    clients = [(x[sectors == client], teacher(x[sectors == client])[:, None]) for client in range(CLIENTS)]
    objects = {"data": clients, "loss": half_square}
    experiments = setup.experiments(objects, model=f"wide:width={settings.width},bias=false", **LOCAL_WORK)
    local: dict[int, Tensor] = {}  # The first seed's local weights at the end of the round, by client.

    def keep(_point: int, members: Indices, weights: Tensor) -> None:
        local.update(zip(members.tolist(), weights.clone(), strict=True))

    def hook(repeat: int, _state: object) -> StepHook:
        return StepHook(1, keep if repeat == 0 else lambda *_: None)

    frames, rows = [], []
    for number, models in enumerate(SeedStack(experiments, setup.context).rounds(hook), 1):
        averages = [_network(each, model.weights) for each, model in zip(experiments, models, strict=True)]
        measures = {
            "risk": [float(risk(each)) for each in averages],
            "certificate": [float(wide.certify(each, risk).gap) for each in averages],
        }
        for name, values in measures.items():
            rows += result_rows(values, name, problem="sectors", width=settings.width, round=number)
        networks = [*(_network(experiments[0], local[client]) for client in range(CLIENTS)), averages[0]]
        frames.append(_Frame(number, networks, measures["risk"][0], measures["certificate"][0]))
    gap, gap_margin = mean_with_margin(measures["risk"])
    sentence = (
        "With clients that each see a sector of the plane, the average's gap to the global optimum after "
        f"round {settings.rounds:,} is {with_margin(gap, gap_margin)}, and its certificate proves at most "
        f"{rounded_up(max(measures['certificate'])):g} for every seed."
    )
    drawings: dict[str, Callable[[], Any]] = {
        "particles": partial(_last_figure, frames, teacher),
        "particles.gif": partial(_animation, frames, teacher),
    }
    return Findings(pd.DataFrame(rows), [sentence], drawings=drawings)


def _network(experiment: Experiment, weights: Tensor) -> wide.Network:
    model = experiment.learner.export(replace(experiment.start, weights=weights))
    assert isinstance(model, wide.WideNetwork)
    return wide.Network.of(model).to("cpu", torch.float64)


def _particles_figure(frame: _Frame, teacher: wide.Network) -> tuple[Figure, Callable[[_Frame], None]]:
    figure = new_figure(5.4, 6.2)
    dots = []
    for position, axes in enumerate(figure.subplots(2, 2).flat):
        particle_plots.draw_background(axes, teacher)
        axes.set_title(f"Client {position + 1}" if position < CLIENTS else "Their average")
        if position < CLIENTS:
            arc = np.linspace(position, position + 1, 40) * 2 * math.pi / CLIENTS
            axes.fill([0, *np.cos(arc)], [0, *np.sin(arc)], color="black", alpha=0.06, linewidth=0)
        dots.append(axes.scatter([], [], s=10, linewidths=0, zorder=4))
    particle_plots.add_legend(figure)

    def show(shown: _Frame) -> None:
        for each, network in zip(dots, shown.networks, strict=True):
            each.set_offsets(particle_plots.positions(network.particles))
            each.set_facecolor(particle_plots.colours(network.a))
        title = f"Round {shown.round_number}: gap {shown.risk:.2g}, certified at most {shown.certificate:.2g}"
        figure.suptitle(title)

    show(frame)
    return figure, show


def _last_figure(frames: list[_Frame], teacher: wide.Network) -> Figure:
    return _particles_figure(frames[-1], teacher)[0]


def _animation(frames: list[_Frame], teacher: wide.Network) -> bytes:
    animated, show = _particles_figure(frames[0], teacher)
    shown = frames[:: math.ceil(len(frames) / MAX_FRAMES)]
    return particle_plots.animation(animated, shown, show, FRAME_MILLISECONDS)


def _certificate_figure(results: pd.DataFrame) -> Figure:
    figure, axes = new_axes("Round", "Gap to the global optimum", height=3.5)
    labels = {"risk": "true gap", "certificate": "certified at most"}
    plot_means(axes, {label: results[results["measure"] == name] for name, label in labels.items()}, "round")
    log_axis(axes, "y")
    integer_x_axis(axes)
    add_legend(figure)
    return figure


def sections(outcome: Outcome, _settings: Federated) -> Iterator[Section]:
    yield Section(
        "The local models and their average",
        f"Each client sees the shaded third of the inputs, labelled by one teacher, and takes "
        f"{LOCAL_WORK['local_steps']} steps a round. A neuron is drawn at |a|·w on a tanh radial scale, for "
        "the first seed. The certificate is for the exact risk under Gaussian inputs, and is rigorous.",
        {
            "particles": ("After the last round", outcome.drawing("particles")),
            "certificate": ("The certificate by round", partial(_certificate_figure, outcome.results)),
        },
        pictures=outcome.animation("particles.gif", "Round by round"),
        statements=[theorems.CERTIFICATE],
    )
