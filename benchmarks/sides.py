"""A job as widefed runs it and as the loop does, in the form that `interleave` takes."""

import statistics
import time
from functools import partial
from typing import Any

import torch
from interleaving import AfterRound, interleave
from jobs import Job
from loop import CORES, Loop

ENDLESS = 100_000  # Rounds. `interleave` ends a run long before.


def widefed_rounds(
    settings: dict[str, Any], after_round: AfterRound, evaluation: bool = False
) -> dict[str, Any]:
    """Times each round's training, or else its evaluation, and returns the run's summary."""
    torch.set_num_threads(CORES)
    import widefed

    class Timer(widefed.Callback):
        def on_round_begin(self, run: Any, server: Any) -> None:
            self.began = time.perf_counter()

        def on_round_end(self, run: Any) -> None:
            whole, training = time.perf_counter() - self.began, run.history[-1]["train_seconds"]
            if not after_round(whole - training if evaluation else training):
                run.stop()

    settings = {"rounds": ENDLESS, "eval_every": 1 if evaluation else ENDLESS} | settings
    return widefed.run(**settings, progress=False, callbacks=[Timer()]).summary


def in_widefed(
    job: Job, after_round: AfterRound, own_kernels: bool = True, evaluation: bool = False, **changes: Any
) -> dict[str, Any]:
    if not own_kernels:  # widefed takes this for a processor that it has no kernels for.
        torch.backends.cpu.get_cpu_capability = lambda: "DEFAULT"
    return widefed_rounds(job.inputs_of_widefed() | job.settings() | changes, after_round, evaluation)


def in_loop(job: Job, after_round: AfterRound, processes: int = CORES) -> dict[str, Any]:
    torch.set_num_threads(1)
    with Loop(job.model(), job.data(), job.config, processes) as loop:
        while after_round(loop.round()):
            pass
    return {"channels_last": loop.trainer.channels_last}


def evaluating_in_loop(job: Job, after_round: AfterRound) -> dict[str, Any]:
    """Scores the test set on every core, at the fastest of three batch sizes."""

    def seconds(batch_size: int) -> float:
        began = time.perf_counter()
        loop.accuracy("test", batch_size)
        return time.perf_counter() - began

    torch.set_num_threads(1)
    with Loop(job.model(), job.data(), job.config) as loop:
        best = min((32, 128, 512), key=lambda size: min(seconds(size), seconds(size)))
        while after_round(seconds(best)):
            pass
    return {"batch_size": best}


def compare_on_mnist(settings: dict[str, Any], changes: dict[str, Any]) -> list[float]:
    """widefed's seconds for a round without and with the changes. Cohorts differ, so it is a mean."""
    settings = {"data": "mnist", "clients": 100, "lr": 0.001} | settings
    sides = (partial(widefed_rounds, each) for each in (settings, settings | changes))
    return [statistics.mean(side.rounds) for side in interleave(*sides)]
