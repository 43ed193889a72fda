"""What each way of a comparison chooses, and that test rows have no part in it."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from tables import federation_of

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import SilentReporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.studies.compare.folds import FOLDS, split_for_tuning
from widefed.studies.compare.linear import PENALTIES, LinearSearch
from widefed.studies.compare.linear_alone import linear_alone
from widefed.studies.compare.models import rows_of

pytestmark = pytest.mark.usefixtures("without_reports")

COLUMNS = {"target": "y", "client_column": "site"}


def table(sizes=(40, 60, 200), columns=3, rule=lambda x: x[:, 0], offsets=1.0):
    rng = np.random.default_rng(0)
    inputs, sites = rng.normal(size=(sum(sizes), columns)), np.arange(len(sizes)).repeat(sizes)
    targets = rule(inputs) + offsets * rng.normal(size=len(sizes))[sites] + 0.5 * rng.normal(size=len(sites))
    return pd.DataFrame(inputs).add_prefix("x").assign(site=sites, y=targets)


def compare(data, **settings):
    return widefed.compare(data=data, **COLUMNS, **{"seeds": 1, "progress": False} | settings)


def experiment_of(frame, **settings):
    given, objects = (
        read_settings({"data": "<python>", **COLUMNS, "dtype": "float64", **settings}),
        {"data": frame},
    )
    return prepare(given, objects, DataProvider(objects, SilentReporter()))


def test_test_rows_affect_no_choice_and_no_model():
    frame = table(rule=lambda x: x[:, 0] * x[:, 1])
    changed, tested = frame.copy(), federation_of(frame, **COLUMNS).test.rows
    changed.loc[tested, ["x0", "y"]] = -frame.loc[tested, ["x0", "y"]] + 1
    first, second = compare(frame), compare(changed)
    assert first.tuning.equals(second.tuning)
    assert widefed.predict(first, frame, client=1).equals(widefed.predict(second, frame, client=1))
    assert first.summary["left_out"] == second.summary["left_out"]
    assert second.summary["federated"]["own_rmse"] > 1.3 * first.summary["federated"]["own_rmse"]


def test_a_network_is_chosen_where_it_is_needed_and_is_an_ordinary_run(tmp_path):
    frame = table((150, 150, 700), rule=lambda x: 2 * x[:, 0] * x[:, 1], offsets=0)
    found = compare(frame, out=tmp_path)
    assert "linear" not in set(found.tuning["model"])
    for way in ("federated", "pooled", "local"):
        assert found.summary[way]["own_rmse"] < 0.5 * found.summary["linear"]["own_rmse"]
    again = widefed.run(tmp_path / "runs/001/config.toml", data=frame, progress=False)
    assert again.summary["test_loss"] == pytest.approx(found.summary["federated"]["test_loss"], rel=1e-4)


def test_offsets_serve_own_rows_and_predict_applies_them(tmp_path):
    frame = table(offsets=5)
    found = compare(frame, out=tmp_path)
    federated = found.summary["federated"]
    assert federated["own_rmse"] < 0.6 < 1 < federated["test_rmse"]
    assert federated["own_rmse"] == pytest.approx(found.summary["pooled"]["own_rmse"], rel=1e-5)
    assert found.score(None, "federated_minus_pooled", "own", "rmse").verdict == "within noise"
    assert widefed.load(tmp_path).own_results[0].settings["algorithm"].startswith("newton-offsets")
    tested = frame.loc[federation_of(frame, **COLUMNS).test.rows]
    errors = [
        widefed.predict(tmp_path, x, client=k)["prediction"] - x["y"].to_numpy()
        for k, x in tested.groupby("site")
    ]
    assert np.sqrt(np.mean(np.concatenate(errors) ** 2)) == pytest.approx(federated["own_rmse"], rel=1e-5)
    with pytest.raises(widefed.InputError, match="no client '7'"):
        widefed.predict(tmp_path, frame, client=7)


def test_on_pure_noise_no_way_overfits_and_the_verdict_says_so():
    found = compare(table(columns=30, rule=lambda x: 0, offsets=0), seeds=3)
    for way in ("federated", "pooled", "local"):
        assert found.summary[way]["own_rmse"] < 1.06 * found.summary["constant"]["own_rmse"]
    assert "not shown here to predict better than giving every row the same answer" in found.verdict


@pytest.mark.parametrize(
    "given", [{"lr": 0.02}, {"rounds": 7}, {"model": "mlp2"}, {"weight_decay": 0.5}, {"batch_size": 5}]
)
def test_what_the_user_gives_stays_fixed(given):
    found = compare(table((30, 120)), **given)
    ((key, value),) = given.items()
    assert all(run.settings[key] == value for run in (*found.results, *filter(None, found.own_results)))
    if key == "batch_size":
        assert found.summary["pooled_work"].endswith("at batch size 10")  # Two clients' batches.
    if key in found.tuning:
        assert set(found.tuning[key].dropna()) <= {value}


def test_a_given_algorithm_binds_only_the_federated_way():
    found, free = compare(table(), algorithm="fedprox"), compare(table())
    assert found.results[0].settings["algorithm"].startswith("fedprox")
    assert found.summary["local"] == free.summary["local"]
    assert "rule out its exact linear model" in found.summary["cautions"][-1]
    exact = compare(table(), algorithm="newton:l2=5", model="linear")
    assert exact.results[0].settings["algorithm"] == "newton:l2=5.0"
    assert exact.summary["pooled"]["test_rmse"] < 0.9 * exact.summary["federated"]["test_rmse"]


def test_other_data_get_a_learning_rate_and_a_time_to_stop():
    """At the default learning rate, the weights for such large inputs would become infinite."""
    inputs = 5.5 * torch.randn(2, 200, 2, 2, generator=torch.Generator().manual_seed(0))
    job = {"data": [(x, x[:, 0, :1]) for x in inputs], "model": "linear", "batch_size": "full"}
    with pytest.raises(widefed.Diverged):
        widefed.compare(**job, seeds=1, progress=False, tune=False)
    found = widefed.compare(**job, seeds=1, progress=False)
    assert set(found.tuning["lr"]) == {0.017}
    assert found.summary["federated"]["test_r2"] > 0.99


def test_a_runs_own_file_leaves_the_round_to_choose(tmp_path):
    frame = table(columns=20, rule=lambda x: 0, offsets=0)
    widefed.run(data=frame, **COLUMNS, out=tmp_path, progress=False)
    found = widefed.compare(tmp_path, data=frame, seeds=2, progress=False)
    assert found.tuning["rounds"].median() < 20
    assert found.summary["federated"]["own_rmse"] < 1.06 * found.summary["constant"]["own_rmse"]


def test_a_server_setting_at_its_default_changes_nothing():
    found = compare(table(), per_round="all", weighting="examples", compress="none")
    assert found.scores.equals(compare(table()).scores)


def test_with_many_classes_the_federation_still_reaches_the_pooled_model():
    frame = table((300, 400, 500), rule=lambda x: 20 * x[:, 0], offsets=0)
    found = compare(frame.assign(y=pd.qcut(frame["y"], 5, labels=list("abcde"))), model="linear").summary
    assert found["federated"]["test_loss"] == pytest.approx(found["pooled"]["test_loss"], rel=0.01)


@pytest.mark.parametrize("tune", [True, False])
def test_a_client_may_have_no_training_rows_under_some_seeds(tune):
    frame = table((2, 2, 2, 80, 80)).assign(patient_id=np.arange(166) // 2)
    private = {
        "privacy": "gaussian:noise=0.01",
        "public": table().drop(columns="site") + 0.1,
        "group": "patient_id",
    }
    found = compare(frame, **private, model="linear", rounds=4, seeds=5, tune=tune)
    assert min(run.clients["examples"].min() for run in found.results) == 0
    assert "diverged" not in " ".join(found.summary["cautions"])


@pytest.mark.parametrize("classifies", [False, True])
def test_clients_of_one_or_two_rows_are_no_obstacle(classifies):
    frame = table((1, 2, 3, 5, 80))
    found = compare(frame.assign(y=frame["y"] > frame["y"].median()) if classifies else frame, seeds=2)
    assert len(found.summary["clients"]) == 5
    assert set(found.tuning.query("client == '1'")["l2"]) == {3}
    assert found.summary["local"]["own_loss"] < 2 * found.summary["constant"]["own_loss"]


def test_folds_keep_groups_whole_and_share_each_clients_rows_evenly():
    frame = table((60, 300)).assign(patient_id=np.arange(360) // 3)
    split = split_for_tuning(experiment_of(frame))
    rows = np.r_[split.fit.rows, split.validation.rows]
    assert frame.loc[rows].assign(fold=split.half_folds).groupby("patient_id")["fold"].nunique().max() == 1
    assert split.validation.sizes == pytest.approx((split.fit.sizes + split.validation.sizes) / FOLDS, abs=3)


@pytest.mark.parametrize("columns", [3, 50], ids=["more rows", "more columns"])
def test_a_client_alone_gets_the_ridge_model_that_cross_validation_chooses(columns):
    experiment = experiment_of(table(columns=columns))
    split = split_for_tuning(experiment)
    rows, is_own = (
        np.r_[split.fit.rows, split.validation.rows],
        np.r_[split.fit.holders, split.validation.holders] == 0,
    )
    (inputs, targets), folds = (x.numpy() for x in split.fit.take(rows[is_own])), split.half_folds[is_own]

    def error(penalty, fold):
        model = Ridge(penalty).fit(inputs[folds != fold], targets[folds != fold])
        return np.square(model.predict(inputs[folds == fold]) - targets[folds == fold]).sum()

    errors = {penalty: sum(error(penalty, fold) for fold in np.unique(folds)) for penalty in PENALTIES}
    ((_, validated, model),) = linear_alone(LinearSearch(split, 1), [0])
    assert validated.penalties.l2 == min(errors, key=errors.get)
    assert validated.total == pytest.approx(min(errors.values()), rel=1e-3)
    test = rows_of(experiment.federation.own_test, 0)
    expected = Ridge(validated.penalties.l2).fit(inputs, targets).predict(test.take(test.rows)[0])
    assert model.outputs(test)[:, 0].numpy() == pytest.approx(expected, abs=1e-3)


def test_a_shared_models_validation_losses_are_those_of_scikit_learn():
    frame = table()
    split = split_for_tuning(experiment_of(frame.assign(y=frame["y"] > 0)))
    found = LinearSearch(split, 2).shared
    model = LogisticRegression(C=2 / found.penalties.l2).fit(*split.fit.take(split.fit.rows))
    inputs, labels = split.validation.take(split.validation.rows)
    assert found.losses == pytest.approx(
        -model.predict_log_proba(inputs)[range(len(labels)), labels], abs=0.02
    )


def test_validation_rows_that_the_user_set_aside_choose_and_never_train():
    frame = table()
    held = federation_of(frame, **COLUMNS, validation=0.3).validation.rows
    changed = frame.copy()
    changed.loc[held, "y"] *= -1
    first, second = (compare(each, validation=0.3, model="linear") for each in (frame, changed))
    assert first.tuning["l2"].max() < 1000 < second.tuning["l2"].max()
    penalty = first.results[0].settings["algorithm"]
    job = {"validation": 0.3, "model": "linear", "algorithm": penalty, "rounds": 3, "progress": False}
    assert widefed.run(data=changed, **COLUMNS, **job).model[1].weight.equal(first.results[0].model[1].weight)
