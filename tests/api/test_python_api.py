import copy
import gc
import random

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_metrics, assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import widefed
from widefed.algorithms.sampling import Sampler
from widefed.reporter import Reporter

CLIENTS = random_clients([12, 7])
X, Y = CLIENTS[0]


def noisy_net():
    return seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)))


def test_the_callers_objects_are_untouched_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, data = noisy_net().eval(), copy.deepcopy(CLIENTS)
    result = run(model=net, data=data, rounds=2)
    assert_same_model(net, noisy_net())
    assert all(parameter.grad is None for parameter in net.parameters())
    torch.testing.assert_close(data, CLIENTS, rtol=0, atol=0)
    assert not torch.equal(result.model[0].weight, net[0].weight)
    assert not result.model.training
    assert not result.model[1]._forward_pre_hooks
    assert result.metrics["round"].tolist() == [1, 2]
    assert result.clients["examples"].tolist() == [12, 7]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.numpy()[::-1].copy()[::-1], y.numpy().astype(np.uint8)),
        lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
        lambda x, y: [x.tolist(), y.tolist()],
        lambda x, y: (x.clone().requires_grad_(), y[:, None].int()),
        TensorDataset,
        lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    ],
)
def test_every_form_of_data_gives_the_same_model(convert):
    named = {name: convert(*client) for name, client in zip("ab", CLIENTS, strict=True)}
    result = run(model="linear", data=named, test=convert(X, Y))
    assert_same_model(result.model, run(model="linear", data=CLIENTS).model)
    assert result.clients["client"].tolist() == ["a", "b"]
    assert result.summary["test_loss"] == pytest.approx(result.clients["loss"][0])


def test_one_pair_is_partitioned():
    assert run(model="linear", data=(X, Y), clients=4).clients["examples"].tolist() == [3] * 4


def test_a_class_seen_only_in_the_test_set_keeps_its_number():
    result = run(model="linear", data=CLIENTS, test=(X, Y + 2))
    assert result.model(X.float()).shape == (12, 5)


def test_regression_reports_the_squared_error_in_the_targets_units():
    targets = 100 * X.sum(1)
    result = run(model="linear", data=[(X, targets)], test=(X, targets), dtype="float64")
    error = (result.model(X)[:, 0] - targets).square().mean().item()
    assert result.summary["test_loss"] == pytest.approx(error)
    assert result.summary["test_accuracy"] is None


def test_one_logit_has_an_accuracy():
    targets = (X[:, :1] > 0).double()
    result = run(model=nn.Linear(6, 1).double(), data=[(X, targets)], loss=nn.BCEWithLogitsLoss())
    assert result.clients["accuracy"][0] == ((result.model(X) > 0) == targets).double().mean().item()


def test_scores_by_client_do_not_depend_on_how_evaluation_is_batched(monkeypatch):
    monkeypatch.setitem(widefed.engine.evaluation.BATCH_BYTES, "cpu", 1)
    data = random_clients([5, 0, 1, 8, 0])
    result = run(model="mlp1", data=data, dtype="float64")
    expected = [F.cross_entropy(result.model(x), y).item() for x, y in data]
    assert result.clients["loss"].tolist() == pytest.approx(expected, abs=1e-12, nan_ok=True)


def test_the_last_round_is_always_evaluated_and_is_the_one_reported():
    result = run(rounds=5, eval_every=2, lr=1.5, partition="shards", per_round=2)
    accuracy = result.metrics["test_accuracy"]
    assert accuracy.notna().tolist() == [False, True, False, True, True]
    assert result.summary["test_accuracy"] == accuracy.iloc[-1]


def test_a_seed_gives_the_same_bits_and_global_generators_are_left_alone(executor):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed_all(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    job = {
        "model": noisy_net(),
        "data": random_clients([9] * 6),
        "per_round": 3,
        "rounds": 3,
        "executor": executor,
    }
    seed_all(1)
    expected = draws()
    seed_all(1)
    first = run(**job)
    assert draws() == expected
    with torch.no_grad():
        second = run(**job)
    assert_same_model(first.model, second.model)
    assert_same_metrics(first.metrics, second.metrics)
    assert not torch.equal(run(**job, seed=1).model[0].weight, first.model[0].weight)


def test_cohorts_are_drawn_evenly_and_without_replacement():
    cohorts = np.array([Sampler().sample(0, b"", round_number, 10, 3) for round_number in range(1, 2001)])
    assert (np.diff(cohorts) > 0).all()
    assert np.abs(np.bincount(cohorts.flatten()) - 600).max() < 80  # Four standard deviations.


def test_no_tensors_pile_up_as_rounds_pass_and_clients_are_visited():
    counts = []

    class Counter(Reporter):
        def progress(self, metrics):
            if metrics["round"] in (10, 60):
                gc.collect()
                counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    run(model=noisy_net(), data=random_clients([4] * 300), per_round=5, rounds=60, progress=Counter())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"data": [(X, Y[:5])]}, "Client '0' has 12 inputs but 5 targets"),
        ({"data": [(X, Y), (X[:, :4], Y)]}, r"Client '1' has inputs that are reals of shape \[4\]"),
        ({"data": [(X, Y), (X, Y.float())]}, "Client '1' has targets that are reals"),
        ({"data": [(X, ["cat"] * 12)]}, "arrays of numbers"),
        ({"data": [X]}, r"an \(inputs, targets\) pair"),
        ({"data": DataLoader(TensorDataset(X, Y))}, "data is a DataLoader.* Give its dataset"),
        ({"data": [DataLoader(TensorDataset(X, Y))] * 2}, "Client '0' is a DataLoader"),
        ({"data": []}, "No client has any examples"),
        ({"data": {1: (X, Y), "1": (X, Y)}}, "both named '1'"),
        ({"data": [(X, Y + 5)]}, "labels must run from 0 to 2"),
        ({"test": (X, Y - 1)}, "label -1"),
        ({"test": (X[:, :2], Y)}, "test has inputs"),
        ({"partition": "iid"}, "already holds 2 clients"),
        ({"model": nn.Linear}, "not the class Linear"),
        ({"model": nn.Linear(5, 3)}, r"failed on a batch of shape \[2, 6\]"),
        ({"model": nn.Linear(6, 1)}, "one output"),
        ({"model": nn.ReLU()}, "no parameters to train"),
        ({"model": "cnn1"}, "needs images"),
        ({"loss": nn.CrossEntropyLoss}, "an instance"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "the mean over the batch"),
        ({"model": nn.Linear(6, 1), "data": [(X, X[:, 0])], "loss": F.mse_loss}, "would broadcast"),
        ({"data": [(X[:1].expand(10**12, 6), Y[:1].expand(10**12))]}, "memory: holding the data"),
        ({"model": "mlp1", "data": [(X, Y * 10**11)]}, "memory: mlp1 with"),
        (
            {
                "model": nn.Linear(1, 10**6),
                "data": [(torch.ones(10**6, 1), torch.ones(10**6).long())],
                "batch_size": "full",
            },
            "memory: training one client on batches of 1,000,000 .* smaller batch_size",
        ),
    ],
)
def test_a_misfit_is_named_before_training(objects, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**{"model": nn.Linear(6, 3), "data": CLIENTS, **objects})
