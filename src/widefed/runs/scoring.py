"""The figures that describe a run: scores, the tables by client, and the summary."""

import math
import platform
from typing import Any

import numpy as np
import pandas as pd
import torch

from widefed.algorithms.privacy import rounded_up
from widefed.data.federation import Examples, Federation
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Scores
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, seed_globals
from widefed.runs.experiment import Experiment
from widefed.runs.folder import FORMAT, MODEL, personal_file
from widefed.runs.personal import PersonalModels
from widefed.runs.tables import HELD_OUT_SCORES, PERSONAL_SCORES
from widefed.version import __version__


def score(experiment: Experiment, engine: Engine, model: ModelState, data: Examples) -> Scores:
    seed_globals(experiment.learner.device, experiment.settings.seed, Purpose.EVALUATION)
    return engine.evaluator.score(model, data, experiment.target_units)


def held_out_scores(experiment: Experiment, engine: Engine, model: ModelState) -> dict[str, float]:
    scores = dict.fromkeys(HELD_OUT_SCORES, math.nan)
    for name, data in (
        ("test", experiment.federation.test),
        ("validation", experiment.federation.validation),
    ):
        if data is not None:
            scores[f"{name}_loss"], scores[f"{name}_accuracy"] = score(
                experiment, engine, model, data.pooled()
            ).pooled()
    return scores


def personal_scores(personal: PersonalModels, engine: Engine) -> dict[str, float]:
    """Each client's own model on its own held-out rows, pooled over the rows."""
    scores, federation = dict.fromkeys(PERSONAL_SCORES, math.nan), personal.experiment.federation
    for name, data in (("test", federation.own_test), ("validation", federation.validation)):
        if data is not None:
            scores[f"personal_{name}_loss"], scores[f"personal_{name}_accuracy"] = personal.score(
                engine, data
            ).pooled()
    return scores


def clients_table(
    experiment: Experiment, engine: Engine, model: ModelState, personal: PersonalModels | None
) -> pd.DataFrame:
    federation, fleet = experiment.federation, experiment.fleet
    table = pd.DataFrame({"client": federation.names})
    for prefix, data in (
        ("", federation.train),
        ("validation_", federation.validation),
        ("test_", federation.own_test),
    ):
        if data is not None:
            table[f"{prefix}examples"] = data.sizes
            table[f"{prefix}loss"], table[f"{prefix}accuracy"] = score(
                experiment, engine, model, data
            ).by_holder()
            if personal:
                table[f"personal_{prefix}loss"], table[f"personal_{prefix}accuracy"] = personal.score(
                    engine, data
                ).by_holder()
    if personal:
        holders = set(personal.holders)
        table["personal_model"] = [personal_file(k) * (k in holders) for k in range(len(table))]
    if fleet.drawn:
        table = table.assign(**fleet.drawn, local_steps=fleet.steps)
    if len(experiment.always_faulty):
        table["faulty"] = table.index.isin(experiment.always_faulty)
    return table


def labels_table(federation: Federation) -> pd.DataFrame | None:
    """How many training rows of each label each client holds, in label order. Zeros are left out."""
    train = federation.train
    if not train.has_labels:
        return None
    labels, codes = np.unique(train.labels(), return_inverse=True)
    clients = len(federation.names)
    pairs, counts = np.unique(codes * clients + train.holders, return_counts=True)
    names = [
        federation.source.class_names[label] if federation.source.class_names else str(label)
        for label in labels
    ]
    return pd.DataFrame(
        {
            "client": [federation.names[client] for client in pairs % clients],
            "label": [names[code] for code in pairs // clients],
            "examples": counts,
        }
    )


def _privacy(experiment: Experiment, rounds: int) -> dict[str, Any]:
    privacy, clients = experiment.recipe.privacy, len(experiment.federation.names)
    if privacy is None:
        return {}
    epsilon = experiment.epsilon_after(rounds)
    statement = (
        f"The global model in {MODEL} is (ε = {rounded_up(epsilon):g}, δ = {privacy.delta:g})-differentially "
        f"private after {rounds:,} rounds, against adding or removing all the rows of any one client. The "
        f"settings, the first weights, the form of the data and the number of clients ({clients:,}) are "
        "taken as public, and the server as trusted. ε does not cover the metrics, this summary, the "
        "report, the tables by client, any personal model or the checkpoint, which are for the "
        "experimenter alone; nor other runs on the same data."
    )
    if not privacy.noise:
        statement = "This run is not private: it clips the updates, but adds no noise."
    elif privacy.seeded:
        statement = (
            "This run is not private: its noise and cohorts follow from the seed, so they can be replayed. "
            f"Without seeded=true it would have ε = {rounded_up(epsilon):g} at δ = {privacy.delta:g}."
        )
    elif privacy.delta * clients >= 1:
        statement += (
            f" δ is not below 1/{clients:,}, so the guarantee would allow a client's rows to be published."
        )
    return {
        "epsilon": epsilon,
        "delta": privacy.delta,
        "private": bool(privacy.noise) and not privacy.seeded,
        "privacy_statement": statement,
    }


def summarise(
    experiment: Experiment, engine: Engine, metrics: pd.DataFrame, status: str, **extra: Any
) -> dict[str, Any]:
    """The content of summary.json. Scores are the last round's, never the best."""
    federation, device = experiment.federation, experiment.learner.device
    summary = {
        "format": FORMAT,
        "status": status,
        "rounds": len(metrics),
        "parameters": experiment.parameters,
        "clients": len(federation.names),
        **dict.fromkeys(HELD_OUT_SCORES),
        **extra,
        **_privacy(experiment, len(metrics)),
        "examples": len(federation.train),
        "input_shape": list(federation.train.inputs.shape[1:]),
        "outputs": federation.source.outputs,
        "data_notes": list(federation.source.notes),
        "kept_local": experiment.sharing.local_names,
        "rejected_updates": int(metrics["rejected"].sum()),
        "dropped_clients": int(metrics["dropped"].sum()),
        "late_clients": int(metrics["late"].sum()),
        "simulated_seconds": float(metrics["simulated_seconds"].max()),
        "empty_rounds": int((metrics["accepted"] == 0).sum()),
        "train_seconds": float(metrics["train_seconds"].sum()),
        "executor": engine.name,
        "executor_reason": engine.reason,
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
