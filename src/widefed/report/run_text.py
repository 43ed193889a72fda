"""A run's results as text, for both the report and the terminal."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from rich.filesize import decimal

from widefed.algorithms.accounting import rounded_up
from widefed.config.settings import FROM_PYTHON, NONE, Settings, short_name
from widefed.data.problems import is_problem_name
from widefed.federated.metrics import metric_names
from widefed.io.folder import DEPLOYED
from widefed.io.result import RunRecord
from widefed.io.summary import final_scores, spent_epsilon
from widefed.report.constant import beside_constant, shortfall
from widefed.report.digits import share, significant, with_margin
from widefed.text import count, listed

MISSING = "–"
# In the order in which pages show them.
SHOWN_SCORES = ("test_accuracy", "test_loss", "validation_accuracy", "validation_loss", "train_loss")
SHOWN_PERSONAL_SCORES = tuple(f"personal_{name}" for name in SHOWN_SCORES if name != "train_loss")
SPELLINGS = {"f1": "F1", "auroc": "AUROC", "top5": "top-5", "r2": "R²", "rmse": "RMSE"}
# A held-out loss that ends at this many times its first value gets a caution.
LOSS_GROWTH_FACTOR = 10
MIN_ROUNDS_TO_LEARN = 5
# The description of a run's method names these settings, unless they have these values.
UNMENTIONED_DEFAULTS = {
    "aggregate": "mean",
    "compress": NONE,
    "privacy": NONE,
    "faults": NONE,
    "finetune": 0,
    "start": "shared",
    "client_dropout": 0,
}


def heading(column: str) -> str:
    return capitalised(spelled(column))


def spelled(column: str) -> str:
    return " ".join(SPELLINGS.get(word, word) for word in column.split("_"))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def shown_scores(result: RunRecord) -> list[str]:
    """The global model's columns, in the order in which pages show them."""
    names = "accuracy", "loss", *metric_names(result.settings)
    has_unseen = "unseen_loss" in result.metrics and not is_tested_on_unseen(result)
    sets = ["test", "validation", "unseen"] if has_unseen else ["test", "validation"]
    return [*(f"{rows}_{name}" for rows in sets for name in names), "train_loss"]


def is_tested_on_unseen(result: RunRecord) -> bool:
    """Whether the only test rows are those of the clients that never train."""
    return bool(result.summary.get("tested_on_unseen"))


def setting(key: str, value: Any) -> Any:
    """A user's own algorithm is shown by its class name, and a file of edges without its folders."""
    if key != "algorithm":
        return value
    return re.sub(r"^[^:]*\.py:", "", short_name(re.sub(r"(?<=topology=)[^,]*[/\\]", "", value)))


def epsilon(value: float) -> str:
    return "∞" if math.isinf(value) else f"{rounded_up(value):g}"


def number(column: str, value: Any) -> str:
    if pd.isna(value):
        return MISSING
    if column.endswith("accuracy"):
        return share(value, percent=True)
    if column.endswith(("examples", "rounds_done", "best_round")):
        return f"{int(value):,}"
    return share(value) if 0.1 <= value <= 1 and not column.endswith("loss") else significant(value, 3)


def mean_over_seeds(column: str, mean: float, margin: float) -> str:
    """A score with its margin, if it has one."""
    if not (math.isfinite(mean) and 0 < margin < math.inf):
        return number(column, mean)
    return with_margin(mean, margin, percent=column.endswith("accuracy"), is_score=True)


def duration(seconds: float, roughly: bool = False, digits: int = 3) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if roughly else f"{significant(seconds, digits)} s"
    return f"{seconds / 60:.{0 if roughly else 1}f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def title(result: RunRecord) -> str:
    return subject(result.settings).replace("your model", "Your model").replace("a generated", "A generated")


def subject(settings: Mapping[str, Any]) -> str:
    if is_problem_name(settings["data"]):
        return f"a generated {settings['model']} problem"
    model = "your model" if settings["model"] == FROM_PYTHON else short_name(settings["model"])
    data = "your data" if settings["data"] == FROM_PYTHON else short_name(settings["data"])
    return f"{model} on {data}"


def method(result: RunRecord) -> str:
    settings = result.settings
    unit = "step" if "local_steps" in settings else "epoch"
    work = count(settings.get(f"local_{unit}s", 1), f"local {unit}")
    partition = f" ({short_name(str(settings['partition']))})" if "partition" in settings else ""
    # Client-level privacy samples each client independently, so the size of its cohort varies.
    cohort_varies = "private" in result.summary and not protects_examples(result)
    timing = "each round on average" if cohort_varies else "each round"
    if result.metrics["staleness"].count():
        timing = "training at any one time"
    cohort, clients = settings["per_round"], result.summary["clients"]
    if cohort in ("all", clients):
        cohort = "both" if clients == 2 else "all"
    text = (
        f"{setting('algorithm', settings['algorithm'])} over {count(clients, 'client')}"
        f"{partition}, {cohort} of them {timing}, with {work} at batch size "
        f"{settings['batch_size']} and learning rate {settings['lr']}."
    )
    extras = [
        f"{key} {settings[key]}" for key, value in UNMENTIONED_DEFAULTS.items() if settings[key] != value
    ]
    return f"{text} With {'; '.join(extras)}." if extras else text


