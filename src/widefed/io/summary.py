"""Describing a run: its summary, its tables by client, and the `RunRecord` that holds them."""

import math
import platform
from typing import Any

import numpy as np
import pandas as pd
import torch

from widefed.data.compact import example_shapes
from widefed.data.constant import constant_scores
from widefed.data.preprocessing import ColumnInputs
from widefed.federated.evaluation import held_out_sets
from widefed.federated.experiment import Experiment
from widefed.federated.metrics import HELD_OUT_SCORES, score_columns
from widefed.federated.personal import PersonalModels
from widefed.federated.run import Run
from widefed.federated.state import RoundModel
from widefed.io.folder import DEPLOYED, FORMAT, personal_file
from widefed.io.frozen import copy_on_write
from widefed.io.result import RunRecord
from widefed.io.tables import metrics_frame
from widefed.version import __version__


def result_of(run: Run) -> RunRecord:
    """Call this once the run has finished."""
    assert run.kept is not None
    # The final scores stay out of the checkpoint, so that an extended run equals an unbroken one.
    rows = [*run.history[:-1], run.metrics] if run.round else []
    metrics = metrics_frame(rows, run.columns)
    summary = summarise(
        run,
        metrics,
        "diverged" if run.failure else "finished",
        **run.final_scores,
        **(_constant_scores(run.experiment) if run.engine.name != DEPLOYED else {}),
        **{"checkpoint_seconds": 0.0, **run.summary_entries},
        failure=run.failure,
        score_notes=list(run.divergence.notes.values()),
    )
    if run.was_stopped:
        cause = "budget" if run.is_out_of_budget else "patience" if run.is_out_of_patience else "callback"
        summary |= {"stopped_early": True, "stopped_by": cause}
    return _record(run, summary, metrics, run.kept, run.client_scores, run.personal)


def unfinished_result(run: Run) -> RunRecord:
    """Of a run that was interrupted after at least one round. It scores nothing, and needs no other rank."""
    experiment, federation = run.experiment, run.experiment.federation
    kept, scores = run.kept_so_far()
    metrics = metrics_frame(run.history, run.columns)
    summary = summarise(run, metrics, "unfinished", **(scores | run.summary_entries), failure=run.failure)
    personal = None
    if experiment.config.clients_keep_models and not experiment.placement.state_is_sharded:
        personal = PersonalModels(experiment, kept.model, run.state.clients)
    clients = pd.DataFrame({"client": federation.names, "examples": federation.train.sizes})
    return _record(run, summary, metrics, kept, clients, personal)


def _record(
    run: Run,
    summary: dict[str, Any],
    metrics: pd.DataFrame,
    kept: RoundModel,
    clients: pd.DataFrame,
    personal: PersonalModels | None,
) -> RunRecord:
    federation = run.experiment.federation
    if run.experiment.settings.keep != "last":
        summary["best_round"] = kept.round_number
    own = personal.own_tensors() if personal else {}
    return RunRecord(
        settings=run.settings,
        summary=summary,
        metrics=metrics,
        clients=_clients_table(run, clients, personal),
        labels=run.label_counts,
        model=copy_on_write(run.experiment.learner.export(kept.model, share_frozen=True)),
        folder=run.folder,
        preprocessing=federation.source.preprocessing,
        personal={federation.names[client]: tensors for client, tensors in own.items()},
    )


def _constant_scores(experiment: Experiment) -> dict[str, float]:
    """For a table or flat rows, with one of the usual losses. ε would not cover the training rows' mean."""
    federation, settings = experiment.federation, experiment.settings
    train, test, fitted = (
        federation.train,
        held_out_sets(federation).get("test"),
        federation.source.preprocessing,
    )
    if not test or settings.rows_are_secret:
        return {}
    is_table = fitted is not None and isinstance(fitted.inputs, ColumnInputs)
    is_flat = [len(shape) for shape in example_shapes(train.inputs)] == [1]
    if not (is_table or (is_flat and train.inputs.dtype.is_floating_point)):
        return {}
    known, wanted = (each.targets.cpu()[each.rows] for each in (train, test))
    if train.has_labels and settings.loss in ("cross-entropy", "binary-cross-entropy"):
        known, wanted = known[known >= 0], wanted[wanted >= 0]  # The loss ignores the others.
    elif not (known.is_floating_point() and settings.loss == "mse"):
        return {}
    loss, accuracy = constant_scores(known, wanted, federation.source.outputs, federation.target_units)
    return {"constant_test_loss": loss, "constant_test_accuracy": accuracy}


