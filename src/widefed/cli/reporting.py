"""Reporting on folders that exist already."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.result import read_result
from widefed.report.run_report import write_report
from widefed.research.reproduce.folder import open_reproduction
from widefed.research.reproduce.report import write_reproduction_files, write_reproduction_page
from widefed.studies.advise.report import write_advice_page
from widefed.studies.advise.result import read_advice
from widefed.studies.compare.report import write_comparison_files, write_comparison_page
from widefed.studies.compare.result import read_comparison
from widefed.studies.sweep.folder import plan_to_resume, read_sweep, write_plan
from widefed.studies.sweep.report import write_sweep_files, write_sweep_page


def report_on(folders: Sequence[Path], out: Path, target_accuracy: float | None) -> Path:
    """Write the page to `out`, an .html file or a folder, and return its path."""
    distinct = {folder.resolve(): folder for folder in folders}
    only = folders[0] if len(distinct) == 1 else None
    sweep = read_sweep(only, target_accuracy) if only and files.holds_a_sweep(only) else None
    comparison = read_comparison(only) if only and files.holds_a_comparison(only) else None
    advice = read_advice(only) if only and files.holds_advice(only) else None
    shelf = open_reproduction(only) if only and files.holds_a_reproduction(only) else None
    if sweep is None and target_accuracy is not None:
        raise InputError("target_accuracy applies to the report on one sweep.")
    study = sweep or comparison or advice or shelf
    results = [] if study else [read_result(folder) for folder in distinct.values()]
    page = out if out.suffix.lower() == ".html" and not out.is_dir() else out / files.REPORT
    home = page.parent
    replaces_a_runs_page = page.name == files.REPORT and files.holds_a_run(home)
    if replaces_a_runs_page and list(distinct) != [home.resolve()]:
        raise InputError(
            f"{home} is a run's folder, and has its own report. Choose another place with --out."
        )
    files.make_folder(home)
    with ExitStack() as held:
        try:
            held.enter_context(files.sole_writer(home) if replaces_a_runs_page else nullcontext())
        except InputError as error:
            raise InputError(f"{error} Use --out to write the report elsewhere.") from None
        if shelf and replaces_a_runs_page:
            write_reproduction_files(shelf)
        elif shelf:
            write_reproduction_page(shelf, page)
        elif advice:
            write_advice_page(advice, page)
        elif comparison and replaces_a_runs_page:
            write_comparison_files(comparison, home)
        elif comparison:
            write_comparison_page(comparison, page)
        elif sweep is None:
            write_report(results, page)
        elif replaces_a_runs_page:
            if target_accuracy is not None:  # The folder's tables will count rounds to it from now on.
                write_plan(home, plan_to_resume(home, {})[0], target_accuracy)
            write_sweep_files(sweep, home)
        else:
            write_sweep_page(sweep, page)
    return page
