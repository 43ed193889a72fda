"""An audit's findings as text, for both the report and the terminal."""

from collections.abc import Callable, Mapping
from typing import Any

from widefed.report import run_text
from widefed.report.run_text import MISSING
from widefed.report.table import Table
from widefed.studies.audit.inversion.result import Inversion
from widefed.studies.audit.membership import roc
from widefed.studies.audit.membership.result import Membership
from widefed.studies.audit.record import AuditRecord, Findings, Guarantee

NO_PROOF = (
    "A failed attack proves no privacy: a better attack, more time or outside knowledge may find more. Only "
    "differential privacy limits what every attack can learn."
)
# A bound that allows an attack this share of the members, at 1% false positives, is worth little.
WEAK_BOUND = 0.5
# An attack whose interval reaches this AUROC has not ruled out a leak that would matter.
CLEAR_LEAK = 0.6


def title(record: AuditRecord) -> str:
    leaks = record.inversion.leaks or record.membership.leaks
    return f"Privacy audit of {run_text.subject(record.settings)}: {'it leaks' if leaks else 'no leak found'}"


def verdict(
    inversion: Inversion,
    membership: Membership,
    unprotected: Membership | None,
    run: Mapping[str, Any],
    bound: Guarantee | None,
    group: str | None,
) -> list[str]:
    """Paragraphs for a reader who knows no machine learning. `run` is the audited run's summary."""
    unit = f"the records of one {group or 'group'}" if membership.unit == "group" else "one record"
    model = f"What the final model reveals: {_on_membership(membership, unit)}"
    if unprotected:
        model += f" {_on_the_difference(membership, unprotected)}"
    return [
        _opening(inversion, membership, unprotected, bound if run.get("private") else None),
        f"What the server can rebuild: {inversion.verdict()}",
        model,
        _on_the_guarantee(run, membership, bound, unit),
        NO_PROOF,
    ]


def _opening(
    inversion: Inversion, membership: Membership, unprotected: Membership | None, bound: Guarantee | None
) -> str:
    own, leaks = inversion.headline, []
    if own and own.leaks:
        leaks.append("the server can rebuild records from a client's update on one batch")
    if membership.leaks:
        leaks.append("the final model gives clues to whose records it was trained on")
    if leaks:
        text = f"This run leaks: {', and '.join(leaks)}."
        if bound and membership.leaks:
            text += f" {_against_the_bound(membership, bound)}"
    elif own:
        text = "Neither of the two attacks found a leak in this run."
    else:
        text = "The attack on the final model found no leak. The updates could not be attacked."
    if own and not own.leaks and any(case.leaks and case.privacy == own.privacy for case in inversion.cases):
        text += (
            " With another batch size or number of steps, the server could rebuild records from an update."
        )
    if not leaks and any(each and each.leaks for each in (inversion.without_privacy, unprotected)):
        text += " Without privacy, the same run does leak."
    return text


def _against_the_bound(found: Membership, bound: Guarantee) -> str:
    most_found = roc.highest_rate(found.fpr, bound.epsilon, bound.delta)
    most_area = roc.highest_area(bound.epsilon, bound.delta)
    if found.tpr_interval[0] > most_found or found.auroc_interval[0] > most_area:
        return "The clues are stronger than the run's ε allows, so do not rely on that ε."
    return "The clues are within what the run's ε allows, and a lower ε would allow less."


def _on_membership(found: Membership, unit: str) -> str:
    task = f"Asked whether {unit} had been used in training, the attack"
    odds = f"Shown one that had and one that had not, it picks the right one {_times(found)}"
    if not found.leaks:
        text = f"{task} did not clearly beat guessing. {odds}, where guessing gives 50."
        is_unsure = found.auroc_interval[1] > CLEAR_LEAK
        return f"{text} With so few records, a real leak could have been missed." if is_unsure else text
    text = f"{task} did better than guessing. {odds}, where guessing gives 50."
    if not found.resolves_fpr:
        return text
    return (
        f"{text} If it may wrongly name 1% of the unused {_plural(found)}, it finds {found.tpr:.1%} of the "
        "used ones, where guessing finds 1%."
    )


