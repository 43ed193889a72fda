"""The parts of the batched executor that agreement alone cannot vouch for."""

import itertools

import numpy as np
import pytest
import torch
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from widefed.algorithms.optimizers import SGD
from widefed.compiler.kernels import kernel_rules
from widefed.compiler.torch_internals import Intercept, tensors_in
from widefed.data.arrays import read_clients
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.executor import NO_STEPS, StackedExecutor, abreast
from widefed.engine.stacked.stack import Stack
from widefed.engine.work import ClientTask, LocalWork, TaskSetup
from widefed.models.builtin import MODELS

aten = torch.ops.aten


def local_work(batch_size, epochs=None, steps=None):
    return LocalWork(SGD(), batch_size, epochs, steps)


def stacked_executor(learner, data, work, steps_before_capture):
    return StackedExecutor(
        Stack(learner, data, work, len(data.sizes), work.batch_size, steps_before_capture), work
    )


def everyone(start, data, work, round_number=1):
    clients, steps = np.arange(len(data.sizes)), work.usual_steps(data.sizes)
    return [ClientTask(lambda _: TaskSetup(start), data, clients, steps, 0, round_number, 0.1, 0.0)]


def usual_batches(work, held, *key):
    return work.batches(held, int(work.usual_steps(np.array([len(held)]))[0]), *key)


def set_up(net, clients):
    return Learner(net, F.cross_entropy), read_clients(clients)[1].to(torch.device("cpu"), torch.float32)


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


@pytest.fixture
def without_own_kernels(monkeypatch):
    """PyTorch's dispatcher then sees every operation."""
    monkeypatch.setattr("widefed.engine.stacked.stack.kernel_rules", lambda device: {})


@pytest.mark.usefixtures("without_own_kernels")
@pytest.mark.parametrize("model", MODELS)
def test_pytorchs_kernels_alone_match_the_reference(model):
    assert_agrees_with_reference(model=model, data=random_clients([13, 13, 6], (1, 8, 8)), batch_size=4)


@pytest.mark.usefixtures("without_own_kernels")
def test_a_dense_layers_gradient_is_never_stored():
    factory = [
        op for op, shapes in operations_of_one_step("mlp2", 5) if (5, 200, 200) in shapes and not op.is_view
    ]
    assert aten.baddbmm_.default in factory
    assert all(op._schema.is_mutable for op in factory)


@pytest.mark.usefixtures("without_own_kernels")
def test_a_step_takes_as_many_operations_for_nine_clients_as_for_three():
    few, many = ([op for op, _ in operations_of_one_step("cnn1", clients)] for clients in (3, 9))
    assert few == many
    assert few.count(aten.convolution.default) == 2


@pytest.mark.parametrize("model", ["mlp2", "cnn1"])
def test_a_replayed_step_has_the_bits_of_a_direct_one(model):
    learner, data = set_up(MODELS[model]((1, 8, 8), 3), random_clients([13, 13, 6], (1, 8, 8)))
    job = everyone(learner.state(), data, local_work(4, 3))
    direct, replayed = (
        next(stacked_executor(learner, data, local_work(4, 3), patience).train(job)) for patience in (1000, 0)
    )
    assert torch.equal(direct.weights, replayed.weights)
    assert torch.equal(direct.loss_sums, replayed.loss_sums)


def test_a_perceptrons_epoch_is_one_call_even_with_weight_decay(monkeypatch):
    if not kernel_rules(torch.device("cpu")):
        pytest.skip("needs widefed's own kernels")
    from widefed.compiler.cpu.fused_loop import FusedLoop

    lengths, call = [], FusedLoop.__call__
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(FusedLoop, "__call__", lambda *given: lengths.append(len(given[2])) or call(*given))
    assert_agrees_with_reference(model="mlp2", data=random_clients([40] * 3), batch_size=4, weight_decay=0.1)
    assert lengths[-3:] == [6, 10, 10]


@pytest.mark.parametrize("stacked", [False, True])
def test_clients_with_the_same_data_get_different_dropout_masks(stacked):
    net = seeded(lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 3)))
    learner, data = set_up(net, random_clients([1], (64,)) * 2)
    work = local_work(1, steps=1)
    executor = stacked_executor(learner, data, work, 0) if stacked else ReferenceExecutor(learner, work)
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
def test_dropout_stacks_and_is_off_in_evaluation(layer):
    data = random_clients([20, 20], (2, 3))
    result = run(model=nn.Sequential(layer, nn.Flatten(), nn.Linear(6, 3)).double(), data=data, test=data[0])
    assert result.summary["executor"] == "batched"
    expected = F.cross_entropy(result.model.eval()(data[0][0]), data[0][1]).item()
    assert result.summary["test_loss"] == pytest.approx(expected, abs=1e-12)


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
def test_any_number_of_steps_is_the_start_of_a_longer_run_and_is_counted_rightly(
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


@given(
    clients=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=8),
    batch_size=st.integers(1, 12),
)
def test_stepping_abreast_gives_each_client_its_own_batches_in_order(clients, batch_size):
    work = local_work(batch_size, epochs=2)
    plans = [list(work.batches(np.arange(size), steps, 0, 1, k)) for k, (size, steps) in enumerate(clients)]
    taken = [[] for _ in clients]
    for blocks in itertools.zip_longest(*plans, fillvalue=NO_STEPS):
        for first, rows in abreast(blocks):
            for offset in range(rows.shape[1]):
                taken[first + offset] += rows[:, offset].tolist()
    assert taken == [[rows.tolist() for block in plan for rows in block] for plan in plans]


def test_a_cohort_beyond_the_budget_is_chunked_and_the_size_recorded(monkeypatch):
    job = {"model": "mlp1", "data": random_clients([4] * 12)}
    assert run(**job).summary["chunk_size"] == 12
    monkeypatch.setattr("widefed.engine.choice.STATE_BYTES_PER_THREAD", 1)
    monkeypatch.setattr("widefed.engine.choice.LARGEST_CHUNK_BYTES", 1)
    assert run(**job).summary["chunk_size"] == 1
