"""What a round of each algorithm and stage costs, relative to FedAvg's, on the mlp2 benchmark.

    python benchmarks/algorithms.py [--device cuda]

It exits 1 if one is over its limit.
"""

import argparse
import sys

from interleaving import print_header, print_row
from sides import compare_on_mnist

BENCHMARK = {"model": "mlp2", "local_epochs": 5, "lr": 0.01}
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
    ({"aggregate": "median"}, None),
    ({"aggregate": "krum"}, None),
    ({"aggregate": "geometric-median"}, None),
    ({"compress": "topk"}, None),
    ({"compress": "quantize"}, None),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limited", action="store_true", help="only the cases that have a limit")
    options = parser.parse_args()
    cases = [(settings, limit) for settings, limit in CASES if limit or not options.limited]
    print_header("Settings", "Round (s)", "Against FedAvg", "Limit")
    passed = True
    for changes, limit in cases:
        fedavg, seconds = compare_on_mnist(BENCHMARK | {"device": options.device}, changes)
        passed &= not limit or seconds <= limit * fedavg
        (name,) = changes.values()
        print_row([f"`{name}`", f"{seconds:.3f}", f"{seconds / fedavg:.2f}×", f"{limit:g}×" if limit else ""])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
