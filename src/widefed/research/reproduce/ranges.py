"""For each published figure that is missed, the range that the source's unstated choices span."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.run_text import MISSING
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.report.table import Table
from widefed.research.reproduce.choices import Choice, Reading, alternatives, choices_of, missed_jobs, spelled
from widefed.research.reproduce.completeness import is_complete
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.verdicts import MET, MISSED, NOT_JUDGED, NOT_RUN, Findings

COLUMNS = ["topic", "claim", "published", "changes", "ours", "meets"]


@dataclass(frozen=True)
class Range:
    own: Reading
    others: dict[str, Reading]  # By what was changed.
    not_run: int

    @property
    def ends(self) -> tuple[Reading, Reading]:
        """Over our own choice and the others. A run that diverged has no figure."""
        readings = [each for each in (self.own, *self.others.values()) if not math.isnan(each.ours)]
        ordered = sorted(readings or [self.own], key=lambda each: each.ours)
        return ordered[0], ordered[-1]

    @property
    def is_met(self) -> bool:
        return any(each.claim.verdict == MET for each in self.others.values())


def measure_ranges(folder: ReproductionFolder) -> Iterator[Range]:
    for job in missed_jobs(folder):
        planned = list(alternatives(job, choices_of(folder, job)))
        done = {
            each.changes: folder.module.readings(folder, job, each.job)
            for each in planned
            if is_complete(each.job, folder.job_folder(each.job.name))
        }
        for position, own in enumerate(folder.module.readings(folder, job, job)):
            if own.claim.verdict == MISSED:
                others = {changes: readings[position] for changes, readings in done.items()}
                yield Range(own, {**others, **own.others} if done else {}, len(planned) - len(done))


def with_ranges(folder: ReproductionFolder, findings: Findings, not_varied: str) -> Findings:
    """`not_varied` names what else the source leaves open."""
    ranges = list(measure_ranges(folder))
    measured = [each for each in ranges if each.others]
    is_judged = not folder.record.quick  # Smaller jobs on other data can neither meet a figure nor miss it.

    def sections() -> Iterator[Section]:
        yield from findings.sections()
        yield _choices_section(folder, not_varied, any(each.not_run for each in ranges))
        for topic in dict.fromkeys(each.own.claim.topic for each in measured):
            own = [each for each in ranges if each.own.claim.topic == topic]
            yield _range_section(topic, own, is_judged)

    if not measured:
        return replace(findings, sections=sections)
    rows = [
        [own.claim.topic, own.claim.claim, own.published, changes, other.ours, other.claim.verdict == MET]
        for own, others in ((each.own, each.others) for each in measured)
        for changes, other in {"": own, **others}.items()
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    tables = {**findings.tables, "choices.csv": table if is_judged else table.assign(meets=None)}
    finding = findings.finding and (
        f"{findings.finding} Of the missed figures that were repeated, "
        f"{sum(each.is_met for each in measured)} of {len(measured)} would be met under some choice that "
        "the source leaves open."
    )
    return replace(findings, sections=sections, tables=tables, finding=finding)


def _choices_section(folder: ReproductionFolder, not_varied: str, some_not_run: bool) -> Section:
    choices: dict[str, Choice] = {each.name: each for job in folder.jobs for each in choices_of(folder, job)}
    rows = [
        [each.name, each.source_says, each.taken, "; ".join(map(spelled, each.others.values()))]
        for each in choices.values()
    ]
    crossed = ", ".join(name.lower() for name, each in choices.items() if each.crossed)
    text = [
        "A job that misses a published figure is repeated under each alternative below. The list is fixed "
        "beforehand, every result is shown, and none changes a verdict. An alternative that meets a figure "
        "is no evidence that the authors used it.",
        (f"These are run in all their combinations: {crossed}. The others " if crossed else "The choices ")
        + f"change one at a time, so together they could span more. {not_varied}",
    ]
    if some_not_run:
        quick = " --quick" if folder.record.quick else ""
        text.append(
            "Some alternatives have not been run. To add them, run widefed reproduce "
            f"{folder.record.experiment}{quick} --choices, with this folder as --out."
        )
    table = Table("", ["Choice", "The source", "We take", "Alternatives"], rows, 4)
    return Section("What the source leaves open", text, table=table, wide=True)


def _range_section(topic: str, ranges: Sequence[Range], is_judged: bool) -> Section:
    def end(each: Range, reading: Reading) -> str:
        changes = next((changes for changes, other in each.others.items() if other is reading), "ours")
        return f"{reading.claim.ours} ({changes})"

    rows = []
    for each in ranges:
        claim, span = each.own.claim, [MISSING, MISSING, NOT_RUN]
        if each.others:
            meeting = sum(other.claim.verdict == MET for other in each.others.values())
            diverged = sum(math.isnan(other.ours) for other in each.others.values())
            remarks = [
                f"{count} {what}"
                for count, what in ((diverged, "diverged"), (each.not_run, NOT_RUN))
                if count
            ]
            tally = ", ".join([f"{meeting} of {len(each.others)}" if is_judged else NOT_JUDGED, *remarks])
            span = [*(end(each, reading) for reading in each.ends), tally]
        rows.append([claim.claim, claim.published, claim.ours, *span])
    header = ["Claim", "Published", "Ours", "Lowest", "Highest", "Alternatives that meet it"]
    figure = partial(_range_figure, topic, [each for each in ranges if each.others])
    name = f"range_{'_'.join(topic.replace('%', '').split())}"
    return Section(
        f"The range of the unstated choices: {topic}",
        "choices.csv has every alternative. One that diverged or never reached its target is not drawn.",
        {name: ("Ours and every alternative, beside the published figure", figure)},
        Table("", header, rows, len(header)),
        wide=True,
    )


def _range_figure(topic: str, ranges: Sequence[Range]) -> Figure:
    figure, axes = new_axes(topic.capitalize(), "", height=1.3 + 0.28 * len(ranges))
    others = []
    for row, each in enumerate(ranges):
        values = [
            reading.ours for reading in (each.own, *each.others.values()) if math.isfinite(reading.ours)
        ]
        if values:
            axes.hlines(row, min(values), max(values), color=GREY, alpha=0.25, linewidth=7)
        others += [(reading.ours, row) for reading in each.others.values()]
    rows = range(len(ranges))
    axes.plot(*zip(*others, strict=True), "|", color=GREY, markersize=7, label="alternatives")
    axes.plot([each.own.ours for each in ranges], rows, "o", color=COLOURS[0], label="ours")
    axes.plot([each.own.published for each in ranges], rows, "D", color=COLOURS[1], label="published")
    axes.set_yticks(rows, [each.own.claim.claim.partition(":")[0] for each in ranges])
    axes.set_ylim(len(ranges) - 0.5, -0.5)
    if ranges[0].own.claim.published.endswith("%"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    else:
        log_axis(axes, "x")
    add_legend(figure)
    return figure
