"""widefed beside a plain PyTorch loop, pfl-research and Flower, back to back on this machine.

    python benchmarks/speed.py [mlp2 cnn1 cnn2 sweep mnist-sweep] [--device cuda] [--repeats 2]

It prints Markdown tables. docs/performance.md explains the method. The peers need Linux.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from simulators import Simulator, Timings, measure
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from widefed.compiler.products import matrix_product
from widefed.data.named import NAMED_SETS
from widefed.models.builtin import MODELS

PRODUCTS = {"torch.bmm": torch.bmm, "the best kernel": matrix_product}
# Accuracy is reported for the runs at this learning rate.
ONE_RUN = {"lrs": [0.01], "seeds": [0]}
MNIST = ONE_RUN | {"data": "mnist", "clients": 100, "per_round": 10, "batch_size": 10}
GRID = {"lrs": [0.003, 0.01, 0.02, 0.03, 0.05, 0.1], "seeds": [0, 1, 2, 3, 4]}
JOBS = {
    "mlp2": MNIST | {"model": "mlp2", "local_epochs": 5, "rounds": 10},
    "cnn1": MNIST | {"model": "cnn1", "local_epochs": 5, "rounds": 5},
    "cnn2": MNIST | {"model": "cnn2", "local_epochs": 1, "rounds": 5},
    "sweep": MNIST
    | GRID
    | {"data": "digits", "model": "mlp1", "clients": 10, "local_epochs": 5, "rounds": 50},
    "mnist-sweep": MNIST | GRID | {"model": "mlp2", "local_epochs": 5, "rounds": 10},
}


def simulators_for(name, job):
    """A peer uses the cores as processes if it can, and otherwise as threads."""
    cores = len(os.sched_getaffinity(0))
    workers = min(cores, job["per_round"])
    if name == "sweep":  # In one process, and in one for each core. Threads slow steps this small down.
        peers = [("plain_loop", 1, 1), ("plain_loop", cores, 1)]
    elif job["device"] == "cuda":
        peers = [("plain_loop", 1, 1), ("pfl", 1, 1), ("flower", workers, 1)]
    else:
        threads = cores // workers
        peers = [("plain_loop", 1, cores), ("pfl", workers, threads), ("flower", workers, threads)]
    layouts = [False, True] if job["model"].startswith("cnn") else [False]
    return [Simulator("widefed"), *(Simulator(*peer, layout) for layout in layouts for peer in peers)]


def save_arrays(data, folder):
    """The peers get the same standardised pixels, shuffled so that equal cuts are IID."""
    for name, split in zip(
        ("train", "test"), NAMED_SETS[data].load(torch.float32, lambda *_: None), strict=True
    ):
        order = np.random.default_rng(0).permutation(len(split))
        np.save(folder / f"{name}-inputs.npy", split.inputs.numpy()[order])
        np.save(folder / f"{name}-targets.npy", split.targets.numpy()[order])
    return np.load(folder / "train-inputs.npy", mmap_mode="r").shape


def flops_of(multiply, device):
    """The best of several large float32 products, in operations a second."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(1, size, size, device=device)
    best = math.inf
    for _ in range(3):
        began = time.perf_counter()
        multiply(matrix, matrix)[0, 0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def operations_per_round(job, shape):
    """The multiplications and additions in one round's matrix products and convolutions."""
    net = MODELS[job["model"]](shape[1:], 10)
    with FlopCounterMode(display=False) as counter:
        F.cross_entropy(net(torch.zeros(1, *shape[1:])), torch.zeros(1).long()).backward()
    return counter.get_total_flops() * shape[0] * job["per_round"] / job["clients"] * job["local_epochs"]


def compare(name, job, repeats, without):
    timings = {each: Timings() for each in simulators_for(name, job) if each.name not in without}
    peak_flops = dict.fromkeys(PRODUCTS, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        operations = operations_per_round(job, save_arrays(job["data"], Path(folder)))
        # Repeats are interleaved, so that a slow period of the machine affects all simulators alike.
        for _, (simulator, timing) in itertools.product(range(repeats), timings.items()):
            peak_flops = {
                key: max(flops, flops_of(PRODUCTS[key], job["device"])) for key, flops in peak_flops.items()
            }
            one_run = name == "mnist-sweep" and simulator.name != "widefed"
            measure(simulator, job | (ONE_RUN if one_run else {}) | {"arrays": folder}, timing)

    runs = len(job["lrs"]) * len(job["seeds"])
    print(f"\n{name}: {runs} × {job['rounds']} rounds of {job['model']}", end=", ")
    print(f"E={job['local_epochs']}, on {job['device']}\n")
    print("| Simulator | Round (s) | Ratio | Start-up (s) | Whole job (s) | Memory (GB) | Accuracy |")
    print("| --- " * 7 + "|")
    ours = timings[Simulator("widefed")].median("rounds")
    for simulator, timing in timings.items():
        cells = [str(simulator), f"{timing.median('rounds'):.3g}", f"{timing.median('rounds') / ours:.1f}×"]
        cells += [f"{timing.median(key):.1f}" for key in ("start_up", "whole")]
        cells += [f"{timing.peak_bytes / 1e9:.2f}", f"{statistics.mean(timing.accuracies):.1%}"]
        print("|", " | ".join(cells), "|")
    for key, flops in peak_flops.items():
        floor = operations / flops
        print(f"| floor at {key}, {flops / 1e9:.0f} GFLOP/s | {floor:.3g} | {floor / ours:.2f}× | | | | |")
    if name == "mnist-sweep":
        print(f"\nA peer's row is one run. Doing all of them in turn takes it {runs} times as long.")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--without", nargs="*", default=[], choices=["pfl", "flower"])
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    for name in arguments.jobs or ["mlp2", "cnn1", "cnn2", "mnist-sweep" if on_gpu else "sweep"]:
        job = JOBS[name] | {"device": arguments.device} | ({"local_epochs": 5} if on_gpu else {})
        compare(name, job, arguments.repeats, arguments.without)


if __name__ == "__main__":
    main()
