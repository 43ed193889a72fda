"""A comparison's reference models, R², calibration, importance and new clients, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from tables import federation_of

import widefed
from widefed.studies.compare.diagnostics import calibration

pytestmark = pytest.mark.usefixtures("without_reports")

COLUMNS = {"target": "y", "client_column": "site"}


def table(rows=900):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["strong", "weak", "noise"])
    frame = frame.assign(site=rng.choice(list("abc"), rows), kind=rng.choice(["p", "q", "r"], rows))
    return frame.assign(
        y=100
        + 10 * (3 * frame["strong"] + frame["weak"] + 2 * (frame["kind"] == "q") + rng.normal(size=rows))
    )


@pytest.fixture(scope="module")
def regression():
    return widefed.compare(data=table(), **COLUMNS, model="linear", seeds=1, progress=False)


def test_there_is_one_rmse_and_its_r2_is_scikit_learns(regression):
    frame, federation = table(), federation_of(table(), **COLUMNS)
    tested, federated = frame.loc[federation.test.rows], regression.summary["federated"]
    assert federated["test_r2"] == pytest.approx(
        r2_score(tested["y"], widefed.predict(regression, tested)["prediction"])
    )
    constant = regression.summary["constant"]
    expected = np.sqrt(np.mean((tested["y"] - frame["y"][federation.train.rows].mean()) ** 2))
    assert constant["own_rmse"] == pytest.approx(expected) == constant["test_rmse"]


def test_over_seeds_too_the_rmse_is_the_root_of_the_loss():
    found = widefed.compare(data=table(150), **COLUMNS, model="linear", seeds=3, progress=False).scores
    values = found[~found["way"].str.contains("minus")].pivot(
        index=["client", "way", "rows"], columns="metric", values="value"
    )
    assert (values["rmse"] ** 2).to_numpy() == pytest.approx(values["loss"].to_numpy())


def test_the_reference_models_reach_the_noise(regression):
    assert list(regression.references.index) == ["constant", "linear", "boosting"]
    assert regression.references["own_rmse"].tolist() == pytest.approx([34, 10, 11.5], rel=0.15)


def test_shuffling_a_column_adds_twice_its_variance_to_the_loss(regression):
    found = regression.importance.set_index("column")["value"]
    assert found.to_dict() == pytest.approx(
        {"strong": 18, "weak": 2, "kind": 16 / 9, "noise": 0}, rel=0.35, abs=0.05
    )


def test_a_well_fitted_model_is_calibrated_in_the_targets_units(regression):
    found = regression.calibration.set_index("way").loc["federated"]
    assert abs(found["slope"] - 1) < found["slope_margin"] < 0.1
    assert found["observed"] == pytest.approx(found["predicted"], abs=8)
    assert found["mean_predicted"] == pytest.approx(106.7, abs=6)


def test_the_calibration_slope_is_that_of_a_logistic_regression_and_repeats_do_not_narrow_it():
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=2000)
    outcomes = rng.logistic(size=2000) < 0.5 * logits - 1
    pairs, rows = torch.stack([torch.tensor(logits).sigmoid(), torch.tensor(outcomes)]), np.arange(2000)
    once, twice = calibration("", [pairs], rows, True), calibration("", [pairs] * 2, np.tile(rows, 2), True)
    assert once.slope == pytest.approx(
        LogisticRegression(C=1e9).fit(logits[:, None], outcomes).coef_[0, 0], abs=0.002
    )
    assert abs(once.slope - 0.5) < once.slope_margin < 0.06
    assert twice.slope_margin == pytest.approx(once.slope_margin)


def test_a_client_that_is_left_out_is_scored_by_a_model_that_never_saw_it():
    """Site a is large and follows the opposite rule, so only a model without it gets its rows wrong."""
    frame = table().assign(site=np.repeat(list("abc"), [700, 100, 100]))
    frame["y"] = (frame["y"] > 105) ^ (frame["site"] == "a")
    found = widefed.compare(data=frame, **COLUMNS, model="linear", seeds=1, progress=False)
    assert found.shown_metrics == ["auroc", "accuracy"]
    assert found.score("a", "federated", "own", "auroc").value > 0.9
    trained = pd.get_dummies(frame.loc[federation_of(frame, **COLUMNS).train.rows], columns=["kind"])
    own, others = trained[trained["site"] == "a"], trained[trained["site"] != "a"]
    model = LogisticRegression().fit(others.drop(columns=["site", "y"]), others["y"])
    expected = roc_auc_score(own["y"], model.decision_function(own.drop(columns=["site", "y"])))
    assert found.score("a", "left_out", "own", "auroc").value == pytest.approx(expected, abs=0.02)
    assert expected < 0.1
    assert "is not worth it here" in found.verdict
    assert "no clear gain over guessing" in found.verdict
    assert found.summary["constant"]["own_auroc_margin"] == 0
