"""The local models and their average as particles, round by round, with the global model's certificate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from widefed import wide
from widefed.algorithms.accounting import rounded_up
from widefed.data.federation import Indices
from widefed.engine.work import StepHook
from widefed.federated.experiment import Experiment
from widefed.report.page import Section
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.research.flow import particles
from widefed.research.flow.common import Findings, plot_means
from widefed.research.flow.federated.bench import Bench, half_square, mean_with_margin, rows_of

CLIENTS, ROWS, NEURONS = 3, 6000, 4
LOCAL_STEPS, BATCH_SIZE, RATE = 30, 100, 0.05
MOST_FRAMES, FRAME_MILLISECONDS = 60, 400


@dataclass(frozen=True)
class _Frame:
    round_number: int
    networks: list[wide.Network]  # The clients', and then their average.
    risk: float
    certificate: float


def answer(bench: Bench) -> Findings:
    settings, teacher = bench.settings, bench.teacher(NEURONS, 2)
    bench.lab.begin("Local models as particles", settings.rounds, "Round")
    # Each client has the inputs of one sector, so together they are Gaussian again.
    x = bench.gaussian(ROWS, 2, 3)
    sectors = (torch.atan2(x[:, 1], x[:, 0]) % (2 * math.pi) * CLIENTS / (2 * math.pi)).long()
    clients = [(x[sectors == client], teacher(x[sectors == client])[:, None]) for client in range(CLIENTS)]
    work = {"local_steps": LOCAL_STEPS, "batch_size": BATCH_SIZE, "lr": RATE}
    experiments = bench.experiments(
        {"data": clients, "loss": half_square}, model=f"wide:width={settings.width},bias=false", **work
    )
    risk, frames, rows = wide.TeacherRisk(teacher), [], []
    local: dict[int, Tensor] = {}

    def see_first_seed(_point: int, members: Indices, weights: Tensor) -> None:
        local.update(zip(members.tolist(), weights.clone(), strict=True))

    watches = [StepHook(1, see_first_seed), *[StepHook(1, lambda *_: None)] * len(experiments)]
    for number, models in enumerate(
        bench.models_by_round(experiments, bench.engine(experiments), lambda position, _: watches[position]),
        1,
    ):
        averages = [_network(each, model.weights) for each, model in zip(experiments, models, strict=True)]
        measures = {
            "risk": [float(risk(each)) for each in averages],
            "certificate": [float(wide.certify(each, risk).gap) for each in averages],
        }
        for name, values in measures.items():
            rows += rows_of(values, name, problem="sectors", width=settings.width, round=number)
        networks = [*(_network(experiments[0], local[client]) for client in range(CLIENTS)), averages[0]]
        frames.append(_Frame(number, networks, measures["risk"][0], measures["certificate"][0]))
    gap, gap_margin = mean_with_margin(measures["risk"])
    sentence = (
        "With clients that each see a sector of the plane, the average's gap to the global optimum after "
        f"round {settings.rounds:,} is {gap:.2g} ± {gap_margin:.1g}. Its certificate proves at most "
        f"{rounded_up(max(measures['certificate'])):g} for every seed."
    )
    results = pd.DataFrame(rows)
    return Findings(results, [sentence], lambda: _sections(results, frames, teacher))


def _network(experiment: Experiment, weights: Tensor) -> wide.Network:
    model = experiment.learner.export(replace(experiment.start, weights=weights))
    assert isinstance(model, wide.WideNetwork)
    return wide.Network.of(model).to("cpu", torch.float64)


def _picture(frame: _Frame, teacher: wide.Network) -> tuple[Figure, Callable[[_Frame], None]]:
    figure, dots = Figure(figsize=(5.4, 6.2), layout="constrained"), []
    for position, axes in enumerate(figure.subplots(2, 2).flat):
        particles.stage(axes, teacher)
        axes.set_title(f"Client {position + 1}" if position < CLIENTS else "Their average", fontsize=10)
        if position < CLIENTS:
            arc = np.linspace(position, position + 1, 40) * 2 * math.pi / CLIENTS
            axes.fill([0, *np.cos(arc)], [0, *np.sin(arc)], color="black", alpha=0.06, linewidth=0)
        dots.append(axes.scatter([], [], s=10, linewidths=0, zorder=4))
    particles.add_key(figure)

    def show(shown: _Frame) -> None:
        for each, network in zip(dots, shown.networks, strict=True):
            each.set_offsets(particles.places(network.particles))
            each.set_facecolor(particles.colours(network.a))
        figure.suptitle(
            f"Round {shown.round_number}: gap {shown.risk:.2g}, certified at most {shown.certificate:.2g}",
            fontsize=11,
        )

    show(frame)
    return figure, show


def _sections(results: pd.DataFrame, frames: list[_Frame], teacher: wide.Network) -> Iterator[Section]:
    moving, show = _picture(frames[0], teacher)
    film = particles.animation(moving, frames[:: -(-len(frames) // MOST_FRAMES)], show, FRAME_MILLISECONDS)
    figure, axes = new_axes("Round", "Gap to the global optimum", height=3.5)
    for position, (measure, label) in enumerate(
        {"certificate": "certified at most", "risk": "true gap"}.items()
    ):
        plot_means(
            axes,
            results[results["measure"] == measure],
            "round",
            "value",
            color=COLOURS[1 - position],
            label=label,
        )
    log_axis(axes, "y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=2)
    yield Section(
        "The local models and their average",
        f"Each client sees the shaded third of the inputs, labelled by one teacher, and takes {LOCAL_STEPS} "
        "steps a round. A neuron is drawn at |a|·w on a tanh radial scale, for the first seed. The "
        "certificate is for the exact risk under Gaussian inputs, and is rigorous.",
        {
            "particles": ("After the last round", _picture(frames[-1], teacher)[0]),
            "certificate": ("The certificate by round", figure),
        },
        pictures={"particles.gif": ("Round by round", film)},
    )
