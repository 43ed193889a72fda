"""The commands."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

from widefed.cli.flags import with_setting_flags
from widefed.cli.job import DONE, leads, new_folder, own_new_folder, run_job
from widefed.errors import printable
from widefed.research.flow.settings import EXPERIMENTS
from widefed.research.reproduce import catalogue
from widefed.version import __version__

app = App(
    name="widefed",
    help="Fast federated learning experiments.",
    help_format="plaintext",
    version=__version__,
    group_arguments=Group("Arguments", sort_key=-1),
    group_parameters=Group("Options", sort_key=0),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)


@app.command(sort_key=1)
@with_setting_flags
def run(file: Path | None = None, /, *, out: Path | None = None, **settings: Any) -> int:
    """Train one model by federated learning.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        out: A new folder for the results (default: one under runs/).
    """
    from widefed import api

    folder = out or new_folder()
    return run_job(folder, lambda display: api.run(file, out=folder, progress=display, **settings))


@app.command(sort_key=2)
@with_setting_flags
def compare(
    file: Path | None = None, /, *, seeds: int | None = None, out: Path | None = None, **settings: Any
) -> int:
    """Is federating worth it? Train federated, pooled, and each client alone.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        seeds: How many seeds to repeat it all for (default 10, or 5 for large data).
        out: A new folder for the results (default: one under runs/).
    """
    from widefed import api

    folder = out or new_folder()
    return run_job(
        folder, lambda display: api.compare(file, seeds=seeds, out=folder, progress=display, **settings)
    )


@app.command(sort_key=3)
@with_setting_flags
def sweep(
    file: Path | None = None,
    /,
    *,
    vary: Annotated[list[str] | None, Parameter(json_list=False, metavar="SETTING=A,B")] = None,
    target_accuracy: float | None = None,
    out: Path | None = None,
    **settings: Any,
) -> int:
    """Train a grid of runs as one job.

    Args:
        file: A TOML file of settings, perhaps with a [vary] table. Flags override it.
        vary: A setting and its values, as in lr=0.01,0.1, seed=0-4 or partition.alpha=0.1,1. Repeat it for a
        grid. target_accuracy: The test accuracy to count rounds to, such as 0.95 (default: near the best).
        out: A new folder for the results (default: one under runs/).
    """
    from widefed import api
    from widefed.studies.sweep.grid import read_vary_flags

    folder, grid = out or new_folder(), read_vary_flags(vary or ())
    return run_job(
        folder,
        lambda display: api.sweep(
            file, vary=grid, target_accuracy=target_accuracy, out=folder, progress=display, **settings
        ),
    )


@app.command(sort_key=4)
@with_setting_flags
def advise(
    file: Path | None = None,
    /,
    *,
    round_cost: float | None = None,
    beta: float | None = None,
    epsilon: float | None = None,
    out: Path | None = None,
    **settings: Any,
) -> int:
    """Measure the problem, and recommend a rate, local steps and an algorithm.

    Settings that you give stay fixed.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        round_cost: What a round of communication costs, in local steps (default 100).
        beta: The β for which the smallest κ is reported (default √2).
        epsilon: The error to count the rounds to (default: a tenth of the first).
        out: A new folder for the results (default: one under runs/).
    """
    from widefed import api

    folder = out or new_folder()
    return run_job(
        folder,
        lambda display: api.advise(
            file, round_cost=round_cost, beta=beta, epsilon=epsilon, out=folder, progress=display, **settings
        ),
    )


@app.command(sort_key=5)
def resume(folder: Path, /, *, rounds: int | None = None, device: str | None = None) -> int:
    """Continue a run, a sweep or a reproduction, or extend a run or a sweep.

    Args:
        folder: Its folder.
        rounds: A new total number of rounds.
        device: auto, cpu or cuda, to move the run.
    """
    from widefed import api

    return run_job(folder, lambda display: api.resume(folder, rounds=rounds, device=device, progress=display))


@app.command(sort_key=6)
def predict(
    folder: Path,
    file: Path,
    /,
    *,
    out: Path,
    model: str | None = None,
    client: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    missing: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
) -> int:
    """Apply a trained model to a new file.

    Args:
        folder: The folder of a run or a comparison.
        file: The new examples, in the format of the training data. Columns may come in any order.
        out: The CSV file to write, with the answer in column prediction.
        model: file.py:name, if the model's code has moved or the run was given it from Python.
        client: Whose personal model to use, in place of the global one.
        encoding: Of a CSV or TSV file, such as cp1252 (default utf-8).
        sheet: Of a workbook.
        decimal: point or comma, where the file leaves it open.
        dates: day-first or month-first, where the file leaves it open.
        missing: What else means no value in this file.
    """
    from widefed import api
    from widefed.callbacks.progress_bar import ProgressBar

    if not leads():
        return DONE
    reading = {"encoding": encoding, "sheet": sheet, "decimal": decimal, "dates": dates, "missing": missing}
    with ProgressBar(log=True) as display:
        table = api.predict(folder, file, out=out, model=model, client=client, progress=display, **reading)
    print(f"{len(table):,} prediction{'s' * (len(table) > 1)}: {out}")
    return DONE


@app.command(sort_key=7)
def report(
    *folders: Annotated[Path, Parameter(required=True)],
    out: Path | None = None,
    target_accuracy: float | None = None,
) -> int:
    """Write one HTML page for runs, a sweep, a comparison, advice or a reproduction.

    Args:
        folders: The runs' folders. A run may be unfinished.
        out: An .html file, or a folder for report.html (default: the run's own, or a new one under runs/).
        target_accuracy: For a sweep, the test accuracy to count rounds to.
    """
    from widefed.cli.reporting import report_on

    if not leads():
        return DONE
    several = len({folder.resolve() for folder in folders}) > 1
    page = report_on(folders, out or (own_new_folder() if several else folders[0]), target_accuracy)
    print(f"Report: {page}")
    return DONE


@app.command(sort_key=9)
def reproduce(
    name: str | None = None,
    /,
    *,
    quick: Annotated[bool, Parameter(show_default=False)] = False,
    only: str | None = None,
    estimate: Annotated[bool, Parameter(show_default=False)] = False,
    device: str | None = None,
    out: Path | None = None,
) -> int:
    """Run a published experiment, and set its figures beside ours.

    Args:
        name: thesis, lecture, mcmahan or wide. Without it, they are listed.
        quick: A small version that needs no download. What it shrinks is not judged.
        only: Run only the jobs whose names have these words, as in mlp1,cnn1-sgd.
        estimate: Only list the jobs, and how long they would take here.
        device: auto, cpu or cuda.
        out: A new folder, or one with this experiment in it, to go on there (default: one under runs/).
    """
    if name is None:
        for each, summary in catalogue.EXPERIMENTS.items():
            print(f"{each:<8} {summary}")
        print("\nRun one with: widefed reproduce NAME [--quick] [--estimate]")
        return DONE
    catalogue.require_experiment(name)
    from widefed.api import reproducing
    from widefed.callbacks.progress_bar import ProgressBar

    folder, entries = out or own_new_folder(), reproducing.entries_of_only(only)
    shelf = reproducing.plan(name, folder.expanduser(), quick, entries)
    if not estimate:
        return run_job(folder, lambda display: reproducing.run_reproduction(shelf, entries, device, display))
    with ProgressBar(log=True) as display:
        reproducing.announce_time(shelf, entries, device, display)
    return DONE


@app.command(sort_key=10)
@with_setting_flags
def deploy(
    file: Path | None = None,
    /,
    *,
    out: Path,
    sites: str | None = None,
    wait: float | None = None,
    **settings: Any,
) -> int:
    """Write a Flower app that trains on real sites, each with its own table.

    data shows the columns, and lists the categories and classes. Those lists go into the app, and its rows do
    not. Settings for personal models, privacy, compression, unreliable clients, partitions and test files do
    not deploy.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        out: A new folder for the app.
        sites: Their names, as in north,south (default: the clients of data).
        wait: The seconds that a site has for each answer (default 600).
    """
    from widefed import api
    from widefed.callbacks.progress_bar import ProgressBar

    with ProgressBar(log=True) as display:
        names = api.deploy(file, out=out, sites=sites, wait=wait, progress=display, **settings)
    print(printable(f"Sites: {', '.join(map(repr, names))}"))
    print(f"To run it: flwr run {shlex.quote(str(out))} CONNECTION --stream")
    return DONE


flow_app = App(
    name="flow", help="Experiments on wide networks: gradient flow, its limit and a certificate.", sort_key=8
)
app.command(flow_app)


def _add_experiment(name: str, position: int) -> None:
    def experiment(file: Path | None = None, /, *, out: Path | None = None, **settings: Any) -> int:
        from widefed import api

        folder = out or new_folder()
        return run_job(folder, lambda display: api.flow(name, file, out=folder, progress=display, **settings))

    summary = EXPERIMENTS[name].__doc__
    experiment.__doc__ = (
        f"{summary}\n\nArgs:\n    file: A TOML file of these settings. Flags override it."
        "\n    out: A new folder for the results (default: one under runs/)."
    )
    flow_app.command(with_setting_flags(experiment, EXPERIMENTS[name]), name=name, sort_key=position)


for _position, _name in enumerate(EXPERIMENTS):
    _add_experiment(_name, _position)
