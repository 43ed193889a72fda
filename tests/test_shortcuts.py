"""The faster forms that only some shapes take, each against the plain one."""

import pytest
import torch
import zoo
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.engine import evaluation
from widefed.engine.stacked import products
from widefed.engine.stacked.forward import StackedForward

WIDE = (1, 12, 12)


@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(8, 25), min_size=1, max_size=5),
    batch_size=st.sampled_from([3, 7, "full"]),
    work=st.sampled_from([{"local_epochs": 3}, {"local_steps": 20}]),
    weight_decay=st.sampled_from([0, 0.1]),
    chunk_size=st.integers(1, 5),
    bias=st.booleans(),
)
def test_the_gram_form_is_exact(sizes, work, bias, **chosen):
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(144, 90, bias), nn.ReLU(), nn.Linear(90, 3)))
    result = assert_agrees_with_reference(
        model=net, data=random_clients(sizes, WIDE), lr=0.01, **work, **chosen
    )
    assert result.summary["gram_form"]


def test_the_gram_form_keeps_a_small_decay_in_float32():
    net = seeded(lambda: nn.Sequential(nn.Linear(144, 90), nn.Linear(90, 3)))
    data = [(torch.zeros(10, 144), torch.zeros(10).long())]
    result = run(model=net, data=data, lr=0.01, weight_decay=1e-6, local_epochs=1000)
    assert result.summary["gram_form"]
    assert (1 - result.model[0].weight / net[0].weight).mean().item() == pytest.approx(1e-5, rel=0.01)


def test_a_broken_client_leaves_nothing_in_its_slot():
    data = random_clients([20, 12, 9], WIDE)
    data[0][0][3, 0, 0, 0] = torch.nan
    with pytest.warns(widefed.RunWarning, match="rejected"):
        result = assert_agrees_with_reference(model="mlp1", data=data, local_epochs=3, chunk_size=1)
    assert result.summary["gram_form"]
    assert result.metrics["rejected"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.a(x) + x,
        lambda net, x: net.a(2 * x),
        lambda net, x: net.a(x) + net.b(x),
        lambda net, x: net.a(x) * net.a.weight.sum(),
        lambda net, x: net.a(x.T.reshape(x.shape)),
    ],
)
def test_the_gram_form_is_not_used_where_inputs_or_weights_have_another_use(wiring):
    job = {"data": random_clients([3, 3]), "local_epochs": 10, "lr": 0.01}
    assert run(model=zoo.Layers(lambda net, x: net.a(x)), **job).summary["gram_form"]
    assert not assert_agrees_with_reference(model=seeded(lambda: zoo.Layers(wiring)), **job).summary[
        "gram_form"
    ]


def test_ignored_labels_keep_the_general_cross_entropy():
    data = random_clients([200, 40])
    data[0][1][1::50] = -100
    assert_agrees_with_reference(model=seeded(lambda: nn.Linear(6, 3)), data=data, batch_size=20)


@pytest.mark.parametrize("clients", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_large_products_match_float64(clients, transposed):
    generator = torch.Generator().manual_seed(0)
    left, right, bias = (
        torch.randn(clients, *shape, generator=generator) for shape in ((700, 11), (700, 700), (1, 700))
    )
    right = right.mT if transposed else right
    exact = left.mT.double() @ right.double() + bias.double()
    torch.testing.assert_close(
        products.matrix_product(left.mT, right, bias).double(), exact, rtol=0, atol=2e-4
    )


def test_a_large_dense_layer_trains_alike_in_float32():
    net = seeded(
        lambda: nn.Sequential(nn.Linear(6, 700), nn.Tanh(), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 3))
    )
    job = {"model": net, "data": random_clients([60, 60, 45]), "rounds": 2}
    assert_same_model(run(**job).model, run(**job, executor="reference").model, 1e-5)


@pytest.mark.parametrize("name", ["functional cnn", "normalised residual", "attention", "frozen"])
def test_stacked_evaluation_gives_the_modules_own_scores(name, monkeypatch):
    calls = []
    forward = StackedForward.__call__
    monkeypatch.setattr(StackedForward, "__call__", lambda *call: calls.append(1) or forward(*call))
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 100_000)
    build, shape = zoo.STACKABLE[name]
    train, (inputs, labels) = random_clients([1500, 1001], shape)
    result = run(model=seeded(build).double(), data=[train], test=(inputs, labels), rounds=2, local_steps=5)
    assert len(calls) > 3
    expected = F.cross_entropy(result.model.eval()(inputs), labels).item()
    assert result.summary["test_loss"] == pytest.approx(expected, abs=1e-12)


def test_evaluation_keeps_its_batches_where_a_model_mixes_rows(monkeypatch):
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 500_000)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4, track_running_stats=False), nn.Flatten(), nn.Linear(144, 3)
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    train, test = random_clients([600, 500], zoo.IMAGES)
    job = {"model": nn.Sequential(*layers).double(), "data": [train], "test": test, "local_steps": 5}
    assert run(**job).summary["test_loss"] == pytest.approx(
        run(**job, executor="reference").summary["test_loss"], abs=1e-9
    )


def test_the_gram_form_is_not_used_on_inputs_far_from_centred():
    (inputs, labels), job = random_clients([20], WIDE)[0], {"model": "mlp1", "local_epochs": 3, "lr": 1e-6}
    assert run(**job, data=[(inputs + 1, labels)]).summary["gram_form"]
    assert not run(**job, data=[(inputs + 100, labels)]).summary["gram_form"]
