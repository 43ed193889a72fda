"""Writing the advisor's files: its record, the recommended settings, the pilot's table and the page."""

from pathlib import Path

import tomli_w

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report.page import write_page
from widefed.studies.advise.record import RECOMMENDED, Advice
from widefed.studies.advise.report import advice_report
from widefed.studies.advise.result import AdviceResult


def write_advice_files(result: AdviceResult, folder: Path) -> None:
    files.write_whole(folder / RECOMMENDED, tomli_w.dumps(result.summary["settings"]))
    files.write_whole(folder / "pilot.csv", to_csv(result.pilot))
    files.write_json(folder / files.ADVICE, result.summary)
    write_advice_page(result, folder / files.REPORT)


def write_advice_page(result: AdviceResult, path: Path) -> None:
    write_page(path, advice_report(Advice.model_validate(result.summary)))
