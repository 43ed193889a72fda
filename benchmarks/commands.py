"""Time sweep, compare, advise, predict and report, as multiples of `python -c "import torch"`.

python benchmarks/commands.py [sweep compare advise predict report]

A command is timed from launch to exit. A call from Python is timed in this process, after its imports.
Both write all their files.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from interleaving import print_header, print_row

import widefed
from widefed.cli.reporting import write_report_on

COMMANDS = ("sweep", "compare", "advise", "predict", "report")
LRS = [0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3]


@dataclass(frozen=True)
class Case:
    description: str
    arguments: list[object]  # Of the command, without --out.
    call: Callable[..., object]  # It takes `out`.
    suffix: str = ""  # Of `out`.


def write_table(folder: Path, rows: int, sites: int) -> dict[str, Any]:
    """20 numbers, a category and a 0/1 target, at sites of unequal size whose inputs are shifted."""
    rng, path = np.random.default_rng(0), folder / f"{rows}-rows.csv"
    site = rng.choice(sites, rows, p=rng.dirichlet(np.full(sites, 10)))
    inputs = rng.normal(size=(rows, 20)) + rng.normal(0, 0.5, (sites, 20))[site]
    target = inputs[:, :5].sum(1) + inputs[:, 5] * inputs[:, 6] + rng.normal(size=rows) > 0
    frame = pd.DataFrame(inputs.round(3)).add_prefix("x")
    frame.assign(kind=rng.choice(list("abcde"), rows), site=site, y=target).to_csv(path, index=False)
    return {"data": path, "target": "y", "client_column": "site"}


def study(command: str, description: str, vary: dict[str, Any] | None = None, **settings: Any) -> Case:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += [f"--vary={name}={','.join(map(str, values))}" for name, values in (vary or {}).items()]
    grid = {"vary": vary} if vary else {}
    return Case(description, flags, partial(getattr(widefed, command), **settings, **grid, progress=False))


def cases(command: str, folder: Path) -> Iterator[Case]:
    """A small input and a large one. The runs that `predict` and `report` read are trained untimed."""
    small, large = write_table(folder, 800, 4), write_table(folder, 20_000, 40)
    many = {"batch_size": [10, 50], "lr": LRS, "seed": range(10)}
    if command == "sweep":
        yield study(command, "digits, 6 runs of 20 rounds", {"lr": LRS[::4], "seed": range(2)}, rounds=20)
        yield study(command, "digits, 200 runs of 10 rounds", many, rounds=10)
    elif command == "compare":
        yield study(command, "800 rows at 4 sites, 10 seeds of 20 rounds", **small, rounds=20)
        description = "20,000 rows at 40 sites, 5 seeds of 10 rounds, with F1"
        yield study(command, description, **large, rounds=10, metrics="f1")
    elif command == "advise":
        yield study(command, "digits, for 20 rounds", rounds=20)
        sites = write_table(folder, 50_000, 1000)
        yield study(command, "50,000 rows at 1,000 sites, for 20 rounds", **sites, per_round=20, rounds=20)
    elif command == "predict":
        trained = widefed.run(**small, rounds=1, out=folder / "run", progress=False).folder
        for rows in (100, 500_000):
            path = write_table(folder, rows, 4)["data"]
            call = partial(widefed.predict, trained, path, progress=False)
            yield Case(f"a CSV of {rows:,} rows", [trained, path], call, ".csv")
    else:
        run = widefed.run(rounds=20, out=folder / "run", progress=False).folder
        sweep = widefed.sweep(vary=many, rounds=3, out=folder / "sweep", progress=False).folder
        for description, source in (("a run of 20 rounds", run), ("a sweep of 200 runs", sweep)):
            yield Case(
                description, [source], partial(write_report_on, [source], target_accuracy=None), ".html"
            )


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def python(*arguments: object) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def main(commands: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        # This loads what PyTorch and widefed import on first use, and puts their files in the disk's cache.
        widefed.run(rounds=1, out=Path(name) / "first", progress=False)
        unit = statistics.median(seconds(partial(python, "-c", "import torch")) for _ in range(3))
        print(f"`import torch` takes {unit:.2f} s.")
        print_header("Command", "Input", "From the command line", "From Python")
        for command in commands:
            folder = Path(name) / command
            folder.mkdir()
            for number, case in enumerate(cases(command, folder)):
                first, second = (folder / f"{way}-{number}{case.suffix}" for way in ("command", "python"))
                launch = partial(python, "-m", "widefed", command, *case.arguments, "--out", first)
                times = seconds(launch), seconds(partial(case.call, out=second))
                print_row([command, case.description, *(f"{each / unit:.2f}×" for each in times)])


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(COMMANDS):
        sys.exit(f"Choose among {', '.join(COMMANDS)}, not {min(unknown)}.")
    main(sys.argv[1:] or list(COMMANDS))
