"""The constant prediction's scores, against scikit-learn's, and what a run says about them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import dummy, metrics

import widefed
from widefed.data.constant import constant_scores
from widefed.report import run_text
from widefed.report.constant import shortfall
from widefed.report.findings import run_finding

JOB = {"clients": 2, "model": "linear", "rounds": 3, "executor": "reference", "progress": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 2))
PRICES = 5000 + 300 * X[:, 0] + 10 * RNG.normal(size=120)
KINDS = RNG.choice(["a", "b", "c"], 120, p=[0.2, 0.6, 0.2])


def on_table(targets, **settings):
    frame = pd.DataFrame(X, columns=["u", "v"]).assign(y=targets)
    return widefed.run(**JOB | settings, data=frame[:80], test=frame[80:], target="y")


def test_regression_is_in_the_targets_units():
    result = on_table(PRICES)
    guesses = dummy.DummyRegressor().fit(X[:80], PRICES[:80]).predict(X[80:])
    expected = metrics.mean_squared_error(PRICES[80:], guesses)
    assert result.summary["constant_test_loss"] == pytest.approx(expected, rel=1e-6)
    own, constant = f"{result.summary['test_loss'] ** 0.5:.3g}", f"{expected**0.5:.3g}"
    assert list(run_text.headline(result).items())[:2] == [
        ("Test RMSE", own),
        ("Constant's test RMSE", constant),
    ]
    assert run_finding(result) == (
        f"After 3 rounds, test RMSE is {own}, against {constant} for always predicting the training "
        "rows' mean."
    )
    assert not run_text.cautions(result)

    older = replace(result, summary={k: v for k, v in result.summary.items() if "constant" not in k})
    assert "test loss is" in run_finding(older)
    assert "Test RMSE" not in run_text.headline(older)


def test_classification_and_a_model_that_is_no_better():
    result, prior = on_table(KINDS, lr=0), dummy.DummyClassifier().fit(X[:80], KINDS[:80])
    expected = metrics.log_loss(KINDS[80:], prior.predict_proba(X[80:])), prior.score(X[80:], KINDS[80:])
    assert (result.summary["constant_test_loss"], result.summary["constant_test_accuracy"]) == pytest.approx(
        expected
    )
    verdict = "The model is no better than always predicting the commonest class."
    assert run_finding(result).endswith(
        f"against {expected[1]:.1%} for always predicting the commonest class. The model is no better than "
        "that."
    )
    assert [note[: len(verdict)] for note in run_text.cautions(result)] == [verdict]


def test_flat_arrays_with_several_targets():
    y = np.stack([PRICES / 1000, X[:, 1]], 1)
    result = widefed.run(**JOB, data=(X[:80], y[:80]), test=(X[80:], y[80:]))
    assert result.summary["constant_test_loss"] == pytest.approx(((y[80:] - y[:80].mean(0)) ** 2).mean())


def test_a_class_that_training_lacks_counts_as_half_a_row():
    loss, accuracy = constant_scores(torch.tensor([0, 0, 1]), torch.tensor([0, 2]), 3)
    assert (loss, accuracy) == pytest.approx((-np.log([2 / 3.5, 0.5 / 3.5]).mean(), 0.5))


@pytest.mark.parametrize(
    "settings",
    [{"privacy": "gaussian:noise=1"}, {"privacy": "dp-sgd:noise=1"}, {"loss": torch.nn.L1Loss()}],
    ids=["gaussian", "dp-sgd", "own loss"],
)
def test_it_is_left_out_under_privacy_and_with_another_loss(settings):
    y = X[:, :1]
    result = widefed.run(
        **JOB | settings, data=[(X[:40], y[:40]), (X[40:80], y[40:80])], test=(X[80:], y[80:])
    )
    assert result.summary["test_loss"]
    assert not [key for key in result.summary if "constant" in key]


@pytest.mark.parametrize(
    ("loss", "accuracy", "start"),
    [(0.5, 0.9, ""), (0.5, 0.8, "The model is no more accurate"), (0.995, 0.9, "By test loss")],
)
def test_the_loss_and_the_accuracy_may_disagree(loss, accuracy, start):
    constant = {"constant_test_loss": 1.0, "constant_test_accuracy": 0.8}
    sentence = shortfall({"test_loss": loss, "test_accuracy": accuracy, **constant})
    assert sentence.startswith(start)
    assert bool(sentence) == bool(start)
