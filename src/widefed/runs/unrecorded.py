"""Playing experiments' rounds for a study that keeps only what it needs. Nothing is scored or written."""

from collections.abc import Callable, Iterator, Sequence

from widefed.engine.choice import Engine
from widefed.engine.work import Watch
from widefed.errors import Diverged
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.open_round import OpenRound, play
from widefed.runs.rounds.standing import Standing


def standings_by_round(
    experiments: Sequence[Experiment], engine: Engine, watch: Callable[[int, Standing], Watch] | None = None
) -> Iterator[list[Standing | Diverged]]:
    """Where each stands after every round. `watch` is asked for each round of each, by its position."""
    reached: list[Standing | Diverged] = [experiment.first_standing() for experiment in experiments]
    for number in range(1, experiments[0].settings.rounds + 1):
        going = {
            position: OpenRound(
                experiments[position], standing, number, watch(position, standing) if watch else None
            )
            for position, standing in enumerate(reached)
            if isinstance(standing, Standing)
        }
        for position, outcome in zip(going, play(list(going.values()), engine), strict=True):
            reached[position] = outcome if isinstance(outcome, Diverged) else outcome.standing
        yield list(reached)
