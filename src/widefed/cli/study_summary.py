"""What a study or a research experiment prints when it is done."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from widefed.cli.printing import print_paragraphs, print_table
from widefed.report.table import Table
from widefed.research.flow.result import FlowResult
from widefed.research.reproduce.result import Reproduction
from widefed.research.reproduce.verdicts import NOT_RUN, OWN_CHECK
from widefed.studies.advise.record import RECOMMENDED, Advice
from widefed.studies.advise.report import headline as advice_headline
from widefed.studies.advise.result import AdviceResult
from widefed.studies.audit.conclusions import findings_table
from widefed.studies.audit.result import AuditResult
from widefed.studies.compare import tables as compare_tables
from widefed.studies.compare.result import CompareResult
from widefed.studies.compare.verdict import verdict as compare_verdict
from widefed.studies.sweep import conclusions as sweep_text
from widefed.studies.sweep.result import SweepResult

MAX_ROWS, MAX_CLIENTS = 40, 12

StudyResult = SweepResult | CompareResult | AdviceResult | AuditResult | FlowResult | Reproduction


def print_findings(result: StudyResult, folder: Path) -> tuple[dict[str, str], Sequence[str]]:
    """Print its tables and conclusions. Returns the headline figures and cautions, which follow them."""
    lines: dict[str, str] = {}
    if isinstance(result, Reproduction):
        _print_verdicts(result)
        for kind, counts in (("Published claims", result.counts), ("Own checks", result.check_counts)):
            if counts:
                lines[kind] = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        cautions = result.cautions
    elif isinstance(result, FlowResult):
        print_paragraphs(*result.summary["findings"], "")
        cautions = result.summary["cautions"]
    elif isinstance(result, AdviceResult):
        advice = Advice.model_validate(result.summary)
        print_paragraphs(*advice.reasons, "")
        command = f"widefed run {shlex.quote(str(folder / RECOMMENDED))}"
        lines = advice_headline(advice)
        lines["To run it"] = f"{command} --lr {advice.safer_lr:g}" if advice.safer_lr else command
        cautions = advice.cautions
    elif isinstance(result, AuditResult):
        print_table(findings_table(result.record), MAX_ROWS)
        opening, *rest = result.record.verdict
        print_paragraphs(opening, style="bold")
        print_paragraphs(*rest, "")
        cautions = result.record.cautions
    elif isinstance(result, CompareResult):
        by_client = [compare_tables.client_table(result, rows) for rows in ("own", "everyone")]
        for table in (compare_tables.overall_table(result), *by_client):
            print_paragraphs("", table.caption, style="bold")
            print_table(table, MAX_CLIENTS)
        print_paragraphs(*compare_verdict(result), "")
        cautions = result.summary["cautions"]
    else:
        print_table(sweep_text.paper_table(result), MAX_ROWS)
        if verdict := sweep_text.verdict(result):
            print_paragraphs(verdict)
        cautions = sweep_text.cautions(result)
    return lines, cautions


def _print_verdicts(result: Reproduction) -> None:
    shown = result.verdicts[result.verdicts["verdict"] != NOT_RUN]
    for (topic, kind), claims in shown.groupby(["topic", "kind"], sort=False):
        name = str(topic).capitalize()
        header = [f"{name}: our own checks", "Expected"] if kind == OWN_CHECK else [name, "Published"]
        rows = claims.drop(columns=["topic", "kind"]).to_numpy().tolist()
        print_table(Table("", [*header, "Ours", "Verdict", ""], rows, 5), MAX_ROWS)