def headline(result: RunRecord) -> dict[str, str]:
    """The scores of the model that the run keeps, and what the run cost."""
    metrics, scores = result.metrics, final_scores(result)
    entries = (
        _beside_constant(result) | _numbers(scores, shown_scores(result)) | _personal_beside_global(result)
    )
    sets, names = ("personal_test", "personal_validation"), metric_names(result.settings)
    entries |= _numbers(scores, [f"{rows}_{name}" for rows in sets for name in names])
    if "unseen_clients" in result.summary:
        name = "Unseen test clients" if is_tested_on_unseen(result) else "Unseen clients"
        entries[name] = f"{result.summary['unseen_clients']:,}"
    if "best_round" in result.summary:
        entries["Best round (kept)"] = f"{result.summary['best_round']:,}"
    if "private" in result.summary and not math.isnan(spent := spent_epsilon(result)):
        name = "ε" if result.summary["private"] else "ε (not private)"
        entries[name] = f"{epsilon(spent)} at δ = {result.summary['delta']:g}"
    if "spectral_gap" in result.summary:
        entries["Spectral gap"] = significant(result.summary["spectral_gap"])
        if kept := result.summary.get("best_round", len(metrics)):
            entries["Consensus distance"] = significant(metrics["consensus_distance"].head(kept).iloc[-1])
    if metrics["simulated_seconds"].notna().any():
        entries["Simulated time"] = duration(metrics["simulated_seconds"].max())
    return entries | {
        "Rounds": f"{len(metrics):,}",
        "Training time": duration(metrics["train_seconds"].sum(), digits=2),
        "Sent by clients": decimal(int(metrics["bytes_up"].sum())),
    }


def _beside_constant(result: RunRecord) -> dict[str, str]:
    if not (scores := beside_constant(result.summary)):
        return {}
    return {capitalised(scores.score): scores.own, f"Constant's {scores.score}": scores.constant}


def _numbers(scores: Mapping[str, float], columns: Sequence[str]) -> dict[str, str]:
    return {heading(each): number(each, scores[each]) for each in columns if not math.isnan(scores[each])}


def has_scores(clients: pd.DataFrame) -> bool:
    """Under dp-sgd, a client is scored only if it has held-out rows."""
    return any(f"{rows}loss" in clients for rows in ("test_", "validation_", ""))


def own_rows(clients: pd.DataFrame) -> tuple[str, str]:
    """The column prefix of the clients' test, validation or else training rows, and the score to show."""
    rows = next((prefix for prefix in ("test_", "validation_") if prefix + "loss" in clients), "")
    return rows, "accuracy" if clients[rows + "accuracy"].notna().any() else "loss"


def _personal_beside_global(result: RunRecord) -> dict[str, str]:
    if result.clients is None or not has_scores(result.clients):
        return {}
    rows, score = own_rows(result.clients)
    if f"personal_{rows}loss" not in result.clients:
        return {}
    clients = result.clients[result.clients[rows + "examples"] > 0]
    return {
        f"{name} {score}, own {rows.rstrip('_') or 'training'} rows": number(
            score, np.average(clients[prefix + rows + score], weights=clients[rows + "examples"])
        )
        for name, prefix in (("Personal", "personal_"), ("Global", ""))
    }


