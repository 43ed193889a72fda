"""A reproduction's page and tables."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report.page import Report, Section, write_page
from widefed.report.table import Table
from widefed.research.reproduce.catalogue import EXPERIMENTS
from widefed.research.reproduce.folder import ReproductionFolder, open_reproduction
from widefed.research.reproduce.judgement import Judgement, judge_reproduction, tally
from widefed.research.reproduce.verdicts import NOT_RUN, Findings, checks_table, verdicts_table


def write_reproduction_files(folder: ReproductionFolder) -> Judgement:
    result, findings = judge_reproduction(folder)
    for name, table in {"verdicts.csv": result.verdicts, **findings.tables}.items():
        files.write_whole(folder.path / name, to_csv(table))
    folder.write_record(published_claims=result.counts, own_checks=result.check_counts)
    write_page(folder.path / files.REPORT, _report(folder, result, findings))
    return result


def write_reproduction_page(folder: ReproductionFolder, path: Path) -> None:
    write_page(path, _report(folder, *judge_reproduction(folder)))


def report_with_verdicts_first(path: Path) -> Report:
    """For a notebook, which shows one table. The page has one for each topic."""
    folder = open_reproduction(path)
    result, findings = judge_reproduction(folder)
    report = _report(folder, result, findings)
    verdicts = Section("Verdicts", "", table=verdicts_table(findings.claims))
    return replace(report, sections=lambda: chain([verdicts], report.sections()))


def _report(folder: ReproductionFolder, result: Judgement, findings: Findings) -> Report:
    def sections() -> Iterator[Section]:
        yield from findings.sections()
        if result.check_counts:
            yield Section(
                "Our own checks",
                "No source states these values, so they are not counted among the published claims.",
                table=checks_table(findings.claims),
            )
        rows = []
        for job in folder.jobs:
            state = "done" if job.name in folder.done else NOT_RUN
            rows.append([f"widefed {job.command} settings/{job.name}.toml", state])
        yield Section(
            "The jobs",
            "Each is an ordinary settings file, and has a folder of its own under jobs/.",
            table=Table("", ["Command", "State"], rows, 2),
        )

    title = f"Reproduction: {result.experiment}" + (" (quick version)" if result.quick else "")
    headline = {f"Published claims {verdict}": str(total) for verdict, total in result.counts.items()}
    headline |= {f"Own checks {verdict}": str(total) for verdict, total in result.check_counts.items()}
    subtitle, finding = f"{EXPERIMENTS[result.experiment]}.", findings.finding or tally(result)
    return Report(title, finding, subtitle, sections, result.cautions, headline)
