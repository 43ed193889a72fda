"""The checks of compiled steps and forward passes catch small faults, and raise no false alarm."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch
import zoo
from engine.fault_helpers import ALONE, ON_OWN, ON_PYTORCH, assert_steps_down, job, spoil, steps_of
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import FedAvg
from widefed.algorithms.optimizers import SGD, Adam
from widefed.compiler.lowering.graph import LOWERINGS
from widefed.compiler.ops import cross_entropy_and_gradient

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("compiler")

MISMATCH = "did not match the module"
ROWS = random_clients([40, 40])


def scaled(factor, when=lambda value: True):
    """A fault in a lowering rule's last result."""

    def fault(result, *_args):
        *others, last = result if isinstance(result, tuple) else (result,)
        last = last * factor if when(last) else last
        return (*others, last) if others else last

    return fault


def tanh_net(*last):
    return seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3), *last))


@pytest.fixture
def wrong_tanh_gradient(monkeypatch):
    spoil(monkeypatch, LOWERINGS, aten.tanh_backward.default, scaled(1.01))


def assert_caught(**settings):
    """For jobs whose metrics or warnings `assert_steps_down` does not expect."""
    with pytest.warns(widefed.RunWarning) as caught:
        summary = run(**settings).summary
    assert sum(MISMATCH in str(each.message) for each in caught) == 1
    assert ON_PYTORCH in summary["executor_reason"]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("float64", 1.00001)])
@pytest.mark.parametrize(
    ("model", "op"),
    [("mlp1", aten.relu.default), ("mlp1", cross_entropy_and_gradient), ("cnn1", aten.convolution.default)],
)
def test_a_rule_that_is_slightly_wrong_only_at_the_runs_batch_size(monkeypatch, model, op, dtype, factor):
    spoil(monkeypatch, LOWERINGS, op, scaled(factor, lambda value: value.shape[0] == 10))
    assert_steps_down(ON_PYTORCH, MISMATCH, model=model, dtype=dtype)


def test_a_rule_that_is_wrong_only_at_an_odd_batch_size(monkeypatch):
    spoil(monkeypatch, LOWERINGS, aten.relu.default, scaled(1.001, lambda value: value.shape[0] == 3))
    net = seeded(lambda: zoo.Layers(lambda net, x: net.a(x + x.flip(0)).relu()))  # It cannot be padded.
    assert_steps_down(ON_PYTORCH, MISMATCH, model=net, data=random_clients([13, 13, 13]))


@pytest.mark.parametrize(
    ("kind", "optimizer", "position"), [(SGD, "sgd", 0), (SGD, "sgd:momentum=0.9", 1), (Adam, "adam", 1)]
)
def test_an_update_that_is_slightly_wrong(monkeypatch, kind, optimizer, position):
    formula = kind.formula

    def wrong(*given):
        return [each * 1.001 if at == position else each for at, each in enumerate(formula(*given))]

    monkeypatch.setattr(kind, "formula", wrong)
    assert_steps_down(ON_PYTORCH, MISMATCH, optimizer=optimizer, weight_decay=0.1, dtype="float64")


def test_a_running_mean_that_forgets_its_past(monkeypatch):
    from widefed.compiler.ir.program import Program

    def forgetting(program, target, value):
        update(program, target, value - 0.9 * target if target.shape == (3,) and next(means) else value)

    update, means = Program.update, itertools.cycle([True, False])
    monkeypatch.setattr(Program, "update", forgetting)
    assert_steps_down(ON_PYTORCH, MISMATCH, model=tanh_net(nn.BatchNorm1d(3)), data=ROWS)


def test_a_lookup_of_the_wrong_rows(monkeypatch):
    from widefed.engine.compiled import step

    rows_of = step.rows_of
    monkeypatch.setattr(step, "rows_of", lambda table, rows: rows_of(table, rows & -2))
    assert_steps_down(ON_PYTORCH, MISMATCH)


def test_a_generated_kernel_with_a_wrong_instruction(monkeypatch):
    from widefed.compiler.cpu import executable

    def wrong(*stage):
        kernel = render(*stage)
        return replace(kernel, text=kernel.text.replace("fsub", "fadd"))

    render = executable.render
    monkeypatch.setattr(executable, "render", wrong)
    assert_steps_down(ON_PYTORCH, MISMATCH)


def unseen(function, tensor):
    """A number that a trace takes for a constant, because it is computed in another thread."""
    found = []
    thread = threading.Thread(target=lambda: found.append(function(tensor.detach()).item()))
    thread.start()
    thread.join()
    return found[0]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.a(x) * (1 + unseen(torch.mean, x) / 10),
        lambda net, x: net.a(x) * (1 + unseen(torch.sum, net.a.weight) / 10),
    ],
    ids=["batch", "weights"],
)
def test_a_trace_that_has_fixed_a_value_ends_on_the_reference(wiring, engines):
    assert_steps_down(ALONE, "did not match", model=seeded(lambda: zoo.Layers(wiring)), data=ROWS)
    assert steps_of(engines[0]) == [("widefed-kernels", "pytorch-kernels"), ("pytorch-kernels", "reference")]


def test_a_trace_with_a_branch_is_checked_on_other_rows_than_its_own():
    def loss(outputs, labels):
        factor = 1 + unseen(lambda each: each.double().mean(), labels) if (labels >= 0).all() else 1
        return factor * F.cross_entropy(outputs, labels)

    assert_steps_down(ALONE, "did not match", model=tanh_net(), data=ROWS, loss=loss)


