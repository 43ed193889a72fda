"""A client's batches, and the local step that both executors take from one description."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from engine.executor_helpers import KINDS, everyone, executor_of, local_work, set_up, weights_by_client
from helpers import random_clients, seeded
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from widefed.algorithms.optimizers import SGD
from widefed.engine.work import LocalWork, StepKind, TaskSetup, chain


def usual_batches(work, held, *key):
    return work.batches(held, int(work.usual_steps(np.array([len(held)]))[0]), *key)


@given(size=st.integers(1, 60), batch_size=st.integers(1, 70), epochs=st.integers(1, 3))
def test_an_epoch_visits_each_row_once(size, batch_size, epochs):
    span = np.arange(7, 7 + size)
    batches = [
        rows for block in usual_batches(local_work(batch_size, epochs), span, 0, 1, 0) for rows in block
    ]
    assert len(batches) == epochs * -(-size // batch_size)
    for epoch in np.concatenate(batches).reshape(epochs, size):
        assert sorted(epoch) == list(span)


@given(size=st.integers(1, 60), batch_size=st.integers(1, 70), steps=st.sampled_from([1, 5, 600]))
def test_counted_steps_have_whole_batches_and_use_rows_evenly(size, batch_size, steps):
    rows = np.concatenate(list(usual_batches(local_work(batch_size, steps=steps), np.arange(size), 0, 1, 0)))
    assert rows.shape == (steps, min(size, batch_size))
    assert np.ptp(np.bincount(rows.flatten(), minlength=size)) <= 1


def test_rows_are_reshuffled_for_each_epoch_round_and_client():
    orders = [
        tuple(block.flatten())
        for key in ((1, 0), (2, 0), (1, 1))
        for block in usual_batches(local_work(10, epochs=2), np.arange(30), 0, *key)
        if block.size
    ]
    assert len(set(orders)) == 6


@given(
    size=st.integers(1, 40), batch_size=st.integers(1, 12), steps=st.integers(1, 30), by_epochs=st.booleans()
)
def test_any_number_of_steps_is_the_start_of_a_longer_run_and_is_counted_correctly(
    size, batch_size, steps, by_epochs
):
    work, sizes = local_work(batch_size, *((1, None) if by_epochs else (None, 1))), np.array([size])
    short, long = (
        [rows.tolist() for block in work.batches(np.arange(size), count, 0, 1, 0) for rows in block]
        for count in (steps, 40)
    )
    assert short == long[:steps]
    seen = work.examples_seen(sizes, np.array([steps]))
    assert seen == sum(map(len, short))
    assert (work.steps_within(sizes, seen), work.steps_within(sizes, seen - 1)) == (steps, steps - 1)


def clip(_rows, weights, gradient_at):
    gradient = gradient_at(weights)
    return gradient * (0.5 / gradient.norm(dim=1, keepdim=True)).clamp(max=1)


def triple(_rows, weights, gradient_at):
    return 3 * gradient_at(weights)


@pytest.mark.parametrize("kind", KINDS)
def test_chained_transforms_a_correction_and_weight_decay_apply_in_order(kind):
    net = seeded(lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double())
    learner, data = set_up(net, random_clients([9, 14, 5]), torch.float64)
    work, start = LocalWork(SGD(momentum=0.5), 4, 2, None), learner.state()
    slopes = torch.tensor([[0.1], [0.2], [0.3]], dtype=torch.float64)
    offsets = -slopes * torch.ones_like(start.weights)

    def with_transforms(clients):
        return TaskSetup(start, (slopes[clients], offsets[clients]), chain(triple, clip))

    (task,) = everyone(start, data, work)
    task = replace(task, set_up=with_transforms, step_kind=StepKind.GENERAL, weight_decay=0.05)
    executor = executor_of(kind, learner, data, work)
    for client, weights in enumerate(weights_by_client(executor, [task])):
        plain = copy.deepcopy(net)
        optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5, weight_decay=0.05)
        for block in usual_batches(work, data.held_by(client), 0, 1, client):
            for rows in block:
                optimizer.zero_grad()
                (3 * F.cross_entropy(plain(data.inputs[rows]), data.targets[rows])).backward()
                norm = parameters_to_vector(each.grad for each in plain.parameters()).norm()
                for each in plain.parameters():
                    each.grad = each.grad * min(1, 0.5 / norm) + slopes[client] * (each.detach() - 1)
                optimizer.step()
        torch.testing.assert_close(weights, parameters_to_vector(plain.parameters()), rtol=0, atol=1e-12)
