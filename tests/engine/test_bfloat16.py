"""`precision=bf16` at each level, against plain PyTorch under autocast and in full precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import widefed
from widefed.compiler.cpu.targets import AVX512_BF16, native_target

SETTINGS = {"rounds": 1, "batch_size": 64, "lr": 0.5, "test_share": 0, "device": "cpu"}


@pytest.fixture
def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 3))
    return model, [(torch.randn(64, 64), torch.randint(3, [64])) for _ in range(2)]


def plain_update(model, clients, autocast):
    updates = []
    for inputs, labels in clients:
        local = copy.deepcopy(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(local(inputs), labels)
        updates.append(-0.5 * parameters_to_vector(torch.autograd.grad(loss, local.parameters())))
    return torch.stack(updates).mean(0)


def distances(job, **settings):
    """Of widefed's update from that under autocast and from that in full precision."""
    model, clients = job
    result = widefed.run(model=model, data=clients, precision="bf16", **SETTINGS, **settings)
    assert result.summary["fallbacks"] == []
    update = parameters_to_vector(result.model.parameters()) - parameters_to_vector(model.parameters())
    assert update.dtype == torch.float32
    plain = (plain_update(model, clients, autocast) for autocast in (True, False))
    return [((update - each).norm() / each.norm()).item() for each in plain]


def test_the_reference_is_pytorchs_autocast(job):
    from_autocast, from_full = distances(job, executor="reference")
    assert from_autocast < 1e-4 < 1e-3 < from_full


@pytest.mark.parametrize("smallest_threaded", [0, 1 << 40])
def test_pytorchs_kernels_round_as_autocast_does(job, monkeypatch, smallest_threaded):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr("platform.machine", lambda: "other")
    monkeypatch.setattr("widefed.engine.builder.HEAVY_STEP_BYTES", smallest_threaded)
    from_autocast, from_full = distances(job)
    assert from_autocast < 5e-3
    assert 1e-3 < from_full < 1e-2


@pytest.mark.skipif(native_target() != AVX512_BF16, reason="needs AVX-512 BF16")
def test_compiled_products_are_rounded(job):
    assert 1e-3 < distances(job)[1] < 1e-2


def test_float64_is_refused():
    with pytest.raises(widefed.InputError, match="precision=bf16 needs weights in float32"):
        widefed.run(precision="bf16", dtype="float64", rounds=1)
