"""The rate that `widefed.advise` recommends, against the best of a 13-point grid.

    python benchmarks/advisor.py [--settling] [--grids FILE.json] [TASK ...]

WIDEFED_DATA must hold mnist/, fashion-mnist/ and heart/heart.csv. The grids take most of the time, so
`--grids` keeps them in a file. It exits 1 if under 10 in 12 tasks are met, a run diverges or collapses, or
advice costs over a quarter.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from advisor_tasks import REPORTED, SETTLING, task

import widefed

RATES = [0.001 * 2**step for step in range(13)]
SEEDS = [0, 1, 2]
COMMON = {"algorithm": "fedavg", "rounds": 50, "eval_every": 50, "progress": False}


def accuracies(runs):
    """A run that diverges scores 0."""
    return runs["test_accuracy"].fillna(0).tolist()


def grid_of(name):
    """For each rate, each seed's test accuracy; and the local work, which the advisor must keep."""
    sweep = widefed.sweep(**task(name), **COMMON, vary={"lr": RATES, "seed": SEEDS})
    work = {
        key: value
        for key, value in sweep.results[0].settings.items()
        if key in ("local_epochs", "local_steps")
    }
    return {"accuracies": np.reshape(accuracies(sweep.runs), (len(RATES), -1)).tolist(), "work": work}


def advised(name, work):
    """For each seed: the rate, its test accuracy, and the advice's gradients as a share of the grid's."""
    for seed in SEEDS:
        settings = task(name) | COMMON | work | {"seed": seed}
        advice = widefed.advise(**settings).summary
        runs = widefed.sweep(**settings, vary={"lr": [advice["recommended"]["lr"]]}).runs
        cost = advice["gradients"]
        yield (
            runs["lr"][0],
            accuracies(runs)[0],
            (cost["measuring"] + cost["pilot"]) / (len(RATES) * cost["one_run"]),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--settling", action="store_true", help="the tasks that the method was settled on")
    parser.add_argument("--grids", type=Path)
    parser.add_argument("--grids-only", action="store_true")
    options = parser.parse_args()
    names = options.tasks or (SETTLING if options.settling else REPORTED)
    grids = json.loads(options.grids.read_text()) if options.grids and options.grids.exists() else {}
    met, sound = 0, True
    print(
        "| Task | Grid's best rate | Its accuracy | Advised rates | Their accuracy | Difference | Met | "
        "Cost |"
    )
    print("| --- " * 8 + "|")
    for name in names:
        if name not in grids:
            grids[name] = grid_of(name)
            if options.grids:
                options.grids.write_text(json.dumps(grids))
        if options.grids_only:
            continue
        grid = 100 * np.array(grids[name]["accuracies"])
        best = grid.mean(1).argmax()
        rates, scores, costs = np.array(list(advised(name, grids[name]["work"]))).T
        differences = 100 * scores - grid[best]
        error = differences.std(ddof=1) / np.sqrt(len(SEEDS))
        within = differences.mean() >= -max(1, error)
        met, sound = (
            met + within,
            sound and 100 * scores.min() > grid[best].mean() / 2 and costs.mean() <= 0.25,
        )
        cells = [
            name,
            f"{RATES[best]:g}",
            f"{grid[best].mean():.1f}%",
            ", ".join(f"{rate:g}" for rate in rates),
        ]
        cells += [
            f"{scores.mean():.1%}",
            f"{differences.mean():+.1f} ± {error:.1f}",
            "yes" if within else "**no**",
        ]
        print("|", " | ".join(cells), f"| {costs.mean():.0%} |", flush=True)
    return int(not options.grids_only and not (sound and 12 * met >= 10 * len(names)))


if __name__ == "__main__":
    sys.exit(main())
