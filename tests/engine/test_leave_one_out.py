"""Each metric without one group of rows at a time, against scikit-learn on the rows that remain."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from widefed.engine.losses.labels import Labels
from widefed.engine.metrics import AUROC, F1, R2, Classifier

ONE_OF = Classifier(Labels(class_axis=1), gives_probabilities=False, is_multi_label=False)
SEVERAL = Classifier(Labels(threshold=0.0), gives_probabilities=False, is_multi_label=True)


def mean_area(columns):
    areas = [sk.roc_auc_score(truth, scores) for truth, scores in columns if truth.any() and not truth.all()]
    return np.mean(areas) if areas else np.nan


CASES = {
    "two classes": (AUROC(ONE_OF), 2, lambda out, y: mean_area([(y == 1, out[:, 1] - out[:, 0])])),
    "four classes": (
        AUROC(ONE_OF),
        4,
        lambda out, y: mean_area((y == k, out.log_softmax(1)[:, k]) for k in range(4)),
    ),
    "labels": (AUROC(SEVERAL), 3, lambda out, y: mean_area(zip(y.T == 1, out.T, strict=True))),
    "f1": (F1(ONE_OF), 4, lambda out, y: sk.f1_score(y, out.argmax(1), average="macro")),
    "r2": (R2(Labels(), torch.zeros(3)), 3, lambda out, y: sk.r2_score(y, out)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("rows", "groups"), [(4, 2), (9, 4), (60, 7)])
def test_a_metric_without_each_group_is_that_of_the_other_rows(case, rows, groups):
    """Scores tie often, and with few rows a group can hold all of a class."""
    (metric, width, expected), rng = CASES[case], np.random.default_rng(rows)
    outputs = torch.tensor(rng.integers(3, size=(rows, width))).double()
    if case in ("labels", "r2"):
        targets = torch.tensor(rng.integers(2, size=(rows, width))).double()
    else:
        targets = torch.tensor(rng.integers(width, size=rows))
    of_rows = rng.permutation(rows) % groups
    blocks = [np.array_split(np.flatnonzero(of_rows == group), 2) for group in range(groups)]
    parts = [[metric.statistics(outputs[each], targets[each]) for each in group] for group in blocks]
    others = [expected(outputs[of_rows != group], targets[of_rows != group]) for group in range(groups)]
    assert metric.without_each(parts) == pytest.approx(others, nan_ok=True)
