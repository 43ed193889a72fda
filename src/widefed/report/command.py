"""Reporting on folders that exist already."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from widefed.errors import InputError
from widefed.report.page import write_report
from widefed.runs import folder as files
from widefed.runs.result import read_result


def report_on(folders: Sequence[Path], out: Path) -> Path:
    """Write the page to `out`, an .html file or a folder, and return its path."""
    distinct = {folder.resolve(): folder for folder in folders}
    results = [read_result(folder) for folder in distinct.values()]
    page = out if out.suffix.lower() == ".html" and not out.is_dir() else out / files.REPORT
    home = page.parent
    replaces_a_runs_page = page.name == files.REPORT and files.holds_a_run(home)
    if replaces_a_runs_page and list(distinct) != [home.resolve()]:
        raise InputError(
            f"{home} is a run's folder, and has its own report. Choose another place with --out."
        )
    files.make_folder(home)
    try:
        with files.sole_writer(home) if replaces_a_runs_page else nullcontext():
            write_report(results, page)
    except InputError as error:
        raise InputError(f"{error} Use --out to write the report elsewhere.") from None
    return page
