"""The commands. Their docstrings are the help, which keeps their line breaks, so no entry may wrap."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter

import widefed
from widefed.callbacks.progress_bar import ProgressBar
from widefed.cli.flags import offering, with_setting_flags
from widefed.cli.job import DONE, is_first_rank, run_job, start_job, timestamped_folder
from widefed.errors import printable
from widefed.imports import importing
from widefed.research.flow.settings import EXPERIMENTS
from widefed.research.reproduce import catalogue
from widefed.text import count

app = App(
    name="widefed",
    help="Fast federated learning experiments.",
    help_format="plaintext",
    version=widefed.__version__,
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
    return start_job(widefed.run, file, out=out, **settings)


@app.command(sort_key=2)
@with_setting_flags
def compare(
    file: Path | None = None,
    /,
    *,
    seeds: int | None = None,
    tune: Annotated[bool | None, Parameter(negative="--no-tune")] = None,
    out: Path | None = None,
    **settings: Any,
) -> int:
    """Compare federated training with training on pooled data and with each client alone.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        seeds: How many seeds to repeat the comparison with (default 10, or 5 for large data).
        tune: Whether each way chooses, on validation rows, the settings that you leave out.
        out: A new folder for the results (default: one under runs/).
    """
    return start_job(widefed.compare, file, seeds=seeds, tune=tune, out=out, **settings)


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
        vary: A setting and its values: lr=0.01,0.1, seed=0-4 or partition.alpha=0.1,1. Repeat it for a grid.
        target_accuracy: The test accuracy to count rounds to, such as 0.95 (default: near the best).
        out: A new folder for the results (default: one under runs/).
    """
    with importing():
        from widefed.studies.sweep.grid import read_vary_flags

    grid = read_vary_flags(vary or ())
    return start_job(widefed.sweep, file, vary=grid, target_accuracy=target_accuracy, out=out, **settings)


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
    """Measure the problem, and recommend a learning rate, local steps and an algorithm.

    Settings that you give stay fixed.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        round_cost: What a round of communication costs, in local steps (default 100).
        beta: The β for which the smallest κ is reported (default √2).
        epsilon: The error to count the rounds to (default: a tenth of the initial error).
        out: A new folder for the results (default: one under runs/).
    """
    options = {"round_cost": round_cost, "beta": beta, "epsilon": epsilon}
    return start_job(widefed.advise, file, out=out, **options, **settings)


@app.command(sort_key=5)
@with_setting_flags
def audit(
    file: Path | None = None,
    /,
    *,
    references: int | None = None,
    examples: int | None = None,
    iterations: int | None = None,
    restarts: int | None = None,
    out: Path | None = None,
    **settings: Any,
) -> int:
    """Show what a run's updates and its final model reveal about your data.

    With privacy, the same attacks are also made without it. The report holds real examples.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        references: The reference models to train for membership inference (default 20; fewer for long runs).
        examples: How many examples to rebuild in each case, at least (default 4).
        iterations: The optimiser's steps for each reconstruction (default: chosen from the shapes).
        restarts: How many random starts each reconstruction gets (default 1).
        out: A new folder for the results, which only you can open (default: one under runs/).
    """
    options = {"references": references, "examples": examples, "iterations": iterations, "restarts": restarts}
    return start_job(widefed.audit, file, out=out, **options, **settings)


@app.command(sort_key=6)
def resume(
    folder: Path, /, *, rounds: int | None = None, device: Annotated[str | None, offering("device")] = None
) -> int:
    """Continue a run, a sweep or a reproduction, or extend a run or a sweep.

    Args:
        folder: The folder of the run, sweep or reproduction.
        rounds: A new total number of rounds.
        device: Move the run to this device: auto, cpu or cuda.
    """
    changes: dict[str, Any] = {"rounds": rounds, "device": device}
    return run_job(folder, lambda bar: widefed.resume(folder, progress=bar, **changes))


@app.command(sort_key=7)
def predict(
    folder: Path,
    file: Path,
    /,
    *,
    out: Path,
    model: Annotated[str | None, offering("model")] = None,
    client: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: Annotated[str | None, offering("decimal")] = None,
    dates: Annotated[str | None, offering("dates")] = None,
    missing: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
) -> int:
    """Apply a trained model to a new file.

    Args:
        folder: The folder of a run or a comparison.
        file: The new examples, in the format of the training data. Columns may come in any order.
        out: The CSV file to write, with the result in the column prediction.
        model: The model's code as file.py:name, if it has moved or the run was given it from Python.
        client: The client whose personal model to use, in place of the global one.
        encoding: The encoding of a CSV or TSV file, such as cp1252 (default utf-8).
        sheet: The sheet of a workbook to read.
        decimal: The decimal mark, point or comma, if the file is ambiguous.
        dates: The order of dates, day-first or month-first, if the file is ambiguous.
        missing: Other text that marks a missing value in this file.
    """
    if not is_first_rank():
        return DONE
    reading: dict[str, Any] = {
        "encoding": encoding,
        "sheet": sheet,
        "decimal": decimal,
        "dates": dates,
        "missing": missing,
    }
    with ProgressBar(log=True) as bar:
        table = widefed.predict(folder, file, out=out, model=model, client=client, progress=bar, **reading)
    print(f"{count(len(table), 'prediction')}: {out}")
    return DONE


