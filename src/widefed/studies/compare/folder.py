"""Writing a comparison's files: its tables and its page."""

from pathlib import Path

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report.page import write_page
from widefed.studies.compare import tables
from widefed.studies.compare.report import comparison_report
from widefed.studies.compare.result import CompareResult
from widefed.studies.compare.tables import ROW_NAMES
from widefed.studies.folder import write_paper_tables


def write_comparison_files(comparison: CompareResult, folder: Path) -> None:
    files.write_whole(folder / "scores.csv", to_csv(comparison.scores))
    if comparison.record.tuning:
        files.write_whole(folder / "tuning.csv", to_csv(comparison.tuning))
    by_client = (tables.client_table(comparison, rows) for rows in ROW_NAMES)
    write_paper_tables(folder, tables.overall_table(comparison), *by_client)
    write_comparison_page(comparison, folder / files.REPORT)


def write_comparison_page(comparison: CompareResult, path: Path) -> None:
    write_page(path, comparison_report(comparison, comparison.results))
