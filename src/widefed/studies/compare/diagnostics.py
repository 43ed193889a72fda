"""Calibration and permutation importance, for tabular data."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from widefed.algorithms.linear_models import in_blocks, newton_step, penalised
from widefed.data.federation import Examples, Federation, Indices, offsets_of
from widefed.data.preprocessing import TableInputs
from widefed.randomness import Purpose, stream
from widefed.report.intervals import CONFIDENCE
from widefed.studies.compare import estimates
from widefed.studies.compare.estimates import Estimate
from widefed.studies.compare.models import Model, targets_of
from widefed.studies.compare.record import Calibration, Importance
from widefed.studies.compare.scoring import SeedScorer

BINS, SLOPE_STEPS, LARGEST_LOGIT = 10, 12, 12
# Each column costs a pass over the rows.
MAX_COLUMNS, MAX_ROWS = 200, 2000


def predicted_and_observed(outputs: Tensor, data: Examples, federation: Federation) -> Tensor | None:
    """[2, rows]: the chance of the second of two classes, of the predicted one among more, or the value."""
    targets, fitted = targets_of(data), federation.source.preprocessing
    if not data.has_labels:
        mean, deviation = (fitted.target.mean[0], fitted.target.deviation[0]) if fitted else (0, 1)
        return torch.cat([outputs, targets], 1).T * deviation + mean if targets.shape[1] == 1 else None
    classes = outputs.argmax(1) if federation.source.outputs > 2 else torch.ones_like(targets)
    return torch.stack([outputs.softmax(1).gather(1, classes[:, None])[:, 0], targets == classes])


def calibration(way: str, seeds: Sequence[Tensor], rows: Indices, classifies: bool) -> Calibration:
    """The slope is that of the outcome on the prediction, or of its log-odds on the predicted log-odds.

    `rows` says which row each of the seeds' predictions is for. One that recurs counts once in the interval.
    """
    predicted, observed = pairs = torch.cat(list(seeds), 1)
    slope, variance = _slope(predicted, observed, classifies)
    margin = ndtri((1 + CONFIDENCE) / 2) * math.sqrt(variance * len(rows) / len(np.unique(rows)))
    parts = pairs[:, predicted.argsort(stable=True)].tensor_split(min(BINS, len(rows)), 1)
    bins = torch.stack([each.mean(1) for each in parts], 1)
    return Calibration(
        way=way,
        slope=slope if math.isfinite(slope + margin) else None,
        slope_margin=margin if math.isfinite(slope + margin) else None,
        mean_predicted=float(predicted.mean()),
        mean_observed=float(observed.mean()),
        predicted=bins[0].tolist(),
        observed=bins[1].tolist(),
    )


def _slope(predicted: Tensor, observed: Tensor, classifies: bool) -> tuple[float, float]:
    """With its variance."""
    inputs = predicted.logit().clamp(-LARGEST_LOGIT, LARGEST_LOGIT) if classifies else predicted
    inputs = inputs - inputs.mean()
    if not classifies:
        slope = inputs @ observed / (inputs @ inputs)
        return float(slope), float((observed - slope * inputs).var(correction=0) / (inputs @ inputs))
    (block,) = in_blocks(inputs[:, None], observed.long(), np.array([len(inputs)]), 2)
    weights = inputs.new_zeros(1, 1, 2, 2)
    for _ in range(SLOPE_STEPS):
        terms = penalised(block.terms(block.scores(weights)), weights, 1e-6, 1e-6)
        weights += newton_step(terms)
    chances = block.scores(weights).softmax(2)[0, 0]
    information = (block.inputs[0] * chances.prod(0)) @ block.inputs[0].T
    return float(weights[0, 0, :, 0].diff()), abs(float(torch.linalg.inv_ex(information)[0][0, 0]))


def losses_by_column(
    model: Model, scorer: SeedScorer, federation: Federation, seed: int
) -> dict[str, Estimate]:
    """The share by which the loss on the test rows rises when each column is shuffled among them."""
    fitted, rng = federation.source.preprocessing, stream(seed, Purpose.EVALUATION)
    rows = scorer.test.regroup([rng.permutation(scorer.test.rows)[:MAX_ROWS]])
    inputs, targets = rows.take(rows.rows)
    widths = {f"input {position}": 1 for position in range(inputs.shape[1])}
    if fitted and isinstance(fitted.inputs, TableInputs):
        widths = {column.name: column.width for column in fitted.inputs.columns}
    if len(widths) > MAX_COLUMNS:
        return {}

    def loss_with(changed: Tensor) -> Estimate:
        return scorer.losses(model.outputs(Examples.in_order(changed, targets)), rows)[0]

    rises, unchanged, order = {}, loss_with(inputs), rng.permutation(len(inputs))
    for name, (first, last) in zip(
        widths, itertools.pairwise(offsets_of(list(widths.values()))), strict=True
    ):
        shuffled = inputs.clone()
        shuffled[:, first:last] = inputs[order, first:last]
        rises[name] = (loss_with(shuffled) - unchanged).scaled(1 / unchanged.value)
    return rises


def importance(seeds: Sequence[dict[str, Estimate]]) -> Iterator[Importance]:
    for column in seeds[0]:
        value, margin, _ = estimates.over_seeds(estimates.stack([x[column] for x in seeds if column in x]))
        if math.isfinite(value):
            yield Importance(column=column, value=value, margin=margin if math.isfinite(margin) else None)