@app.command(sort_key=8)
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
    with importing():
        from widefed.cli.reporting import write_report_on

    if not is_first_rank():
        return DONE
    print(f"Report: {write_report_on(folders, out, target_accuracy)}")
    return DONE


@app.command(sort_key=10)
def reproduce(
    name: Annotated[str | None, Parameter(completer=lambda _: catalogue.EXPERIMENTS)] = None,
    /,
    *,
    quick: Annotated[bool, Parameter(show_default=False)] = False,
    only: str | None = None,
    brief: Annotated[bool, Parameter(show_default=False)] = False,
    choices: Annotated[bool, Parameter(show_default=False)] = False,
    estimate: Annotated[bool, Parameter(show_default=False)] = False,
    device: Annotated[str | None, offering("device")] = None,
    out: Path | None = None,
) -> int:
    """Run a published experiment, and compare its published figures with ours.

    Args:
        name: The experiment: thesis, lecture, mcmahan, wide, rates or gossip. Without one, they are listed.
        quick: Run a small version that needs no download. Claims that it scales down get no verdict.
        only: Run only the jobs whose names have these words, as in mlp1,cnn1-sgd.
        brief: Stop the runs of thesis once their verdicts are settled. A later call trains on.
        choices: Repeat each job that misses a figure under the choices that its source leaves unstated.
        estimate: Only list the jobs, and how long they would take here.
        device: The device: auto, cpu or cuda.
        out: A new folder, or one that holds this experiment, to continue it (default: one under runs/).
    """
    if name is None:
        for each, summary in catalogue.EXPERIMENTS.items():
            print(f"{each:<8} {summary}")
        print("\nRun one with: widefed reproduce NAME [--quick] [--estimate]")
        return DONE
    catalogue.require_experiment(name)
    with importing():
        from widefed.api import reproducing

    folder = out or timestamped_folder()
    entries = reproducing.parse_only(only)
    reproduction = reproducing.plan_reproduction(name, folder.expanduser(), quick, entries, brief, choices)
    if not estimate:
        return run_job(folder, lambda bar: reproducing.run_reproduction(reproduction, entries, device, bar))
    with ProgressBar(log=True) as bar:
        reproducing.report_estimate(reproduction, entries, device, bar)
    return DONE


@app.command(sort_key=11)
@with_setting_flags
def deploy(
    file: Path | None = None,
    /,
    *,
    out: Path,
    sites: str | None = None,
    wait: float | None = None,
    secure_aggregation: bool = False,
    **settings: Any,
) -> int:
    """Write a Flower app that trains on real sites, each with its own table, arrays or images.

    data shows the columns or shapes, categories and classes. Their names go into the app, but no rows do.

    Personal models, gaussian privacy, compression, simulated faults, partitions and test do not deploy.

    Args:
        file: A TOML file of settings, or a run's folder. Flags override it.
        out: A new folder for the app.
        sites: The sites' names, as in north,south (default: the clients of data).
        wait: The seconds that a site has for each reply (default 600).
        secure_aggregation: Let the server learn only the sums of the sites' updates and scores.
    """
    with ProgressBar(log=True) as bar:
        names = widefed.deploy(
            file,
            out=out,
            sites=sites,
            wait=wait,
            secure_aggregation=secure_aggregation,
            progress=bar,
            **settings,
        )
    print(printable(f"Sites: {', '.join(map(repr, names))}"))
    print(f"To run it: flwr run {shlex.quote(str(out))} CONNECTION --stream")
    return DONE


@app.command(sort_key=12)
def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(show_choices=False)],
    /,
    *,
    install: Annotated[bool, Parameter(show_default=False)] = False,
) -> int:
    """Print the script by which a shell completes commands, flags and values.

    Args:
        shell: The shell: bash, zsh or fish.
        install: Save the script in your home folder, and have .bashrc or .zshrc load it.
    """
    if install:
        print(f"Saved {app.install_completion(shell=shell)}. It takes effect in a new shell.")
    else:
        print(app.generate_completion(shell=shell))
    return DONE


flow_app = App(
    name="flow", help="Experiments on wide networks: gradient flow, its limit and a certificate.", sort_key=9
)
app.command(flow_app)


def _add_experiment(name: str, position: int) -> None:
    def experiment(file: Path | None = None, /, *, out: Path | None = None, **settings: Any) -> int:
        return start_job(widefed.flow, name, file, out=out, **settings)

    summary = EXPERIMENTS[name].__doc__
    experiment.__doc__ = (
        f"{summary}\n\nArgs:\n    file: A TOML file of these settings. Flags override it."
        "\n    out: A new folder for the results (default: one under runs/)."
    )
    flow_app.command(with_setting_flags(experiment, EXPERIMENTS[name]), name=name, sort_key=position)


for _position, _name in enumerate(EXPERIMENTS):
    _add_experiment(_name, _position)
