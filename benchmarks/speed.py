"""Whole jobs in widefed, the plain PyTorch loop, pfl-research and Flower, back to back on this machine.

    python benchmarks/speed.py [JOB...] [--device cuda] [--repeats 2] [--without flower]

It prints Markdown tables. docs/performance.md explains the method. It needs Linux, with `unshare` and `ip`.
"""

import argparse
import itertools
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from interleaving import print_header, print_row
from jobs import TEN, Job
from loop import CORES
from loop_client import prefers_channels_last
from named_jobs import CNN1, CNN2, DIGITS, MLP2, NamedJob
from simulators import Simulator, Timings, measure, python_for

# Each job, and its number of rounds.
JOBS = {
    "mlp-adam": (TEN["mlp-adam"], 12),
    "lenet-cifar": (TEN["lenet-cifar"], 12),
    "resnet8-bn": (TEN["resnet8-bn"], 12),
    "mlp2": (MLP2, 10),
    "cnn1": (CNN1, 5),
    "cnn2": (CNN2, 5),
    "sweep": (DIGITS, 50),
    "mnist-sweep": (MLP2, 10),
}
DEFAULT_JOBS = {
    "cpu": ["mlp-adam", "lenet-cifar", "resnet8-bn", "cnn2"],
    "cuda": ["mlp-adam", "lenet-cifar", "resnet8-bn", "mlp2", "cnn1", "cnn2", "mnist-sweep"],
}
# Accuracy is reported for the runs at the job's own learning rate.
GRID = {"lrs": [0.003, 0.01, 0.02, 0.03, 0.05, 0.1], "seeds": [0, 1, 2, 3, 4]}


def simulators_for(name: str, job: Job, device: str) -> list[Simulator]:
    """A peer uses the cores as processes if it can, and otherwise as threads."""
    workers = min(CORES, job.config.per_round or job.clients)
    if name == "sweep":
        peers = [("loop", CORES, 1)]
    elif device == "cuda":
        peers = [("loop", 1, 1), ("pfl", 1, 1), ("flower", workers, 1)]
    else:
        peers = [(peer, workers, CORES // workers) for peer in ("loop", "pfl", "flower")]
    return [Simulator("widefed", threads=CORES), *itertools.starmap(Simulator, peers)]


def timings_of(name: str, job: Job, rounds: int, given: argparse.Namespace) -> dict[Simulator, Timings]:
    simulators = [each for each in simulators_for(name, job, given.device) if each.name not in given.without]
    pythons = {each: python_for(each.name, given.peers) for each in simulators}
    # The layout is chosen here, so that choosing it is no part of a peer's start-up.
    batch = job.data().train[0][: job.config.batch_size].to(given.device)
    plan = {"rounds": rounds, "device": given.device, "lrs": [job.config.lr], "seeds": [0]}
    plan["channels_last"] = prefers_channels_last(job.model().to(given.device), batch, len(batch))
    timings = {each: Timings() for each in simulators}
    # Repeats are interleaved, so that a slow period of the machine affects all simulators alike.
    for _, simulator in itertools.product(range(given.repeats), simulators):
        sweeps = name == "sweep" or (name == "mnist-sweep" and simulator.name == "widefed")
        measure(simulator, pythons[simulator], job, plan | (GRID if sweeps else {}), timings[simulator])
    return timings


def compare(name: str, given: argparse.Namespace) -> None:
    job, rounds = JOBS[name]
    rounds = given.rounds or rounds
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(job, NamedJob):
            job = replace(job, arrays=Path(folder))
            job.save_arrays()
        if name == "cnn2" and given.device == "cuda":
            job = replace(job, config=replace(job.config, epochs=5))
        timings = timings_of(name, job, rounds, given)

    title = f"`{name}`, E={job.config.epochs}, {rounds} rounds on {given.device}"
    print_header(
        title, "Round (s)", "Ratio", "Start-up (s)", "Whole job (s)", "Ratio", "Memory (GB)", "Accuracy"
    )
    ours = next(iter(timings.values()))
    for simulator, timing in timings.items():
        a_round, whole = timing.median("rounds"), timing.median("whole")
        cells = [str(simulator), f"{a_round:.3g}", f"{a_round / ours.median('rounds'):.2f}×"]
        cells += [f"{timing.median('start_up'):.1f}", f"{whole:.1f}", f"{whole / ours.median('whole'):.2f}×"]
        accuracy = f"{statistics.mean(timing.accuracies):.1%}" if timing.accuracies else ""
        print_row([*cells, f"{timing.peak_bytes / 1e9:.2f}", accuracy])
    if name == "mnist-sweep":
        print(f"\nwidefed's row is {len(GRID['lrs']) * len(GRID['seeds'])} runs, and a peer's row is one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", choices=DEFAULT_JOBS, default="cpu")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="in place of each job's own number; at least 2")
    parser.add_argument("--without", nargs="*", default=[], choices=["loop", "pfl", "flower"])
    peers = Path(__file__).parents[1] / ".venv-peers"
    parser.add_argument("--peers", type=Path, default=peers, help="the folder for the peers' environments")
    given = parser.parse_args()
    if unknown := set(given.jobs) - JOBS.keys():
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # As a peer's process has, for choosing its layout.
    for name in given.jobs or DEFAULT_JOBS[given.device]:
        compare(name, given)


if __name__ == "__main__":
    main()
