"""What a round of each algorithm and stage costs, relative to FedAvg's, on the mlp2 benchmark.

    python benchmarks/algorithms.py [--device cuda]

It exits 1 if one is over its limit.
"""

import argparse
import sys
from pathlib import Path

from executors import seconds_per_round

BENCHMARK = {"model": "mlp2", "local_epochs": 5, "lr": 0.01}
EXAMPLE = Path(__file__).parents[1] / "examples" / "fedsam.py"
# Settings, and the most that they may cost.
CASES = [
    ({"algorithm": "fedprox"}, 1.5),
    ({"algorithm": "fedavgm"}, 1.5),
    ({"algorithm": "fedadam"}, 1.5),
    ({"algorithm": "fedyogi"}, 1.5),
    ({"algorithm": "fedadagrad"}, 1.5),
    ({"algorithm": "scaffold"}, 2),
    ({"algorithm": "feddyn"}, None),
    ({"algorithm": "fednova"}, None),
    ({"algorithm": "best-client"}, None),
    ({"algorithm": "fedper"}, None),
    ({"algorithm": "ditto"}, None),
    ({"algorithm": f"{EXAMPLE}:FedSAM"}, None),
    ({"aggregate": "median"}, None),
    ({"aggregate": "krum"}, None),
    ({"aggregate": "geometric-median"}, None),
    ({"compress": "topk"}, None),
    ({"compress": "quantize"}, None),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--limited", action="store_true", help="only the cases that have a limit")
    options = parser.parse_args()
    cases = [(settings, limit) for settings, limit in CASES if limit or not options.limited]
    base = BENCHMARK | {"device": options.device}
    fedavg, *others = seconds_per_round(base, *(base | each for each, _ in cases), repeats=options.repeats)
    print("| Settings | Round (s) | Against FedAvg | Limit |\n| --- | --- | --- | --- |")
    print(f"| `fedavg` | {fedavg:.3f} | 1.00× | |")
    for (settings, limit), seconds in zip(cases, others, strict=True):
        name = Path(*settings.values()).name
        print(f"| `{name}` | {seconds:.3f} | {seconds / fedavg:.2f}× | {f'{limit:g}×' if limit else ''} |")
    return int(
        any(limit and seconds > limit * fedavg for (_, limit), seconds in zip(cases, others, strict=True))
    )


if __name__ == "__main__":
    sys.exit(main())
