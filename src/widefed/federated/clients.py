"""The clients' side of a round: the task that an executor trains, and the replies made from its result."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.fedavg import Correction
from widefed.algorithms.stages import StageContext
from widefed.algorithms.views import UPDATE, Client, Named
from widefed.data.federation import Examples, Indices
from widefed.engine.evaluation import Evaluator
from widefed.engine.learner import Learner, ModelState, copy_module
from widefed.engine.model_copies import model_with
from widefed.engine.own_loss import OwnLoss
from widefed.engine.work import ClientTask, GradientAt, StepHook, StepKind, StepPrivacy, TaskSetup, Trained
from widefed.federated.client_states import ClientStates
from widefed.federated.local_parameters import one_of, personal_models, personal_rows
from widefed.federated.messages import MessageSpec
from widefed.federated.replies import Replies
from widefed.federated.resolved_config import SCORES, ResolvedConfig, read_rows
from widefed.federated.state import ServerMessage
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

# The algorithm's client state is stored under this prefix and its key.
ALGORITHM_STATE = "algorithm/"
# The two points of a round at which an algorithm's random draws are seeded.
BEFORE_TRAINING, AFTER_TRAINING = 0, 1
READ_TRAINED_WEIGHTS = ("client_update", "remember", "bid")


@dataclass(frozen=True)
class ClientSpec:
    """What the clients know for the whole run."""

    config: ResolvedConfig
    learner: Learner
    messages: MessageSpec
    steps: Indices  # For each client, in a round.
    seed: int
    classes: int  # 0 if the targets are not labels.

    @property
    def own_loss(self) -> OwnLoss | None:
        algorithm, spelling = self.config.algorithm, self.config.algorithm_spelling
        if not algorithm.has_own("loss"):
            return None
        is_private = self.config.work.is_private
        return OwnLoss(spelling, algorithm.loss, 0 if is_private else self.classes, is_private=is_private)

    def first_setup(self, start: ModelState) -> TaskSetup:
        """What the own loss sees of one client in the first round."""
        algorithm = self.config.algorithm
        with fork_global_rngs(self.learner.device):
            seed_global_rngs(self.learner.device, self.seed, Purpose.ALGORITHM)
            received = algorithm.broadcast(algorithm.server_state(start.weights))
            state = {key: value[None] for key, value in algorithm.client_state(start.weights).items()}
        return TaskSetup(start, state=state, received=received)

    def independent_weights(self, client: int) -> Tensor:
        """Initial weights that a client draws for itself, by each layer's `reset_parameters` and `init`."""
        seed_global_rngs(self.learner.device, self.seed, Purpose.INITIAL_WEIGHTS, client)
        module = copy_module(self.learner.template)
        module.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
        self.config.init.apply(module)
        return torch.cat([each.detach().flatten() for each in module.parameters() if each.requires_grad])


