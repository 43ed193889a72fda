"""100,000 clients of 20 generated examples with 64 features, on mlp1.

    python benchmarks/scale.py

It exits 1 if memory passes 4 GB or grows with rounds, or if a round's time grows with idle clients or
faster than its cohort. It needs Linux.
"""

import resource
import sys
import tempfile

import psutil
import torch

import widefed
from widefed.reporter import Reporter

# Timings on a shared machine differ by this much from one run to the next.
NOISE = 1.3


def generate(clients):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(clients, 20, 64, generator=generator)
    labels = (inputs @ torch.randn(64, 10, generator=generator)).argmax(-1)
    return list(zip(inputs, labels, strict=True))


class Memory(Reporter):
    def __init__(self):
        self.by_round = {}

    def progress(self, metrics):
        self.by_round[metrics["round"]] = psutil.Process().memory_info().rss / 1e9


def main():
    data, memory = generate(100_000), Memory()
    job = {"model": "mlp1", "device": "cpu", "eval_every": 100}
    with tempfile.TemporaryDirectory() as folder:
        result = widefed.run(**job, data=data, per_round=1000, rounds=2000, out=folder, progress=memory)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    early, late = memory.by_round[100], memory.by_round[2000]
    print(
        f"100,000 clients, 1,000 a round: {result.metrics['train_seconds'].median():.3f} s a round, peak "
        f"{peak:.2f} GB; {early:.3f} GB at round 100 and {late:.3f} GB at round 2,000\n"
    )

    print("| Clients | Cohort | Round (ms) | For each member (µs) |\n| --- | --- | --- | --- |")
    each = {}
    for clients, cohort in [(100_000, 100), (100_000, 1000), (100_000, 10_000), (10_000, 1000), (1000, 1000)]:
        metrics = widefed.run(
            **job, data=data[:clients], per_round=cohort, rounds=100_000 // cohort, progress=False
        ).metrics
        seconds = metrics["train_seconds"].quantile(0.25)
        each[clients, cohort] = seconds / cohort
        print(
            f"| {clients:,} | {cohort:,} | {1e3 * seconds:.1f} | {1e6 * seconds / cohort:.0f} |", flush=True
        )
    ignores_idle = each[100_000, 1000] <= NOISE * each[1000, 1000]
    linear = each[100_000, 10_000] <= NOISE * each[100_000, 100]
    return 0 if peak < 4 and late <= 1.02 * early and ignores_idle and linear else 1


if __name__ == "__main__":
    sys.exit(main())
