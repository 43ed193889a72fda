"""What the four questions share: their problems, and a stack of runs with one for each seed."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from widefed import wide
from widefed.config.settings import FROM_PYTHON, read_settings
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.engine.work import StepHook
from widefed.errors import Diverged
from widefed.federated.experiment import Experiment
from widefed.federated.loop import states_by_round
from widefed.federated.state import TrainState
from widefed.randomness import Purpose, stream
from widefed.report.intervals import mean_and_margin
from widefed.research.flow.common import Lab
from widefed.research.flow.settings import Federated
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.setup.stacking import engine_for

Clients = list[tuple[Tensor, Tensor]]


def half_square(outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of the theory: ½(f − y)², summed over the targets and averaged over the rows."""
    return (outputs - targets).square().sum() / (2 * len(targets))


class Bench:
    def __init__(self, settings: Federated, lab: Lab) -> None:
        self.settings, self.lab = settings, lab
        self.named = DataProvider({}, lab.reporter)

    def splits(self) -> dict[str, dict[str, Any]]:
        """The real data over ten clients, by the problem's name."""
        data = self.settings.data
        return {
            f"{name} {data}": {"data": data, "partition": split, "clients": 10}
            for name, split in (("IID", "iid"), ("skewed", "shards"))
        }

    def gaussian(self, rows: int, dim: int, *key: int) -> Tensor:
        return torch.from_numpy(stream(self.settings.seed, Purpose.SETUP, *key).standard_normal((rows, dim)))

    def teacher(self, neurons: int, dim: int, number: int = 0) -> wide.Network:
        return wide.Network.random(neurons, dim, repeats=number + 1, scaling="sum", seed=self.settings.seed)[
            number
        ]

    def experiments(self, objects: Mapping[str, Any], **settings: Any) -> list[Experiment]:
        """One for each seed, with every client in every round."""
        sources = DataProvider(objects, self.lab.reporter) if objects else self.named
        shared = {
            "rounds": self.settings.rounds,
            "per_round": "all",
            "device": self.lab.device.type,
        } | dict.fromkeys(objects, FROM_PYTHON)
        seeds = range(self.settings.seed, self.settings.seed + self.settings.repeats)
        return [
            prepare(read_settings(shared | settings | {"seed": seed}), objects, sources) for seed in seeds
        ]

    def engine(self, experiments: Sequence[Experiment]) -> Engine:
        return engine_for(experiments, self.lab.reporter)

    def models_by_round(
        self,
        experiments: Sequence[Experiment],
        engine: Engine,
        watch: Callable[[int, TrainState], StepHook] | None = None,
    ) -> Iterator[list[ModelState]]:
        for states in states_by_round(experiments, engine, watch):
            for each in states:
                if isinstance(each, Diverged):
                    raise Diverged(f"{experiments[0].settings.model}: {each}")
            self.lab.tick()
            yield [each.model for each in states if isinstance(each, TrainState)]

    def trained(self, experiments: Sequence[Experiment]) -> list[nn.Module]:
        (models,) = deque(self.models_by_round(experiments, self.engine(experiments)), maxlen=1)
        return [
            experiment.learner.export(model).eval()
            for experiment, model in zip(experiments, models, strict=True)
        ]


def rows_of(values: Sequence[float], measure: str, **labels: Any) -> list[dict[str, Any]]:
    """A row of results.csv for each seed's value."""
    usual = {"scaling": "mean-field", "aggregate": "mean", "start": "shared"}
    return [
        usual | labels | {"repeat": repeat, "measure": measure, "value": float(value)}
        for repeat, value in enumerate(values)
    ]


def mean_with_margin(values: Sequence[float]) -> tuple[float, float]:
    """Over seeds, with the half-width of its 95% interval."""
    means, margins = mean_and_margin(pd.DataFrame([np.asarray(values, float)]))
    return float(means.iloc[0]), float(margins.iloc[0])
