"""How a run trains: the parts that its settings name, with every default filled in."""

from dataclasses import dataclass, replace
from functools import cached_property

from widefed.algorithms.aggregation import Aggregator
from widefed.algorithms.catalogue import AGGREGATORS
from widefed.algorithms.compression import COMPRESSORS, Compressor
from widefed.algorithms.faults import FAULTS, Fault
from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.optimizers import OPTIMIZERS, SGD, Optimizer
from widefed.algorithms.participation import FedBuff
from widefed.algorithms.privacy import MECHANISMS, Gaussian
from widefed.algorithms.robust import Robust
from widefed.algorithms.schedules import SCHEDULES, Cosine, Schedule
from widefed.algorithms.spreads import read_spread
from widefed.engine.work import LocalWork, Stepping
from widefed.errors import InputError
from widefed.parts import name_and_parameters, parse_part
from widefed.runs.makers import Makers
from widefed.runs.settings import NONE, SPREAD_SETTINGS, Settings, short_name

DEFAULT_BATCH_SIZE = 10
# An asynchronous run needs a clock.
DEFAULT_SPEED = 1000


@dataclass(frozen=True)
class Recipe:
    algorithm: FedAvg
    algorithm_spelling: str
    work: LocalWork
    lr: float
    schedule: Schedule
    aggregator: Aggregator
    compressor: Compressor
    privacy: Gaussian | None
    faults: Fault | None
    finetune: int

    def lr_at(self, round_number: int) -> float:
        return self.lr * self.schedule.factor(round_number)

    @property
    def algorithm_name(self) -> str:
        return short_name(name_and_parameters("algorithm", self.algorithm_spelling)[0])

    @cached_property
    def is_users(self) -> bool:
        """Whether the algorithm is the user's own code."""
        return name_and_parameters("algorithm", self.algorithm_spelling)[0] != self.algorithm.name

    @property
    def stepping(self) -> Stepping:
        if self.algorithm.has_own("gradient"):
            return Stepping.GENERAL
        return Stepping.CORRECTED if self.algorithm.has_own("correction") else Stepping.PLAIN

    @property
    def steppings(self) -> set[Stepping]:
        """Of every kind of local training in the run."""
        personal = [Stepping.CORRECTED] * self.algorithm.has_own("personal_correction")
        return {self.stepping, *personal, *[Stepping.PLAIN] * bool(self.finetune)}

    @property
    def clients_keep_models(self) -> bool:
        return any(map(self.algorithm.has_own, ("kept_local", "personal_correction")))

    @property
    def personalises(self) -> bool:
        return bool(self.finetune) or self.clients_keep_models

    def resolve(self, settings: Settings) -> Settings:
        """`settings`, with what this recipe decided spelled out."""
        asynchronous = isinstance(self.algorithm, FedBuff)
        uniform = asynchronous or self.privacy or isinstance(self.aggregator, Robust)
        spreads = {
            name: str(read_spread(name, value))
            for name in SPREAD_SETTINGS
            if (value := getattr(settings, name)) is not None
        }
        if asynchronous and not spreads.keys() & {"speed", "bandwidth"}:
            spreads["speed"] = str(DEFAULT_SPEED)
        return settings.changed(
            algorithm=self.algorithm_spelling,
            server_lr=self.algorithm.default_server_lr if settings.server_lr is None else settings.server_lr,
            weighting=settings.weighting or ("uniform" if uniform else "examples"),
            aggregate=str(self.aggregator),
            optimizer=str(self.work.optimizer),
            local_epochs=self.work.epochs,
            local_steps=self.work.steps,
            batch_size=self.work.batch_size or "full",
            sampling=settings.sampling or "shuffle",
            lr=self.lr,
            lr_schedule=str(self.schedule),
            compress=str(self.compressor),
            privacy=str(self.privacy or NONE),
            faults=str(self.faults or NONE),
            **spreads,
        )


def read_recipe(settings: Settings, makers: Makers) -> Recipe:
    algorithm, spelling = makers.algorithm(settings.algorithm)
    optimizer = parse_part("optimizer", settings.optimizer, OPTIMIZERS)
    return Recipe(
        algorithm=algorithm,
        algorithm_spelling=spelling,
        work=_read_work(settings, algorithm, optimizer),
        lr=optimizer.default_lr if settings.lr is None else settings.lr,
        schedule=_read_schedule(settings),
        aggregator=parse_part("aggregate", settings.aggregate, AGGREGATORS),
        compressor=parse_part("compress", settings.compress, COMPRESSORS),
        privacy=None if settings.privacy == NONE else parse_part("privacy", settings.privacy, MECHANISMS),
        faults=None if settings.faults == NONE else parse_part("faults", settings.faults, FAULTS),
        finetune=settings.finetune,
    )


def _read_work(settings: Settings, algorithm: FedAvg, optimizer: Optimizer) -> LocalWork:
    batch_size = settings.batch_size or ("full" if algorithm.single_gradient else DEFAULT_BATCH_SIZE)
    epochs, steps = settings.local_epochs, settings.local_steps
    if algorithm.single_gradient:
        if (
            (steps or epochs or 1) > 1
            or (epochs and batch_size != "full")
            or settings.work_factor is not None
        ):
            raise InputError(
                f"{algorithm.name} takes one gradient from each client. Set local_steps to 1 or leave "
                "local work out, or use fedavg."
            )
        if optimizer != SGD():
            raise InputError(f"{algorithm.name} takes one plain gradient, so it cannot use {optimizer}.")
        epochs, steps = None, 1
    return LocalWork(
        optimizer=optimizer,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        epochs=None if steps else epochs or 1,
        steps=steps,
        replacement=settings.sampling == "replacement",
    )


def _read_schedule(settings: Settings) -> Schedule:
    schedule = parse_part("lr_schedule", settings.lr_schedule, SCHEDULES)
    if not isinstance(schedule, Cosine):
        return schedule
    horizon = schedule.rounds or settings.rounds
    if horizon < settings.rounds and not schedule.final:
        raise InputError(
            f"The cosine schedule reaches a rate of 0 after round {horizon:,}, so later rounds would not "
            f"train. Start a run with lr_schedule cosine:rounds={settings.rounds}, or with final above 0."
        )
    return replace(schedule, rounds=horizon)
