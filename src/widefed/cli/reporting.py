"""`widefed report`: writing the page for folders that already exist."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from widefed.cli.job import timestamped_folder
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.result import read_result
from widefed.report.run_report import write_report
from widefed.research.reproduce.folder import open_reproduction
from widefed.research.reproduce.report import write_reproduction_files, write_reproduction_page
from widefed.studies.advise.folder import write_advice_page
from widefed.studies.advise.result import read_advice
from widefed.studies.compare.folder import write_comparison_files, write_comparison_page
from widefed.studies.compare.result import read_comparison
from widefed.studies.sweep.folder import plan_to_resume, read_sweep, write_plan
from widefed.studies.sweep.report import write_sweep_files, write_sweep_page


class FolderKind(NamedTuple):
    read: Callable[[Path], Any]
    write_page: Callable[[Any, Path], None]
    write_files: Callable[[Any, Path], object] | None = None  # Rewrites a folder's own tables and its page.


RUNS = FolderKind(read_result, write_report)
SWEEP = FolderKind(read_sweep, write_sweep_page, write_sweep_files)
# By the file that marks a folder as theirs. A study is always reported on its own.
STUDIES = {
    files.SWEEP: SWEEP,
    files.COMPARISON: FolderKind(read_comparison, write_comparison_page, write_comparison_files),
    files.ADVICE: FolderKind(read_advice, write_advice_page),
    files.REPRODUCTION: FolderKind(
        open_reproduction, write_reproduction_page, lambda opened, _: write_reproduction_files(opened)
    ),
}


def write_report_on(folders: Sequence[Path], out: Path | None, target_accuracy: float | None) -> Path:
    """Write the page to `out`, an .html file or a folder, and return its path."""
    distinct = {folder.resolve(): folder for folder in folders}
    only = folders[0] if len(distinct) == 1 else None
    kind = next((each for mark, each in STUDIES.items() if only and (only / mark).is_file()), RUNS)
    if target_accuracy is None:
        content = kind.read(folders[0]) if kind is not RUNS else list(map(kind.read, distinct.values()))
    elif kind is SWEEP:
        content = read_sweep(folders[0], target_accuracy)
    else:
        raise InputError("target_accuracy applies only to the report on one sweep.")
    out = out or only or timestamped_folder()
    page = out if out.suffix.lower() == ".html" and not out.is_dir() else out / files.REPORT
    home = page.parent
    files.make_folder(home)
    if page.name != files.REPORT or not files.holds_a_run(home):
        kind.write_page(content, page)
        return page
    if list(distinct) != [home.resolve()]:
        raise InputError(f"{home} is a run's folder, with its own report. Choose another place with --out.")
    with ExitStack() as lock:
        try:
            lock.enter_context(files.sole_writer(home))
        except InputError as error:
            raise InputError(f"{error} Use --out to write the report elsewhere.") from None
        if target_accuracy is not None:  # The sweep's tables count rounds to it from now on.
            write_plan(home, plan_to_resume(home, {})[0], target_accuracy)
        if kind.write_files:
            kind.write_files(content, home)
        else:
            kind.write_page(content, page)
    return page
