"""Keeping the batched executor right when the user's other code changes a global that the model reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from widefed.data.federation import Indices
from widefed.engine.snapshot import Snapshot
from widefed.engine.work import ClientTask, Executor, GradientAt, TaskSetup, Trained
from widefed.errors import InputError


@dataclass
class WatchingExecutor:
    """A graph holds the values of `traced_with`. If one changes between rounds, the reference takes over."""

    executor: Executor
    reference: Executor
    traced_with: Snapshot
    on_fallback: Callable[[str], None]  # It gets the variable's path.

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        if self.executor is not self.reference and (changed := self.traced_with.changed()):
            self.executor = self.reference
            self.on_fallback(changed[0].path)
        if self.executor is self.reference:
            yield from self.reference.train(tasks)
            return
        for trained in self.executor.train([self._watched(each) for each in tasks]):
            self._require_unchanged()
            yield trained
            self._require_unchanged()

    def _watched(self, task: ClientTask) -> ClientTask:
        """An algorithm's own gradient can set a variable and put it back within one step."""

        def set_up(clients: Indices) -> TaskSetup:
            setup = task.set_up(clients)
            own = setup.gradient
            if own is None:
                return setup

            def gradient(rows: slice, weights: Tensor, gradient_at: GradientAt) -> Tensor:
                def checked(point: Tensor) -> Tensor:
                    self._require_unchanged()
                    return gradient_at(point)

                return own(rows, weights, checked)

            return replace(setup, gradient=gradient)

        return replace(task, set_up=set_up)

    def _require_unchanged(self) -> None:
        if changed := self.traced_with.changed():
            raise InputError(
                f"The model or its loss reads {changed[0].path}, which changed while clients were training "
                "together. Set executor to reference, which trains them one at a time."
            )
