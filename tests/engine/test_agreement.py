"""The batched executor, compiled and stacked, against the reference, to 1e-9 in float64."""

import pytest
import torch
import zoo
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.data.named import NAMED_SETS
from widefed.data.partitions import PARTITIONS
from widefed.models.builtin import MODELS

pytestmark = pytest.mark.usefixtures("level")

OPTIMIZERS = ["sgd", "sgd:momentum=0.9", "sgd:momentum=0.5,nesterov=true", "adam"]


@pytest.mark.parametrize("optimizer", ["sgd", "sgd:momentum=0.9", "adam"])
@pytest.mark.parametrize("model", MODELS)
def test_every_built_in_model(model, optimizer):
    data = random_clients([9, 4, 9], shape=(1, 8, 8))
    assert_agrees_with_reference(model=model, data=data, optimizer=optimizer, batch_size=4, weight_decay=0.01)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("partition", PARTITIONS)
def test_every_partition(partition, optimizer):
    assert_agrees_with_reference(
        partition=partition,
        optimizer=optimizer,
        clients=23,
        per_round=5,
        local_epochs=2,
        lr_schedule="cosine",
    )


@pytest.mark.parametrize("name", zoo.STACKABLE)
def test_users_modules(name, capfd):
    build, shape = zoo.STACKABLE[name]
    data = random_clients([1, 31, 33, 16, 16], shape)
    assert_agrees_with_reference(model=seeded(build), data=data, batch_size=8, weight_decay=0.1)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=2),
        lambda outputs, labels: F.multi_margin_loss(outputs, labels),
    ],
)
def test_users_losses(loss):
    assert_agrees_with_reference(model="mlp1", data=random_clients([40, 20]), loss=loss, batch_size=20)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.integers(1, 70), min_size=1, max_size=6),
    batch_size=st.sampled_from([1, 7, 16, 64, "full"]),
    work=st.sampled_from([{"local_epochs": 1}, {"local_epochs": 3}, {"local_steps": 1}, {"local_steps": 9}]),
    optimizer=st.sampled_from(OPTIMIZERS),
    weight_decay=st.sampled_from([0, 0.1]),
    chunk_size=st.integers(1, 6),
)
def test_any_mix_of_sizes_and_settings(sizes, work, **chosen):
    net = seeded(
        lambda: nn.Sequential(nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    )
    assert_agrees_with_reference(model=net, data=random_clients(sizes), lr=0.001, **work, **chosen)


def test_cnn_on_real_images_with_their_ties_in_pooling(mnist_folder):
    _, test = NAMED_SETS["mnist"].load(torch.float64, print)
    assert_agrees_with_reference(data=(test.inputs[:90], test.targets[:90]), model="cnn1", clients=3)


@pytest.mark.parametrize("name", zoo.UNSTACKABLE)
def test_what_cannot_stack_falls_back_and_says_why_in_one_line(name):
    wiring, reason = zoo.UNSTACKABLE[name]
    job = {"model": seeded(lambda: zoo.Layers(wiring)), "data": random_clients([5, 12])}
    with pytest.warns(widefed.RunWarning, match=reason) as caught:
        result = run(**job)
    assert [str(warning.message).count("\n") for warning in caught] == [0]
    assert result.summary["executor"] == "reference"
    assert reason in result.summary["executor_reason"]
    assert_same_model(result.model, run(**job, executor="reference").model)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-5)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_stack_step_by_step(kind, dtype, tolerance):
    job = {
        "model": seeded(lambda: zoo.Recurrent(kind)),
        "data": random_clients([25, 12]),
        "dtype": dtype,
        "rounds": 3,
    }
    assert_same_model(run(**job).model, run(**job, executor="reference").model, tolerance)


def test_a_model_that_only_runs_in_float32_still_stacks():
    net = seeded(lambda: zoo.Layers(lambda net, x: net.a(x.float()).relu()))
    job = {"model": net, "data": random_clients([25, 12]), "rounds": 3}
    result = run(**job)
    assert result.summary["executor"] == "batched"
    assert_same_model(result.model, run(**job, executor="reference").model, 1e-5)


def test_frozen_parameters_keep_their_bits_and_tied_ones_stay_tied():
    job = {"data": random_clients([9, 20]), "weight_decay": 0.1, "server_lr": 0.7}
    net = seeded(zoo.frozen)
    trained = run(model=net, **job).model
    assert torch.equal(trained.b.weight, net.b.weight)
    assert not torch.equal(trained.a.weight, net.a.weight)
    assert torch.equal(trained.mask, net.mask)
    result = run(model=seeded(zoo.tied), **job)
    assert result.model.a.weight is result.model.b.weight
    assert result.summary["parameters"] == 36 + 6 + 6 + 21


def test_full_batches_too_large_to_stack_go_to_the_reference_without_a_warning(monkeypatch):
    monkeypatch.setattr("widefed.engine.builder.stacked_chunk_size", lambda *shapes: 1)
    job = {"model": "mlp1", "data": random_clients([9, 20])}
    assert run(**job, batch_size="full").summary["executor"] == "reference"
    assert run(**job, batch_size="full", local_steps=20).summary["executor"] == "batched"
