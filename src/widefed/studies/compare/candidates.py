"""The settings among which each way of training chooses. What the user gave is never among them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from widefed.algorithms.newton import Newton, NewtonWithOffsets
from widefed.algorithms.torch_optimizers import read_optimizer
from widefed.config.settings import Settings
from widefed.config.toml import LOCAL_WORK
from widefed.data.federation import Indices
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.models.builtin import is_built_in
from widefed.setup.data_defaults import MAX_COHORT, TABLE_BATCH_SIZE
from widefed.setup.factory import Factory
from widefed.setup.newton import MAX_HESSIAN_ENTRIES, entries_sent
from widefed.studies.compare import baselines
from widefed.studies.compare.folds import Split, split_for_tuning
from widefed.studies.compare.linear import LinearSearch, Penalties
from widefed.studies.compare.models import is_tabular

# Any of these asks for gradient steps of the user's own design, in all three ways.
STEP_SETTINGS = {
    *("optimizer", "lr", "lr_schedule", "weight_decay", "clip_grad", "batch_size", *LOCAL_WORK),
    *("sampling", "init", "lora", "freeze", "precision"),
}
SERVER_SETTINGS = {*baselines.FEDERATED_SETTINGS, "per_round", "weighting", "server_lr"} - {"finetune"}
FOR_ONE_MODEL = ("init", "lora", "freeze")

SMALL_NETWORK = "wide-mlp:width=32,depth=1"
# For a table: the model, the learning rate and the weight decay.
TABLE_CANDIDATES = ((SMALL_NETWORK, 0.2, 0.01), (SMALL_NETWORK, 0.05, 0.001), ("mlp1", 0.2, 0.001))
LINEAR_CANDIDATE = ("linear", 0.1, 0.001)  # Where it cannot be fitted exactly.
TABLE_ROUNDS, TABLE_MOMENTUM, TABLE_CLIP, TABLE_STEPS = 25, 0.8, 2, (10, 100)
# A client's small batch has far more noise than a cohort's.
LR_FACTOR_ALONE = 0.25
# Otherwise: factors of the default learning rate, and one weight decay beside the default.
LR_FACTORS, WEIGHT_DECAY = (3, 1 / 3), 0.003
FINETUNE_EPOCHS, TABLE_FINETUNE_EPOCHS = (1, 3), (1, 4, 16)
# Fine-tuning leaves every seed with a model for each client.
MAX_FINETUNED_CLIENTS, MAX_FINETUNED_BYTES = 200, 128 << 20
# The fewest rounds that a user may have given, for real targets, two classes and more classes.
NEWTON_ROUNDS = (3, 10, 20)
HESSIAN_ENTRIES_AT_ONCE = 1 << 24


class Candidates:
    """For one seed. `default` is the run that `given` describes, and `prepare` builds any other."""

    def __init__(
        self,
        given: Settings,
        default: Experiment,
        prepare: Callable[[Settings], Experiment],
        factory: Factory,
        tunes: bool,
    ) -> None:
        self.default, self.factory, self.tabular = default, factory, is_tabular(default)
        self._given, self._prepare, self._tunes = given, prepare, tunes
        self._with_model = cache(
            lambda model: default if model == given.model else self._changed(model=model)
        )

    def without(self, clients: Indices) -> "Candidates":
        """The same, if these clients had no rows to train or validate on."""

        def emptied(experiment: Experiment) -> Experiment:
            return replace(experiment, federation=experiment.federation.without_rows_of(clients))

        def prepare(settings: Settings) -> Experiment:
            return emptied(self._prepare(settings))

        other = Candidates(self._given, emptied(self.default), prepare, self.factory, self._tunes)
        other._with_model = cache(lambda model: emptied(self._with_model(model)))
        return other

    def is_free(self, *keys: str) -> bool:
        return self._tunes and not self._given.model_fields_set.intersection(keys)

    @cached_property
    def split(self) -> Split:
        return split_for_tuning(self.default)

    @property
    def tunes_federated(self) -> bool:
        """No ε would cover a choice that validation rows made."""
        return self._tunes and not self._given.rows_are_secret

    @property
    def finetune_epochs(self) -> tuple[int, ...]:
        clients = len(self.default.federation.names)
        size = clients * sum(each.nbytes for each in self.default.learner.parameters)
        if not self.is_free("finetune") or clients > MAX_FINETUNED_CLIENTS or size > MAX_FINETUNED_BYTES:
            return ()
        return TABLE_FINETUNE_EPOCHS if self.tabular else FINETUNE_EPOCHS

    @property
    def stops_early(self) -> bool:
        """With keep=lowest-loss, as in the file of a table's run, the given rounds are only the most."""
        return self.is_free("rounds") or (self._tunes and self._given.keep != "last")

    @property
    def has_choices(self) -> bool:
        return self.stops_early or any(map(self.is_free, ("lr", "weight_decay", "finetune")))

    @property
    def _chooses_server(self) -> bool:
        """Unless the user named an algorithm, or gave a server setting another value than its default."""
        usual = {"weighting": "examples", "server_lr": 1}
        settings, takes_all = self._given, self.default.cohort_size == len(self.default.federation.names)
        return self.is_free("algorithm") and all(
            getattr(settings, key) in (Settings.model_fields[key].default, usual.get(key))
            for key in SERVER_SETTINGS - ({"per_round"} if takes_all else set())
        )

    @cached_property
    def linear(self) -> LinearSearch | None:
        """None unless the settings allow a linear model that is fitted exactly."""
        allowed = self.tabular and self.is_free(*STEP_SETTINGS) and self._given.rounds >= self._newton_rounds
        if not (allowed and (self.is_free("model") or self._given.model == "linear")):
            return None
        outputs = self.default.federation.source.outputs
        return (
            LinearSearch(self.split, outputs) if entries_sent(self.default) <= MAX_HESSIAN_ENTRIES else None
        )

    @property
    def federated_linear(self) -> LinearSearch | None:
        return self.linear if self._chooses_server and not self._given.finetune else None

    @property
    def _newton_rounds(self) -> int:
        federation = self.default.federation
        return NEWTON_ROUNDS[federation.train.has_labels and 1 + (federation.source.outputs > 2)]

    def by_newton(self, penalties: Penalties) -> Experiment:
        """The federated run that ends at the linear model with these penalties."""
        assert self.linear is not None
        l2 = float(f"{penalties.l2 / self.linear.rows:.6g}")
        # One more round gives each client the offset for the final weights.
        rounds = self.linear.fitted(penalties).steps + 1 if self.is_free("rounds") else self._given.rounds
        changes: dict[str, Any] = {"algorithm": str(Newton(l2)), "rounds": rounds, "per_round": "all"}
        chunk_size = max(1, HESSIAN_ENTRIES_AT_ONCE // entries_sent(self.default))
        if self.is_free("chunk_size") and chunk_size < len(self.default.federation.names):
            changes["chunk_size"] = chunk_size
        if penalties.shrinkage is not None:
            changes["algorithm"] = str(NewtonWithOffsets(l2, penalties.shrinkage))
            if self.is_free("eval_every"):  # Each evaluation would score a model for every client.
                changes["eval_every"] = rounds
        return self._changed(model="linear", **changes)

    def federated(self) -> list[Experiment]:
        if not self.tunes_federated:
            return [self.default]
        if not (self._uses_table_candidates and self._chooses_server):
            return list(self._around_default(lambda experiment: experiment, self.federated_linear))

        def with_momentum(experiment: Experiment) -> Experiment:
            size = min(len(experiment.federation.names), MAX_COHORT)
            size = size if self.is_free("per_round") else experiment.cohort_size
            changes = {"algorithm": f"fedavgm:momentum={TABLE_MOMENTUM}", "per_round": size}
            return replace(baselines.changed(experiment, self.factory, **changes), cohort_size=size)

        return list(self._for_table(with_momentum, self.federated_linear))

    def pooled(self) -> list[Experiment]:
        """They correspond, in order, to those of `alone`."""
        if not self._uses_table_candidates:
            return list(self._around_default(partial(baselines.pooled, factory=self.factory), self.linear))
        return [baselines.pooled(each, self.factory) for each in self._for_table(self._apart, self.linear)]

    def alone(self) -> list[Experiment]:
        if not self._uses_table_candidates:
            return list(self._around_default(partial(baselines.apart, factory=self.factory), self.linear))
        return list(self._for_table(self._apart, self.linear, LR_FACTOR_ALONE))

    def _apart(self, experiment: Experiment) -> Experiment:
        """Without a server, the momentum is the optimiser's."""
        plain = baselines.apart(experiment, self.factory)
        return baselines.changed(plain, self.factory, optimizer=f"sgd:momentum={TABLE_MOMENTUM}")

    @property
    def _uses_table_candidates(self) -> bool:
        """They set all the local work, in a way that suits the built-in perceptrons."""
        return self.tabular and self.is_free(*STEP_SETTINGS) and is_built_in(self._given.model)

    def _for_table(
        self, as_way: Callable[[Experiment], Experiment], exact: LinearSearch | None, lr_factor: float = 1
    ) -> Iterator[Experiment]:
        sizes = self.default.federation.train.sizes
        steps = int(np.clip(math.ceil(np.average(sizes, weights=sizes) / TABLE_BATCH_SIZE), *TABLE_STEPS))
        work = {"local_epochs": None, "local_steps": steps, "batch_size": TABLE_BATCH_SIZE}
        work |= {
            "clip_grad": TABLE_CLIP,
            "rounds": TABLE_ROUNDS if self.is_free("rounds") else self._given.rounds,
        }
        for model, lr, weight_decay in TABLE_CANDIDATES if exact else (*TABLE_CANDIDATES, LINEAR_CANDIDATE):
            model = model if self.is_free("model") else self._given.model
            if not (exact and model == "linear"):
                start, changes = as_way(self._with_model(model)), {"weight_decay": weight_decay, **work}
                yield baselines.changed(start, self.factory, lr=lr * lr_factor, **changes)

    def _around_default(
        self, as_way: Callable[[Experiment], Experiment], exact: LinearSearch | None
    ) -> Iterator[Experiment]:
        """The defaults of `run`, and then one setting changed at a time."""
        yield (default := as_way(self.default))
        config = default.config
        if config.lr and self.is_free("lr"):
            for factor in LR_FACTORS:
                yield baselines.changed(default, self.factory, lr=float(f"{config.lr * factor:.2g}"))
        decays = (
            read_optimizer(default.settings.optimizer, self.factory.objects.get("optimizer"))[2] is not None
        )
        if config.lr and decays and self.is_free("weight_decay"):
            yield baselines.changed(
                default, self.factory, weight_decay=10 * config.weight_decay or WEIGHT_DECAY
            )
        if self.tabular and self.is_free("model", *FOR_ONE_MODEL):
            for model in (SMALL_NETWORK,) if exact else (SMALL_NETWORK, "linear"):
                with suppress(InputError):  # An algorithm such as fedper does not suit every model.
                    yield as_way(self._with_model(model))

    def _changed(self, **changes: Any) -> Experiment:
        return self._prepare(self._given.changed(**changes))
