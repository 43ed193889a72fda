"""FedAvg as a researcher would write it in PyTorch alone. A sweep's runs go in turn or to a pool."""

import itertools
import multiprocessing

import torch
from workload import JOB, Stopwatch, accuracy, build_model, train_client


def train(lr, seed):
    torch.set_num_threads(JOB.threads)
    net, stopwatch = build_model(seed), Stopwatch()
    weights = [parameter.detach() for parameter in net.parameters()]
    shared = [tensor.clone() for tensor in weights]
    for _ in range(JOB.rounds):
        stopwatch.start_round()
        sums, examples = [torch.zeros_like(tensor) for tensor in weights], 0
        for client in torch.randperm(JOB.clients)[: JOB.per_round].tolist():
            torch._foreach_copy_(weights, shared)
            size = train_client(net, client, lr)
            torch._foreach_add_(sums, weights, alpha=size)
            examples += size
        shared = torch._foreach_div(sums, examples)
        stopwatch.end_round()
        torch._foreach_copy_(weights, shared)
        stopwatch.accuracies = [accuracy(net)]
    return stopwatch


if __name__ == "__main__":
    grid = list(itertools.product(JOB.lrs, JOB.seeds))
    if JOB.workers == 1:
        stopwatches = list(itertools.starmap(train, grid))
    else:
        with multiprocessing.get_context("spawn" if JOB.device == "cuda" else "fork").Pool(
            JOB.workers
        ) as pool:
            stopwatches = pool.starmap(train, grid, chunksize=1)
    total = stopwatches[0]
    # Runs side by side share the time, as those in one of widefed's stacks do.
    total.seconds = [seconds / JOB.workers for stopwatch in stopwatches for seconds in stopwatch.seconds]
    total.accuracies = [
        stopwatch.accuracies[0] for stopwatch, (lr, _) in zip(stopwatches, grid, strict=True) if lr == 0.01
    ]
    total.save()
