"""Local training from one dispatch of the server: the algorithm's view of it, and the executor's."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.fedavg import Correction
from widefed.algorithms.views import Client
from widefed.data.federation import Examples, Indices
from widefed.engine.evaluation import Evaluator
from widefed.engine.learner import ModelState
from widefed.engine.work import Assignment, GradientAt, Setup, Stepping, Trained, Watch
from widefed.randomness import Purpose, seed_globals
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.client_states import ClientStates
from widefed.runs.rounds.sharing import one_of, personal_models
from widefed.runs.rounds.standing import Dispatch

# The tables of the algorithm's own state. Its key follows.
REMEMBERED = "algorithm/"


@dataclass
class Errand:
    experiment: Experiment
    evaluator: Evaluator
    states: ClientStates
    dispatch: Dispatch
    round_number: int  # Of the dispatch.
    seed: int
    data: Examples
    cohort: Indices
    watch: Watch | None
    personal: bool = False  # Whether this trains the clients' own models, which they do not send.
    _at_work: Client | None = field(default=None, init=False)

    @cached_property
    def assignment(self) -> Assignment:
        experiment = self.experiment
        return Assignment(
            self._set_up,
            self.data,
            self.cohort,
            experiment.fleet.steps[self.cohort],
            self.seed,
            self.round_number,
            experiment.recipe.lr_at(self.round_number),
            experiment.settings.weight_decay,
            Stepping.CORRECTED if self.personal else experiment.recipe.stepping,
            self.watch,
        )

    def finished(self, trained: Trained) -> Client:
        """The clients that were set up last, which are those that an executor hands back next."""
        client, self._at_work = self._at_work, None
        assert client is not None
        self._key_chance(trained.clients, 1)
        return replace(client, scorer=partial(self._score, trained.clients, trained.buffers))

    def _set_up(self, clients: Indices) -> Setup:
        experiment, algorithm = self.experiment, self.experiment.recipe.algorithm
        self._key_chance(clients, 0)
        start = experiment.sharing.with_local_parts(self.dispatch.model, self.states, clients)
        client = self._view(clients, start)
        if self.personal:
            correction = _as_tensors(algorithm.personal_correction(client), start.weights)
            return Setup(personal_models(start, self.states, clients), correction)
        self._at_work = client
        if experiment.starts_apart(
            self.round_number
        ):  # Its update is still counted from the server's weights.
            start = replace(start, weights=torch.stack([experiment.own_start(k) for k in clients.tolist()]))
        if self.assignment.stepping is Stepping.PLAIN:
            return Setup(start)
        if self.assignment.stepping is Stepping.CORRECTED:
            return Setup(start, _as_tensors(algorithm.correction(client), start.weights))
        added = (
            _as_tensors(algorithm.correction(client), start.weights)
            if algorithm.has_own("correction")
            else None
        )

        def gradient(rows: slice, weights: Tensor, gradient_at: GradientAt) -> Tensor:
            direction = algorithm.gradient(client.during_step(rows), weights, gradient_at)
            return direction if added is None else direction + added[0][rows] * weights + added[1][rows]

        return Setup(start, gradient=gradient)

    def _view(self, clients: Indices, start: ModelState) -> Client:
        experiment, recipe = self.experiment, self.experiment.recipe
        first_state = recipe.algorithm.client_state(self.dispatch.model.weights)
        counts = np.stack([self.data.sizes_of(clients), experiment.fleet.steps[clients]])
        examples, steps = torch.from_numpy(counts).to(start.weights)[..., None]
        return Client(
            start=start.weights,
            received=self.dispatch.broadcast,
            state={
                key: self.states.read(REMEMBERED + key, clients, value[None])
                for key, value in first_state.items()
            },
            examples=examples,
            steps=steps,
            effective_steps=recipe.work.optimizer.effective_steps(steps),
            lr=self.assignment.lr,
            round=self.round_number,
            layers=experiment.learner.layers,
            scorer=partial(self._score, clients, start.buffers),
        )

    def _score(self, clients: Indices, buffers: dict[str, Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
        models, scores = ModelState(weights, buffers), []
        for row, client in enumerate(clients.tolist()):
            own = self.data.regroup([self.data.held_by(client)])
            scores.append(self.evaluator.score(one_of(models, row), own).pooled())
        loss, accuracy = weights.new_tensor(scores).T[..., None]
        return loss, accuracy

    def _key_chance(self, clients: Indices, stage: int) -> None:
        """A user's algorithm may draw from the global generators, and must do so alike after a resume."""
        if self.experiment.recipe.is_users:
            key = self.round_number, int(clients[0]), stage
            seed_globals(self.experiment.learner.device, self.seed, Purpose.ALGORITHM, *key)


def _as_tensors(correction: Correction, weights: Tensor) -> tuple[Tensor, Tensor]:
    slope, offset = correction
    slopes = torch.as_tensor(slope, dtype=weights.dtype, device=weights.device).reshape(-1, 1)
    return slopes.expand(len(weights), 1), offset.expand_as(weights)
