"""Which experiments can train as one stack, and the engine that trains them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from widefed.engine.choice import Engine, Workload, choose_engine
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.side_effects import constants_digest, outside_state
from widefed.engine.stacked.watching import WatchingExecutor
from widefed.federated.experiment import Experiment
from widefed.models.imported import is_reference
from widefed.reporter import Reporter

# Runs that agree on these take steps of the same shape, so they can share a stack.
SHAPE_SETTINGS = (
    *("data", "model", "loss", "optimizer", "batch_size", "local_epochs", "local_steps", "sampling"),
    *("device", "dtype", "executor", "chunk_size"),
)


def stack_key(experiment: Experiment) -> tuple[Any, ...]:
    """What runs must share to train as one stack."""
    settings, federation = experiment.settings, experiment.federation
    shapes = federation.train.inputs.shape[1:], federation.train.targets.shape[1:], federation.source.outputs
    # An engine takes frozen weights and attributes from its first run, and a seed can change those.
    constants = constants_digest(experiment.learner) if is_reference(settings.model) else None
    return *(getattr(settings, key) for key in SHAPE_SETTINGS), *shapes, constants


def engine_for(experiments: Sequence[Experiment], reporter: Reporter) -> Engine:
    """One engine for experiments with the same `stack_key`."""
    first = experiments[0]
    work = first.config.work
    workload = Workload(
        work=work,
        runs=len(experiments),
        clients=sum(math.ceil(each.updates_per_round / each.ranks.size) for each in experiments),
        sizes=np.concatenate([each.federation.train.sizes for each in experiments]),
        smallest_lr=min(each.config.lr for each in experiments),
        decays=any(each.settings.weight_decay for each in experiments),
        step_kinds=frozenset().union(*(each.config.step_kinds for each in experiments)),
    )
    settings = first.settings
    changing = [path for each in experiments for path in each.learner.changed_by_algorithm]
    engine = choose_engine(
        first.learner,
        [data for each in experiments for data in (each.federation.train, each.faulty.flipped_rows) if data],
        workload,
        "reference" if changing else settings.executor,
        settings.chunk_size,
        reporter.warning,
    )

    def note_fallback() -> None:
        reporter.warning(f"Training one client at a time, which is slower, because {engine.reason}.")

    def fall_back(path: str) -> None:
        # The runs hold this engine already, and their summaries must name the executor that finished them.
        reason = f"the model reads {path}, which changes during the run"
        engine.name, engine.reason, engine.chunk_size = "reference", reason, 1
        note_fallback()

    if changing and settings.executor != "reference":
        fall_back(changing[0])
    elif engine.fell_back:
        note_fallback()
    elif engine.name != "reference" and (traced_with := outside_state(first.learner)).variables:
        reference = ReferenceExecutor(first.learner, work)
        engine = replace(
            engine, executor=WatchingExecutor(engine.executor, reference, traced_with, fall_back)
        )
    return engine
