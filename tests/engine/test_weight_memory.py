"""A large model shares and reuses memory. Here every model counts as large, and must behave as before."""

import copy

import numpy as np
import pytest
import torch
from helpers import random_clients
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.engine import weight_memory
from widefed.engine.weight_memory import VectorPool

CLIENTS = random_clients([4, 6, 8])
JOB = {"data": CLIENTS, "test": CLIENTS[0], "batch_size": "full", "lr": 0.1, "progress": False}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(weight_memory, "LARGE_MODEL_BYTES", 1)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    return model


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def test_a_vector_is_reused_only_once_its_last_view_is_gone():
    pool = VectorPool(9, torch.float32)
    view = pool.take().fill_(1)[2:]
    address, other = view.data_ptr() - 8, pool.take().fill_(2)
    assert view.tolist() == [1] * 7
    del view
    assert pool.take().data_ptr() == address != other.data_ptr()


def test_rounds_equal_gradient_descent_and_leave_earlier_states_alone(executor, tmp_path):
    model, plain, states, expected = network(), network(), [], []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    inputs, targets = map(torch.cat, zip(*CLIENTS, strict=True))
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), targets).backward()
        optimizer.step()
        expected.append(flat(plain))
    job = {"model": model, "executor": executor, **JOB}
    whole = widefed.run(rounds=5, callbacks=[lambda run: states.append(run.state)], **job)
    torch.testing.assert_close([each.model.weights for each in states], expected, rtol=0, atol=1e-12)
    widefed.run(rounds=2, out=tmp_path / "run", **job)
    objects = {key: job[key] for key in ("model", "data", "test", "progress")}
    assert flat(widefed.resume(tmp_path / "run", rounds=5, **objects).model).equal(flat(whole.model))
    assert flat(model).equal(flat(network()))


def test_the_callers_module_and_the_runs_start_stay_apart():
    model, starts = network(), []
    array = model[2].bias.detach().numpy()

    @torch.no_grad()
    def overwrite(run):
        for each in model.parameters():
            each.fill_(7)
        starts.append(run.experiment.start.weights)

    widefed.run(model=model, rounds=1, executor="reference", callbacks=[overwrite], **JOB)
    assert starts[0].equal(flat(network()))
    assert array.tolist() == [7] * 3


def test_a_forward_pass_that_writes_its_weights_does_not_reach_the_callers_module():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.Flatten())
    before, data = copy.deepcopy(model), [(torch.arange(4)[:, None], torch.tensor([0, 1, 2, 0]))]
    result = widefed.run(model=model, data=data, rounds=1, executor="reference", progress=False)
    assert flat(model).equal(flat(before))
    assert not flat(result.model).equal(flat(before))


def test_later_rounds_take_no_new_vectors(monkeypatch):
    fresh, counts, take = [], [], VectorPool.take

    def counting(pool):
        fresh.append(not pool._free)
        return take(pool)

    monkeypatch.setattr(VectorPool, "take", counting)
    count = lambda _: counts.append(np.sum(fresh))  # noqa: E731
    widefed.run(model=network(), rounds=6, executor="reference", callbacks=[count], **JOB)
    assert 0 < counts[1] == counts[-1]


def assert_unshared(*modules):
    for module in modules:
        for parameter in module.parameters():
            parameter.requires_grad_(False).resize_(100).zero_()  # PyTorch fails here on shared memory.


@pytest.mark.parametrize(
    ("function", "settings"),
    [("run", {}), ("sweep", {"vary": {"seed": [0, 1]}}), ("compare", {"seeds": 2})],
)
def test_the_callers_module_keeps_its_memory_to_itself(function, settings):
    model = network()
    view = np.from_dlpack(model[2].weight.detach())
    getattr(widefed, function)(model=model, rounds=1, executor="reference", **settings, **JOB)
    assert model[2].weight.data_ptr() == view.ctypes.data
    assert_unshared(model)


def test_a_failed_run_leaves_the_callers_module_unshared():
    model = network()
    with pytest.raises(ZeroDivisionError):
        widefed.run(model=model, executor="reference", callbacks=[lambda _: 1 / 0], **JOB)
    assert flat(model).equal(flat(network()))
    assert_unshared(model)


def test_loading_and_predicting_leave_every_module_unshared(tmp_path):
    model, folder = network(), tmp_path / "run"
    result = widefed.run(model=network(), rounds=1, finetune=1, executor="reference", out=folder, **JOB)
    loaded = widefed.load(folder, model=model)
    widefed.predict(result, CLIENTS[0][0], progress=False)
    assert_unshared(loaded.personal_model("0"), model, result.model, loaded.model)
