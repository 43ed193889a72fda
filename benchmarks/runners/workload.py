"""What the runners share: the job, its data, a client's training, and the clock.

`PLAN` has the job's `rounds`, `device` and `channels_last`, the `lrs` and `seeds` of a sweep, the simulator's
`workers` and `threads`, and the file for its `figures`. Nothing here imports widefed.
"""

import functools
import json
import os
import pickle
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from loop_client import Data, LocalTrainer, reuse_freed_memory
from torch.utils._pytree import tree_map

JOB, _plan = pickle.loads(Path(os.environ["BENCHMARK_JOB"]).read_bytes())
PLAN = SimpleNamespace(**_plan)
DEVICE = torch.device(PLAN.device)
PER_ROUND = JOB.config.per_round or JOB.clients
SCORED_AT_ONCE = 10_000 if DEVICE.type == "cuda" else 128


@functools.cache
def data() -> Data:
    rows = JOB.data()
    train, scored = tree_map(lambda each: each.to(DEVICE), (rows.train, rows.scored))
    return replace(rows, train=train, scored=scored)


def peers_model(seed: int = 0) -> torch.nn.Module:
    torch.backends.cudnn.allow_tf32 = False  # widefed computes in full float32, so the peers must too.
    torch.backends.cudnn.benchmark = True
    reuse_freed_memory()
    return JOB.model(seed).to(DEVICE)


@functools.cache
def local_trainer() -> LocalTrainer:
    return LocalTrainer(peers_model(), data(), JOB.config, PLAN.channels_last)


def accuracy(part: int = 0, parts: int = 1) -> float:
    """The share of the test set that lies in this part of it, and that `local_trainer` gets right."""
    labels = data().scored["test"][1]
    rows = torch.arange(len(labels), device=DEVICE).tensor_split(parts)[part]
    return (local_trainer().predict("test", rows, SCORED_AT_ONCE) == labels[rows]).sum().item() / len(labels)


class Stopwatch:
    """Times each round without its evaluation."""

    def __init__(self):
        self.seconds, self.accuracies, self.first_round_end = [], [], None
        self.start_round()

    def start_round(self):
        self._began = time.perf_counter()

    def end_round(self):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)
        self.first_round_end = self.first_round_end or time.time()

    def save(self):
        figures = {key: getattr(self, key) for key in ("seconds", "accuracies", "first_round_end")}
        PLAN.figures.write_text(json.dumps(figures))
