"""What a command prints when its training is done."""

from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from widefed.report import words
from widefed.runs.folder import REPORT
from widefed.runs.result import Result
from widefed.studies import sweep_words
from widefed.studies.sweep_result import SweepResult

MOST_ROWS = 40
WIDEST_TABLE = 240  # Folding figures to fit a narrow terminal would make them unreadable.


def print_summary(result: Result | SweepResult, folder: Path) -> None:
    console = Console()
    if isinstance(result, SweepResult):
        Console(width=WIDEST_TABLE).print(_sweep_table(result))
        if verdict := sweep_words.verdict(result):
            console.print(Text(verdict), soft_wrap=True)
        lines, cautions = {}, sweep_words.cautions(result)
    else:
        lines, cautions = words.headline(result), words.cautions(result)
    lines |= {"Results": str(folder), "Report": str(folder / REPORT)}
    width = max(map(len, lines))
    for name, value in lines.items():
        console.print(Text.assemble((f"{name:<{width}}  ", "dim"), value), soft_wrap=True)
    for caution in cautions:
        console.print(Text(caution, style="yellow"), soft_wrap=True)


def _sweep_table(sweep: SweepResult) -> rich.table.Table:
    paper = sweep_words.paper_table(sweep)
    more = len(paper.rows) - MOST_ROWS
    table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, pad_edge=False, caption=f"and {more:,} more" if more > 0 else None
    )
    for position, heading in enumerate(paper.header):
        table.add_column(
            Text(heading), justify="right" if position >= paper.numeric_from else "left", overflow="fold"
        )
    for position, row in enumerate(paper.rows[:MOST_ROWS]):
        table.add_row(
            *(Text(str(cell)) for cell in row), style="bold" if position in paper.bold_rows else None
        )
    return table
