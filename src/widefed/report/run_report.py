"""What the report on one run, or on several side by side, says and shows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from widefed.convergence.verdict import Verdict
from widefed.data.problems import names_a_problem
from widefed.io.result import Result
from widefed.report import figures, run_text
from widefed.report.bounds import watched_sections
from widefed.report.page import Section, write_page
from widefed.report.paper import Table

MOST_CLIENTS_LISTED = 10


def write_report(results: Sequence[Result], path: Path) -> None:
    if len(results) == 1:
        (only,) = results
        write_page(
            path,
            run_text.title(only),
            run_text.method(only),
            _one_run(only),
            run_text.cautions(only),
            run_text.headline(only),
        )
        return
    runs = dict(zip(run_text.run_names(results), results, strict=True))
    cautions = [f"{name}: {note}" for name, run in runs.items() for note in run_text.cautions(run)]
    write_page(path, f"{len(runs)} runs compared", "", _several_runs(runs), cautions, {})


def _one_run(result: Result) -> Iterator[Section]:
    metrics, summary = {"": result.metrics}, result.summary
    accuracy = figures.learning_curves(metrics, _columns("accuracy"), "Accuracy")
    loss = figures.learning_curves(metrics, _columns("loss"), "Loss")
    if accuracy or loss:
        yield Section(
            "Learning curves",
            "Held-out scores are the global model's after each round. Train loss is the mean over the "
            "cohort's local steps, so under label skew it can lie far below the global model's loss."
            + " In a generated problem it can be negative, since a client can get below the global minimum."
            * names_a_problem(result.settings["data"]),
            {"accuracy": ("Accuracy by round", accuracy), "loss": ("Loss by round", loss)},
        )
    yield from _costs(metrics)
    if "theory" in summary and len(result.metrics):
        yield from watched_sections(result.metrics, Verdict.model_validate(summary["theory"]))
    yield from data_section(summary.get("data_notes", []))
    yield from _holdings(result)
    if result.clients is not None:
        yield _by_client(result.clients)
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    yield Section(
        "Settings",
        f"The model has {summary['parameters']:,} parameters. The {summary['executor']} executor ran it, "
        f"because {summary['executor_reason']}. Versions: {versions}.",
        table=settings_table(result.settings),
    )


def _columns(score: str) -> list[str]:
    return [
        name for name in (*run_text.SHOWN_SCORES, *run_text.SHOWN_PERSONAL_SCORES) if name.endswith(score)
    ]


def _costs(runs: Mapping[str, pd.DataFrame]) -> Iterator[Section]:
    def curves(column: str, label: str, against: str) -> Figure | None:
        return figures.learning_curves(runs, [column], label, against)

    yield from costs_section(list(runs.values()), curves)


def costs_section(
    runs: Sequence[pd.DataFrame], curves: Callable[[str, str, str], Figure | None]
) -> Iterator[Section]:
    """The main score against what was spent. `curves` draws a column, by its label, against a cost."""
    column = next(
        (name for name in run_text.SHOWN_SCORES if any(each[name].notna().any() for each in runs)), None
    )
    if column is None:
        return
    # Personal models are the point of a run that has them in every round.
    if all(f"personal_{column}" in each and each[f"personal_{column}"].count() > 1 for each in runs):
        column = f"personal_{column}"
    label = run_text.heading(column)
    costs = {"bytes": "all bytes sent"}
    if any((each["bytes_up"] != each["bytes_down"]).any() for each in runs):
        costs["bytes_up"] = "bytes sent by clients"
    costs["simulated_seconds"] = "simulated time"
    pictures = {
        f"by_{cost}": (f"{label} by {name}", curves(column, label, cost)) for cost, name in costs.items()
    }
    pictures["epsilon"] = "Privacy spent by round", curves("epsilon", "ε", "round")
    yield Section("What it cost", "Bytes include indices, control variates and buffers.", pictures)


def data_section(notes: Sequence[str]) -> Iterator[Section]:
    if notes:
        yield Section("How the data were read", notes)


def settings_table(settings: Mapping[str, Any]) -> Table:
    return Table("", ["Setting", "Value"], list(settings.items()), numeric_from=2)


def _holdings(result: Result) -> Iterator[Section]:
    if result.clients is not None:
        sizes = result.clients.set_index("client")["examples"]
    elif result.labels is not None:
        sizes = result.labels.groupby("client", sort=False)["examples"].sum()
    else:
        return
    text = f"Clients hold {sizes.sum():,} training examples: "
    text += (
        f"{sizes.min():,} each." if sizes.nunique() == 1 else f"from {sizes.min():,} to {sizes.max():,} each."
    )
    pictures: dict[str, tuple[str, Figure | None]] = {}
    if result.labels is not None:
        pictures["labels"] = "Labels by client", figures.label_shares(result.labels)
        held = result.labels.groupby("client").size().median()
        text += f" The median client has {held:g} of the {result.labels['label'].nunique():,} labels."
    if sizes.max() > sizes.min() + 1:
        pictures["sizes"] = "Examples by client", figures.client_sizes(sizes)
    yield Section("Who holds what", text, pictures)


def _by_client(clients: pd.DataFrame) -> Section:
    held_out, score = run_text.own_rows(clients)
    column = held_out + score
    worst = clients.sort_values(column, ascending=column.endswith("accuracy")).head(MOST_CLIENTS_LISTED)
    personal = [f"personal_{column}"] * ("personal_loss" in clients)
    if "faulty" in worst:
        worst = worst.assign(client=worst["client"].mask(worst["faulty"], worst["client"] + " (faulty)"))
    worst = worst[["client", *(held_out + name for name in ("examples", "loss", "accuracy")), *personal]]
    worst = worst.dropna(axis="columns", how="all")
    rows = [
        [value if key == "client" else run_text.number(str(key), value) for key, value in row.items()]
        for row in worst.to_dict("records")
    ]
    return Section(
        "How the final model does on each client",
        f"Scored on each client's own {held_out.rstrip('_')} rows."
        if held_out
        else "Scored on each client's own training rows, which flatters the model. "
        "Set test_share or validation to score rows that were held out.",
        {"clients": ("Score by client", figures.client_scores(clients, column))},
        Table(
            "Every client" if len(worst) == len(clients) else f"The {len(worst)} clients served worst",
            [run_text.heading(name) for name in worst.columns],
            rows,
        ),
    )


def _several_runs(runs: dict[str, Result]) -> Iterator[Section]:
    results = list(runs.values())
    differing = run_text.differing_settings(results)
    headlines = [run_text.headline(result) for result in results]
    columns = list(
        dict.fromkeys(key for headline in sorted(headlines, key=len, reverse=True) for key in headline)
    )
    rows = [
        [name, *(headline.get(column, run_text.MISSING) for column in columns)]
        for name, headline in zip(runs, headlines, strict=True)
    ]
    yield Section("Results", "Each run's scores in its last round.", table=Table("", ["Run", *columns], rows))
    if differing:
        rows = [
            [name, *(run.settings.get(key, run_text.MISSING) for key in differing)]
            for name, run in runs.items()
        ]
        yield Section(
            "How the runs differ", "", table=Table("", ["Run", *differing], rows, 1 + len(differing))
        )
    metrics = {name: result.metrics for name, result in runs.items()}
    curves = {}
    for column in (*run_text.SHOWN_SCORES, *run_text.SHOWN_PERSONAL_SCORES):
        caption = run_text.heading(column)
        curves[column] = caption, figures.learning_curves(metrics, [column], caption)
    yield Section("Learning curves", "", curves)
    yield from _costs(metrics)
    clients = {name: result.clients for name, result in runs.items()}
    yield Section(
        "How the final models do across clients",
        "Scored on each client's own training rows.",
        {
            f"clients_{column}": (f"{column.capitalize()} by client", figures.client_spread(clients, column))
            for column in ("accuracy", "loss")
        },
    )
    # Runs that share a split share its picture.
    splits: dict[str, tuple[pd.DataFrame, list[str]]] = {}
    for name, result in runs.items():
        if result.labels is not None:
            splits.setdefault(result.labels.to_csv(), (result.labels, []))[1].append(name)
    if splits:
        pictures = {
            f"labels_{position}": (", ".join(names), figures.label_shares(labels))
            for position, (labels, names) in enumerate(splits.values(), 1)
        }
        yield Section("Who holds which labels", "", dict(pictures))
    yield shared_settings(results)


def shared_settings(results: Sequence[Result]) -> Section:
    differing = run_text.differing_settings(results)
    shared = [(key, value) for key, value in results[0].settings.items() if key not in differing]
    return Section("Shared settings", "", table=settings_table(dict(shared)))
