"""The faster forms that only some shapes take, each against the plain one."""

import pytest
import torch
import zoo
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.compiler import products
from widefed.engine import evaluation

WIDE = (1, 12, 12)


def test_a_small_decay_survives_float32(level):
    net = seeded(lambda: nn.Sequential(nn.Linear(144, 90), nn.Linear(90, 3)))
    data = [(torch.zeros(10, 144), torch.zeros(10).long())]
    result = run(model=net, data=data, lr=0.01, weight_decay=1e-4, local_epochs=100)
    assert (1 - result.model[0].weight / net[0].weight).mean().item() == pytest.approx(1e-4, rel=0.01)


def test_a_broken_client_leaves_nothing_in_its_slot(level):
    data = random_clients([20, 12, 9], WIDE)
    data[0][0][3, 0, 0, 0] = torch.nan
    with pytest.warns(widefed.RunWarning, match="rejected"):
        result = assert_agrees_with_reference(model="mlp1", data=data, local_epochs=3, chunk_size=1)
    assert result.metrics["rejected"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.b(net.a(x).relu()),
        lambda net, x: net.b((hidden := net.a(x)).relu()) + hidden,
        lambda net, x: net.b(hidden := net.a(x).relu()) + hidden,
        lambda net, x: net.b(F.threshold(net.a(x), 0.3, 0.0)),
        lambda net, x: net.b(torch.addmm(net.a.bias, x, net.a.weight, beta=2, alpha=3).relu()),
        lambda net, x: net.b(torch.addmm(x, x, net.a.weight).relu()),
        lambda net, x: net.b(net.a(x[:, None].expand(-1, 2, -1)).relu()).sum(1),
    ],
)
def test_relu_is_joined_to_a_layer_only_where_that_is_exact(wiring, level):
    assert_agrees_with_reference(model=seeded(lambda: zoo.Layers(wiring)), data=random_clients([30, 23]))


def test_ignored_labels_keep_the_general_cross_entropy(level):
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


def test_a_large_dense_layer_trains_alike_in_float32(level):
    net = seeded(
        lambda: nn.Sequential(nn.Linear(6, 700), nn.Tanh(), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 3))
    )
    job = {"model": net, "data": random_clients([60, 60, 45]), "rounds": 2}
    assert_same_model(run(**job).model, run(**job, executor="reference").model, 1e-5)


@pytest.mark.parametrize("name", ["functional cnn", "normalised residual", "attention", "frozen"])
def test_compiled_evaluation_gives_the_modules_own_scores(name, compiled_evaluation):
    build, shape = zoo.STACKABLE[name]
    train, (inputs, labels) = random_clients([1500, 1001], shape)
    result = run(model=seeded(build).double(), data=[train], test=(inputs, labels), rounds=2, local_steps=5)
    assert (len(compiled_evaluation) >= 2, result.summary["fallbacks"]) == (True, [])
    expected = F.cross_entropy(result.model.eval()(inputs), labels).item()
    assert result.summary["test_loss"] == pytest.approx(expected, abs=1e-12)


def test_evaluation_keeps_its_batches_where_a_model_mixes_rows(monkeypatch, compiled_evaluation):
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 500_000)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4, track_running_stats=False), nn.Flatten(), nn.Linear(144, 3)
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    train, test = random_clients([600, 500], zoo.IMAGES)
    job = {"model": nn.Sequential(*layers).double(), "data": [train], "test": test, "local_steps": 5}
    assert run(**job).summary["test_loss"] == pytest.approx(
        run(**job, executor="reference").summary["test_loss"], abs=1e-9
    )


def test_large_full_batches_take_a_core_each_while_they_fit(monkeypatch):
    monkeypatch.setattr("widefed.engine.builder.stacked_chunk_size", lambda *shapes: 1)
    monkeypatch.setattr("widefed.engine.builder.HEAVY_STEP_BYTES", 0)
    job = {"model": "mlp1", "batch_size": "full", "test_share": 0}
    for sizes in ([9, 20], [19, 20]):
        assert_agrees_with_reference(data=random_clients(sizes), **job)
    assert "side by side" in run(data=random_clients([9, 20]), **job).summary["executor_reason"]
    monkeypatch.setattr("widefed.engine.builder.FULL_BATCH_SHARE", 0)
    assert run(data=random_clients([19, 20]), **job).summary["executor"] == "reference"
