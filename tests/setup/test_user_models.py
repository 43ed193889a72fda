"""Habits of real PyTorch code that a simulator, which works on copies, could silently get wrong."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F
from zoo import Layers, frozen

import widefed
from widefed.compiler.torch_internals import overridden
from widefed.engine import evaluation

CLIENTS = random_clients([12, 7, 20])


def test_closures_over_the_original_module_are_refused_before_they_change_it():
    net = Layers(None).double()
    net.norm = nn.BatchNorm1d(6).double()
    net.wiring = lambda _copy, x: net.norm(x)
    with pytest.raises(widefed.InputError, match="through a closure"):
        run(model=net, data=CLIENTS)
    assert net.norm.num_batches_tracked == 0
    line = nn.Linear(6, 3)
    with pytest.raises(widefed.InputError, match="through a closure"):
        run(model=line, data=CLIENTS, loss=lambda out, y: F.cross_entropy(out, y) + line.weight.abs().sum())


def test_gradient_hooks_are_honoured(executor):
    net = nn.Linear(6, 3)
    net.weight.register_hook(lambda gradient: gradient * (torch.arange(6) < 2))
    moved = run(model=net, data=CLIENTS, executor=executor).model.weight != net.weight
    assert moved.tolist() == [[True] * 2 + [False] * 4] * 3


def test_state_that_cannot_be_averaged_is_refused():
    def follows(net, x):
        net.b.weight.data.lerp_(net.a.weight.data, 0.1)
        return net.a(x)

    def caches(net, x):
        net.memory = x.sum(1)
        return net.a(x)

    teacher = frozen()
    teacher.wiring = follows
    with pytest.raises(widefed.InputError, match="changes a frozen parameter"):
        run(model=teacher, data=CLIENTS)
    teacher.wiring = lambda net, x: net.a(x) if net.training else follows(net, x)
    with pytest.raises(widefed.InputError, match="changes a frozen parameter"):
        run(model=teacher, data=CLIENTS)
    with pytest.raises(widefed.InputError, match="resizes 'memory'"):
        run(model=Layers(caches), data=CLIENTS)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(partial(F.cross_entropy, reduction="sum"), "not the sum"), (nn.Bilinear(3, 1, 1), "has parameters")],
)
def test_losses_that_would_mislead_are_refused(loss, message):
    with pytest.raises(widefed.InputError, match=message):
        run(model="linear", data=CLIENTS, loss=loss)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(torch.tensor([1.0, 9, 2]).double()), nn.CrossEntropyLoss(ignore_index=0)]
)
def test_a_weighted_test_loss_is_pytorchs_however_it_is_batched(loss, monkeypatch):
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 1)
    inputs, labels = CLIENTS[2][0], CLIENTS[2][1].sort().values
    result = run(
        model="linear",
        data=[(inputs, labels)],
        test=(inputs, labels),
        loss=loss,
        batch_size=20,
        dtype="float64",
    )
    assert result.summary["test_loss"] == pytest.approx(loss(result.model(inputs), labels).item(), abs=1e-12)


class Wrapped(nn.Linear):
    def __init__(self, wrap):
        super().__init__(6, 3, dtype=torch.float64)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x), self.weight)


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda out, w: (out, w), lambda out, y: F.cross_entropy(out[0], y) + out[1].square().sum()),
        (lambda out, w: SimpleNamespace(logits=out), lambda out, y: F.cross_entropy(out.logits, y)),
        (lambda out, w: torch.stack([out, -out]), lambda out, y: F.cross_entropy(out[0], y)),
    ],
)
def test_outputs_of_any_form_are_scored_on_each_client(wrap, loss):
    result = run(model=Wrapped(wrap), data=CLIENTS, loss=loss)
    expected = [loss(result.model(x), y).item() for x, y in CLIENTS]
    assert result.clients["loss"].tolist() == pytest.approx(expected, abs=1e-12)


def test_the_returned_model_has_the_cache_that_was_trained_with():
    def projects(net, x):
        if not hasattr(net, "projection"):
            net.projection = torch.randn(6, 6, dtype=x.dtype)
        return x @ net.projection

    result = run(model=Layers(projects).double(), data=CLIENTS)
    assert result.clients["loss"][0] == pytest.approx(
        F.cross_entropy(result.model(CLIENTS[0][0]), CLIENTS[0][1]).item()
    )


@pytest.mark.filterwarnings("ignore::widefed.RunWarning", "ignore:.*torch.jit.script")
def test_a_scripted_module_trains_as_its_source_does():
    net = seeded(lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).double())
    assert_same_model(
        run(model=torch.jit.script(net), data=CLIENTS).model, run(model=net, data=CLIENTS).model, 1e-9
    )


def test_extra_state_does_not_stop_a_model_from_loading(tmp_path, without_reports):
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return {"version": 2}

        def set_extra_state(self, state):
            pass

    trained = run(model=Versioned(6, 3), data=CLIENTS, out=tmp_path).model
    assert torch.equal(widefed.load(tmp_path, model=Versioned(6, 3)).model.weight, trained.weight)


def test_a_lazy_batch_norm_trains():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))
    assert run(model=model, data=CLIENTS).model[1].running_mean.any()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda out, y: out[:, 7].mean(), r"loss failed on outputs of shape \[3, 3\] .*\(IndexError"),
        (lambda out, y: out.detach().mean(), r"backward pass failed for outputs of shape \[3, 3\]"),
    ],
)
def test_a_loss_that_fails_is_reported_with_the_shapes(loss, message):
    with pytest.raises(widefed.InputError, match=message):
        run(model=nn.Linear(6, 3), data=CLIENTS, loss=loss)


def test_pytorchs_precision_switches_may_be_in_use(level):
    with overridden(torch.backends.cudnn.conv, fp32_precision="ieee"):
        assert run(model="linear", data=CLIENTS).summary["executor"] == "batched"


def test_scoring_holds_neither_all_the_outputs_nor_a_frozen_layers_activations_for_all_rows():
    def loss(outputs, labels):
        sizes["outputs"].append(outputs.nbytes)
        return F.cross_entropy(outputs, labels)

    def note(_layer, _inputs, outputs):
        sizes["activations"].append(outputs.nbytes)

    sizes = {"outputs": [], "activations": []}
    backbone = nn.Sequential(nn.Linear(6, 4000), nn.Linear(4000, 2)).requires_grad_(False)
    backbone[0].register_forward_hook(note)
    (test,) = random_clients([20_000])
    for net in (nn.Sequential(backbone, nn.Linear(2, 3)), nn.Linear(6, 1000)):
        run(model=net, data=CLIENTS, test=test, loss=loss, executor="reference")
    assert max(sizes["outputs"]) <= 8 << 20
    assert max(sizes["activations"]) <= 32 << 20
