"""Scoring one seed's models on each client's own test rows and on everyone's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import Examples, Indices, offsets_of
from widefed.engine.auroc import Mask, Reals
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.engine.metrics import AUROC, Metric, Tally
from widefed.federated.experiment import Experiment
from widefed.federated.personal import PersonalModels
from widefed.setup.losses import LOSSES
from widefed.studies.compare import estimates
from widefed.studies.compare.estimates import GROUPS, UNKNOWN, Estimate

METRICS = ("accuracy", "auroc", "rmse", "loss")

Rows = Literal["own", "everyone"]
Metrics = dict[str, Estimate]
# By the rows scored, then by the way of training, and then by client.
SeedScores = dict[Rows, dict[str, dict[int, Metrics]]]


class SeedScorer:
    def __init__(self, experiment: Experiment, engine: Engine) -> None:
        self._federation, self._loss = experiment.federation, experiment.settings.loss
        self._scorer, self._evaluator = experiment.scorer(engine), engine.evaluator
        self._further = experiment.metrics
        self._groups: dict[int, Indices] = {}

    def score(
        self,
        shared: Mapping[str, ModelState],
        local: Mapping[int, ModelState],
        personal: PersonalModels | None,
    ) -> SeedScores:
        """`shared` has the federated and the pooled model, and `local` those that clients trained alone.

        If there are `personal` models, they are what the clients get from federating.
        """
        own, test = self._federation.own_test, self._federation.test
        assert own is not None
        assert test is not None
        scores: SeedScores = {"own": {"local": {}}, "everyone": {"local": {}}}
        for way, model in shared.items():
            by_client = self._metrics(model, own, [own.held_by(client) for client in local])
            scores["own"][way] = dict(zip(local, by_client, strict=True))
            scores["everyone"][way] = dict.fromkeys(local, self._metrics(model, test, [test.rows])[0])
        for client, alone in local.items():
            models = {"local": alone, "federated": personal.of(client)} if personal else {"local": alone}
            for way, model in models.items():
                (scores["own"][way][client],) = self._metrics(model, own, [own.held_by(client)])
                (scores["everyone"][way][client],) = self._metrics(model, test, [test.rows])
        return scores

    def _groups_of(self, rows: int) -> Indices:
        """Rows that belong together, such as one patient's, have related errors, so they share a group."""
        if rows not in self._groups:
            related = self._federation.source.groups
            groups = estimates.groups_of(len(related.names) if related else rows)
            self._groups[rows] = groups[related.of_rows] if related else groups
        return self._groups[rows]

    def _metrics(self, model: ModelState, pool: Examples, sets: Sequence[Indices]) -> list[Metrics]:
        """The metrics on each set of the pool's rows."""
        data, groups = pool.regroup(sets), self._groups_of(len(pool.inputs))
        cells = np.repeat(np.arange(len(sets)), data.sizes) * GROUPS + groups[data.rows]
        offsets = offsets_of(np.bincount(cells, minlength=len(sets) * GROUPS))
        seen = _Observed(self._further, may_be_binary=self._has_binary_labels(data))
        with self._evaluator.observed_by(seen.add):
            sums = self._scorer.score(
                model, replace(data, rows=data.rows[np.argsort(cells)], offsets=offsets)
            )
        # A user's loss may weight the classes. It is then not a mean over rows, so each set is scored whole.
        losses = None if self._loss in LOSSES else self._scorer.score(model, data).by_holder()[0]
        binary = seen.binary()
        of_rows = np.repeat(np.arange(len(offsets) - 1) % GROUPS, np.diff(offsets))
        results = []
        for position in range(len(sets)):
            own = slice(position * GROUPS, (position + 1) * GROUPS)
            metrics = dict.fromkeys(METRICS, UNKNOWN)
            metrics["loss"] = estimates.ratio(sums.loss_sums[own], sums.examples[own])
            metrics["accuracy"] = estimates.ratio(sums.right_answers[own], sums.answers[own])
            if losses is not None:
                metrics["loss"] = replace(metrics["loss"], value=float(losses[position]))
            if self._loss == "mse":
                metrics["rmse"] = estimates.square_root(metrics["loss"])
            if binary is not None:
                rows = slice(*data.offsets[position : position + 2])
                metrics["auroc"] = estimates.auroc(binary[0][rows], binary[1][rows], of_rows[rows])
            for name, metric in self._further.items():
                if binary is None or not isinstance(metric, AUROC):
                    parts = [seen.tallies[cell].parts[name] for cell in range(own.start, own.stop)]
                    metrics[name] = estimates.jackknife(metric, parts, np.diff(offsets)[own])
            results.append(metrics)
        return results

    def _has_binary_labels(self, data: Examples) -> bool:
        if self._loss == "mse" or not len(data) or data.targets[0].numel() != 1:
            return False
        return bool(((data.targets == 0) | (data.targets == 1)).all())


class _Observed:
    """What the metrics need from one pass over the rows, which come in the order of their cells."""

    def __init__(self, metrics: Mapping[str, Metric], may_be_binary: bool) -> None:
        self.tallies: dict[int, Tally] = defaultdict(lambda: Tally(metrics))
        self._is_binary = may_be_binary
        self._blocks: list[tuple[Tensor, Tensor]] = []

    def add(self, cell: int, outputs: Any, targets: Tensor) -> None:
        self.tallies[cell].add(outputs, targets)
        by_row = isinstance(outputs, Tensor) and outputs.shape[:1] == targets.shape[:1]
        self._is_binary = self._is_binary and by_row and outputs.numel() <= 2 * len(targets)
        if self._is_binary:
            self._blocks.append((outputs.clone(), targets.clone()))

    def binary(self) -> tuple[Reals, Mask] | None:
        """With two classes, each row's logit for the second class, and whether the row is of that class."""
        if not self._is_binary:
            return None
        outputs, targets = (torch.cat(each).cpu() for each in zip(*self._blocks, strict=True))
        logits = outputs.reshape(len(targets), -1).double().numpy()
        return logits[:, -1] - logits[:, :-1].sum(1), (targets.flatten() == 1).numpy()
