"""The figures that describe a run: scores, the tables by client, and the summary."""

import math
import platform
from typing import Any

import numpy as np
import pandas as pd
import torch

from widefed.data.federation import Examples, Federation
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Scores
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, seed_globals
from widefed.runs.experiment import Experiment
from widefed.runs.folder import FORMAT
from widefed.runs.tables import HELD_OUT_SCORES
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


def clients_table(experiment: Experiment, engine: Engine, model: ModelState) -> pd.DataFrame:
    federation = experiment.federation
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
    return table


def labels_table(federation: Federation) -> pd.DataFrame | None:
    """How many training rows of each label each client holds, in label order. Zeros are left out."""
    train = federation.train
    if not train.has_labels:
        return None
    labels, codes = np.unique(train.labels(), return_inverse=True)
    clients = len(federation.names)
    pairs, counts = np.unique(
        codes * clients + np.repeat(np.arange(clients), train.sizes), return_counts=True
    )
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
        "examples": len(federation.train),
        "input_shape": list(federation.train.inputs.shape[1:]),
        "outputs": federation.source.outputs,
        "data_notes": list(federation.source.notes),
        "rejected_updates": int(metrics["rejected"].sum()),
        "empty_rounds": int((metrics["accepted"] == 0).sum()),
        "train_seconds": float(metrics["train_seconds"].sum()),
        "executor": engine.name,
        "executor_reason": engine.reason,
        "chunk_size": engine.chunk_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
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
