"""Settings that together use every algorithm and stage, and a tiny job to try them on."""

from pathlib import Path

import pytest
from helpers import random_clients, seeded
from torch import nn

from widefed.algorithms.registry import ALGORITHMS

EXAMPLES = Path(__file__).parents[2] / "examples"
FEDSAM = f"{EXAMPLES / 'fedsam.py'}:FedSAM"
PRIVATE = "gaussian:noise=0.5,clip=0.1,seeded=true"
FOR_LINEAR = ("newton", "newton-offsets")  # test_newton.py has their contract.
UNEQUAL = {"speed": "lognormal:median=10", "bandwidth": 1e4, "client_dropout": 0.2}
ONE_METHOD = [
    *({"algorithm": name} for name in (*ALGORITHMS, FEDSAM) if name not in ("gossip", *FOR_LINEAR)),
    {"algorithm": "gossip", "per_round": "all"},
    *(
        {"aggregate": name, "faults": "sign-flip:per_round=1", "algorithm": "fedavgm"}
        for name in ("mean", "median", "trimmed-mean", "krum", "geometric-median")
    ),
]
SEVERAL_METHODS = [
    {
        "algorithm": "scaffold+fedper",
        "compress": "topk:fraction=0.3",
        "optimizer": "sgd:momentum=0.5",
        "finetune": 1,
    },
    {
        "algorithm": "fedprox+fedyogi",
        "compress": "quantize:bits=3",
        "optimizer": "adam",
        "faults": "noise:deviation=0.01",
    },
    {"algorithm": "fedbn+fedadam", "privacy": PRIVATE, "compress": "topk:fraction=0.3", **UNEQUAL},
    {
        "algorithm": "fednova",
        "work_factor": "uniform:low=0.2,high=2",
        "aggregate": "median",
        "faults": "label-flip",
    },
    {"algorithm": "feddyn", **UNEQUAL, "deadline": 1, "stragglers": "partial", "weight_decay": 0.01},
    {
        "algorithm": "fedbuff+ditto+fedavgm",
        **UNEQUAL,
        "deadline": 4,
        "compress": "topk",
        "faults": "label-flip:per_round=1",
    },
    {"algorithm": "best-client+fedper", "compress": "topk:fraction=0.3", **UNEQUAL},
    {
        "algorithm": f"{FEDSAM}:rho=0.1",
        "optimizer": "adam",
        "work_factor": "uniform:low=0.2,high=2",
        "finetune": 2,
    },
    {
        "algorithm": "power-of-choice+fedrep",
        "per_round": 3,
        "local_epochs": 2,
        "optimizer": "adam",
        **UNEQUAL,
    },
    {
        "algorithm": "power-of-choice+moon+fedprox:stale=true",
        "per_round": 3,
        "compress": "randk:fraction=0.5",
    },
    {"algorithm": "fedlc+scaffold", "straggler_share": 0.6, "stragglers": "partial", "local_epochs": 3},
    {"algorithm": f"{EXAMPLES / 'nearest_half.py'}:NearestHalf", "straggler_share": 0.2},
    {"algorithm": "scaffold", "privacy": "dp-sgd:noise=2,epsilon=3,seeded=true", **UNEQUAL},
    {
        "algorithm": "gossip+moon+fedprox:topology=torus,tracking=true",
        "per_round": "all",
        "optimizer": "sgd:momentum=0.5",
        "faults": "label-flip",
    },
]
COMBINATIONS = ONE_METHOD + SEVERAL_METHODS


def name_of(settings):
    return Path(" ".join(map(str, settings.values()))).name


every_combination = pytest.mark.parametrize("settings", COMBINATIONS, ids=name_of)


def job(settings):
    """The Python objects and the settings of a tiny run, with BatchNorm and a client that has no rows."""
    norm = nn.LayerNorm if "dp-sgd" in settings.get("privacy", "") else nn.BatchNorm1d
    net = seeded(
        lambda: nn.Sequential(nn.Linear(6, 5, bias=False), norm(5), nn.Tanh(), nn.Linear(5, 3)).double()
    )
    objects = {"model": net, "data": random_clients([11, 20, 0, 6, 20, 16, 10])}
    return objects, {"per_round": 5, "batch_size": 4, "validation": 0.2, "lr": 0.02, **settings}
