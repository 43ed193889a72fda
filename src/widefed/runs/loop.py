"""The round loop, for one run or for many that share an engine."""

import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from widefed.engine.choice import Engine
from widefed.errors import Diverged
from widefed.runs.observer import Observer
from widefed.runs.result import Result
from widefed.runs.rounds.open_round import play
from widefed.runs.training import Training

# After checkpoints, training goes on for this many times their cost, so they take about 2% of a run.
WORK_PER_CHECKPOINT = 50
SHORTEST_INTERVAL_SECONDS = 1.0


def train_together(trainings: Sequence[Training], engine: Engine, observer: Observer) -> list[Result]:
    """Train each run to its last round. One that diverges ends early, and harms no other."""
    began = time.monotonic()
    for training in trainings:
        training.begin()
    due = _next_checkpoint(began)
    try:
        while going := [training for training in trainings if training.rounds_left]:
            if time.monotonic() >= due:
                due = _checkpoint(trainings)
            # After a kill, some runs' checkpoints can be behind the others'. They catch up first.
            earliest = min(training.rounds_done for training in going)
            _play([training for training in going if training.rounds_done == earliest], engine, observer)
    except BaseException:
        # The first cause is the one to report, even if the disk refuses these checkpoints too.
        with suppress(Exception):
            _checkpoint(trainings)
        raise
    _checkpoint(trainings)
    return [training.finish() for training in trainings]


def _play(trainings: Sequence[Training], engine: Engine, observer: Observer) -> None:
    began = time.perf_counter()
    outcomes = play([training.open_round() for training in trainings], engine)
    survivors = []
    for training, outcome in zip(trainings, outcomes, strict=True):
        if isinstance(outcome, Diverged):
            training.failure = str(outcome)
        else:
            survivors.append((training, outcome))
    if trainings[0].model.weights.is_cuda:
        torch.cuda.synchronize()
    seconds_each = (time.perf_counter() - began) / len(trainings)
    # Nothing slow lies between the runs' advances, so an interrupt finds them all at one round.
    rows = [training.measure(played, seconds_each) for training, played in survivors]
    for (training, played), row in zip(survivors, rows, strict=True):
        training.advance(played.standing, row)
    for training, played in survivors:
        training.announce(played, observer)


def _checkpoint(trainings: Sequence[Training]) -> float:
    began = time.monotonic()
    for training in trainings:
        training.checkpoint()
    return _next_checkpoint(began)


def _next_checkpoint(last_began: float) -> float:
    now = time.monotonic()
    return now + max(SHORTEST_INTERVAL_SECONDS, WORK_PER_CHECKPOINT * (now - last_began))