def _plural(found: Membership) -> str:
    return "groups of records" if found.unit == "group" else "records"


def _times(found: Membership) -> str:
    low, high = found.auroc_interval
    return f"{100 * found.auroc:.0f} times in 100 (between {100 * low:.0f} and {100 * high:.0f})"


def _on_the_difference(found: Membership, unprotected: Membership) -> str:
    text = f"Without privacy, it does so {_times(unprotected)}"
    text += ", which is a leak." if unprotected.leaks else ", which is not clearly better than guessing."
    if found.test_accuracy is None or unprotected.test_accuracy is None:
        return text
    return (
        f"{text} The model's test accuracy is {found.test_accuracy:.1%} with privacy, and "
        f"{unprotected.test_accuracy:.1%} without."
    )


def _on_the_guarantee(run: Mapping[str, Any], found: Membership, bound: Guarantee | None, unit: str) -> str:
    if "private" not in run:
        return "The run has no differential privacy, so nothing limits what a better attack could learn."
    if run["epsilon"] is None:
        return "The run adds no noise, so it has no differential privacy."
    budget = f"ε = {run_text.epsilon(run['epsilon'])} at δ = {run['delta']:g}"
    if run["private"]:
        text = f"The run has differential privacy, with {budget}."
    else:
        text = f"The run is not private, as its noise follows from the seed. Otherwise it has {budget}."
    if bound is None:
        return text
    most = float(roc.highest_rate(found.fpr, bound.epsilon, bound.delta))
    if most > WEAK_BOUND:
        text += " That is a weak guarantee: it would allow an attack to identify most training records."
    else:
        text += (
            f" Under that, no attack that wrongly names 1% of the unused {_plural(found)} can find more than "
            f"{most:.1%} of the used ones."
        )
    if found.unit == "group":
        return f"{text} This holds for {unit} together."
    return f"{text} This holds for {unit}, and a person who has several may be less protected."


def too_few(found: Membership) -> str:
    return (
        f"With {found.non_members:,} held-out {found.unit}s, a false-positive rate of 1% cannot be resolved, "
        f"so the true-positive rate there is rough. It needs at least {roc.FEWEST_TO_RESOLVE} of them."
    )


def findings_table(record: AuditRecord) -> Table:
    """The run's figures, beside those without privacy."""
    columns: dict[str, Findings] = {"This run": record}
    if record.without_privacy:
        columns = {"With privacy": record, "Without privacy": record.without_privacy}

    def row(name: str, text: Callable[[Findings], str], blind: str = "") -> list[str]:
        return [name, *map(text, columns.values()), blind]

    rows = [
        row(
            "Inversion: PSNR",
            lambda each: _formatted(each.inversion.psnr, "{:.1f} dB"),
            _formatted(record.inversion.blind_psnr, "{:.1f} dB"),
        ),
        row(
            "Inversion: cells right",
            lambda each: _formatted(each.inversion.recovered, "{:.0%}"),
            _formatted(record.inversion.blind_recovered, "{:.0%}"),
        ),
        row(
            "Membership: AUROC",
            lambda each: _with_interval(each.membership.auroc, each.membership.auroc_interval, ".3f"),
            "0.500",
        ),
        row(
            "Membership: TPR at 1% FPR",
            lambda each: _with_interval(each.membership.tpr, each.membership.tpr_interval, ".1%"),
            "1.0%",
        ),
    ]
    score = "test_loss" if record.membership.test_accuracy is None else "test_accuracy"
    rows.append(
        row(run_text.heading(score), lambda each: run_text.number(score, getattr(each.membership, score)))
    )
    if record.epsilon is not None:
        epsilon = run_text.epsilon(record.epsilon)
        rows.append(row(f"ε at δ = {record.delta:g}", lambda each: epsilon if each is record else "∞"))
    return Table("", ["", *columns, "Blind guess"], [each for each in rows if set(each[1:-1]) != {MISSING}])


def _formatted(value: float | None, form: str) -> str:
    return MISSING if value is None else form.format(value)


def _with_interval(value: float, interval: roc.Interval, form: str) -> str:
    return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})"
