"""The parts of the batched executor that agreement alone cannot vouch for."""

import itertools

import numpy as np
import pytest
import torch
from engine.executor_helpers import KINDS, everyone, executor_of, local_work, set_up, stacked_executor
from helpers import assert_agrees_with_reference, random_clients, run, seeded, thread_count
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.compiler.rules import RULES
from widefed.compiler.torch_internals import Intercept, tensors_in
from widefed.engine.stacked.joint_steps import joint_steps
from widefed.models.builtin import MODELS

aten = torch.ops.aten


def operations_of_one_step(model, clients):
    learner, data = set_up(MODELS[model]((1, 8, 8), 3), random_clients([4] * clients, (1, 8, 8)))
    executor = stacked_executor(learner, data, local_work(4, steps=1), 0)
    job = everyone(learner.state(), data, local_work(4, steps=1))
    list(executor.train(job))
    seen = []

    def note(op, args, kwargs):
        result = op(*args, **kwargs)
        seen.append((op, [tuple(tensor.shape) for tensor in tensors_in(result)]))
        return result

    with Intercept(note):
        list(executor.train(job))
    return seen


@pytest.mark.usefixtures("on_pytorchs_kernels")
def test_the_equivalence_check_catches_a_rule_that_is_slightly_wrong(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.relu.default, lambda stack: stack.relu() * 1.0001)
    with pytest.warns(widefed.RunWarning, match="did not match the reference"):
        assert run(model="cnn1", data=random_clients([5, 5], (1, 8, 8))).summary["executor"] == "reference"


def test_a_dense_layers_gradient_is_never_stored():
    writers = [
        op for op, shapes in operations_of_one_step("mlp2", 5) if (5, 200, 200) in shapes and not op.is_view
    ]
    assert aten.baddbmm_.default in writers
    assert all(op._schema.is_mutable for op in writers)


def test_a_step_takes_as_many_operations_for_nine_clients_as_for_three():
    few, many = ([op for op, _ in operations_of_one_step("cnn1", clients)] for clients in (3, 9))
    assert few == many
    assert few.count(aten.convolution.default) == 2


@pytest.mark.parametrize("model", ["mlp2", "cnn1"])
def test_a_replayed_step_has_the_bits_of_a_direct_one(model):
    learner, data = set_up(MODELS[model]((1, 8, 8), 3), random_clients([13, 13, 6], (1, 8, 8)))
    job = everyone(learner.state(), data, local_work(4, 3))
    direct, replayed = (
        next(stacked_executor(learner, data, local_work(4, 3), warm_up).train(job)) for warm_up in (1000, 0)
    )
    assert torch.equal(direct.weights, replayed.weights)
    assert torch.equal(direct.loss_sums, replayed.loss_sums)


@pytest.mark.parametrize("model", ["mlp2", "cnn1"])
def test_compiled_steps_do_not_return_to_python_even_with_weight_decay(monkeypatch, compiler, model):
    from widefed.compiler.cpu import executable

    steps, driver = [], executable.driver(compiler)

    def counting(first, stop, fields):
        steps.append(stop - first)
        driver(first, stop, fields)

    monkeypatch.setattr(executable, "driver", lambda target: counting)
    data = random_clients([40] * 3, (1, 8, 8))
    assert_agrees_with_reference(model=model, data=data, batch_size=4, weight_decay=0.1)
    assert sum(each for each in steps if each >= 10) == 3 * 3 * 10


@pytest.mark.parametrize("kind", KINDS)
def test_clients_with_the_same_data_get_different_dropout_masks(kind):
    net = seeded(lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 3)))
    learner, data = set_up(net, random_clients([1], (64,)) * 2)
    work = local_work(1, steps=1)
    executor = executor_of(kind, learner, data, work)
    start = learner.state()
    # A weight moves exactly where its input was kept.
    masks = [
        tuple(row.tolist())
        for round_number in (1, 2, 3)
        for trained in executor.train(everyone(start, data, work, round_number))
        for row in (trained.weights != start.weights)[:, :64]
    ]
    assert len(set(masks)) == 6
    assert 0.4 < np.mean(masks) < 0.6


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout1d(0.3), nn.AlphaDropout(0.2)])
def test_dropout_stacks_and_is_off_in_evaluation(layer, level):
    data = random_clients([20, 20], (2, 3))
    result = run(model=nn.Sequential(layer, nn.Flatten(), nn.Linear(6, 3)).double(), data=data, test=data[0])
    assert result.summary["executor"] == "batched"
    expected = F.cross_entropy(result.model.eval()(data[0][0]), data[0][1]).item()
    assert result.summary["test_loss"] == pytest.approx(expected, abs=1e-12)


@given(
    clients=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=8),
    batch_size=st.integers(1, 12),
)
def test_joint_steps_give_each_client_its_own_batches_in_order(clients, batch_size):
    work = local_work(batch_size, epochs=2)
    plans = [list(work.batches(np.arange(size), steps, 0, 1, k)) for k, (size, steps) in enumerate(clients)]
    taken = [[] for _ in clients]
    for by_slot in itertools.zip_longest(*plans):
        for first, rows in joint_steps({slot: each for slot, each in enumerate(by_slot) if each is not None}):
            for offset in range(rows.shape[1]):
                taken[first + offset] += rows[:, offset].tolist()
    assert taken == [[rows.tolist() for block in plan for rows in block] for plan in plans]


def test_a_cohort_beyond_the_budget_is_chunked_and_the_size_recorded(monkeypatch, level):
    job = {"model": "mlp1", "data": random_clients([4] * 12)}
    assert run(**job).summary["chunk_size"] == 12
    for budget in ("COMPILED_BYTES_PER_THREAD", "STATE_BYTES_PER_THREAD", "LARGEST_CHUNK_BYTES"):
        monkeypatch.setattr(f"widefed.engine.chunks.{budget}", 1)
    with thread_count(2):  # Each thread takes a compiled client of its own.
        assert run(**job).summary["chunk_size"] == {"compiled": 2, "stacked": 1}[level]