def cautions(result: RunRecord) -> list[str]:
    """What a reader must know before trusting the results."""
    metrics, summary = result.metrics, result.summary
    notes = []
    if summary["status"] == "diverged":
        notes.append(summary["failure"])
    if summary["status"] == "unfinished":
        planned = result.settings["rounds"]
        notes.append(f"The run is unfinished: {len(metrics):,} of {planned:,} rounds are done.")
    if summary.get("stopped_by") == "patience":
        notes.append(
            f"The run stopped after {len(metrics):,} of {result.settings['rounds']:,} rounds, because "
            f"{count(result.settings['patience'], 'evaluation')} brought no gain on the validation rows."
        )
    elif summary.get("stopped_by") == "budget":
        reason = "every client had spent its privacy budget"
        if summary.get("secure_aggregation"):
            reason = "too few sites for a secure sum had any privacy budget left"
        notes.append(
            f"The run stopped after {len(metrics):,} of {result.settings['rounds']:,} rounds, because "
            f"{reason}. To train for longer, start a new run with more rounds and only epsilon, so that "
            "the noise is chosen for them. Its ε adds to this run's."
        )
    elif summary.get("stopped_early"):
        notes.append(
            f"A callback stopped the run after {len(metrics):,} of {result.settings['rounds']:,} rounds."
        )
    if summary.get("stopped_by") != "budget" and (exhausted := summary.get("exhausted_clients")):
        notes.append(f"Clients that spent their privacy budget before the last round: {exhausted:,}.")
    notes += score_notes([result])
    if rejected := metrics["rejected"].sum():
        fault = "not finite or had the wrong shape" if summary["executor"] == DEPLOYED else "not finite"
        notes.append(f"Client updates rejected because they were {fault}: {rejected:,}.")
    if unscored := summary.get("unscored_sites"):
        notes.append(f"The final scores leave out sites that did not answer: {listed(unscored)}.")
    dropped, late = metrics["dropped"].sum(), metrics["late"].sum()
    if dropped or late:
        notes.append(
            f"Clients that dropped out of a round: {dropped:,}. Clients that missed the deadline: {late:,}."
        )
    if "private" in summary:
        # In an unfinished run's folder, the summary is behind the metrics, so its ε would be too small.
        if summary["status"] != "unfinished" or result.model is not None or not summary["private"]:
            notes.append(summary["privacy_statement"])
    elif empty := (metrics["accepted"] == 0).sum():
        reason = "no client replied" if dropped or late else "the cohort had no examples"
        notes.append(f"Rounds that changed nothing because {reason}: {empty:,}.")
    return notes + _failure_to_learn(result) + _personal_cautions(result)


def protects_examples(result: RunRecord) -> bool:
    return Settings.model_construct(privacy=result.settings["privacy"]).protects_examples


def _score_notes(result: RunRecord) -> list[str]:
    scores = result.metrics[list(SHOWN_SCORES)]
    has_none = result.summary["status"] == "finished" and len(scores) and scores.isna().all(axis=None)
    notes: list[str] = result.summary.get("score_notes", [])
    if has_none and protects_examples(result) and not notes:
        return ["The run has no scores, since dp-sgd scores no training rows. Set test or test_share."]
    return notes


def score_notes(results: Sequence[RunRecord | None]) -> list[str]:
    """Why scores are missing where training is not to blame."""
    notes = (note for result in results if result for note in _score_notes(result))
    return list(dict.fromkeys(notes))


def _failure_to_learn(result: RunRecord) -> list[str]:
    """A run can fail to learn without diverging, and then nothing else would say so."""
    summary = result.summary
    metrics = result.metrics.head(summary.get("best_round", len(result.metrics)))
    if summary["status"] != "finished" or summary["kept_local"]:
        return []
    rows = next((name for name in ("test", "validation") if metrics[f"{name}_loss"].notna().any()), "train")
    losses = metrics[f"{rows}_loss"].dropna()
    classes = summary["outputs"]
    guesses = (
        rows != "train"
        and len(result.metrics) >= MIN_ROUNDS_TO_LEARN
        and result.settings["loss"] == "cross-entropy"
        and losses.iloc[-1] >= 0.99 * math.log(classes)
        and metrics[f"{rows}_accuracy"].iloc[-1] <= 1 / classes + 0.02
    )
    # Train losses are those of different cohorts, so they differ more by chance.
    factor = LOSS_GROWTH_FACTOR**4 if rows == "train" else LOSS_GROWTH_FACTOR
    remedy = "To see whether lr is the cause, give this run's folder to widefed advise."
    if len(losses) and losses.iloc[-1] > factor * losses.iloc[0] > 0:
        return [f"The {rows} loss grew from {losses.iloc[0]:.3g} to {losses.iloc[-1]:.3g}. {remedy}"]
    if sentence := shortfall(summary):
        return [f"{sentence} The inputs may say little about the target. {remedy}"]
    if not guesses:
        return []
    return [f"The model is no better than guessing. {remedy} If lr may be too low, run advise without it."]


def _personal_cautions(result: RunRecord) -> list[str]:
    clients = result.clients
    notes = []
    if result.summary.get("kept_local"):
        notes.append(
            "The global model has its initial values in the layers that stay on the clients, so use the "
            "personal scores."
        )
    if clients is None or "personal_loss" not in clients:
        return notes
    if not own_rows(clients)[0]:
        notes.append(
            "Personal models are scored on their training rows, which flatters them. Set test_share."
        )
    if broken := (~np.isfinite(clients.loc[clients["examples"] > 0, "personal_loss"])).sum():
        notes.append(f"Personal models whose loss is not finite: {broken:,}. Most likely lr is too high.")
    return notes


def differing_settings(results: Sequence[RunRecord]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.settings)
    return [key for key in keys if len({str(result.settings.get(key)) for result in results}) > 1]


def run_names(results: Sequence[RunRecord]) -> list[str]:
    """Folders' own names where they tell the runs apart, and otherwise their paths."""
    folders = [result.folder.resolve() for result in results if result.folder]
    names = [folder.name for folder in folders]
    if len(set(names)) == len(results):
        return names
    shared = os.path.commonpath(folders)
    return [str(folder.relative_to(shared)) for folder in folders]
