"""A reproduction's page and tables."""

from collections.abc import Iterator
from pathlib import Path

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report.page import Section, write_page
from widefed.report.paper import Table
from widefed.research.reproduce.catalogue import EXPERIMENTS
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.result import Reproduction, conclude
from widefed.research.reproduce.verdicts import NOT_RUN, Findings, checks_table

VERDICTS = "verdicts.csv"


def write_reproduction_files(shelf: ReproductionFolder) -> Reproduction:
    result, found = conclude(shelf)
    for name, table in {VERDICTS: result.verdicts, **found.tables}.items():
        files.write_whole(shelf.folder / name, to_csv(table))
    counts = {"published_claims": result.counts, "own_checks": result.check_counts}
    files.write_json(shelf.folder / files.REPRODUCTION, shelf.record.model_dump() | counts)
    _write_page(shelf, result, found, shelf.folder / files.REPORT)
    return result


def write_reproduction_page(shelf: ReproductionFolder, path: Path) -> None:
    _write_page(shelf, *conclude(shelf), path)


def _write_page(shelf: ReproductionFolder, result: Reproduction, found: Findings, path: Path) -> None:
    def sections() -> Iterator[Section]:
        yield from found.sections()
        if result.check_counts:
            yield Section(
                "Our own checks",
                "No source states these values, so they are not counted among the published claims.",
                table=checks_table(found.claims),
            )
        rows = [
            [f"widefed {job.command} settings/{job.name}.toml", "done" if shelf.has(job.name) else NOT_RUN]
            for job in shelf.jobs
        ]
        yield Section(
            "The jobs",
            "Each is an ordinary settings file, and has a report of its own under jobs/.",
            table=Table("", ["Command", "State"], rows, 2),
        )

    write_page(
        path,
        f"Reproduction: {result.experiment}" + " (quick version)" * result.quick,
        f"{EXPERIMENTS[result.experiment]}.",
        sections(),
        result.cautions,
        {
            f"{kind} {verdict}": str(count)
            for kind, counts in (("Published claims", result.counts), ("Own checks", result.check_counts))
            for verdict, count in counts.items()
        },
    )
