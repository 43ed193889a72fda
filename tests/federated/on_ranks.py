"""What test_ranks.py has each of three ranks do. Each saves what it finds in the folder that it is given."""

import os
import signal
import time
import traceback
import warnings
from types import SimpleNamespace

import pytest
import torch
from federated.combinations import COMBINATIONS, job
from helpers import replace_page_writer, run
from torch import distributed as dist
from torch import nn

import widefed
from widefed.federated.run import Run
from widefed.ranks import launched


def with_noise(inputs):
    return inputs + torch.randn_like(inputs)


CASES = [
    *COMBINATIONS,
    {"augment": with_noise, "optimizer": "rmsprop", "clip_grad": 0.5, "lr_schedule": "cosine:warmup=1"},
    {
        "metrics": "f1,auroc",
        "keep": "best",
        "patience": 1,
        "test_clients": 0.3,
        "per_round": 3,
        "freeze": "0",
    },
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


def all_reduce_sizes():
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
            callers = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)]
            # The dry run before training calls this too.
            if launched().rank == 1 and "widefed.federated.loop" in callers:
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


def connect_with_stand_in_gpus(expected_backend):
    """BUSES has the PCI bus of each GPU that this rank sees. gloo stands in for whatever is asked for."""
    buses, backends, chosen, new_group = os.environ["BUSES"], [], [], dist.new_group
    torch.cuda.is_available = dist.is_nccl_available = lambda: True
    torch.cuda.device_count = lambda: len(buses)
    torch.cuda.set_device = chosen.append
    torch.cuda.current_device = lambda: chosen[0]
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(
        pci_domain_id=0, pci_bus_id=buses[index], pci_device_id=0
    )
    dist.new_group = lambda backend, **how: backends.append(backend) or new_group(backend="gloo", **how)
    total = torch.ones(1)
    launched().all_reduce([total])
    assert (total.item(), backends[-1]) == (2, expected_backend), backends


def main(folder):
    warnings.simplefilter("ignore")
    replace_page_writer(pytest.MonkeyPatch(), lambda *_, **__: None)
    rank = launched().rank
    objects, _ = job({})
    torch.manual_seed(rank)
    found = {
        "cases": [train(case) for case in CASES],
        "all-reduces": all_reduce_sizes(),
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
        "stopped": train(RESUMED, callbacks=[lambda run: run.round == 2 and run.stop()]),
        # Last, because it disconnects the ranks.
        "signal": stop_in_round_three(folder / "signal", lambda: signal.raise_signal(signal.SIGTERM)),
    }
    torch.save(found, folder / f"{rank}.pt")


def interrupt_in_round_three(folder):
    """Every rank gets the signal, as from a terminal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank, advance = launched().rank, Run.advance

    def advance_and_interrupt(run, *arguments):
        advance(run, *arguments)
        if run.round == 3:
            signal.raise_signal(signal.SIGINT)

    Run.advance = advance_and_interrupt
    with pytest.raises(KeyboardInterrupt) as caught:
        train(RESUMED | {"rounds": 9})
    torch.save(caught.value.result, folder / f"{rank}.pt")


def leave_without_writing(folder):
    """Rank 0 stays until rank 1 has left, so that their file is still there to be compared."""
    ranks = launched()
    if ranks.is_main:
        while not (folder / "left").exists():
            time.sleep(0.05)
        return
    try:
        (file,) = folder.glob(".widefed-ranks-*")
        before = file.read_bytes()
        ranks.leave(orderly=True)
        after = file.read_bytes()
    finally:
        (folder / "left").touch()
    assert after == before
