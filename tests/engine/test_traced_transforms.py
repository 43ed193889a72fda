"""An algorithm's `gradient` is compiled into the step, unless it needs Python at every step."""

import math
import random

import pytest
import torch
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from torch import nn

from widefed.algorithms import FedAvg
from widefed.engine.compiled import programs

CALLS = []


def network():
    layers = nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 3))


JOB = {"model": seeded(network), "data": random_clients([9, 6, 4], (12,)), "batch_size": 4, "lr": 0.1}


@pytest.fixture
def keys(monkeypatch):
    """The key of each program that is compiled."""
    found, original = [], programs.compile_step

    def compile_step(graph, slots, stacks, form, key, target):
        found.append(key)
        return original(graph, slots, stacks, form, key, target)

    monkeypatch.setattr(programs, "compile_step", compile_step)
    return found


class TwoGradients(FedAvg):
    def gradient(self, client, weights, gradient_at):
        uphill = gradient_at(weights)
        radius = client.lr * math.sqrt(client.round) * {2: 3.0}.get(client.round, 1.0)
        return gradient_at(weights + radius * uphill / uphill.norm(dim=-1, keepdim=True))


class WithState(FedAvg):
    def client_state(self, weights):
        return {"last": torch.zeros_like(weights)}

    def remember(self, client, trained, sent):
        return {"last": trained - client.start}

    def broadcast(self, state):
        return {"scale": torch.tensor(0.5, dtype=torch.float64)}

    def gradient(self, client, weights, gradient_at):
        gradient = gradient_at(weights).mul_(client.received["scale"])
        gradient.add_(client.state["last"] / client.steps, alpha=1 / client.round)
        return gradient - gradient.mean(-1, keepdim=True) + (weights - client.start) * client.id


class ByLayer(FedAvg):
    def gradient(self, client, weights, gradient_at):
        layers = gradient_at(weights).split(client.layers, -1)
        return torch.cat([each / (1 + each.abs().amax(-1, keepdim=True)) for each in layers], -1)


class Filling(FedAvg):
    def gradient(self, client, weights, gradient_at):
        floor = torch.full_like(weights, -client.lr)
        return gradient_at(weights).maximum(floor) + torch.where(weights > 0, client.lr, -client.lr)


@pytest.mark.parametrize("algorithm", [TwoGradients, WithState, ByLayer, Filling])
def test_one_program_serves_every_round_and_client(keys, algorithm):
    assert_agrees_with_reference(**JOB, algorithm=algorithm(), weight_decay=0.01, lr_schedule="cosine")
    assert [bool(key.transform) for key in keys] == [True]


def reads_a_value(gradient):
    return gradient / max(1, gradient.abs().max().item() / 100)


def logs(gradient):
    CALLS.append(None)
    return gradient


def draws_in_python(gradient):
    return gradient * (1 + 0 * random.random())


@pytest.mark.parametrize("change", [reads_a_value, logs, draws_in_python])
def test_a_transform_that_needs_python_gets_it_at_every_step(keys, change):
    class Changed(FedAvg):
        def gradient(self, client, weights, gradient_at):
            return change(gradient_at(weights))

    assert_agrees_with_reference(**JOB, algorithm=Changed(), rounds=2)
    assert [key.updates for key in keys] == [False]


def test_a_transform_that_is_compiled_wrongly_runs_in_python(keys, monkeypatch):
    def wrongly(step, transform, learner):
        composed = original(step, transform, learner)
        for node in composed.find_nodes(op="call_function", target=torch.ops.aten.sqrt.default):
            node.target = torch.ops.aten.abs.default
        return composed

    original = programs.with_transform
    monkeypatch.setattr(programs, "with_transform", wrongly)
    assert not assert_agrees_with_reference(**JOB, algorithm=TwoGradients(), rounds=2).summary["fallbacks"]
    assert [key.updates for key in keys] == [True, False]


def test_noise_in_a_transform_is_new_at_each_step(keys):
    class Noise(FedAvg):
        def gradient(self, client, weights, gradient_at):
            return 0 * gradient_at(weights) + torch.randn_like(weights)

    model = seeded(lambda: nn.Linear(400, 3))
    job = {"model": model, "data": random_clients([4], (400,)), "lr": 1, "local_steps": 16}
    moved = run(**job, algorithm=Noise()).model.weight.detach() - model.weight.detach()
    assert float(moved.std()) == pytest.approx(4, rel=0.1)
    assert keys[0].transform
