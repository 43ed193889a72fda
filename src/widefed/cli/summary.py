"""What a command prints when its training is done."""

import shlex
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from widefed.errors import printable
from widefed.io.folder import REPORT
from widefed.io.result import Result
from widefed.report import run_text
from widefed.report.table import Table, cell_text
from widefed.research.flow.result import FlowResult
from widefed.research.reproduce.result import Reproduction
from widefed.research.reproduce.verdicts import NOT_RUN, OWN_CHECK
from widefed.studies.advise.report import headline as advice_headline
from widefed.studies.advise.result import RECOMMENDED, Advice, AdviceResult
from widefed.studies.compare import conclusions as compare_text
from widefed.studies.compare.result import CompareResult
from widefed.studies.sweep import conclusions as sweep_text
from widefed.studies.sweep.result import SweepResult

MAX_ROWS, MAX_CLIENTS = 40, 12
MAX_TABLE_WIDTH = 240  # Folding numbers to fit a narrow terminal would make them unreadable.

AnyResult = Result | SweepResult | CompareResult | AdviceResult | FlowResult | Reproduction


def print_summary(result: AnyResult, folder: Path) -> None:
    lines: dict[str, str] = {}
    if isinstance(result, Reproduction):
        _print_verdicts(result)
        for kind, counts in (("Published claims", result.counts), ("Own checks", result.check_counts)):
            if counts:
                lines[kind] = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        cautions = result.cautions
    elif isinstance(result, FlowResult):
        _print(*result.summary["findings"], "")
        cautions = result.summary["cautions"]
    elif isinstance(result, AdviceResult):
        advice = Advice.model_validate(result.summary)
        _print(*advice.reasons, "")
        command = f"widefed run {shlex.quote(str(folder / RECOMMENDED))}"
        lines = advice_headline(advice)
        lines["To run it"] = f"{command} --lr {advice.safer_lr:g}" if advice.safer_lr else command
        cautions = advice.cautions
    elif isinstance(result, CompareResult):
        by_client = [compare_text.client_table(result, rows) for rows in ("own", "everyone")]
        for table in (compare_text.overall_table(result), *by_client):
            _print("", table.caption, style="bold")
            _print_table(table, MAX_CLIENTS)
        _print(*compare_text.verdict(result), "")
        cautions = result.summary["cautions"]
    elif isinstance(result, SweepResult):
        _print_table(sweep_text.paper_table(result), MAX_ROWS)
        if verdict := sweep_text.verdict(result):
            _print(verdict)
        cautions = sweep_text.cautions(result)
    else:
        lines, cautions = run_text.headline(result), run_text.cautions(result)
    lines |= {"Results": str(folder), "Report": str(folder / REPORT)}
    width = max(map(len, lines))
    for name, value in lines.items():
        Console().print(Text.assemble((f"{name:<{width}}  ", "dim"), value), soft_wrap=True)
    _print(*cautions, style="yellow")


def _print(*paragraphs: str, style: str = "") -> None:
    for paragraph in paragraphs:
        Console().print(Text(printable(paragraph), style=style), soft_wrap=True)


def _print_verdicts(result: Reproduction) -> None:
    shown = result.verdicts[result.verdicts["verdict"] != NOT_RUN]
    for (topic, kind), claims in shown.groupby(["topic", "kind"], sort=False):
        name = str(topic).capitalize()
        header = [f"{name}: our own checks", "Expected"] if kind == OWN_CHECK else [name, "Published"]
        rows = claims.drop(columns=["topic", "kind"]).to_numpy().tolist()
        _print_table(Table("", [*header, "Ours", "Verdict", ""], rows, 5), MAX_ROWS)


def _print_table(source: Table, max_rows: int) -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    if len(source.rows) > max_rows:
        table.caption = f"and {len(source.rows) - max_rows:,} more"
    for position, heading in enumerate(source.header):
        text = Text(heading.replace(", ", ",\n"))
        table.add_column(
            text, justify="right" if position >= source.numeric_from else "left", overflow="fold"
        )
    for position, row in enumerate(source.rows[:max_rows]):
        style = "bold" if position in source.bold_rows else None
        table.add_row(*(Text(cell_text(cell)) for cell in row), style=style)
    Console(width=MAX_TABLE_WIDTH).print(table)
