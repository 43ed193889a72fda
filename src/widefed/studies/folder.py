"""What the folders of sweeps and comparisons share: a run folder for each run, and tables for a paper."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from widefed.io import folder as files
from widefed.report.table import Table


def run_folder(folder: Path, position: int) -> Path:
    return folder / "runs" / f"{position + 1:03}"


def lock_run_folders(folder: Path | None, positions: Iterable[int], locks: ExitStack) -> dict[int, Path]:
    """These runs' folders by position, locked until `locks` exits. A study without a folder has none."""
    folders = {position: run_folder(folder, position) for position in positions} if folder else {}
    for each in folders.values():
        locks.enter_context(files.sole_writer(each))
    return folders


def write_paper_tables(folder: Path, *tables: Table) -> None:
    files.write_whole(folder / "table.md", "\n".join(table.markdown() for table in tables))
    files.write_whole(folder / "table.tex", "\n".join(table.latex() for table in tables))
