"""An engine that trains and evaluates a model's remainder on stored features.

It lies above the executors and the evaluator, which see only a small model and its inputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from widefed import memory
from widefed.data.compact import Inputs
from widefed.data.federation import Examples
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Evaluator, Scores
from widefed.engine.frozen.features import FeatureStore, FrozenPart
from widefed.engine.frozen.split import split_model
from widefed.engine.ladder import FallbackExecutor, Ladder, Level
from widefed.engine.learner import Learner, ModelState
from widefed.engine.padding_check import ignores_padding
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.side_effects import outside_state
from widefed.engine.work import ClientTask, Executor, StepKind, Trained, Workload

MEMORY_SHARE = 0.25  # Of the device's total, for the features of all rows.
REUSED = "the frozen part's features were computed once for each row, and reused"
OUTDATED = {
    "from": "reused-features",
    "to": "whole-model",
    "reason": "a weight of the frozen part, or a variable that the model reads, changed during the run",
}

Choose = Callable[[Learner, Workload], Engine]


def engine_on_features(
    learner: Learner, workload: Workload, scored: Sequence[Examples], choose: Choose
) -> Engine | None:
    """None unless reusing features gives the same results. `scored` has the rows that will be evaluated."""
    is_fixed = not any(each.batch_source for each in workload.sets)
    if not is_fixed or workload.own_losses or workload.changing_variables:
        return None
    # A weight without a gradient, as under `no_grad`, stays as it is unless the algorithm adds to gradients.
    unused = tuple(learner.unused) if workload.step_kinds == {StepKind.PLAIN} else ()
    if not unused and all(each.requires_grad for each in learner.template.parameters()):
        return None
    data = workload.rows_for_checks
    learner.ignores_padding = ignores_padding(learner, data)
    try:
        split = split_model(learner, data, workload.steps_by_batch_size(), unused)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:  # The whole model has been validated, so the fault lies in splitting it.
        return None
    pools = {id(each.inputs): each.inputs for each in (*workload.sets, *scored)}.values()
    needed = split.part.row_bytes * sum(map(len, pools))
    if needed > MEMORY_SHARE * memory.total(learner.device):
        return None
    memory.require(needed, learner.device, "holding the frozen part's features", "Use fewer examples.")
    features = _SHARED.get(learner)
    if not features or features.unused != unused or features.variables.changed():
        features = _SHARED[learner] = _Features(split.part, unused, outside_state(learner))
    features.keep(pools)
    return _engine(learner, workload, split.remainder, features, choose)


class _Features:
    """The features of every pool, and the weights and Python variables at which they are valid."""

    def __init__(self, part: FrozenPart, unused: Sequence[int], variables: Snapshot) -> None:
        self._part, self.unused, self.variables = part, unused, variables
        self.stores: list[FeatureStore] = []
        self._inputs: dict[int, Inputs] = {}

    def keep(self, pools: Iterable[Inputs]) -> None:
        """The features of any other pool are computed at each use."""
        for pool in pools:
            if id(pool) not in self._inputs:
                self.stores.append(FeatureStore(self._part, pool))
                self._inputs[id(pool)] = self.stores[-1].inputs()

    def of(self, data: Examples) -> Examples:
        inputs = self._inputs.get(id(data.inputs)) or FeatureStore(self._part, data.inputs).inputs()
        return replace(data, inputs=inputs)

    def hold_at(self, weights: Tensor) -> bool:
        """Noise or a server's step may have moved the weights that get no gradient."""
        whole = self._part.recorder.learner
        pieces = whole.unflatten(weights) if self.unused else []
        return all(pieces[k].equal(whole.parameters[k].expand_as(pieces[k])) for k in self.unused)


# A study builds several engines for one learner, such as for its baselines.
_SHARED: WeakKeyDictionary[Learner, _Features] = WeakKeyDictionary()


@dataclass(frozen=True)
class _EngineOnFeatures(Engine):
    @property
    def reason(self) -> str:
        return super().reason if OUTDATED in self.ladder.fallbacks else f"{super().reason}; {REUSED}"


def _engine(
    learner: Learner, workload: Workload, remainder: Learner, features: _Features, choose: Choose
) -> Engine:
    for store in features.stores:
        store.gives_samples = True
    inner = choose(remainder, replace(workload, sets=[features.of(each) for each in workload.sets]))
    for store in features.stores:
        store.gives_samples = False

    @cache
    def report_outdated() -> None:
        inner.ladder.fallbacks.append(OUTDATED)

    @cache
    def whole() -> Engine:
        report_outdated()
        return choose(learner, workload)

    def after_change(_ladder: Ladder) -> Executor:
        report_outdated()
        inner.ladder.step_down(Level.REFERENCE, watching.reason)
        return ReferenceExecutor(learner, workload.work)

    # The remainder's own executor watches only the variables that the remainder reads.
    watching = Ladder(Level.OWN_KERNELS, warn=inner.ladder.warn)
    executor = FallbackExecutor(
        watching, after_change, _Executor(features, inner, whole), [features.variables]
    )
    evaluator = _Evaluator(features, inner, whole)
    parts = {each.name: getattr(inner, each.name) for each in fields(inner)}
    return replace(_EngineOnFeatures(**parts), executor=executor, evaluator=evaluator)


@dataclass(frozen=True)
class _Executor:
    features: _Features
    inner: Engine
    whole: Callable[[], Engine]

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        suits = [self._suits(task) for task in tasks]
        for on_features in sorted(set(suits)):
            positions = [position for position, each in enumerate(suits) if each == on_features]
            own = [tasks[position] for position in positions]
            if on_features:
                own = [replace(task, data=self.features.of(task.data)) for task in own]
            for trained in (self.inner if on_features else self.whole()).executor.train(own):
                yield replace(trained, task_index=positions[trained.task_index])

    def _suits(self, task: ClientTask) -> bool:
        if task.own_loss or task.data.batch_source:
            return False
        if not self.features.unused:
            return True
        starts = (task.set_up(client).start.weights for client in task.cohort[:, None])
        return task.step_kind is StepKind.PLAIN and all(map(self.features.hold_at, starts))


@dataclass
class _Evaluator(Evaluator):
    features: _Features
    inner: Engine
    whole: Callable[[], Engine]

    def score(self, model: ModelState, data: Examples, units: tuple[float, ...] = (1.0,)) -> Scores:
        evaluator, rows = self._chosen(model, data)
        with evaluator.observed_by(self._observer) if self._observer else nullcontext():
            return evaluator.score(model, rows, units)

    def outputs(self, model: ModelState, data: Examples) -> Tensor:
        evaluator, rows = self._chosen(model, data)
        return evaluator.outputs(model, rows)

    def _chosen(self, model: ModelState, data: Examples) -> tuple[Evaluator, Examples]:
        variables = self.features.variables
        if (variables.variables and variables.changed()) or not self.features.hold_at(model.weights):
            return self.whole().evaluator, data
        return self.inner.evaluator, self.features.of(data)
