"""Scoring one seed's models on each client's own test rows and on everyone's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import Examples, Indices, offsets_of
from widefed.engine.auroc import Mask, Reals
from widefed.engine.metrics import AUROC, Metric, Tally
from widefed.federated.experiment import Experiment
from widefed.setup.losses import LOSSES
from widefed.studies.compare import estimates
from widefed.studies.compare.estimates import GROUPS, UNKNOWN, Estimate
from widefed.studies.compare.models import (
    Model,
    Models,
    Network,
    is_tabular,
    outputs_on_own,
    row_losses,
    rows_of,
    targets_of,
)

# By name, a score for each of several sets of rows.
Metrics = dict[str, Estimate]


class SeedScorer:
    """`clients` are those that get scores of their own."""

    def __init__(self, experiment: Experiment, clients: Sequence[int]) -> None:
        self._federation, self._loss, self._clients = (
            experiment.federation,
            experiment.settings.loss,
            list(clients),
        )
        self._further, self.tabular = experiment.metrics, is_tabular(experiment)
        own, test = self._federation.own_test, self._federation.test
        assert own is not None
        assert test is not None
        trained = np.intersect1d(clients, np.flatnonzero(self._federation.train.sizes))
        self.own = own.without_holders(np.setdiff1d(np.arange(len(own.sizes)), trained))
        self.test = test
        self._groups: dict[int, Indices] = {}

    def on_everyones_rows(self, models: Models) -> Metrics:
        """For each client, its model's scores. They are unknown if it has none."""
        if not isinstance(models, Mapping):
            return _picked(self.of_model(models, self.test), [0] * len(self._clients))
        return _joined([self.of_model(models[k], self.test) if k in models else {} for k in self._clients])

    def on_own_rows(self, models: Models) -> tuple[Metrics, Tensor | None]:
        """For each client, its model's scores. For tabular data, also the outputs for the rows of `own`."""
        is_whole = not isinstance(models, Mapping) or all(
            k in models for k in np.flatnonzero(self.own.sizes).tolist()
        )
        if self.tabular and is_whole and self.own:
            outputs = outputs_on_own(models, self.own)
            return _picked(self.of_outputs(outputs, self.own), self._clients), outputs
        if not isinstance(models, Mapping):
            return _picked(self.of_model(models, self.own), self._clients) if self.own else {}, None
        scored = (k in models and self.own.sizes[k] for k in self._clients)
        pairs = zip(self._clients, scored, strict=True)
        return _joined(
            [self.of_model(models[k], rows_of(self.own, k)) if has else {} for k, has in pairs]
        ), None

    def variances(self, data: Examples) -> Estimate:
        """Each holder's mean squared distance from the mean of all the targets, in their own units."""
        return self.losses(targets_of(data).mean(0), data)

    def of_model(self, model: Model, data: Examples) -> Metrics:
        """For each holder of `data`."""
        if isinstance(model, Network) and not self.tabular:
            return self._by_evaluator(model, data)
        return self.of_outputs(model.outputs(data), data)

    def losses(self, outputs: Tensor, data: Examples) -> Estimate:
        """For tabular data, in the target's own units."""
        targets = targets_of(data)
        if not data.has_labels:
            units = torch.tensor(self._federation.target_units, dtype=torch.float64)
            outputs, targets = outputs * units, targets * units
        return self._means(row_losses(outputs, targets), data)

    def of_outputs(self, outputs: Tensor, data: Examples) -> Metrics:
        """For tabular data."""
        targets, seen = targets_of(data), _Observed(self._further, self._has_binary_labels(data))
        metrics = {"loss": self.losses(outputs, data)}
        if data.has_labels:
            metrics["accuracy"] = self._means((outputs.argmax(1) == targets).numpy(), data)
        cells = self._cells(data)
        seen.add_binary(outputs, targets)
        if self._further:
            wanted = data.targets[data.rows]
            given = outputs.to(wanted if wanted.is_floating_point() else wanted.device)
            order = torch.from_numpy(cells.argsort(kind="stable"))
            for cell, rows in enumerate(order.split(np.bincount(cells).tolist())):
                if len(rows):
                    seen.tallies[cell].add(given[rows], wanted[rows])
        return metrics | self._of_observed(seen, cells, len(data.sizes))

    def _by_evaluator(self, model: Network, data: Examples) -> Metrics:
        """For any data and loss. The evaluator sums over holders, so each cell becomes one."""
        cells, sets = self._cells(data), len(data.sizes)
        offsets = offsets_of(np.bincount(cells, minlength=sets * GROUPS))
        seen = _Observed(self._further, self._has_binary_labels(data))
        with model.engine.evaluator.observed_by(seen.add):
            sums = model.score(replace(data, rows=data.rows[np.argsort(cells)], offsets=offsets))
        loss = estimates.ratio(sums.loss_sums.reshape(sets, -1), sums.examples.reshape(sets, -1))
        if self._loss not in LOSSES:  # It may weight the classes, so each set is scored whole.
            loss = replace(loss, value=model.score(data).by_holder()[0])
        accuracy = estimates.ratio(sums.right_answers.reshape(sets, -1), sums.answers.reshape(sets, -1))
        return {"loss": loss, "accuracy": accuracy} | self._of_observed(seen, np.sort(cells), sets)

    def _of_observed(self, seen: "_Observed", cells: Indices, sets: int) -> Metrics:
        metrics, binary = {}, seen.binary()
        if binary is not None:
            metrics["auroc"] = estimates.auroc(*binary, cells, sets)
        sizes = np.bincount(cells, minlength=sets * GROUPS).reshape(sets, GROUPS)
        for name, metric in self._further.items():
            if binary is None or not isinstance(metric, AUROC):
                parts = [seen.tallies[cell].parts[name] for cell in range(sets * GROUPS)]
                metrics[name] = estimates.stack(
                    [
                        estimates.jackknife(metric, parts[own * GROUPS : (own + 1) * GROUPS], sizes[own])
                        for own in range(sets)
                    ]
                )
        return metrics

    def _means(self, values: Any, data: Examples) -> Estimate:
        return estimates.mean_of_rows(values, self._cells(data), len(data.sizes))

    def _cells(self, data: Examples) -> Indices:
        """Rows that belong together, such as one patient's, have related errors, so they share a group."""
        if (rows := len(data.inputs)) not in self._groups:
            related = self._federation.source.groups
            groups = estimates.groups_of(len(related.names) if related else rows)
            self._groups[rows] = groups[related.of_rows] if related else groups
        cells: Indices = data.holders * GROUPS + self._groups[rows][data.rows]
        return cells

    def _has_binary_labels(self, data: Examples) -> bool:
        if self._loss == "mse" or not len(data) or data.targets[0].numel() != 1:
            return False
        return bool(((data.targets == 0) | (data.targets == 1)).all())


def _picked(metrics: Metrics, sets: list[int]) -> Metrics:
    return {name: each[sets] for name, each in metrics.items()}


def _joined(by_client: Sequence[Metrics]) -> Metrics:
    """Each has one set, or no scores at all."""
    names = dict.fromkeys(name for each in by_client for name in each)
    return {
        name: estimates.stack([each[name][0] if name in each else UNKNOWN for each in by_client])
        for name in names
    }


class _Observed:
    """What the metrics need from one pass over the rows."""

    def __init__(self, metrics: Mapping[str, Metric], may_be_binary: bool) -> None:
        self.tallies: dict[int, Tally] = defaultdict(lambda: Tally(metrics))
        self._is_binary = may_be_binary
        self._blocks: list[tuple[Tensor, Tensor]] = []

    def add(self, cell: int, outputs: Any, targets: Tensor) -> None:
        self.tallies[cell].add(outputs, targets)
        self.add_binary(outputs, targets)

    def add_binary(self, outputs: Any, targets: Tensor) -> None:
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
