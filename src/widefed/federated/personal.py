"""The models that clients end up with, where a run personalises."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from widefed.data.federation import Examples, Indices
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Scores
from widefed.engine.learner import ModelState
from widefed.engine.work import ClientTask, TaskSetup
from widefed.federated.client_states import ClientStates
from widefed.federated.experiment import Experiment
from widefed.federated.local_parameters import LOCAL, PERSONAL, one_of, personal_models, personal_rows
from widefed.randomness import Purpose, seed_global_rngs

# Batches are keyed by round, and no round of training has this number.
FINE_TUNING_ROUND = 0


@dataclass(frozen=True)
class PersonalModels:
    """A client that has nothing of its own yet has the global `model`. Each rank handles its own clients."""

    experiment: Experiment
    model: ModelState
    states: ClientStates

    @cached_property
    def holders(self) -> list[int]:
        local_buffers = [LOCAL + name for name in self.experiment.messages.local.local_buffers]
        return self.states.holders([PERSONAL, LOCAL, *local_buffers])

    def _stack(self, clients: Indices) -> ModelState:
        shared = self.experiment.messages.local.with_local_parts(self.model, self.states, clients)
        return personal_models(shared, self.states, clients)

    def of(self, client: int) -> ModelState:
        return one_of(self._stack(np.array([client])), 0)

    def fine_tuned(self, engine: Engine) -> Self:
        """After `finetune` epochs of plain training at the run's first learning rate. `self` is unchanged."""
        experiment, train = self.experiment, self.experiment.federation.train
        if not experiment.config.finetune:
            return self
        holding = np.flatnonzero(train.sizes * experiment.placement.is_owned)
        tasks = [
            ClientTask(
                lambda members: TaskSetup(self._stack(members)),
                data,
                clients,
                experiment.config.finetune * experiment.config.work.steps_per_epoch(train.sizes_of(clients)),
                experiment.settings.seed,
                FINE_TUNING_ROUND,
                experiment.config.lr,
                experiment.config.weight_decay,
            )
            for data, clients in experiment.faulty.by_data(holding, experiment.faulty.throughout)
        ]
        tuned = ClientStates(self.states.clients, self.states.spill)
        for trained in engine.executor.train(tasks):
            tuned.write(trained.clients, personal_rows(trained.weights, trained.buffers))
        return replace(self, states=tuned)

    def collected(self) -> Self:
        """With every rank's clients."""
        return replace(self, states=self.states.collected(self.experiment.ranks))

    def score(self, engine: Engine, data: Examples) -> Scores:
        """Each client's model on that client's rows of `data`."""
        experiment, sums = self.experiment, np.zeros((4, len(data.sizes)))
        seed_global_rngs(experiment.learner.device, experiment.settings.seed, Purpose.EVALUATION)
        holding = np.isin(np.arange(len(data.sizes)), self.holders)
        scored = (data.sizes > 0) & experiment.placement.is_owned
        alone = ([client] for client in np.flatnonzero(holding & scored).tolist())
        for clients in (np.flatnonzero(~holding & scored).tolist(), *alone):
            if clients:
                rows = data.regroup([data.held_by(client) for client in clients])
                scores = engine.evaluator.score(self.of(clients[0]), rows, experiment.federation.target_units)
                sums[:, clients] = scores.examples, scores.loss_sums, scores.answers, scores.right_answers
        return Scores(*np.sum(experiment.ranks.gather(sums), 0))

    def own_tensors(self) -> dict[int, dict[str, Tensor]]:
        """For each holder, the entries of the `state_dict` that are its own. They are views of the tables."""
        learner, kept, tables = self.experiment.learner, self.experiment.messages.local, self.states.tables()
        keys: dict[int, list[str]] = {}  # A tied tensor has several.
        for key, tensor in learner.module.state_dict(keep_vars=True).items():
            keys.setdefault(id(tensor), []).append(key)
        local = [learner.parameters[position] for position in kept.local_parameters]
        contents: dict[str, list[Tensor]] = {}
        for prefix, parameters in ((LOCAL, local), (PERSONAL, list(learner.parameters))):
            contents[prefix] = list(parameters)
            contents |= {prefix + name: [each] for name, each in learner.buffers().items()}
        own: dict[int, dict[str, Tensor]] = {client: {} for client in self.holders}
        for name in filter(tables.__contains__, contents):
            (clients, rows), likes = tables[name], contents[name]
            pieces = rows.reshape(len(rows), -1).split([like.numel() for like in likes], 1)
            for like, stack in zip(likes, pieces, strict=True):
                for client, values in zip(clients.tolist(), stack, strict=True):
                    own[client] |= dict.fromkeys(keys.get(id(like), ()), values.view(like.shape))
        return own
