"""The training loop. It trains one run, or many runs that share an engine and advance together."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.engine.work import StepHook
from widefed.errors import Diverged
from widefed.federated.callback import Callback
from widefed.federated.checkpoint_schedule import CheckpointSchedule
from widefed.federated.experiment import Experiment
from widefed.federated.gossip_round import new_round
from widefed.federated.run import Run
from widefed.federated.server import RoundResult, ServerRound
from widefed.federated.state import TrainState


def train(callbacks_by_run: Mapping[Run, Sequence[Callback]]) -> None:
    """Train each run, with its callbacks, to its last round. One that diverges harms no other."""

    def call(method: str, runs: Sequence[Run], *arguments: object) -> None:
        for run in runs:
            for callback in callbacks_by_run[run]:
                getattr(callback, method)(run, *arguments)

    runs = list(callbacks_by_run)
    checkpoints = CheckpointSchedule(runs, save=lambda some: call("on_checkpoint", some))
    with checkpoints.rescheduling():
        call("on_train_begin", runs)

    with checkpoints.saving_at_exit():
        while active := [run for run in runs if run.should_continue()]:
            checkpoints.save_if_due()
            # After a kill, some runs' checkpoints can be behind the others'. They catch up first.
            earliest = min(run.round for run in active)
            began = time.perf_counter()

            # Each run's server samples its cohort.
            servers = {run: run.start_round() for run in active if run.round == earliest}
            for run, server in servers.items():
                call("on_round_begin", [run], server)

            # The clients train, and each server takes its step.
            outcomes = train_round(list(servers.values()), runs[0].engine)
            if runs[0].state.model.weights.is_cuda:
                torch.cuda.synchronize()
            seconds = (time.perf_counter() - began) / len(servers)

            # The new models are evaluated.
            evaluated = {}
            for run, outcome in zip(servers, outcomes, strict=True):
                if isinstance(outcome, Diverged):
                    run.failure = str(outcome)
                else:
                    metrics = run.evaluate(outcome, seconds)
                if isinstance(outcome, Diverged) or run.failure:
                    run.charge_for(servers[run])
                else:
                    call("on_evaluate", [run], outcome.state, metrics)
                    evaluated[run] = outcome, metrics

            # Nothing slow lies between these steps, so an interrupt finds all runs at the same round.
            for run, (result, metrics) in evaluated.items():
                run.advance(result, metrics)
            with checkpoints.between_rounds():
                call("on_round_end", list(evaluated))

    for run in runs:
        rolled_back = run.finish()
        if rolled_back:
            call("on_checkpoint", [run])
        call("on_train_end", [run])


def train_round(servers: Sequence[ServerRound], engine: Engine) -> list[RoundResult | Diverged]:
    """Train the cohorts of all these servers as one stack, and take each server's step."""
    groups = [(server, clients) for server in servers for clients in server.client_rounds(engine.evaluator)]
    for trained in engine.executor.train([clients.task() for _, clients in groups]):
        server, clients = groups[trained.task_index]
        server.collect(clients, trained)
    outcomes: list[RoundResult | Diverged] = []
    for server in servers:
        try:
            outcomes.append(server.step())
        except Diverged as error:
            outcomes.append(error)
    return outcomes


def states_by_round(
    experiments: Sequence[Experiment],
    engine: Engine,
    hook: Callable[[int, TrainState], StepHook | None] | None = None,
) -> Iterator[list[TrainState | Diverged]]:
    """Each experiment's state after every round, for a study that needs no evaluation and no callbacks.

    `hook` is asked for each round of each experiment, with that experiment's position.
    """
    states: list[TrainState | Diverged] = [experiment.initial_state() for experiment in experiments]
    for number in range(1, max(each.settings.rounds for each in experiments) + 1):
        servers = {}
        for position, state in enumerate(states):
            if isinstance(state, TrainState) and number <= experiments[position].settings.rounds:
                servers[position] = new_round(experiments[position], state, number, engine.evaluator)
                servers[position].step_hook = hook(position, state) if hook else None
        for position, outcome in zip(servers, train_round(list(servers.values()), engine), strict=True):
            states[position] = outcome if isinstance(outcome, Diverged) else outcome.state
        yield list(states)


def final_models(
    experiments: Sequence[Experiment], engine: Engine, on_round_end: Callable[[], None]
) -> list[ModelState | Diverged]:
    """Return each experiment's final model. Nothing is evaluated or written during training."""
    for states in states_by_round(experiments, engine):  # noqa: B007
        on_round_end()
    return [state.model if isinstance(state, TrainState) else state for state in states]