@dataclass
class ClientRound:
    """Clients that train on one set of rows, from one message of the server."""

    spec: ClientSpec
    evaluator: Evaluator
    states: ClientStates
    received: ServerMessage
    round_number: int  # In which that message was sent.
    seed: int
    data: Examples
    cohort: Indices
    faulty: Indices
    step_hook: StepHook | None = None
    personal: bool = False  # Whether this trains the clients' own models, which they do not send.
    _training: Client | None = field(default=None, init=False)  # Those set up last that have yet to reply.
    _first_state: Named | None = field(default=None, init=False)  # Of a client that has none yet.

    def task(self) -> ClientTask:
        config, seed, privacy = self.spec.config, self.seed, None
        if dp_sgd := config.dp_sgd:
            assert dp_sgd.noise is not None
            seed, privacy = dp_sgd.seed_of_task(seed), StepPrivacy(dp_sgd.clip, dp_sgd.noise)
        return ClientTask(
            self._set_up,
            self.data,
            self.cohort,
            self.spec.steps[self.cohort],
            seed,
            self.round_number,
            config.lr_at(self.round_number),
            config.weight_decay,
            StepKind.CORRECTED if self.personal else config.step_kind,
            self.step_hook,
            None if self.personal else self._own_loss(),
            privacy,
        )

    def _own_loss(self) -> OwnLoss | None:
        form = tuple((name, each.shape, each.dtype) for name, each in self.received.broadcast.items())
        loss = self.spec.own_loss
        return loss and replace(loss, broadcast_form=form)

    def _set_up(self, clients: Indices) -> TaskSetup:
        """The executor calls this just before it trains `clients`."""
        spec, algorithm = self.spec, self.spec.config.algorithm
        self._seed_algorithm(clients, BEFORE_TRAINING)
        start = self._start(clients)
        client = self._view(clients, start)
        if self.personal:
            correction = _as_tensors(algorithm.personal_correction(client), start.weights)
            return TaskSetup(personal_models(start, self.states, clients), correction)
        self._training = client
        if spec.config.starts_independently(
            self.round_number
        ):  # The update still counts from the server's weights.
            start = replace(
                start, weights=torch.stack([spec.independent_weights(k) for k in clients.tolist()])
            )
        added = self._correction(client, clients)
        if spec.config.step_kind is not StepKind.GENERAL:
            return TaskSetup(start, added, state=client.state, received=client.received)

        def gradient(rows: slice | Tensor, weights: Tensor, gradient_at: GradientAt) -> Tensor:
            direction = algorithm.gradient(client.during_step(rows), weights, gradient_at)
            return direction if added is None else direction + added[0][rows] * weights + added[1][rows]

        return TaskSetup(start, None, gradient, client.state, client.received, algorithm.gradient)

    def _start(self, clients: Indices) -> ModelState:
        return self.spec.messages.local.with_local_parts(self.received.model, self.states, clients)

    def _correction(self, client: Client, clients: Indices) -> tuple[Tensor, Tensor] | None:
        algorithm = self.spec.config.algorithm
        if not algorithm.has_own("correction"):
            return None
        return _as_tensors(algorithm.correction(client), client.start)

    def reply(self, trained: Trained) -> Replies:
        """The algorithm's message, after every update stage, from the next of the clients set up last.

        It may overwrite `trained.weights`.
        """
        config, messages, clients = self.spec.config, self.spec.messages, trained.clients
        client = replace(self._next_to_reply(clients), scorer=partial(self._score, clients, trained.buffers))
        self._seed_algorithm(clients, AFTER_TRAINING)
        local = messages.local.local_rows(trained.weights, trained.buffers)
        if config.algorithm.has_own("personal_weights"):
            local |= personal_rows(config.algorithm.personal_weights(client), trained.buffers)
        if any(map(config.algorithm.has_own, READ_TRAINED_WEIGHTS)):
            whole = config.algorithm.client_update(client, trained.weights)
        else:  # FedAvg's update, in the memory of the weights, which nothing reads again.
            whole = {UPDATE: trained.weights.sub_(client.start)}
        message = messages.as_sent(whole, len(clients))
        context = StageContext(
            clients,
            self.faulty,
            self.seed,
            self.round_number,
            lambda name, row: self.states.read(name, clients, row),
        )
        for stage in config.stages:
            message[UPDATE] = stage.transform(message[UPDATE], context)
        if client.state:
            state = config.algorithm.remember(client, trained.weights, messages.as_received(message))
            for key, value in state.items():  # The executor reuses its memory, which this could be a view of.
                context.new_state[ALGORITHM_STATE + key] = value.to(client.state[key], copy=True)
        scalars = {"loss_sums": trained.loss_sums}
        if config.algorithm.has_own("bid"):
            scalars["bid"] = config.algorithm.bid(client, trained.weights).flatten()
        return Replies(clients, message, trained.buffers, context.new_state, local, scalars)

    def _next_to_reply(self, clients: Indices) -> Client:
        waiting, self._training = self._training, None
        assert waiting is not None
        if len(clients) == len(waiting.start):
            return waiting
        self._training = waiting.during_step(slice(len(clients), None))
        return waiting.during_step(slice(len(clients)))

    def _view(self, clients: Indices, start: ModelState) -> Client:
        config = self.spec.config
        if self._first_state is None or config.algorithm_may_draw:
            self._first_state = config.algorithm.client_state(self.received.model.weights)
        counts = np.stack([self.data.sizes_of(clients), self.spec.steps[clients]])
        examples, steps = torch.from_numpy(counts).to(start.weights)[..., None]
        return Client(
            start=start.weights,
            received=self.received.broadcast,
            state={
                key: self.states.read(ALGORITHM_STATE + key, clients, value[None])
                for key, value in self._first_state.items()
            },
            examples=examples,
            steps=steps,
            effective_steps=config.work.optimizer.effective_steps(steps),
            lr=config.lr_at(self.round_number),
            round=self.round_number,
            layers=self.spec.learner.layers,
            scorer=partial(self._score, clients, start.buffers),
            id=torch.from_numpy(clients).to(start.weights.device)[:, None],
            model_with=partial(model_with, self.spec.learner, self.received.model.buffers),
            reader=partial(read_rows, config, self.data),
        )

    def _score(self, clients: Indices, buffers: dict[str, Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
        self.spec.config.require_readable(SCORES)
        models, scores = ModelState(weights, buffers), []
        for row, client in enumerate(clients.tolist()):
            own = self.data.regroup([self.data.held_by(client)])
            scores.append(self.evaluator.score(one_of(models, row), own).pooled())
        loss, accuracy = weights.new_tensor(scores).T[..., None]
        return loss, accuracy

    def _seed_algorithm(self, clients: Indices, phase: int) -> None:
        """An algorithm that draws from the global generators must draw the same after a resume."""
        if self.spec.config.algorithm_may_draw:
            key = self.round_number, int(clients[0]), phase
            seed_global_rngs(self.spec.learner.device, self.seed, Purpose.ALGORITHM, *key)


def _as_tensors(correction: Correction, weights: Tensor) -> tuple[Tensor, Tensor]:
    slope, offset = correction
    slopes = torch.as_tensor(slope, dtype=weights.dtype, device=weights.device).reshape(-1, 1)
    return slopes.expand(len(weights), 1), offset.expand_as(weights)
