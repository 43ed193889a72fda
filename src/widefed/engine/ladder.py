"""Stepping down to a slower way of training when a faster one fails, at any point of a run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from weakref import WeakMethod

import numpy as np
from torch import Tensor

from widefed.compiler.failures import StepFailed, as_step_failure
from widefed.data.federation import Indices
from widefed.engine.work import ClientTask, Executor, StepHook, Trained


class Level(IntEnum):
    """From the fastest down."""

    OWN_KERNELS = 0
    PYTORCH_KERNELS = 1
    WITHOUT_REPLAY = 2  # PyTorch's kernels, with no CUDA graph or tape.
    REFERENCE = 3


STACKED_ON = {
    Level.OWN_KERNELS: "widefed's kernels",
    Level.PYTORCH_KERNELS: "PyTorch's kernels",
    Level.WITHOUT_REPLAY: "PyTorch's kernels without captured steps",
}


class Ladder:
    """An executor that trains at one level until a step fails, and from then on at the next.

    The clients that were in the stack at the failure start their local training again, so nothing that a
    failed step wrote is kept. A fault of the model or the data fails at every level, and is then raised by
    the reference as PyTorch words it.
    """

    def __init__(
        self,
        build: Callable[[Level], Executor],
        level: Level,
        cause: str,
        notify: Callable[[str], None],
    ) -> None:
        """`cause` says why `level` is not the first, and completes "because …"."""
        self.level, self._build, self._notify = level, build, notify
        self._causes = [cause] if cause else []
        self._executor: Executor | None = build(level)
        self._announced = level
        # It gets the new level and reason. A strong reference to its owner would keep the stack's memory.
        self.on_step_down: WeakMethod[Callable[[Level, str], None]] | None = None

    @property
    def reason(self) -> str:
        """Why the run is on the batched executor, or on the reference. It completes "because …"."""
        causes = ", and ".join(self._causes)
        if self.level is Level.REFERENCE:
            return causes
        stacked = f"the model's operations stack and match the reference, on {STACKED_ON[self.level]}"
        return f"{stacked}, since {causes}" if causes else stacked

    @property
    def notice(self) -> str:
        way = "one client at a time" if self.level is Level.REFERENCE else f"on {STACKED_ON[self.level]}"
        return f"Training {way}, which is slower, because {', and '.join(self._causes)}."

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        left = [replace(each, watch=_once(each.watch)) if each.watch else each for each in tasks]
        positions = list(range(len(left)))
        while True:
            done: dict[int, list[Indices]] = defaultdict(list)
            try:
                with as_step_failure():
                    self._executor = self._executor or self._build(self.level)
                for trained in self._executor.train(left):
                    done[trained.task].append(trained.clients)
                    yield replace(trained, task=positions[trained.task])
                self._announce()
                return
            except StepFailed as failure:
                self._step_down(str(failure))
            rest = [_without(each, done[place]) for place, each in enumerate(left)]
            positions = [position for position, each in zip(positions, rest, strict=True) if len(each.cohort)]
            left = [each for each in rest if len(each.cohort)]

    def _step_down(self, failure: str) -> None:
        if not any(failure in cause for cause in self._causes):
            self._causes.append(f"a step on {STACKED_ON[self.level]} failed ({failure})")
        # The next executor is built only once this one's memory is free.
        self.level, self._executor = Level(self.level + 1), None
        if follow := self.on_step_down and self.on_step_down():
            follow(self.level, self.reason)

    def _announce(self) -> None:
        """Only a level that got past the failure is announced, so the model's own fault gives no notice."""
        if self._announced is not self.level:
            self._announced = self.level
            self._notify(self.notice)


def _without(task: ClientTask, done: list[Indices]) -> ClientTask:
    kept = ~np.isin(task.cohort, np.concatenate(done) if done else [])
    return replace(task, cohort=task.cohort[kept], steps=task.steps[kept])


def _once(watch: StepHook) -> StepHook:
    """A client that starts again passes its points again, but is seen once at each."""
    seen: dict[int, set[int]] = defaultdict(set)

    def see(point: int, clients: Indices, weights: Tensor) -> None:
        new = [row for row, client in enumerate(clients.tolist()) if client not in seen[point]]
        seen[point].update(clients.tolist())
        if new:
            watch.see(point, clients[new], weights if len(new) == len(clients) else weights[new])

    return replace(watch, see=see)