def final_scores(result: RunRecord) -> dict[str, float]:
    """By column, the scores of the model that a run keeps, or an unfinished run's latest. They may be NaN."""
    metrics, columns = result.metrics, [*score_columns(result.settings), "train_loss"]
    kept = result.summary.get("best_round", len(metrics))
    rows = metrics[columns].head(kept)
    if rows.empty:
        return dict.fromkeys(columns, math.nan)
    latest = (rows.ffill() if result.summary["status"] == "unfinished" else rows).iloc[-1]
    # Fine-tuning an earlier round's model gives scores that are in no row.
    tuned = {
        name: value
        for name in columns
        if kept < len(metrics) and (value := result.summary.get(name)) is not None
    }
    return {name: float(latest[name]) for name in columns} | tuned


def spent_epsilon(result: RunRecord) -> float:
    """NaN without privacy. An unfinished run's summary is behind its metrics, which lack discarded rounds."""
    return float(np.fmax(result.metrics["epsilon"].max(), result.summary.get("epsilon") or math.nan))


def _clients_table(run: Run, table: pd.DataFrame, personal: PersonalModels | None) -> pd.DataFrame:
    population, faulty = run.experiment.population, run.experiment.faulty.throughout
    if personal:
        holders = set(personal.holders)
        table = table.assign(personal_model=[personal_file(k) if k in holders else "" for k in table.index])
    table = table.assign(**run.spending_by_client())
    if population.drawn:
        table = table.assign(**population.drawn, local_steps=population.steps)
    return table.assign(faulty=table.index.isin(faulty)) if len(faulty) else table


def opening_summary(run: Run, metrics: pd.DataFrame) -> dict[str, Any]:
    """The summary.json that stays in a run's folder while it trains."""
    summary = summarise(run, metrics, "unfinished")
    if run.experiment.budgets:  # The statement would also speak for later rounds.
        verdict = "" if summary["private"] else ", and it is not private"
        summary["privacy_statement"] = f"This run is unfinished{verdict}. metrics.csv has its ε so far."
    return summary


def summarise(run: Run, metrics: pd.DataFrame, status: str, **extra: Any) -> dict[str, Any]:
    """The content of summary.json. Scores are those of the model that the run keeps."""
    experiment, engine = run.experiment, run.engine
    federation, device = experiment.federation, experiment.learner.device
    for stage in experiment.config.stages:
        extra |= stage.summary(experiment.population.sampling_rate, len(metrics), len(federation.names))
    extra |= run.spending_summary()
    if neighbours := experiment.neighbours:
        extra |= {"edges": neighbours.graph.edges, "spectral_gap": neighbours.graph.spectral_gap}
    if federation.unseen is not None:
        extra |= {"unseen_clients": len(federation.unseen_names), "unseen_examples": len(federation.unseen)}
        extra["tested_on_unseen"] = federation.test is None
    summary = {
        "format": FORMAT,
        "status": status,
        "rounds": len(metrics),
        "parameters": experiment.learner.parameter_count,
        "clients": len(federation.names),
        **dict.fromkeys(HELD_OUT_SCORES),
        **extra,
        "examples": len(federation.train),
        "input_shape": list(example_shapes(federation.train.inputs)[0]),
        "outputs": federation.source.outputs,
        "data_notes": list(federation.source.notes),
        "kept_local": experiment.messages.local.names,
        "rejected_updates": int(metrics["rejected"].sum()),
        "dropped_clients": int(metrics["dropped"].sum()),
        "late_clients": int(metrics["late"].sum()),
        "simulated_seconds": float(metrics["simulated_seconds"].max()),
        "empty_rounds": int((metrics["accepted"] == 0).sum()),
        "train_seconds": float(metrics["train_seconds"].sum()),
        "executor": engine.name,
        "executor_reason": engine.reason,
        "fallbacks": engine.fallbacks,
        "chunk_size": engine.chunk_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": experiment.ranks.size,
        "threads": torch.get_num_threads(),
        "versions": {
            "widefed": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
    # JSON has no NaN.
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in summary.items()}
