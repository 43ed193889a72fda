"""FedAvg in the plain loop. One run shares its clients among the processes, and a sweep shares its runs."""

import itertools
import multiprocessing
from dataclasses import replace

import torch
from loop import Loop
from workload import JOB, PLAN, SCORED_AT_ONCE, Stopwatch, data, peers_model


def train(lr, seed, processes=1):
    config, stopwatch = replace(JOB.config, lr=lr, seed=seed), Stopwatch()
    with Loop(
        peers_model(seed), data(), config, processes, processes * PLAN.threads, PLAN.channels_last
    ) as loop:
        for _ in range(PLAN.rounds):
            stopwatch.start_round()
            loop.round()
            stopwatch.end_round()
            stopwatch.accuracies = [loop.accuracy("test", SCORED_AT_ONCE)] if JOB.test_rows else []
    return stopwatch


if __name__ == "__main__":
    torch.set_num_threads(1)
    grid = list(itertools.product(PLAN.lrs, PLAN.seeds))
    if len(grid) == 1:
        total = train(*grid[0], PLAN.workers)
    else:
        with multiprocessing.get_context("spawn" if PLAN.device == "cuda" else "fork").Pool(
            PLAN.workers
        ) as pool:
            runs = dict(zip(grid, pool.starmap(train, grid, chunksize=1), strict=True))
        total = runs[grid[0]]
        # Runs side by side share the time, as those in one of widefed's stacks do.
        total.seconds = [seconds / PLAN.workers for run in runs.values() for seconds in run.seconds]
        total.accuracies = [run.accuracies[0] for (lr, _), run in runs.items() if lr == JOB.config.lr]
    total.save()
