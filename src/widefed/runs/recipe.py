"""How a run trains: the parts that its settings name, with every default filled in."""

from dataclasses import dataclass, replace

from widefed.algorithms.fedavg import ALGORITHMS, FedAvg
from widefed.algorithms.optimizers import OPTIMIZERS, SGD
from widefed.algorithms.schedules import SCHEDULES, Cosine, Schedule
from widefed.engine.work import LocalWork
from widefed.errors import InputError
from widefed.parts import parse_part
from widefed.runs.settings import Settings

DEFAULT_BATCH_SIZE = 10


@dataclass(frozen=True)
class Recipe:
    algorithm: FedAvg
    work: LocalWork
    lr: float
    schedule: Schedule

    def lr_at(self, round_number: int) -> float:
        return self.lr * self.schedule.factor(round_number)

    def resolve(self, settings: Settings) -> Settings:
        """`settings`, with what this recipe decided spelled out."""
        return settings.changed(
            algorithm=str(self.algorithm),
            optimizer=str(self.work.optimizer),
            local_epochs=self.work.epochs,
            local_steps=self.work.steps,
            batch_size=self.work.batch_size or "full",
            lr=self.lr,
            lr_schedule=str(self.schedule),
        )


def read_recipe(settings: Settings) -> Recipe:
    algorithm = parse_part("algorithm", settings.algorithm, ALGORITHMS)
    optimizer = parse_part("optimizer", settings.optimizer, OPTIMIZERS)
    batch_size = settings.batch_size or ("full" if algorithm.single_gradient else DEFAULT_BATCH_SIZE)
    epochs, steps = settings.local_epochs, settings.local_steps
    if algorithm.single_gradient:
        if (steps or epochs or 1) > 1 or (epochs and batch_size != "full"):
            raise InputError(
                f"{algorithm.name} takes one gradient from each client. Set local_steps to 1 or leave "
                "local work out, or use fedavg."
            )
        if optimizer != SGD():
            raise InputError(f"{algorithm.name} takes one plain gradient, so it cannot use {optimizer}.")
        epochs, steps = None, 1
    work = LocalWork(
        optimizer=optimizer,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        epochs=None if steps else epochs or 1,
        steps=steps,
    )
    lr = optimizer.default_lr if settings.lr is None else settings.lr
    return Recipe(algorithm, work, lr, _read_schedule(settings))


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
