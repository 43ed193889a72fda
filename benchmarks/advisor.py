"""The learning rate that `widefed.advise` recommends, against the best of a 13-point grid.

    python benchmarks/advisor.py [--settling] [--grids FILE.json] [TASK ...]

WIDEFED_DATA must hold mnist/, fashion-mnist/ and heart/heart.csv. The grids take most of the time, so
`--grids` keeps them in a file. It exits with status 1 if fewer than 10 in 12 tasks are met, if a run diverges
or collapses, or if the advice costs over a quarter of the grid.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from advisor_tasks import REPORTED, SETTLING, task

import widefed

LRS = [0.001 * 2**step for step in range(13)]
SEEDS = [0, 1, 2]
COMMON = {"algorithm": "fedavg", "rounds": 50, "eval_every": 50, "progress": False}


def accuracies(runs):
    """A run that diverges scores 0."""
    return runs["test_accuracy"].fillna(0).tolist()


def grid_of(name):
    """The test accuracy by learning rate and seed, and the local work that the advisor must keep."""
    sweep = widefed.sweep(**task(name), **COMMON, vary={"lr": LRS, "seed": SEEDS})
    settings = sweep.results[0].settings
    work = {key: settings[key] for key in ("local_epochs", "local_steps") if key in settings}
    return {"accuracies": np.reshape(accuracies(sweep.runs), (len(LRS), -1)).tolist(), "work": work}


def advised(name, work):
    """For each seed, the learning rate, its test accuracy, and the advice's share of the grid's gradients."""
    for seed in SEEDS:
        settings = task(name) | COMMON | work | {"seed": seed}
        advice = widefed.advise(**settings).summary
        runs = widefed.sweep(**settings, vary={"lr": [advice["recommended"]["lr"]]}).runs
        cost = advice["gradients"]
        share = (cost["measuring"] + cost["pilot"]) / (len(LRS) * cost["one_run"])
        yield runs["lr"][0], accuracies(runs)[0], share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--settling", action="store_true", help="the tasks that the method was developed on")
    parser.add_argument("--grids", type=Path)
    parser.add_argument("--grids-only", action="store_true")
    options = parser.parse_args()
    names = options.tasks or (SETTLING if options.settling else REPORTED)
    grids = json.loads(options.grids.read_text()) if options.grids and options.grids.exists() else {}
    met, safe = 0, True
    print("| Task | Grid's best lr | Its accuracy | Advised lr | Its accuracy | Difference | Met | Cost |")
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
        lrs, scores, costs = np.array(list(advised(name, grids[name]["work"]))).T
        differences = 100 * scores - grid[best]
        error = differences.std(ddof=1) / np.sqrt(len(SEEDS))
        within = differences.mean() >= -max(1, error)
        met += within
        safe &= 100 * scores.min() > grid[best].mean() / 2 and costs.mean() <= 0.25
        cells = [
            name,
            f"{LRS[best]:g}",
            f"{grid[best].mean():.1f}%",
            ", ".join(f"{lr:g}" for lr in lrs),
            f"{scores.mean():.1%}",
            f"{differences.mean():+.1f} ± {error:.1f}",
            "yes" if within else "**no**",
        ]
        print("|", " | ".join(cells), f"| {costs.mean():.0%} |", flush=True)
    return int(not options.grids_only and not (safe and 12 * met >= 10 * len(names)))


if __name__ == "__main__":
    sys.exit(main())
