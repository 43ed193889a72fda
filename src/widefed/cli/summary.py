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
from widefed.report.paper import Table
from widefed.research.flow.result import FlowResult
from widefed.research.reproduce.result import Reproduction
from widefed.research.reproduce.verdicts import NOT_RUN, OWN_CHECK
from widefed.studies.advise.report import headline as advice_headline
from widefed.studies.advise.result import RECOMMENDED, Advice, AdviceResult
from widefed.studies.compare import conclusions as compare_words
from widefed.studies.compare.result import CompareResult
from widefed.studies.sweep import conclusions as sweep_words
from widefed.studies.sweep.result import SweepResult

MOST_ROWS, MOST_CLIENTS = 40, 12
WIDEST_TABLE = 240  # Folding figures to fit a narrow terminal would make them unreadable.

Outcome = Result | SweepResult | CompareResult | AdviceResult | FlowResult | Reproduction


def print_summary(result: Outcome, folder: Path) -> None:
    console = Console()
    lines: dict[str, str]
    if isinstance(result, Reproduction):
        _print_verdicts(result)
        lines = {
            kind: ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
            for kind, counts in (("Published claims", result.counts), ("Own checks", result.check_counts))
            if counts
        }
        cautions = result.cautions
    elif isinstance(result, FlowResult):
        for sentence in result.summary["findings"]:
            console.print(Text(printable(sentence)), soft_wrap=True)
        console.print()
        lines, cautions = {}, result.summary["cautions"]
    elif isinstance(result, AdviceResult):
        advice = Advice.model_validate(result.summary)
        for sentence in advice.reasons:
            console.print(Text(printable(sentence)), soft_wrap=True)
        console.print()
        command = f"widefed run {shlex.quote(str(folder / RECOMMENDED))}"
        lines = advice_headline(advice) | {
            "To run it": f"{command} --lr {advice.safer_lr:g}" if advice.safer_lr else command
        }
        cautions = advice.cautions
    elif isinstance(result, CompareResult):
        overall = compare_words.overall_table(result)
        for table in (overall, *(compare_words.client_table(result, rows) for rows in ("own", "everyone"))):
            console.print(Text(f"\n{table.caption}", style="bold"), soft_wrap=True)
            _print_table(table, MOST_CLIENTS)
        for sentence in compare_words.verdict(result):
            console.print(Text(printable(sentence)), soft_wrap=True)
        console.print()
        lines, cautions = {}, result.summary["cautions"]
    elif isinstance(result, SweepResult):
        _print_table(sweep_words.paper_table(result), MOST_ROWS)
        if verdict := sweep_words.verdict(result):
            console.print(Text(printable(verdict)), soft_wrap=True)
        lines, cautions = {}, sweep_words.cautions(result)
    else:
        lines, cautions = run_text.headline(result), run_text.cautions(result)
    lines |= {"Results": str(folder), "Report": str(folder / REPORT)}
    width = max(map(len, lines))
    for name, value in lines.items():
        console.print(Text.assemble((f"{name:<{width}}  ", "dim"), value), soft_wrap=True)
    for caution in cautions:
        console.print(Text(printable(caution), style="yellow"), soft_wrap=True)


def _print_verdicts(result: Reproduction) -> None:
    shown = result.verdicts[result.verdicts["verdict"] != NOT_RUN]
    for (topic, kind), claims in shown.groupby(["topic", "kind"], sort=False):
        name = str(topic).capitalize()
        header = [f"{name}: our own checks", "Expected"] if kind == OWN_CHECK else [name, "Published"]
        rows = claims.drop(columns=["topic", "kind"]).to_numpy().tolist()
        _print_table(Table("", [*header, "Ours", "Verdict", ""], rows, 5), MOST_ROWS)


def _print_table(paper: Table, most: int) -> None:
    more = len(paper.rows) - most
    table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, pad_edge=False, caption=f"and {more:,} more" if more > 0 else None
    )
    for position, heading in enumerate(paper.header):
        table.add_column(
            Text(heading.replace(", ", ",\n")),
            justify="right" if position >= paper.numeric_from else "left",
            overflow="fold",
        )
    for position, row in enumerate(paper.rows[:most]):
        table.add_row(
            *(Text(printable(" ".join(str(cell).split()))) for cell in row),
            style="bold" if position in paper.bold_rows else None,
        )
    Console(width=WIDEST_TABLE).print(table)
