"""One round's call of an algorithm's `select`, with the losses and the history that it asks for."""

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.distributions import Reals
from widefed.algorithms.views import Server
from widefed.data.federation import Indices
from widefed.engine.evaluation import Evaluator
from widefed.errors import InputError, RunError
from widefed.federated.client_states import Change
from widefed.federated.experiment import Experiment
from widefed.federated.local_parameters import one_of
from widefed.federated.roster import NEVER, RoundCandidates
from widefed.federated.state import TrainState
from widefed.federated.strategies import Selected
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs, stream

# The table of client state that holds each client's last round and its training loss in that round.
HISTORY = "selection/history"


def history_rows(clients: Indices, round_number: int, losses: Tensor) -> Change:
    return clients, {HISTORY: torch.stack([torch.full_like(losses, round_number), losses], 1)}


class Selection:
    """Every rank runs the rule on the same numbers, so all ask the same questions and share the work."""

    def __init__(self, experiment: Experiment, state: TrainState, number: int, evaluator: Evaluator) -> None:
        self._experiment, self._state, self._number, self._evaluator = experiment, state, number, evaluator
        self._known: dict[int, float] = {}  # A client is asked for its loss only once in a round.

    def run(self, server: Server) -> Selected:
        experiment, seed, number = self._experiment, self._experiment.settings.seed, self._number
        rng = stream(seed, Purpose.COHORT, number)
        candidates = RoundCandidates(experiment.roster, rng, self._losses, self._history)
        seed_global_rngs(experiment.learner.device, seed, Purpose.SELECTION, number)
        try:
            with torch.no_grad():
                ids = experiment.config.algorithm.select(server, candidates)
            cohort = experiment.roster.cohort(ids, f"{experiment.config.algorithm_name}.select returned")
        except InputError as error:
            raise RunError(f"Round {number}: {error}") from error
        asked = np.array(sorted(self._known), np.int64)
        # Ranks on different hardware can round differently, and must still train one cohort.
        cohort = experiment.ranks.gather(cohort)[0]
        return Selected(cohort, asked, experiment.federation.train.sizes_of(asked))

    def _losses(self, clients: Indices) -> Reals:
        experiment = self._experiment
        new = np.array([client for client in clients.tolist() if client not in self._known], np.int64)
        self._known |= dict.fromkeys(new.tolist(), 0.0)
        holding = new[experiment.federation.train.sizes_of(new) > 0]
        # A model that draws in evaluation must not move the rule's own draws.
        with fork_global_rngs(experiment.learner.device):
            seed_global_rngs(experiment.learner.device, experiment.settings.seed, Purpose.EVALUATION)
            own = self._score(holding[experiment.placement.trained_here(holding)])
        for losses in experiment.ranks.gather(own):
            self._known |= losses
        return np.array([self._known[client] for client in clients.tolist()], np.float64)

    def _score(self, clients: Indices) -> dict[int, float]:
        """The loss of the model that each would start from, on the rows that it would train on."""
        experiment, state, local = self._experiment, self._state, self._experiment.messages.local
        losses: dict[int, float] = {}
        for data, members in experiment.faulty.by_data(clients, experiment.faulty.throughout):
            for group in members[:, None] if local.names else members[None]:
                model = one_of(local.with_local_parts(state.model, state.clients, group[:1]), 0)
                scores = self._evaluator.score(model, data.regroup([data.held_by(k) for k in group.tolist()]))
                means = np.where(scores.examples > 0, scores.by_holder()[0], 0)
                losses |= zip(group.tolist(), means.tolist(), strict=True)
        return losses

    def _history(self) -> Tensor:
        history = torch.tensor(NEVER, dtype=torch.float64).repeat(len(self._experiment.roster), 1)
        table = self._state.clients.tables().get(HISTORY)
        for clients, rows in filter(
            None, self._experiment.ranks.gather(table and (table[0], table[1].cpu()))
        ):
            history[clients] = rows
        return history
