"""What a command prints when its training is done."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from widefed.cli.printing import print_paragraphs
from widefed.io.folder import REPORT
from widefed.io.result import RunRecord
from widefed.report import run_text

if TYPE_CHECKING:
    from widefed.cli.study_summary import StudyResult


def print_summary(result: "RunRecord | StudyResult", folder: Path) -> None:
    cautions: Sequence[str]
    if isinstance(result, RunRecord):
        lines, cautions = run_text.headline(result), run_text.cautions(result)
    else:
        from widefed.cli.study_summary import print_findings  # It imports every study.

        lines, cautions = print_findings(result, folder)
    lines |= {"Results": str(folder), "Report": str(folder / REPORT)}
    width = max(map(len, lines))
    for name, value in lines.items():
        Console().print(Text.assemble((f"{name:<{width}}  ", "dim"), value), soft_wrap=True)
    print_paragraphs(*cautions, style="yellow")
