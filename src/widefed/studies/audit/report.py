"""An audit's files. The page and its figures hold real examples, so only their owner can read them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import tomli_w

from widefed.io import folder as files
from widefed.report import run_text
from widefed.report.page import Report, Section, write_page
from widefed.report.run_report import settings_table
from widefed.studies.audit import conclusions
from widefed.studies.audit.inversion import report as inversion_report
from widefed.studies.audit.inversion.result import Inversion
from widefed.studies.audit.membership.figure import roc_figure
from widefed.studies.audit.record import AuditRecord
from widefed.text import count

HOLDS_EXAMPLES = "This page and its figures show real training examples. Guard them as you guard the data."


def write_audit_files(record: AuditRecord, inversion: Inversion, folder: Path) -> None:
    """audit.json comes last, so a folder that has it is complete."""
    report = audit_report(record, inversion)
    cautions = [HOLDS_EXAMPLES, *record.cautions] if inversion.cases else record.cautions
    write_page(folder / files.REPORT, replace(report, cautions=cautions), owner_only=True)
    files.write_whole(folder / files.CONFIG, tomli_w.dumps(record.settings))
    files.write_json(folder / files.AUDIT, record.summary())


def audit_report(record: AuditRecord, inversion: Inversion | None) -> Report:
    """Its first figure and its first table hold no example, since a notebook shows those unasked."""
    finding, *details = record.verdict
    sections = partial(_sections, record, inversion)
    return Report(conclusions.title(record), finding, details, sections, record.cautions)


def _sections(record: AuditRecord, inversion: Inversion | None) -> Iterator[Section]:
    yield Section(
        "Both attacks in numbers",
        "PSNR measures how close a reconstruction is to the original, and each 20 dB is a tenth of the "
        "error. AUROC is the chance of telling a training record from an unused one. The true-positive rate "
        "(TPR) is the share of training records that are found, and the false-positive rate (FPR) is the "
        "share of unused ones that are named wrongly. Brackets give 95% intervals.",
        table=conclusions.findings_table(record),
    )
    yield _membership_section(record)
    if inversion:
        yield from inversion_report.sections(inversion)
    elif cases := record.inversion.cases:  # A loaded result has the scores, but no examples.
        yield Section("Gradient inversion", "", inversion_report.scores_figures(cases))
    yield Section("Settings", "", table=settings_table(record.settings))


def _membership_section(record: AuditRecord) -> Section:
    found, bound = record.membership, record.bound
    attacks = {"This run": found}
    if record.without_privacy:
        attacks = {"With privacy": found, "Without privacy": record.without_privacy.membership}
    text = [
        f"The attack was given the final model, {count(found.members, found.unit)} that it was trained on, "
        f"and {found.non_members:,} that the same clients held out at random. A curve well above the dotted "
        "line is a leak. Its left end matters most, since those are the records that can be named with "
        "confidence.",
        f"It compares the model's fit to each {found.unit} with that of "
        f"{count(found.references, 'reference model')}, trained in the same way on other random "
        f"choices of {found.unit}s. The fit alone gives an AUROC of {found.loss_auroc:.3f}."
        if found.references
        else "It used no reference models, and judged by the model's fit alone, which is a weak attack.",
    ]
    if bound:
        text.append(
            f"The dashed line is TPR ≤ e^ε·FPR + δ for one {found.unit}, with ε = "
            f"{run_text.epsilon(bound.epsilon)} and δ = {bound.delta:.2g}. No attack can do better, "
            "though a measured curve may cross it by chance at its left end."
        )
    figure = partial(roc_figure, attacks, (bound.epsilon, bound.delta) if bound else None)
    return Section("What the final model reveals", text, {"membership": ("Membership inference", figure)})
