"""Gathering each seed's scores and diagnostics, so that its models need not be kept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from widefed.data.federation import Examples, Indices
from widefed.federated.experiment import Experiment
from widefed.studies.compare import diagnostics
from widefed.studies.compare.estimates import Estimate
from widefed.studies.compare.models import Model, Network, Way, outputs_on_own
from widefed.studies.compare.record import LEFT_OUT, WAYS, Chosen, Client, Rows
from widefed.studies.compare.scoring import Metrics, SeedScorer
from widefed.studies.compare.serverless import pooled_divergence
from widefed.studies.compare.tabulation import SeedScores, tabulate


class Findings:
    """`clients` are those that train alone, and so get scores of their own."""

    def __init__(self, first: Experiment, clients: Sequence[int]) -> None:
        self._first, self.clients = first, list(clients)
        self.diverged: set[int] = set()  # The clients that diverged when they trained alone.
        self.chosen: list[Chosen] = []
        self._scores: dict[Rows, list[SeedScores]] = {"own": [], "everyone": []}
        self._left_out: SeedScores | None = None
        self._predictions: dict[str, list[tuple[Tensor, Indices]]] = defaultdict(list)
        self._importance: list[dict[str, Estimate]] = []
        self._pooled_work = ""

    def add(self, experiment: Experiment, ways: Mapping[str, Way], shared: Model) -> None:
        """`shared` is the federation's global model."""
        scorer, federation = SeedScorer(experiment, self.clients), experiment.federation
        seed = experiment.settings.seed
        everyone, own = {}, {}
        for name, way in ways.items():
            everyone[name] = scorer.on_everyones_rows(way.everyone)
            own[name], outputs = scorer.on_own_rows(way.own)
            if name in WAYS and outputs is not None:
                pairs = diagnostics.predicted_and_observed(outputs, scorer.own, federation)
                if pairs is not None and pairs.isfinite().all():
                    self._predictions[name].append((pairs, scorer.own.rows))
            for (rows, client), choice in way.choices.items():
                who = None if client is None else federation.names[client]
                self.chosen.append(
                    Chosen.model_validate({"seed": seed, "way": name, "rows": rows, "client": who, **choice})
                )
        self._check_losses(ways, everyone, federation.train.sizes)
        self._pooled_work = self._pooled_work or _work_of(ways["pooled"].everyone)
        self._scores["own"].append(self._seed_scores(own, scorer, scorer.own))
        variances = scorer.variances(scorer.test)[[0] * len(self.clients)] if self._is_squared else None
        self._scores["everyone"].append(SeedScores(everyone, np.ones(len(self.clients)), variances))
        if scorer.tabular and not experiment.messages.local.names:  # Local layers leave it incomplete.
            self._importance.append(diagnostics.losses_by_column(shared, scorer, federation, seed))

    def add_left_out(self, experiment: Experiment, folds: Iterable[tuple[Indices, Network]]) -> None:
        """Each client's training rows are scored by the model of a federation without that client."""
        scorer, train = SeedScorer(experiment, self.clients), experiment.federation.train
        models = {client: model for clients, model in folds for client in clients.tolist()}
        rows = train.without_holders(
            np.setdiff1d(np.arange(len(train.sizes)), list(models.keys() & self.clients))
        )
        if len(rows):
            metrics = scorer.of_outputs(outputs_on_own(models, rows), rows)
            own = {name: each[self.clients] for name, each in metrics.items()}
            self._left_out = self._seed_scores({LEFT_OUT: own}, scorer, rows)

    @property
    def _is_squared(self) -> bool:
        return self._first.settings.loss == "mse"

    def _seed_scores(self, ways: Mapping[str, Metrics], scorer: SeedScorer, rows: Examples) -> SeedScores:
        variances = scorer.variances(rows)[self.clients] if self._is_squared else None
        return SeedScores(ways, rows.sizes[self.clients].astype(float), variances)

    def _check_losses(self, ways: Mapping[str, Way], scores: Mapping[str, Metrics], sizes: Indices) -> None:
        pooled, local = ways["pooled"].everyone, ways["local"].everyone
        if isinstance(pooled, Network) and (symptom := pooled.divergence(scores["pooled"]["loss"].value[0])):
            raise pooled_divergence(pooled.experiment, symptom.text)
        assert isinstance(local, Mapping)
        for row, client in enumerate(self.clients):
            model = local.get(client)
            if (sizes[client] and not model) or (
                isinstance(model, Network) and model.divergence(scores["local"]["loss"].value[row])
            ):
                self.diverged.add(client)

    def entries(self) -> dict[str, Any]:
        """Those of a `ComparisonRecord`."""
        federation, further = self._first.federation, self._first.metrics
        assert federation.own_test is not None
        kept = [row for row, client in enumerate(self.clients) if client not in self.diverged]
        sizes, test_sizes = federation.train.sizes, federation.own_test.sizes
        clients = [
            Client(client=federation.names[k], examples=int(sizes[k]), test_examples=int(test_sizes[k]))
            for k in (self.clients[row] for row in kept)
        ]
        tables = list(self._scores.items())
        if self._left_out:
            tables.append(("own", [self._left_out]))
        names, classifies = [each.client for each in clients], federation.train.has_labels
        return {
            "clients": clients,
            "scores": [
                score
                for rows, seeds in tables
                for score in tabulate([x.of(kept) for x in seeds], rows, names, further)
            ],
            "pooled_work": self._pooled_work,
            "tuning": self.chosen,
            "calibration": [
                diagnostics.calibration(
                    way, [x for x, _ in seeds], np.concatenate([x for _, x in seeds]), classifies
                )
                for way, seeds in self._predictions.items()
            ],
            "importance": list(diagnostics.importance(self._importance)) if self._importance else [],
        }


def _work_of(pooled: object) -> str:
    if not isinstance(pooled, Network):
        return "Newton's method on all the rows"
    work = pooled.experiment.config.work
    return f"{work.steps:,} steps a round at batch size {work.batch_size or 'full'}"