@pytest.mark.usefixtures("wrong_tanh_gradient")
class TestNothingHidesAFault:
    def test_a_layer_that_starts_at_zero(self):
        net = tanh_net()
        nn.init.zeros_(net[2].weight)
        assert_steps_down(ON_PYTORCH, MISMATCH, model=net, data=ROWS)

    def test_a_gradient_too_small_to_move_the_weights(self):
        assert_caught(model=tanh_net(), data=ROWS, loss=lambda x, y: 1e-9 * F.cross_entropy(x, y))

    def test_rows_that_hold_a_nan(self):
        data = random_clients([10, 90])
        data[1][0][1:, 0] = torch.nan
        assert_caught(model=tanh_net(), data=data)

    def test_labels_that_are_nearly_all_ignored(self):
        data = random_clients([100, 100])
        data[0][1][6:-1], data[0][1][:3], data[1][1][:] = -100, -100, -100
        assert_caught(model=tanh_net(), data=data, batch_size=2)

    def test_weights_whose_neighbours_are_invalid(self):
        net = seeded(lambda: zoo.Layers(lambda net, x: net.a(x).tanh() * net.b.bias.sqrt()))
        nn.init.constant_(net.b.bias, 1e-3)
        assert_caught(model=net, data=ROWS, lr=1e-6)

    @pytest.mark.parametrize("start", [2, 3])
    def test_a_loss_that_is_zero_at_first(self, start):
        class Late(FedAvg):
            def loss(self, client, model, inputs, targets):
                return (client.round >= start) * F.cross_entropy(model(inputs), targets)

        assert_caught(model=tanh_net(), data=ROWS, algorithm=Late(), rounds=3)


def deep(*between):
    layers = (layer for _ in range(20) for layer in (nn.Linear(6, 6), *(each() for each in between)))
    return nn.Sequential(*layers, nn.Linear(6, 3))


def with_rows(change):
    data = random_clients([40, 40])
    for inputs, labels in data:
        change(inputs, labels)
    return {"data": data}


SOUND = {
    "vanishing gradients": (lambda: deep(nn.Sigmoid), {}),
    "exploding gradients": (lambda: deep(lambda: nn.BatchNorm1d(6), nn.ReLU), {"batch_size": 4}),
    "saturated": (lambda: zoo.Layers(lambda net, x: (1e3 * net.a(x)).tanh()), {"optimizer": "adam"}),
    "dead": (lambda: zoo.Layers(lambda net, x: (net.a(x) - 100).relu()), {"weight_decay": 0.1}),
    "a bias without effect": (zoo.Attention, {"optimizer": "adam", "weight_decay": 0.01}),
    "constant features": (
        lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)),
        with_rows(lambda inputs, _: inputs[:, :5].fill_(100)),
    ),
    "float32 within float64": (
        lambda: zoo.Layers(lambda net, x: net.a(x).float().softmax(1).to(x.dtype)),
        {"dtype": "float64"},
    ),
    "no gradient": (tanh_net, {"loss": lambda x, y: 0 * F.cross_entropy(x, y)}),
    "a client of NaN rows": (tanh_net, {"data": [*ROWS, (ROWS[0][0] * torch.nan, ROWS[0][1])]}),
    "one counted label": (tanh_net, with_rows(lambda _, labels: labels[1:].fill_(-100))),
}


@pytest.mark.filterwarnings("ignore:.*rejected")
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_step_raises_no_alarm(name):
    build, settings = SOUND[name]
    summary = run(**{"model": seeded(build), "data": ROWS, "lr": 1e-9} | settings).summary
    assert summary["executor_reason"].endswith(ON_OWN)


def test_the_check_changes_no_bit_of_a_run_with_dropout(monkeypatch):
    settings = job(model=tanh_net(nn.BatchNorm1d(3), nn.Dropout(0.5)), data=ROWS, optimizer="adam")
    checked = run(**settings)
    monkeypatch.setattr("widefed.engine.compiled.programs.require_same_step", lambda *given: True)
    assert_same_model(checked.model, run(**settings).model)


class Masking(nn.Module):
    """A class that never occurs gets a score of −∞."""

    def forward(self, scores):
        return F.pad(scores, (0, 1), value=-torch.inf)


@pytest.mark.parametrize("last", [nn.Identity(), Masking()], ids=["finite", "masked"])
def test_a_forward_pass_that_is_slightly_wrong_is_left_to_the_module(
    monkeypatch, engines, compiled_evaluation, last
):
    inputs, labels = random_clients([500])[0]
    settings = {"model": tanh_net(last), "data": ROWS, "test": (inputs, labels)}
    assert (run(**settings).summary["fallbacks"], bool(compiled_evaluation)) == ([], True)
    spoil(monkeypatch, LOWERINGS, aten.tanh.default, scaled(1.001, lambda value: value.shape[0] != 10))
    result = run(**settings)
    assert steps_of(engines[1]) == [("traced-evaluation", "module-evaluation")]
    assert MISMATCH in engines[1].fallbacks[0]["reason"]
    expected = F.cross_entropy(result.model(inputs.float()), labels).item()
    assert result.summary["test_loss"] == pytest.approx(expected)
