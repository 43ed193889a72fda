"""Dividing a seed's training rows into the folds on which settings are chosen."""

from dataclasses import dataclass

import numpy as np

from widefed.data.federation import Examples, Indices
from widefed.data.partitions import labels_or_zeros
from widefed.federated.experiment import Experiment
from widefed.randomness import Purpose, stream

# Each fold has two halves, j and j + FOLDS, for when finer folds cost little.
FOLDS, NO_FOLD = 5, -1


@dataclass(frozen=True)
class Split:
    """`validation` is fold 0, and `fit` has the others. Each has a holder for each client."""

    fit: Examples
    validation: Examples
    half_folds: Indices  # For each row of `fit`, and then of `validation`.
    is_given: bool  # Whether the user set the validation rows aside. No model is then trained on them.


def split_for_tuning(experiment: Experiment) -> Split:
    """Each client's rows go to the folds in turn, by label. A group stays whole."""
    federation, train = experiment.federation, experiment.federation.train
    if federation.validation:
        halves = np.repeat([NO_FOLD, 0], [len(train), len(federation.validation)])
        return Split(train, federation.validation, halves, is_given=True)
    groups = federation.source.groups
    units = groups.of_rows[train.rows] if groups else train.rows
    _, first_rows, unit_of = np.unique(units, return_index=True, return_inverse=True)
    holders, draws = train.holders[first_rows], stream(experiment.settings.seed, Purpose.VALIDATION).random
    order = np.lexsort((draws(len(holders)), labels_or_zeros(train)[first_rows], holders))
    of_units = order.argsort() % (2 * FOLDS)
    of_units[np.bincount(holders)[holders] == 1] = NO_FOLD  # Its client would have nothing to train on.
    halves, is_held = of_units[unit_of], np.zeros(len(train.inputs), bool)
    is_held[train.rows] = in_first = np.isin(halves, [0, FOLDS])
    return Split(train.only(~is_held), train.only(is_held), np.r_[halves[~in_first], halves[in_first]], False)
