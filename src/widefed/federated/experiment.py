"""Everything about a run that is fixed before its first round.

`Experiment` only holds the parts and connects them. Each part is built from just what it uses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from widefed.config.settings import Settings
from widefed.config.toml import as_table
from widefed.data.federation import Federation
from widefed.engine.choice import Engine
from widefed.engine.learner import Learner, ModelState
from widefed.engine.metrics import Metric
from widefed.federated.budgets import Budgets
from widefed.federated.client_states import ClientStates
from widefed.federated.clients import ClientSpec
from widefed.federated.dry_run import DryRun, run_dry
from widefed.federated.evaluation import Scorer
from widefed.federated.faulty_clients import FaultyClients
from widefed.federated.messages import MessageSpec
from widefed.federated.metrics import metrics_columns
from widefed.federated.neighbours import Neighbours
from widefed.federated.placement import Placement
from widefed.federated.population import Population
from widefed.federated.resolved_config import ResolvedConfig
from widefed.federated.roster import Roster
from widefed.federated.state import TrainState
from widefed.randomness import Purpose, seed_global_rngs
from widefed.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Experiment:
    settings: Settings  # With every default filled in.
    config: ResolvedConfig
    federation: Federation
    learner: Learner
    cohort_size: int
    ranks: Ranks = ALONE  # The processes that share each round.
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # Beyond the loss and the accuracy.

    @property
    def start(self) -> ModelState:
        """The initial weights and buffers. Each use makes a copy, so that a run does not hold one."""
        return self.learner.initial_state()

    @property
    def updates_per_round(self) -> int:
        return self.config.strategy.updates_per_round(self.cohort_size)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of metrics.csv."""
        return *metrics_columns(as_table(self.settings)), *self.config.strategy.columns

    @cached_property
    def neighbours(self) -> Neighbours | None:
        return self.config.strategy.neighbours(self.federation)

    @property
    def bytes_to_a_neighbour(self) -> int:
        """The model, and under gradient tracking one more vector."""
        vector = self.messages.local.length * self.learner.dtype.itemsize
        return self.messages.bytes_of_model + (vector if self.config.strategy.tracks_gradients else 0)

    @cached_property
    def roster(self) -> Roster:
        train, classes = self.federation.train, self.federation.source.outputs
        return Roster(train, classes, self.cohort_size, self.config.require_readable)

    @cached_property
    def dry_run(self) -> DryRun:
        return run_dry(self.config, self.learner, self.settings.rounds, self.roster)

    @cached_property
    def messages(self) -> MessageSpec:
        return MessageSpec.of(self.config, self.dry_run, self.learner)

    @cached_property
    def population(self) -> Population:
        sizes = self.federation.train.sizes
        down, up = self.messages.bytes_down, np.full(len(sizes), self.messages.bytes_up)
        if neighbours := self.neighbours:  # A client both sends to each and receives from each.
            down, up[neighbours.clients] = 0, 2 * neighbours.graph.degrees * self.bytes_to_a_neighbour
        return Population.of(self.settings, self.config.work, sizes, self.cohort_size, down, up)

    @cached_property
    def budgets(self) -> Budgets | None:
        if not (privacy := self.config.dp_sgd):
            return None
        return Budgets(privacy, self.population, self.config.work.sampling_rates(self.federation.train.sizes))

    @cached_property
    def faulty(self) -> FaultyClients:
        return FaultyClients(self.config.faults, self.federation, self.learner.labels, self.settings.seed)

    @cached_property
    def placement(self) -> Placement:
        stages = any(stage.keeps_client_state for stage in self.config.stages)
        keep_state = bool(self.dry_run.state_bytes) or stages or self.config.clients_keep_models
        keep_state |= self.config.strategy.is_decentralised
        return Placement(self.ranks, self.population.examples_seen, keep_state)

    @cached_property
    def client_spec(self) -> ClientSpec:
        classes = 0 if self.federation.train.targets.is_floating_point() else self.federation.source.outputs
        steps, seed = self.population.steps, self.settings.seed
        return ClientSpec(self.config, self.learner, self.messages, steps, seed, classes)

    def scorer(self, engine: Engine) -> Scorer:
        return Scorer(
            engine.evaluator, self.federation, self.learner.device, self.settings.seed, self.metrics
        )

    def initial_state(self, spill: Path | None = None) -> TrainState:
        """`spill` is the folder for any client state that does not fit in memory."""
        secret = self.config.sampler.new_secret(self.settings.seed)
        secret = secret and self.ranks.gather(secret)[0]
        seed_global_rngs(self.learner.device, self.settings.seed, Purpose.ALGORITHM)
        start = self.start
        server = self.config.algorithm.server_state(start.weights)
        clients = ClientStates(len(self.federation.names), spill)
        return TrainState(
            start, server, clients, secret, spending=self.budgets.at_start() if self.budgets else None
        )
