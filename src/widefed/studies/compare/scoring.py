"""One seed's models, scored on each client's own test rows and on everyone's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from widefed.data.federation import Examples, Indices, offsets_of
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.federated.experiment import Experiment
from widefed.federated.personal import PersonalModels
from widefed.setup.losses import LOSSES
from widefed.studies.compare import estimates
from widefed.studies.compare.estimates import GROUPS, UNKNOWN, Estimate

METRICS = ("accuracy", "auroc", "rmse", "loss")

Metrics = dict[str, Estimate]


@dataclass(frozen=True)
class SeedScores:
    """By way of training, and then by client. A shared model has one score on everyone's rows for all."""

    own: dict[str, dict[int, Metrics]]
    everyone: dict[str, dict[int, Metrics]]


def score_seed(
    experiment: Experiment,
    engine: Engine,
    shared: Mapping[str, ModelState],
    lone: Mapping[int, ModelState],
    personal: PersonalModels | None,
) -> SeedScores:
    """`shared` has the federated and the pooled model, and `lone` those of the clients that trained alone.

    A client's `personal` model is what it gets from federating.
    """
    own, test = experiment.federation.own_test, experiment.federation.test
    assert own is not None
    assert test is not None
    scorer = _Scorer(experiment, engine)
    scores = SeedScores({"local": {}}, {"local": {}})
    for way, model in shared.items():
        scores.own[way] = dict(zip(lone, scorer.on(model, own, [own.held_by(k) for k in lone]), strict=True))
        scores.everyone[way] = dict.fromkeys(lone, scorer.on(model, test, [test.rows])[0])
    for client, alone in lone.items():
        for way, model in (
            {"local": alone} | ({"federated": personal.of(client)} if personal else {})
        ).items():
            (scores.own[way][client],) = scorer.on(model, own, [own.held_by(client)])
            (scores.everyone[way][client],) = scorer.on(model, test, [test.rows])
    return scores


class _Scorer:
    def __init__(self, experiment: Experiment, engine: Engine) -> None:
        self._experiment, self._engine = experiment, engine
        self._groups: dict[int, Indices] = {}

    def on(self, model: ModelState, pool: Examples, sets: Sequence[Indices]) -> list[Metrics]:
        """The metrics on each set of the pool's rows."""
        experiment, whole = self._experiment, pool.regroup(sets)
        if len(pool.inputs) not in self._groups:
            # Rows that belong together, as a patient's do, err together, so they count as one draw.
            related = experiment.federation.source.groups
            self._groups[len(pool.inputs)] = (
                estimates.groups_of(len(related.names))[related.of_rows]
                if related
                else estimates.groups_of(len(pool.inputs))
            )
        groups = self._groups[len(pool.inputs)]
        cells = np.repeat(np.arange(len(sets)), whole.sizes) * GROUPS + groups[whole.rows]
        offsets = offsets_of(np.bincount(cells, minlength=len(sets) * GROUPS))
        sums = experiment.scorer(self._engine).score(
            model,
            replace(whole, rows=whole.rows[np.argsort(cells)], offsets=offsets),
        )
        # A loss with class weights is no mean over rows, so its value needs each set in one piece.
        losses = (
            None
            if experiment.settings.loss in LOSSES
            else experiment.scorer(self._engine).score(model, whole)
        )
        margins = self._margins(model, whole)
        results = []
        for position, rows in enumerate(sets):
            own = slice(position * GROUPS, (position + 1) * GROUPS)
            metrics = dict.fromkeys(METRICS, UNKNOWN)
            metrics["loss"] = estimates.ratio(sums.loss_sums[own], sums.examples[own])
            metrics["accuracy"] = estimates.ratio(sums.right_answers[own], sums.answers[own])
            if losses is not None:
                metrics["loss"] = replace(metrics["loss"], value=float(losses.by_holder()[0][position]))
            if experiment.settings.loss == "mse":
                metrics["rmse"] = estimates.square_root(metrics["loss"])
            if margins is not None:
                held = slice(*whole.offsets[position : position + 2])
                metrics["auroc"] = estimates.auroc(margins[0][held], margins[1][held], groups[rows])
            results.append(metrics)
        return results

    def _margins(self, model: ModelState, data: Examples) -> tuple[np.ndarray, np.ndarray] | None:
        """With two classes: how far the model leans to the second in each row, and whether it is that."""
        if (
            not len(data)
            or data.targets[0].numel() != 1
            or not ((data.targets == 0) | (data.targets == 1)).all()
        ):
            return None
        outputs = (
            None if self._experiment.settings.loss == "mse" else self._engine.evaluator.outputs(model, data)
        )
        if outputs is None or outputs[0].numel() > 2:
            return None
        logits = outputs.reshape(len(data), -1).double().cpu().numpy()
        return logits[:, -1] - logits[:, :-1].sum(1), data.labels().ravel() == 1
