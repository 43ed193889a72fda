"""A job as widefed trains it and as the loop does, in the form that `interleave` takes."""

import time
from typing import Any

import torch
from interleaving import AfterRound
from jobs import Job, split_by_client
from loop import CORES, Loop

ENDLESS = 100_000  # Rounds. `interleave` ends a run long before.


def widefed_rounds(settings: dict[str, Any], after_round: AfterRound) -> dict[str, Any]:
    """Returns the run's summary, and the seconds from importing widefed to the end of the first round."""
    torch.set_num_threads(CORES)
    began, ends = time.perf_counter(), []
    import widefed

    def on_round_end(run: Any) -> None:
        ends.append(time.perf_counter() - began)
        if not after_round(run.history[-1]["train_seconds"]):
            run.stop()

    settings = {"rounds": ENDLESS, "eval_every": ENDLESS} | settings
    result = widefed.run(**settings, progress=False, callbacks=[on_round_end])
    return result.summary | {"first_round_end": ends[0]}


def in_widefed(job: Job, after_round: AfterRound, own_kernels: bool = True, **changes: Any) -> dict[str, Any]:
    if not own_kernels:  # widefed takes this for a processor that it has no kernels for.
        torch.backends.cpu.get_cpu_capability = lambda: "DEFAULT"
    objects = {"model": job.model(), "data": split_by_client(job.data())}
    return widefed_rounds(objects | job.settings() | changes, after_round)


def loop_rounds(loop: Loop, after_round: AfterRound) -> dict[str, Any]:
    with loop:
        while after_round(loop.round()):
            pass
    return {"channels_last": loop.trainer.channels_last}


def in_loop(job: Job, after_round: AfterRound, processes: int = CORES) -> dict[str, Any]:
    torch.set_num_threads(1)
    return loop_rounds(Loop(job.model(), job.data(), job.config, processes), after_round)
