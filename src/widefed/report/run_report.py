"""The sections of the report on one run, or on several runs side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from widefed.convergence.verdict import Verdict
from widefed.data.problems import is_problem_name
from widefed.data.reading import NO_GROUP
from widefed.federated.metrics import metric_names
from widefed.io.result import RunRecord
from widefed.report import figures, run_text
from widefed.report.bounds import watched_finding, watched_sections
from widefed.report.digits import significant
from widefed.report.findings import run_finding, runs_finding
from widefed.report.page import Drawing, Report, Section, write_page
from widefed.report.table import Table
from widefed.text import count

MAX_CLIENTS_LISTED = 10
ALL_SCORES = (*run_text.SHOWN_SCORES, *run_text.SHOWN_PERSONAL_SCORES)


def write_report(results: Sequence[RunRecord], path: Path) -> None:
    write_page(path, run_report(results[0]) if len(results) == 1 else _side_by_side(results))


def run_report(run: RunRecord) -> Report:
    verdict = _verdict(run)
    return Report(
        run_text.title(run),
        watched_finding(run.metrics, verdict) if verdict else run_finding(run),
        run_text.method(run),
        partial(_one_run, run),
        run_text.cautions(run),
        run_text.headline(run),
    )


def _side_by_side(results: Sequence[RunRecord]) -> Report:
    runs = dict(zip(run_text.run_names(results), results, strict=True))
    cautions = [f"{name}: {note}" for name, run in runs.items() for note in run_text.cautions(run)]
    return Report(
        f"{len(runs)} runs compared", runs_finding(runs), "", partial(_several_runs, runs), cautions
    )


def _verdict(result: RunRecord) -> Verdict | None:
    """Only a run with `watch` has one."""
    is_watched = "theory" in result.summary and len(result.metrics)
    return Verdict.model_validate(result.summary["theory"]) if is_watched else None


def _one_run(result: RunRecord) -> Iterator[Section]:
    metrics = {"": result.metrics}
    summary = result.summary
    curves = {}
    for name in ("accuracy", "loss", *metric_names(result.settings)):
        sets = ["test", "validation", "personal_test", "personal_validation"]
        sets += ["unseen"] * (not run_text.is_tested_on_unseen(result))
        columns = [f"{rows}_{name}" for rows in sets]
        if name == "loss":
            columns.insert(2, "train_loss")
        label = run_text.heading(name)
        if figures.has_values(result.metrics, columns):
            figure = partial(
                figures.learning_curves, metrics, columns, label, kept_round=summary.get("best_round")
            )
            # A user's name for a metric must not replace another figure's file.
            curves[name if name in ("accuracy", "loss") else f"metric_{name}"] = f"{label} by round", figure
    if curves:
        text = "Held-out scores are the global model's after each round."
        if run_text.protects_examples(result):
            text += " There is no train loss, because ε would not cover it."
        else:
            text += (
                " Train loss is the mean over the cohort's local steps, so under label skew it can lie far "
                "below the global model's loss."
            )
        if is_problem_name(result.settings["data"]):
            text += (
                " In a generated problem it can be negative, since a client can get below the global minimum."
            )
        if unseen := summary.get("unseen_clients"):
            kind = "Test" if run_text.is_tested_on_unseen(result) else "Unseen"
            text += f" {kind} scores are on the rows of {count(unseen, 'client')} that never trained."
        if best := summary.get("best_round"):
            text += (
                f" The dotted line marks round {best:,}, which was best on the validation rows. The final "
                "model and its scores are from that round."
            )
        yield Section("Learning curves", text, curves)
    if "consensus_distance" in result.metrics:
        figure = partial(figures.learning_curves, metrics, ["consensus_distance"], "Consensus distance")
        yield Section(
            "Consensus",
            "Scores are those of the clients' mean. The consensus distance is the mean of their squared "
            f"distances from it, after mixing. The graph has {count(summary['edges'], 'edge')} and a "
            f"spectral gap of {significant(summary['spectral_gap'])}.",
            {"consensus": ("Consensus distance by round", figure)},
        )
    yield from _costs(metrics)
    if result.clients is not None and "epsilon" in result.clients:
        yield _privacy_by_client(result.clients)
    if verdict := _verdict(result):
        yield from watched_sections(result.metrics, verdict)
    yield from data_section(summary.get("data_notes", []))
    yield from _data_by_client(result)
    if result.clients is not None and run_text.has_scores(result.clients):
        yield _scores_by_client(result.clients)
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    yield Section(
        "Settings",
        f"The model has {summary['parameters']:,} parameters. The {summary['executor']} executor ran it, "
        f"because {summary['executor_reason']}. Versions: {versions}.",
        table=settings_table(result.settings),
        is_result=False,
    )


def _costs(runs: Mapping[str, pd.DataFrame]) -> Iterator[Section]:
    return costs_section(
        list(runs.values()), lambda column, label, cost: figures.learning_curves(runs, [column], label, cost)
    )


def costs_section(
    runs: Sequence[pd.DataFrame], curves: Callable[[str, str, str], Figure | None]
) -> Iterator[Section]:
    """Plot the main score against each cost, with `curves(column, ylabel, cost)`."""
    column = next((name for name in run_text.SHOWN_SCORES if any(run[name].count() for run in runs)), None)
    spent = {"epsilon": ("Privacy spent by round", partial(curves, "epsilon", "ε", "round"))}
    if column is None:
        if any(figures.has_values(run, ["epsilon"]) for run in runs):
            yield Section("What it cost", "", spent)
        return
    # Where personal models are scored in every round, theirs is the main score.
    if all(f"personal_{column}" in each and each[f"personal_{column}"].count() > 1 for each in runs):
        column = f"personal_{column}"
    label = run_text.heading(column)
    costs = {"bytes": "all bytes sent"}
    # Under gossip, clients send all the bytes.
    if any(each["bytes_down"].any() for each in runs) and any(
        (each["bytes_up"] != each["bytes_down"]).any() for each in runs
    ):
        costs["bytes_up"] = "bytes sent by clients"
    costs["simulated_seconds"] = "simulated time"
    pictures = {
        f"by_{cost}": (f"{label} by {name}", partial(curves, column, label, cost))
        for cost, name in costs.items()
    }
    yield Section("What it cost", "Bytes include indices, control variates and buffers.", pictures | spent)


def data_section(notes: Sequence[str]) -> Iterator[Section]:
    if notes:
        yield Section("How the data were read", notes)


def settings_table(settings: Mapping[str, Any]) -> Table:
    return Table("", ["Setting", "Value"], list(settings.items()), numeric_from=2, is_list=True)


def _data_by_client(result: RunRecord) -> Iterator[Section]:
    if result.clients is not None:
        sizes = result.clients.set_index("client")["examples"]
    elif result.labels is not None:
        sizes = result.labels.groupby("client", sort=False)["examples"].sum()
    else:
        return
    each = f"from {sizes.min():,} to {sizes.max():,} each"
    if sizes.nunique() == 1:
        each = f"{sizes.min():,} each"
    elif len(sizes) == 2:
        each = f"one has {sizes.max():,} and the other {sizes.min():,}"
    text = f"Clients hold {sizes.sum():,} training examples: {each}."
    if run_text.protects_examples(result):
        if (group := result.settings.get("group", NO_GROUP)) != NO_GROUP:
            text += f" An example is a whole group of {group!r}."
        text += " Their labels are not shown, because ε would not cover them."
    pictures: dict[str, tuple[str, Drawing]] = {}
    if result.labels is not None:
        pictures["labels"] = "Labels by client", partial(figures.label_shares, result.labels)
        text += f" {_labels_held(result.labels)}"
    if sizes.max() > sizes.min() + 1:
        pictures["sizes"] = "Examples by client", partial(figures.client_sizes, sizes)
    yield Section("Who holds what", text, pictures)


def _labels_held(labels: pd.DataFrame) -> str:
    held, total = labels.groupby("client").size(), labels["label"].nunique()
    if held.min() == total:
        return "Every client has every label."
    if held.median() == total:
        return "Most clients have every label."
    if held.nunique() == 1:
        return f"Each client has {held.min():,} of the {total:,} labels."
    if len(held) == 2:
        return f"Of the {total:,} labels, one client has {held.max():,} and the other {held.min():,}."
    return f"The median client has {held.median():g} of the {total:,} labels."


def _privacy_by_client(clients: pd.DataFrame) -> Section:
    most = clients.sort_values("epsilon", ascending=False, kind="stable").head(MAX_CLIENTS_LISTED)
    rows = [
        [
            each["client"],
            f"{each['examples']:,}",
            f"{each['sampling_rate']:.3g}",
            f"{each['steps']:,.0f}",
            run_text.epsilon(each["epsilon"]),
        ]
        for each in most.to_dict("records")
    ]
    caption = "Every client" if len(most) == len(clients) else f"The {len(most)} clients that spent the most"
    table = Table(caption, ["Client", "Examples", "Sampling rate", "Steps", "ε"], rows)
    return Section("Privacy spent by each client", "The run's ε is the largest of these.", table=table)


def _scores_by_client(clients: pd.DataFrame) -> Section:
    held_out, score = run_text.own_rows(clients)
    column = held_out + score
    worst = clients.sort_values(column, ascending=column.endswith("accuracy")).head(MAX_CLIENTS_LISTED)
    if "faulty" in worst:
        worst = worst.assign(client=worst["client"].mask(worst["faulty"], worst["client"] + " (faulty)"))
    shown = ["client", *(held_out + name for name in ("examples", "loss", "accuracy")), f"personal_{column}"]
    worst = worst.filter(shown).dropna(axis="columns", how="all")
    rows = [
        [value if key == "client" else run_text.number(str(key), value) for key, value in row.items()]
        for row in worst.to_dict("records")
    ]
    text = f"Scored on each client's own {held_out.rstrip('_') or 'training'} rows."
    if not held_out:
        text += " These flatter the model. Set test_share or validation to score rows that were held out."
    caption = "Every client" if len(worst) == len(clients) else f"The {len(worst)} clients served worst"
    if not held_out:  # A notebook folds the text away, and sets this table beside the test scores.
        caption += ", scored on training rows"
    table = Table(caption, [run_text.heading(name) for name in worst.columns], rows)
    figure = "Score by client", partial(figures.client_scores, clients, column)
    return Section("How the final model does on each client", text, {"clients": figure}, table)


def _several_runs(runs: dict[str, RunRecord]) -> Iterator[Section]:
    results = list(runs.values())
    differing = run_text.differing_settings(results)
    headlines = [run_text.headline(result) for result in results]
    columns = dict.fromkeys(key for headline in sorted(headlines, key=len, reverse=True) for key in headline)
    rows = [
        [name, *(headline.get(column, run_text.MISSING) for column in columns)]
        for name, headline in zip(runs, headlines, strict=True)
    ]
    text = "Each run's scores in its last round"
    text += (
        ", or in its best if it kept that." if any("best_round" in each.summary for each in results) else "."
    )
    yield Section("Results", text, table=Table("", ["Run", *columns], rows))
    if differing:
        rows = [
            [name, *(run.settings.get(key, run_text.MISSING) for key in differing)]
            for name, run in runs.items()
        ]
        table = Table("", ["Run", *differing], rows, numeric_from=1 + len(differing))
        yield Section("How the runs differ", "", table=table)
    metrics = {name: result.metrics for name, result in runs.items()}
    curves = {}
    for column in dict.fromkeys(
        [*ALL_SCORES, *(name for each in results for name in run_text.shown_scores(each))]
    ):
        # Fine-tuned models are scored only once, which makes no curve.
        points = max(each[column].count() if column in each else 0 for each in metrics.values())
        if column.startswith("personal_") and points == 1:
            continue
        caption = run_text.heading(column)
        curves[column] = caption, partial(figures.learning_curves, metrics, [column], caption)
    yield Section("Learning curves", "", curves)
    yield from _costs(metrics)
    yield from _spread_over_clients(runs)
    # Runs that have the same partition share its figure.
    partitions: dict[str, tuple[pd.DataFrame, list[str]]] = {}
    for name, result in runs.items():
        if result.labels is not None:
            partitions.setdefault(result.labels.to_csv(), (result.labels, []))[1].append(name)
    if partitions:
        pictures = {
            f"labels_{position}": (", ".join(names), partial(figures.label_shares, labels))
            for position, (labels, names) in enumerate(partitions.values(), 1)
        }
        yield Section("Who holds which labels", "", pictures)
    yield shared_settings(results)


def _spread_over_clients(runs: Mapping[str, RunRecord]) -> Iterator[Section]:
    """On the training rows, or else on held-out ones, whichever every finished run has scores for."""
    clients = {name: result.clients for name, result in runs.items()}
    tables = [table for table in clients.values() if table is not None]
    for rows in ("", "test_", "validation_"):
        if all(f"{rows}loss" in table for table in tables):
            pictures = {
                f"clients_{name}": (
                    f"{name.capitalize()} by client",
                    partial(figures.client_spread, clients, rows + name),
                )
                for name in ("accuracy", "loss")
            }
            text = f"Scored on each client's own {rows.rstrip('_') or 'training'} rows."
            yield Section("How the final models do across clients", text, pictures)
            return


def shared_settings(results: Sequence[RunRecord]) -> Section:
    differing = run_text.differing_settings(results)
    shared = {key: value for key, value in results[0].settings.items() if key not in differing}
    return Section("Shared settings", "", table=settings_table(shared))
