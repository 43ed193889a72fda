"""The round loop, for one run or for many that share an engine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import torch

from widefed.engine.choice import Engine
from widefed.errors import Diverged
from widefed.ranks import Ranks
from widefed.runs.interrupts import PostponedSignals, uninterruptible
from widefed.runs.observer import Observer
from widefed.runs.result import Result
from widefed.runs.rounds.open_round import Round, play
from widefed.runs.training import Training

# After checkpoints, training goes on for this many times their cost, so they take about 2% of a run.
WORK_PER_CHECKPOINT = 50
SHORTEST_INTERVAL_SECONDS = 1.0


def train_together(trainings: Sequence[Training], engine: Engine, observer: Observer) -> list[Result]:
    """Train each run to its last round. One that diverges ends early, and harms no other."""
    ranks = trainings[0].ranks
    began = _meet(ranks)
    for training in trainings:
        training.begin()
    due = _next_checkpoint(began, ranks)
    # Where the ranks hold the clients' state between them, saving takes all, so they stop between rounds.
    shared = [each for each in trainings if each.needs_all_ranks_to_checkpoint]
    signals = PostponedSignals()
    try:
        with signals.postponing() if shared else nullcontext():
            while going := [training for training in trainings if training.rounds_left]:
                if ranks.now() >= due:
                    began = _meet(ranks)
                    _checkpoint(trainings)
                    due = _next_checkpoint(began, ranks)
                # After a kill, some runs' checkpoints can be behind the others'. They catch up first.
                earliest = min(training.rounds_done for training in going)
                played = _advance([each for each in going if each.rounds_done == earliest], engine)
                with _saving_if_any_rank_stops(shared, signals):
                    _announce(played, observer)
                    observer.stack_advanced(trainings)
            _checkpoint(trainings)
    except BaseException:
        # The first cause is the one to report, even if the disk refuses these checkpoints too.
        with suppress(Exception), uninterruptible():
            _checkpoint([each for each in trainings if not each.needs_all_ranks_to_checkpoint])
        raise
    return [training.finish() for training in trainings]


@contextmanager
def _saving_if_any_rank_stops(shared: Sequence[Training], signals: PostponedSignals) -> Iterator[None]:
    """A rank stops for a signal, and the lead also for an error in the user's callback."""

    def save_if(stopping: bool) -> None:
        if shared and any(shared[0].ranks.gather(stopping)):
            _checkpoint(shared)
            if stopping:
                signals.deliver()

    try:
        yield
    except BaseException:
        with suppress(Exception):
            save_if(True)
        raise
    save_if(bool(signals.received))


def play_round(trainings: Sequence[Training], engine: Engine, observer: Observer) -> None:
    _announce(_advance(trainings, engine), observer)


def _advance(trainings: Sequence[Training], engine: Engine) -> list[tuple[Training, Round]]:
    """Play one round of each run, and return those that did not diverge."""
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
    return survivors


def _announce(survivors: Sequence[tuple[Training, Round]], observer: Observer) -> None:
    for training, played in survivors:
        training.announce(played, observer)


def _checkpoint(trainings: Sequence[Training]) -> None:
    for training in trainings:
        training.checkpoint()


def _meet(ranks: Ranks) -> float:
    """The time at which all have got here. Their common clock moves only when they meet."""
    ranks.gather(None)
    return ranks.now()


def _next_checkpoint(last_began: float, ranks: Ranks) -> float:
    now = _meet(ranks)
    return now + max(SHORTEST_INTERVAL_SECONDS, WORK_PER_CHECKPOINT * (now - last_began))
