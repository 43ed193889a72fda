"""When the training loop takes checkpoints: now and then, at its end, and whenever it is interrupted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from widefed.federated.run import Run
from widefed.interrupts import PostponedSignals, uninterruptible

# After checkpoints, training runs for this many times their cost, so they take about 2% of a run.
WORK_PER_CHECKPOINT = 50
SHORTEST_INTERVAL_SECONDS = 1.0


class CheckpointSchedule:
    def __init__(self, runs: Sequence[Run], save: Callable[[Sequence[Run]], None]) -> None:
        self._runs, self._save, self._ranks = runs, save, runs[0].ranks
        # Saving these takes all ranks, so a signal stops them only between rounds.
        self._sharded = [run for run in runs if run.experiment.placement.state_is_sharded]
        self._signals = PostponedSignals()
        self._due = 0.0

    @contextmanager
    def rescheduling(self) -> Iterator[None]:
        """Around the writing of checkpoints. The next ones are due in proportion to its time."""
        began = self._barrier_time()
        yield
        now = self._barrier_time()
        self._due = now + max(SHORTEST_INTERVAL_SECONDS, WORK_PER_CHECKPOINT * (now - began))

    def save_if_due(self) -> None:
        if self._ranks.now() >= self._due or self._runs[0].checkpoints_every_round:
            with self.rescheduling():
                self._save(self._runs)

    @contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        try:
            with self._signals.postponing() if self._sharded else nullcontext():
                yield
                self._save(self._runs)
        except BaseException:
            # The first cause is the one to report, even if the disk refuses these checkpoints too.
            with suppress(Exception), uninterruptible():
                self._save([run for run in self._runs if run not in self._sharded])
            raise

    @contextmanager
    def between_rounds(self) -> Iterator[None]:
        """All ranks save together if one has had a signal, or if a callback raises on one."""
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self._save_if_any_rank(stops=True)
            raise
        self._save_if_any_rank(stops=bool(self._signals.received))

    def _save_if_any_rank(self, stops: bool) -> None:
        if self._sharded and any(self._ranks.gather(stops)):
            self._save(self._sharded)
            if stops:
                self._signals.deliver()

    def _barrier_time(self) -> float:
        """The time at which all ranks have got here. Their common clock moves only when they meet."""
        self._ranks.gather(None)
        return self._ranks.now()
