"""Everything about a run that is fixed before its first round."""

import math
import secrets
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.algorithms.faults import LabelFlip
from widefed.algorithms.participation import FedBuff
from widefed.data.federation import Examples, Federation, Indices
from widefed.data.problems import Instance, names_a_problem, read_problem
from widefed.engine.choice import Engine
from widefed.engine.learner import Learner, ModelState, copy_module
from widefed.randomness import Purpose, secret_seed, seed_globals, stream
from widefed.ranks import ALONE, Ranks
from widefed.runs.recipe import Recipe
from widefed.runs.rehearsal import Rehearsal, rehearse
from widefed.runs.rounds.client_states import ClientStates
from widefed.runs.rounds.fleet import Fleet
from widefed.runs.rounds.messages import Messages
from widefed.runs.rounds.shares import balanced
from widefed.runs.rounds.sharing import Sharing
from widefed.runs.rounds.standing import Standing
from widefed.runs.settings import FROM_PYTHON, Settings, short_name
from widefed.runs.tables import METRICS_COLUMNS, WATCHED


@dataclass(frozen=True)
class Experiment:
    settings: Settings  # Fully resolved.
    recipe: Recipe
    federation: Federation
    learner: Learner
    start: ModelState
    cohort_size: int
    ranks: Ranks = ALONE  # Those that share each round.

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.learner.template.parameters())

    @property
    def target_units(self) -> tuple[float, ...]:
        """What a standardised target, or each of several, is multiplied by to be in its own units."""
        fitted = self.federation.source.preprocessing
        return fitted.target.deviation if fitted else (1.0,)

    @cached_property
    def instance(self) -> Instance | None:
        """The generated problem, if the run minimises exactly that."""
        settings = self.settings
        if not names_a_problem(settings.data) or settings.weight_decay:
            return None
        return Instance(read_problem(settings.data), len(self.federation.names))

    @cached_property
    def fingerprint(self) -> str:
        return self.federation.fingerprint()

    @property
    def metrics_columns(self) -> tuple[str, ...]:
        return METRICS_COLUMNS + WATCHED * self.settings.watch

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return rehearse(self.recipe, self.learner, self.settings.rounds)

    @cached_property
    def sharing(self) -> Sharing:
        return Sharing.of(self.learner, self.rehearsal.kept_local)

    @cached_property
    def messages(self) -> Messages:
        return Messages.of(self.recipe, self.rehearsal, self.learner, self.sharing)

    @cached_property
    def fleet(self) -> Fleet:
        traffic = self.messages.bytes_down, self.messages.bytes_up
        return Fleet.of(self.settings, self.recipe.work, self.federation.train.sizes, *traffic)

    @cached_property
    def importance(self) -> Indices:
        """Each client's weight in a mean."""
        sizes = self.federation.train.sizes
        return sizes if self.settings.weighting == "examples" else np.sign(sizes)

    @cached_property
    def total_importance(self) -> int:
        return int(self.importance.sum())

    @property
    def mean_steps(self) -> float:
        return float(np.average(self.fleet.steps, weights=self.importance))

    @property
    def merged_buffers(self) -> list[str]:
        """Under privacy, the global model's buffers stay as they were given."""
        local = self.sharing.local_buffers
        return [] if self.recipe.privacy else [name for name in self.start.buffers if name not in local]

    @property
    def updates_per_round(self) -> int:
        algorithm = self.recipe.algorithm
        return algorithm.buffer_size(self.cohort_size) if isinstance(algorithm, FedBuff) else self.cohort_size

    @property
    def sampling_rate(self) -> float:
        return self.cohort_size / len(self.federation.names)

    @cached_property
    def always_faulty(self) -> Indices:
        clients, faults = len(self.federation.names), self.recipe.faults
        order = stream(self.settings.seed, Purpose.FAULTY_CLIENTS).permutation(clients)
        return order[: faults.count_among(clients) if faults else 0]

    @cached_property
    def flipped_labels(self) -> Examples | None:
        """The training rows as a client that flips labels has them."""
        train = self.federation.train
        if not isinstance(self.recipe.faults, LabelFlip):
            return None
        labels, targets = self.learner.labels, train.targets
        # An ignored label such as 255 is no class.
        classes = self.federation.source.outputs
        if classes - 1 in labels.ignored:
            classes = 1 + int(targets.where(labels.counted(targets), 0).max())
        return train.relabelled(lambda y: LabelFlip.flipped(y, classes).where(labels.counted(y), y))

    @property
    def clients_remember(self) -> bool:
        recipe = self.recipe
        return bool(self.rehearsal.state_bytes or recipe.compressor.feeds_back or recipe.clients_keep_models)

    def examples_seen(self, clients: Indices) -> Indices:
        """In one round, by each."""
        sizes = self.federation.train.sizes_of(clients)
        return self.recipe.work.examples_seen(sizes, self.fleet.steps[clients])

    @cached_property
    def at_home(self) -> NDArray[np.bool_]:
        """For each client, whether this rank keeps what it remembers."""
        everyone = np.arange(len(self.federation.names))
        if self.ranks.size == 1:
            return np.ones(len(everyone), bool)
        homes: NDArray[np.bool_] = balanced(self.examples_seen(everyone), self.ranks.size) == self.ranks.rank
        return homes

    def trained_here(self, members: Indices) -> NDArray[np.bool_]:
        """For each member of a cohort, whether this rank trains it."""
        if self.ranks.size == 1 or self.clients_remember:
            return self.at_home[members]
        here: NDArray[np.bool_] = balanced(self.examples_seen(members), self.ranks.size) == self.ranks.rank
        return here

    def starts_apart(self, round_number: int) -> bool:
        return round_number == 1 and self.settings.start == "independent"

    def own_start(self, client: int) -> Tensor:
        """First weights that a client draws for itself, by each layer's `reset_parameters`."""
        seed_globals(self.learner.device, self.settings.seed, Purpose.INITIAL_WEIGHTS, client)
        module = copy_module(self.learner.template).apply(
            lambda layer: getattr(layer, "reset_parameters", lambda: None)()
        )
        return torch.cat(
            [parameter.detach().flatten() for parameter in module.parameters() if parameter.requires_grad]
        )

    def epsilon_after(self, rounds: int) -> float:
        if self.recipe.privacy is None:
            return math.nan
        from widefed.algorithms.accounting import epsilon_after  # Its library is slow to import.

        return epsilon_after(self.recipe.privacy, self.sampling_rate, rounds)

    def seed_of_round(self, secret: bytes, round_number: int) -> int:
        """Under privacy it is secret, because a client's draws can depend on who else trains."""
        return secret_seed(secret, Purpose.BATCHES, round_number) if secret else self.settings.seed

    def first_standing(self, spill: Path | None = None) -> Standing:
        privacy, secret = self.recipe.privacy, b""
        if privacy:
            fresh = f"seed {self.settings.seed}".encode() if privacy.seeded else secrets.token_bytes(32)
            secret = self.ranks.gather(fresh)[0]
        seed_globals(self.learner.device, self.settings.seed, Purpose.ALGORITHM)
        server = self.recipe.algorithm.server_state(self.start.weights)
        return Standing(self.start, server, ClientStates(len(self.federation.names), spill), secret)

    def describe(self, engine: Engine | None = None) -> str:
        settings = self.settings
        model = (
            type(self.learner.template).__name__
            if settings.model == FROM_PYTHON
            else short_name(settings.model)
        )
        data = "your data" if settings.data == FROM_PYTHON else short_name(settings.data)
        data = "a generated problem" if names_a_problem(settings.data) else data
        executor = f"{engine.name} executor " if engine else ""
        return (
            f"{model} ({self.parameters:,} parameters) on {data}: {settings.clients:,} clients, "
            f"{self.cohort_size:,} a round, {executor}on {settings.device}"
            + f", over {self.ranks.size:,} ranks"
            * (self.ranks.size > 1)
        )
