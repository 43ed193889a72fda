"""The script that test_ranks.py has every rank run.

It writes what it finds into the folder that it is given.
"""

import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from federated.test_contract import COMBINATIONS, job
from helpers import run
from torch import distributed as dist
from torch import nn

import widefed
from widefed.ranks import launched
from widefed.report import run_report
from widefed.studies.sweep import report as sweep_report

CASES = [
    *COMBINATIONS,
    {"watch": True},
    {"per_round": 2, "algorithm": "scaffold", "executor": "auto"},
    {"per_round": 1, "executor": "auto"},
]
RESUMED = {"algorithm": "scaffold+ditto", "compress": "topk", "executor": "reference"}
GRID = {"algorithm": ["fedavg", "fedper"], "seed": [0, 1]}
FRESH_NOISE = {
    "privacy": "gaussian:noise=1,clip=1",
    "lr": 0,
    "model": "mlp1",
    "clients": 7,
    "executor": "reference",
}


def train(case, **more):
    objects, settings = job({"executor": "reference", "rounds": 3} | case)
    return run(**objects, **settings, **more)


def sweep(**more):
    objects, settings = job({"executor": "reference", "rounds": 2})
    return widefed.sweep(**objects, **settings, vary=GRID, progress=False, device="cpu", **more)


def refusal(action):
    with pytest.raises((widefed.InputError, widefed.RunError, ZeroDivisionError)) as caught:
        action()
    return f"{type(caught.value).__name__}: {caught.value}"


def count_sums():
    sizes, all_reduce = [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_reduce", lambda flat, **how: sizes.append(len(flat)) or all_reduce(flat, **how)
        )
        train({"algorithm": "scaffold"})
    return sizes


def fail_on_one_rank():
    class Fragile(widefed.algorithms.FedAvg):
        def broadcast(self, state):
            if launched().rank == 1 and sys._getframe(1).f_globals["__name__"].endswith("open_round"):
                raise ZeroDivisionError("only here")
            return {}

    train({"algorithm": Fragile()})


def stop_in_round_three(folder, how):
    """Returns how this rank's run ended. Only the checkpoint at the stop can hold the three rounds."""

    def callback(metrics):
        if metrics["round"] == 3:
            how()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("widefed.federated.checkpoint_schedule.SHORTEST_INTERVAL_SECONDS", 1e9)
        try:
            train(RESUMED | {"rounds": 9}, out=folder, progress=callback)
        except BaseException as error:
            return type(error).__name__


def main(folder):
    warnings.simplefilter("ignore")
    run_report.write_page = sweep_report.write_page = lambda *page: None
    rank, objects = launched().rank, job({})[0]
    torch.manual_seed(rank)
    found = {
        "cases": [train(case) for case in CASES],
        "sums": count_sums(),
        "resumed": widefed.resume(folder / "begun alone", rounds=4, **objects),
        "begun": train(RESUMED | {"rounds": 2}, out=folder / "begun together"),
        "sweep": sweep(out=folder / "sweep").results,
        "longer sweep": widefed.resume(folder / "sweep", rounds=3, **objects).results,
        "noisy": run(**FRESH_NOISE),
        "seeds": refusal(lambda: train({}, seed=rank)),
        "weights": refusal(lambda: run(model=nn.Linear(6, 3), data=objects["data"])),
        "folder": refusal(lambda: train({}, out=folder / "sweep")),
        "failure": refusal(fail_on_one_rank),
        "diverged": refusal(lambda: train({"lr": 1e200})),
        "compare": refusal(widefed.compare),
        "callback": stop_in_round_three(folder / "callback", lambda: 1 / 0),
        "afterwards": train({}),
        # Last, because the ranks part.
        "signal": stop_in_round_three(folder / "signal", lambda: signal.raise_signal(signal.SIGTERM)),
    }
    torch.save(found, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
