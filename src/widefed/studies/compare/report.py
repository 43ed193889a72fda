"""A comparison's report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from widefed.config.settings import FROM_PYTHON, short_name
from widefed.io.result import RunRecord
from widefed.report import run_text
from widefed.report.figures import seed_bands
from widefed.report.page import Drawing, Report, Section
from widefed.report.run_report import data_section, settings_table
from widefed.studies.compare import figures, tables
from widefed.studies.compare.record import LEFT_OUT, REFERENCES, ComparisonSummary
from widefed.studies.compare.tables import ROW_NAMES
from widefed.studies.compare.verdict import noun, verdict
from widefed.text import listed

LEADING_SENTENCES = 3


def comparison_report(comparison: ComparisonSummary, results: Sequence[RunRecord]) -> Report:
    """`results` has the federated run of each seed."""
    sentences = verdict(comparison)
    finding, rest = " ".join(sentences[:LEADING_SENTENCES]), sentences[LEADING_SENTENCES:]
    data = comparison.record.settings["data"]
    title = (
        "Is federating worth it?"
        if data == FROM_PYTHON
        else f"Is federating worth it for {short_name(data)}?"
    )
    return Report(title, finding, rest, partial(_sections, comparison, results), comparison.record.cautions)


def _sections(comparison: ComparisonSummary, results: Sequence[RunRecord]) -> Iterator[Section]:
    record, overall, site = comparison.record, tables.overall_table(comparison), noun(comparison)
    text = [
        f"{overall.caption} On own rows, each {site}'s test rows are scored by the model that it would use. "
        f"On everyone's rows, the score for training alone is the mean over the {site}s' models."
    ]
    if "auroc" in comparison.shown_metrics:
        text.append(
            f"AUROC on own rows ranks the rows within each {site}, so it can be lower than on everyone's."
        )
    if any(each.way in REFERENCES for each in record.scores):
        text.append(
            "The last rows are for reference. The linear model is scikit-learn's ridge or "
            f"logistic regression, with an offset for each {site} on own rows."
        )
    yield Section(f"Over all {site}s", text, table=replace(overall, caption=""))
    yield from _by_client(comparison)
    if record.calibration:
        yield Section(
            "Calibration",
            _on_calibration(comparison, results[0]),
            {
                "calibration": (
                    "Each tenth of the predictions on own rows",
                    partial(figures.calibration, comparison),
                )
            },
            tables.calibration_table(comparison),
        )
    if record.importance:
        yield Section(
            "Which columns matter",
            "Each column in turn is shuffled among the test rows, and the federated model is scored again. "
            "Columns that carry the same information share their importance, and none is shown to be a "
            "cause.",
            {"importance": ("Permutation importance", partial(figures.importance, comparison))},
        )
    if record.tuning:
        yield Section(
            "What tuning chose",
            "For each seed, each way chose its settings on validation rows, and was then trained on all its "
            f"training rows. Alone, each {site} chose for itself. tuning.csv has every choice.",
            table=tables.tuning_table(comparison),
        )
    if all(each.rounds == record.settings["rounds"] for each in record.tuning if each.way == "federated"):
        runs = {"federated": [result.metrics for result in results]}
        curves = {
            column: (
                run_text.heading(column),
                partial(seed_bands, runs, column, run_text.heading(column), None),
            )
            for column in ("train_loss", "test_loss")
        }
        yield Section(
            "Did the federated run converge?", "If both losses still fall, add more rounds.", curves
        )
    yield from data_section(record.data_notes)
    yield Section(
        "Method",
        f"For the first seed, the federated run was this: {run_text.method(results[0])} Pooled "
        f"training took {record.pooled_work}. For each seed, all ways have the same split and scaling, and "
        "nothing is chosen on test rows. Intervals allow for both the seeds and the number of test rows.",
        table=settings_table({**record.settings, "seeds": len(record.seeds)}),
    )


def _by_client(comparison: ComparisonSummary) -> Iterator[Section]:
    site, lead = noun(comparison), comparison.shown_metrics[0]
    text = ["The change is federated minus alone on the same rows."]
    if comparison.record.corrected_for_clients:
        text[0] += f" Its intervals are widened so that they hold for all the {site}s at once."
    if comparison.score(None, LEFT_OUT, "own", lead):
        text.append(
            f"Left out is what a new {site} would get: the score on this one's rows of a model that was "
            "tuned and trained without it."
        )
    for metric in comparison.shown_metrics:
        for rows in ROW_NAMES:
            if not any(comparison.gains(rows, metric).values()):
                continue
            heading = tables.client_table(comparison, rows, metric).caption.rstrip(".")
            pictures: dict[str, tuple[str, Drawing]] = {}
            if metric == lead:
                pictures[f"{metric}_{rows}"] = (
                    f"Each {site}'s score in the three ways of training",
                    partial(figures.ways_by_client, comparison, rows, metric),
                )
                changes = partial(figures.gains_by_client, comparison, rows, metric)
                pictures[f"{metric}_{rows}_change"] = "What joining changes", changes
            yield Section(
                heading, text, pictures, tables.short_client_table(comparison, rows, metric), wide=True
            )
            text = []


def _on_calibration(comparison: ComparisonSummary, run: RunRecord) -> str:
    classes = run.preprocessing and run.preprocessing.target.classes
    if "accuracy" not in comparison.shown_metrics:
        predicted = "the target's value"
    else:
        second = listed(classes[1:]) if classes else "class 1"
        predicted = f"the chance of {second if run.summary['outputs'] == 2 else 'the likeliest class'}"
    return (
        f"What is predicted here is {predicted}. A calibrated model lies on the diagonal and has a slope of "
        "1. Below 1 its predictions are too extreme, and above 1 they are too cautious."
    )
