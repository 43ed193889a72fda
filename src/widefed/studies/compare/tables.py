"""A comparison's tables, for the page and the terminal."""

from collections import Counter
from dataclasses import replace

from widefed.config.settings import short_name
from widefed.report.digits import significant, with_margin
from widefed.report.intervals import CONFIDENCE
from widefed.report.run_text import MISSING, capitalised, spelled
from widefed.report.table import Table
from widefed.studies.compare.record import LEFT_OUT, REFERENCES, WAYS, Chosen, ComparisonSummary
from widefed.studies.compare.verdict import formatted, noun
from widefed.text import count

WAY_NAMES = {
    "federated": "Federated",
    "pooled": "Pooled",
    "local": "Each alone",
    "federated_minus_local": "Federated minus alone",
    "constant": "Constant prediction",
    "linear": "Linear model, pooled",
    "boosting": "Gradient boosting, pooled",
}
ROW_NAMES = {"own": "own rows", "everyone": "everyone's rows"}
MAX_CLIENTS_LISTED = 20
EXTREMES_LISTED = 5


def overall_table(comparison: ComparisonSummary) -> Table:
    columns = [(rows, metric) for metric in comparison.shown_metrics for rows in ROW_NAMES]
    header = [f"{capitalised(spelled(metric))}, {ROW_NAMES[rows]}" for rows, metric in columns]
    body = [
        [WAY_NAMES[way], *map(formatted, scores)]
        for way in (*WAYS, "federated_minus_local", *REFERENCES)
        if any(scores := [comparison.score(None, way, *each) for each in columns])
    ]
    seeds = count(len(comparison.record.seeds), "seed")
    caption = f"Each score is the mean on test rows over {seeds}, with its {CONFIDENCE:.0%} interval."
    return Table(caption, ["Trained", *header], body)


def client_table(comparison: ComparisonSummary, rows: str, metric: str | None = None) -> Table:
    metric, site = metric or comparison.shown_metrics[0], noun(comparison)
    has_left_out = bool(comparison.score(None, LEFT_OUT, rows, metric))
    body = []
    for client, gain in zip(comparison.record.clients, comparison.gains(rows, metric).values(), strict=True):
        ways = ("local", "federated", "pooled", *([LEFT_OUT] if has_left_out else []))
        scores = [formatted(comparison.score(client.client, way, rows, metric)) for way in ways]
        body.append(
            [
                client.client,
                f"{client.examples:,}",
                *scores,
                formatted(gain),
                gain.verdict if gain else MISSING,
            ]
        )
    where = "its own test rows" if rows == "own" else "everyone's test rows"
    header = ["Alone", "Federated", "Pooled", *(["Left out"] if has_left_out else []), "Change", "Joining is"]
    return Table(
        f"Each {site}'s {spelled(metric)} on {where}.", [capitalised(site), "Training rows", *header], body
    )


def short_client_table(comparison: ComparisonSummary, rows: str, metric: str) -> Table:
    """`client_table` for the page. Of many clients it keeps both extremes, and only then has a caption."""
    table, site = client_table(comparison, rows, metric), noun(comparison)
    if len(table.rows) <= MAX_CLIENTS_LISTED:
        return replace(table, caption="")
    gains = list(comparison.gains(rows, metric).values())
    changes = {position: gain.value for position, gain in enumerate(gains) if gain}
    ranked = sorted(changes, key=changes.__getitem__, reverse=True)
    del ranked[EXTREMES_LISTED:-EXTREMES_LISTED]
    verdicts = Counter(gain.verdict if gain and gain.verdict else "too few rows" for gain in gains)
    tally = " ".join(f"{capitalised(verdict)}: {total:,}." for verdict, total in verdicts.most_common())
    caption = f"The highest and lowest changes among {count(len(gains), site)}, all in scores.csv. {tally}"
    return replace(table, caption=caption, rows=[table.rows[position] for position in ranked])


def tuning_table(comparison: ComparisonSummary) -> Table:
    """How often each way chose each kind of model."""
    counts = Counter((each.way, each.rows, _kind(each)) for each in comparison.record.tuning)
    totals = Counter((each.way, each.rows) for each in comparison.record.tuning)
    body = [
        [
            WAY_NAMES[way],
            ROW_NAMES[rows] if way != "local" else "all rows",
            kind,
            f"{n:,} of {totals[way, rows]:,}",
        ]
        for (way, rows, kind), n in sorted(counts.most_common(), key=lambda x: (WAYS.index(x[0][0]), x[0][1]))
    ]
    return Table("", ["Way", "For", "Model", "Chosen"], body, numeric_from=3)


def _kind(chosen: Chosen) -> str:
    if chosen.lr is None:
        return "linear" if chosen.shrinkage is None else "linear, with offsets"
    model = short_name(chosen.model).partition(",base=")[0]
    return f"{model}, at learning rate {chosen.lr:g}" + (", fine-tuned" if chosen.finetune else "")


def calibration_table(comparison: ComparisonSummary) -> Table:
    body = [
        [
            WAY_NAMES[each.way],
            significant(each.mean_predicted, 3),
            significant(each.mean_observed, 3),
            MISSING if each.slope is None else with_margin(each.slope, each.slope_margin),
        ]
        for each in comparison.record.calibration
    ]
    return Table("", ["Trained", "Mean predicted", "Mean observed", "Slope"], body)
