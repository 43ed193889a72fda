"""The ladder of fall-backs: stepping down to a slower way of training when a faster one cannot be used."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from torch import Tensor

from widefed.compiler.failures import StepFailed, as_step_failure
from widefed.compiler.graphs import Unsupported
from widefed.data.federation import Indices
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.work import ClientTask, Executor, GradientAt, StepHook, TaskSetup, Trained, chain
from widefed.errors import InputError

VARIABLE_CHANGES = "the model reads {}, which changes during the run"


class Level(StrEnum):
    """The ways of training, from the fastest down. The values appear in summary.json."""

    OWN_KERNELS = "widefed-kernels"
    PYTORCH_KERNELS = "pytorch-kernels"
    WITHOUT_REPLAY = "uncaptured-steps"  # PyTorch's kernels, with no CUDA graph or recorded step.
    REFERENCE = "reference"


DESCRIPTIONS = {
    Level.OWN_KERNELS: "on widefed's kernels",
    Level.PYTORCH_KERNELS: "on PyTorch's kernels",
    Level.WITHOUT_REPLAY: "on PyTorch's kernels without captured steps",
    Level.REFERENCE: "one client at a time",
}


@dataclass
class Ladder:
    """The level at which an engine trains, and how it got there. Every reason completes "because …"."""

    level: Level = Level.REFERENCE
    start_reason: str = ""  # Why the engine does not start at the top.
    warn: Callable[[str], None] | None = None
    chunk_size: int = 1  # Of the last executor that was built above the reference.
    is_traced: bool = True  # Otherwise that executor runs copies of the module, each in a thread.
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    _causes: list[str] = field(default_factory=list)
    _warning: str = ""  # It waits here until `announce`.

    @property
    def reason(self) -> str:
        """Why the engine uses the batched executor, or why it uses the reference."""
        causes = ", and ".join(self._causes) or self.start_reason
        if self.level is Level.REFERENCE:
            return causes
        fact = "traced steps match the reference" if self.is_traced else "copies can train side by side"
        reason = f"the model's {fact}, {DESCRIPTIONS[self.level]}"
        return f"{reason}, since {causes}" if causes else reason

    def start_at(self, level: Level, reason: str) -> None:
        """Leave out the levels above. Nothing has failed, so there is no warning."""
        self.level, self.start_reason = level, reason

    def step_down(self, level: Level, reason: str, error: str = "") -> None:
        """An `error` that recurs at several levels is named only once in the warning."""
        self.fallbacks.append({"from": self.level.value, "to": level.value, "reason": reason})
        if not any((error or reason) in cause for cause in self._causes):
            self._causes.append(reason)
        self.level = level
        causes = ", and ".join(self._causes)
        self._warning = f"Training {DESCRIPTIONS[level]}, which is slower, because {causes}."

    def step_down_after(self, failure: StepFailed) -> None:
        below = list(Level)[list(Level).index(self.level) + 1]
        failed = f"a step {DESCRIPTIONS[self.level]} failed ({failure})"
        is_known_limit = isinstance(failure.__cause__, Unsupported)
        self.step_down(below, str(failure) if is_known_limit else failed, str(failure))

    def step_down_evaluation(self, reason: str) -> None:
        """The module gives the same scores as its traced forward pass, so this needs no warning."""
        self.fallbacks.append({"from": "traced-evaluation", "to": "module-evaluation", "reason": reason})

    def announce(self) -> None:
        """Warn once of the steps down so far. Call this when the new level is known to work."""
        warning, self._warning = self._warning, ""
        if warning and self.warn:
            self.warn(warning)


@dataclass
class FallbackExecutor:
    """Trains at the ladder's level until a step fails, and from then on at the next level.

    The clients that were in the stack at the failure start their local training again, so nothing that a
    failed step wrote is kept. An error in the model or the data fails at every level without a warning, and
    the reference then raises it in PyTorch's words.
    """

    ladder: Ladder
    build: Callable[[Ladder], Executor]
    executor: Executor | None  # After a step down it is None, so its memory is free for the next one.
    traced_with: Sequence[Snapshot]  # The Python variables whose values are fixed in the traced graphs.

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        ladder = self.ladder
        if path := self._changed_variable():
            self.executor = None
            ladder.step_down(Level.REFERENCE, VARIABLE_CHANGES.format(path))
        pending = {position: self._guarded(task) for position, task in enumerate(tasks)}
        while True:
            positions, done = list(pending), defaultdict(list)
            try:
                self.executor = self.executor or self._built()
                for trained in self.executor.train(list(pending.values())):
                    done[positions[trained.task_index]].append(trained.clients)
                    self._require_unchanged()
                    yield replace(trained, task_index=positions[trained.task_index])
                    self._require_unchanged()
                ladder.announce()
                return
            except StepFailed as failure:
                self.executor = None
                ladder.step_down_after(failure)
            except Unsupported as error:
                self.executor = None
                ladder.step_down(Level.REFERENCE, str(error))
            unfinished = {position: _without(task, done[position]) for position, task in pending.items()}
            pending = {position: task for position, task in unfinished.items() if len(task.cohort)}

    def _built(self) -> Executor:
        """`Unsupported` passes unchanged, because every level above the reference would raise it again."""
        with as_step_failure():
            try:
                return self.build(self.ladder)
            except Unsupported as error:
                reason = str(error)
        raise Unsupported(reason)

    def _guarded(self, task: ClientTask) -> ClientTask:
        """Check before each gradient too, since an algorithm can set a variable and restore it in a step."""

        def check(_rows: slice | Tensor, weights: Tensor, gradient_at: GradientAt) -> Tensor:
            self._require_unchanged()
            return gradient_at(weights)

        def set_up(clients: Indices) -> TaskSetup:
            setup = task.set_up(clients)
            return replace(setup, gradient=chain(check, setup.gradient)) if setup.gradient else setup

        return replace(task, set_up=set_up, step_hook=task.step_hook and _without_repeats(task.step_hook))

    def _changed_variable(self) -> str | None:
        snapshots = () if self.ladder.level is Level.REFERENCE else self.traced_with
        return next((each.path for fixed in snapshots if fixed.variables for each in fixed.changed()), None)

    def _require_unchanged(self) -> None:
        if path := self._changed_variable():
            raise InputError(
                f"The model or its loss reads {path}, which changed while clients were training "
                "together. Set executor to reference, which trains them one at a time."
            )


def _without(task: ClientTask, done: list[Indices]) -> ClientTask:
    kept = ~np.isin(task.cohort, np.concatenate(done) if done else [])
    return replace(task, cohort=task.cohort[kept], steps=task.steps[kept])


def _without_repeats(hook: StepHook) -> StepHook:
    """A client that starts again passes the hook's points again, but is reported only once at each."""
    seen: dict[int, set[int]] = defaultdict(set)

    def callback(point: int, clients: Indices, weights: Tensor) -> None:
        new = [row for row, client in enumerate(clients.tolist()) if client not in seen[point]]
        seen[point].update(clients.tolist())
        if new:
            hook.callback(point, clients[new], weights if len(new) == len(clients) else weights[new])

    return replace(hook, callback=callback)
