"""The points at which the training loop calls other code."""

from widefed.federated.run import Run
from widefed.federated.server import ServerRound
from widefed.federated.state import TrainState


class Callback:
    """The base class of code that a run calls as it trains. Override the methods that you need.

    Each gets the run, of which it may use `round`, `metrics`, `model`, `settings`, `folder` and `stop()`.
    `on_round_begin` and `on_evaluate` also get internal objects, which may change in any release. An
    exception from any method ends the job at a checkpoint.

    Example:
        >>> import widefed
        >>> class StopAfterTwo(widefed.Callback):
        ...     def on_round_end(self, run):
        ...         if run.round == 2:
        ...             run.stop()
        >>> len(widefed.run(model="linear", rounds=50, callbacks=[StopAfterTwo()]).metrics)
        2
    """

    def on_train_begin(self, run: Run) -> None:
        """Called before the first round. In a resumed run, `run.round` is the number already done."""

    def on_round_begin(self, run: Run, server: ServerRound) -> None:
        """Called once the cohort is sampled, before its clients train."""

    def on_evaluate(self, run: Run, state: TrainState, metrics: dict[str, float]) -> None:
        """Called with a round's new state and its metrics, before the run moves on to them."""

    def on_round_end(self, run: Run) -> None:
        """Called after each round that did not diverge."""

    def on_checkpoint(self, run: Run) -> None:
        """Called when a checkpoint is due: now and then, on an interrupt, and after the last round."""

    def on_train_end(self, run: Run) -> None:
        """Called after the final evaluation, also for a run that was stopped or that diverged."""
