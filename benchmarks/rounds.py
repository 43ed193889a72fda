"""A round in widefed against one in the plain PyTorch loop, on the jobs of jobs.py.

    python benchmarks/rounds.py [JOB... | ten | other] [--only widefed|loop] [--no-kernels]

A round's time is the median without evaluation and without the first round. The ratio is the loop's time over
widefed's. Start-up runs from having imported PyTorch to the end of widefed's first round, less one round. Its
limit is two of the loop's rounds plus 2 s. Run it on an idle Linux machine. `taskset` gives it fewer cores.
"""

import argparse
import statistics
from functools import partial
from typing import Any

from interleaving import Measured, interleave, print_header, print_row
from jobs import JOBS, OTHER, TEN
from sides import in_loop, in_widefed

GROUPS = {"ten": TEN, "other": OTHER}


def level(summary: dict[str, Any]) -> str:
    steps = [f"{each['to']} ({each['reason']})" for each in summary["fallbacks"]]
    return "; ".join(steps) or summary["executor_reason"]


def cells(loop: Measured | None = None, widefed: Measured | None = None) -> list[str]:
    return [
        f"{1000 * loop.seconds:,.1f}" if loop else "",
        f"{1000 * widefed.seconds:,.1f}" if widefed else "",
        f"{loop.seconds / widefed.seconds:.2f}×" if loop and widefed else "",
        f"{widefed.start_up:.1f}" if widefed else "",
        f"{2 * loop.seconds + 2:.1f}" if loop else "",
        level(widefed.facts) if widefed else "",
    ]


def compare(names: list[str], given: argparse.Namespace) -> None:
    print_header("Job", "Loop (ms)", "widefed (ms)", "Ratio", "Start-up (s)", "Its limit (s)", "Level")
    ratios = {}
    for name in names:
        sides = {
            "loop": partial(in_loop, JOBS[name]),
            "widefed": partial(in_widefed, JOBS[name], own_kernels=not given.no_kernels),
        }
        sides = {given.only: sides[given.only]} if given.only else sides
        try:
            measured = dict(zip(sides, interleave(*sides.values(), seconds=given.seconds), strict=True))
        except EOFError:  # The side has printed its error. The other jobs are still worth having.
            print_row([name, *[""] * 5, "failed"])
            ratios[name] = None
            continue
        print_row([name, *cells(**measured)])
        if not given.only:
            ratios[name] = measured["loop"].seconds / measured["widefed"].seconds
    if len(ratios) > 1 and all(ratios.values()):
        worst = min(ratios, key=ratios.get)
        mean = statistics.geometric_mean(ratios.values())
        print(f"\nThe geometric mean is {mean:.2f}×, and the worst case is {ratios[worst]:.2f}×, on {worst}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--only", choices=["widefed", "loop"])
    parser.add_argument("--no-kernels", action="store_true", help="run widefed without its own kernels")
    parser.add_argument("--seconds", type=float, default=3.0, help="the least time to measure a job for")
    given = parser.parse_args()
    if unknown := set(given.jobs) - JOBS.keys() - GROUPS.keys():
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    for title, group in GROUPS.items():
        if names := [name for name in group if not given.jobs or {name, title} & set(given.jobs)]:
            compare(names, given)


if __name__ == "__main__":
    main()
