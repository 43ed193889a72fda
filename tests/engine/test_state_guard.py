"""State that a model keeps outside its parameters and buffers is refused, unless it has no effect."""

import itertools
import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import widefed
from widefed.algorithms import FedAvg

CLIENTS = random_clients([12, 7, 20])
EXECUTORS = pytest.mark.parametrize("executor", ["auto", "reference"])
PRIVACY = "gaussian:noise=0,clip=100,seeded=true"
may_fall_back = pytest.mark.filterwarnings("ignore::widefed.RunWarning")


@dataclass(slots=True)
class Slotted:
    steps: int = 0


class Layer(nn.Module):
    """Its forward pass is a function of itself and the batch."""

    shared_steps = 0

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.steps, self.mean, self.first, self.history = 0, torch.zeros(6), None, []
        self.array, self.notes, self.slotted = np.zeros(6), {"steps": 0, "scale": 1}, Slotted()
        self.nested = SimpleNamespace(inner=[SimpleNamespace(steps=0)])

    def forward(self, x):
        return self.function(self, x)


def model_with(function):
    return seeded(lambda: nn.Sequential(nn.Linear(6, 6), Layer(function), nn.Linear(6, 3)).double())


def plain(layer, x):
    return x


def rebinds_a_mean(layer, x):
    if layer.training:
        layer.mean = 0.9 * layer.mean + 0.1 * x.detach().mean(0)
    return x - layer.mean


def writes_a_mean_in_place(layer, x):
    if layer.training:
        layer.mean.data.lerp_(x.mean(0).float(), 0.1)
    return x - layer.mean


def writes_an_array(layer, x):
    layer.array += x.detach().numpy().mean(0)
    return x - torch.from_numpy(layer.array)


def keeps_the_first_training_batch(layer, x):
    if layer.training and layer.first is None:
        layer.first = x.detach().mean(0)
    return x if layer.first is None else x - layer.first


def keeps_the_first_batch(layer, x):
    if not hasattr(layer, "centre"):
        layer.centre = x.detach().mean(0)
    return x - layer.centre


def counts(layer, x):
    layer.steps += 1
    return x * (2 if layer.steps > 10**6 else 1)


def counts_in_a_statement(layer, x):
    layer.steps = min(layer.steps + 1, 10**7)
    if isinstance(layer.steps, int) and layer.steps > 10**6:
        x = 2 * x
    return x


def counts_in_evaluation(layer, x):
    layer.steps += not layer.training
    return x * (1 + layer.steps // 10**6)


def counts_in_a_tensor(layer, x):
    layer.mean = layer.mean + 1
    return x * (1 + (layer.mean > 10**6))


def counts_in_a_dict(layer, x):
    layer.notes["steps"] += 1
    return x * (2 if layer.notes["steps"] > 10**6 else 1)


def counts_in_a_list(layer, x):
    layer.history.append(0)
    return x * (2 if len(layer.history) > 10**6 else 1)


def counts_in_an_object(layer, x):
    layer.nested.inner[0].steps += 1
    return x * (2 if layer.nested.inner[0].steps > 10**6 else 1)


def counts_in_a_slot(layer, x):
    layer.slotted.steps += 1
    return x * (2 if layer.slotted.steps > 10**6 else 1)


def counts_in_its_class(layer, x):
    type(layer).shared_steps += 1
    return x * (2 if layer.shared_steps > 10**6 else 1)


def sets_a_flag_from_a_count(layer, x):
    x = 2 * x if layer.first else x
    layer.steps += 1
    layer.first = layer.steps > 10**6
    return x


def skips_its_first_step(layer, x):
    if layer.training and layer.first is None:
        layer.first = True
        return 0 * x
    return x


@EXECUTORS
@pytest.mark.parametrize(
    ("function", "path"),
    [
        (rebinds_a_mean, "1.mean"),
        (writes_a_mean_in_place, "1.mean"),
        (writes_an_array, "1.array"),
        (keeps_the_first_training_batch, "1.first"),
        (keeps_the_first_batch, "1.centre"),
        (counts, "1.steps"),
        (counts_in_a_statement, "1.steps"),
        (counts_in_evaluation, "1.steps"),
        (counts_in_a_tensor, "1.mean"),
        (counts_in_a_dict, "1.notes['steps']"),
        (counts_in_a_list, "1.history"),
        (counts_in_an_object, "1.nested.inner[0].steps"),
        (counts_in_a_slot, "1.slotted.steps"),
        (counts_in_its_class, "Layer.shared_steps"),
        (sets_a_flag_from_a_count, "1.steps"),
        (skips_its_first_step, "1.first"),
    ],
)
def test_state_in_an_attribute_is_refused_by_name(function, path, executor):
    with pytest.raises(widefed.InputError, match="register_buffer") as caught:
        run(model=model_with(function), data=CLIENTS, executor=executor)
    assert f"attribute {path}," in str(caught.value)


class Scripted(nn.Linear):
    def forward(self, x):
        self.steps += 1
        return F.linear(x, self.weight) * (2 if self.steps > 1000000 else 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_state_in_a_scripted_module_is_refused():
    net = Scripted(6, 3)
    net.steps = 0
    with pytest.raises(widefed.InputError, match="attribute steps,"):
        run(model=torch.jit.script(net), data=CLIENTS)


class BalancedLoss:
    def __call__(self, scores, labels):
        loss = F.cross_entropy(scores, labels)
        self.scale = 0.9 * self.scale + 0.1 * loss.detach()
        return loss / self.scale


class BalancedModule(nn.Module):
    forward = BalancedLoss.__call__


@EXECUTORS
@pytest.mark.parametrize("kind", ["object", "attribute", "buffer"])
def test_state_in_a_loss_is_refused(kind, executor):
    loss = BalancedLoss() if kind == "object" else BalancedModule()
    if kind == "buffer":
        loss.register_buffer("scale", torch.ones(()))
    else:
        loss.scale = 1.0
    with pytest.raises(widefed.InputError, match=r"attribute loss\.scale,"):
        run(model="linear", data=CLIENTS, loss=loss, executor=executor)


def keeps_its_activations(layer, x):
    layer.first = layer.notes["last"] = x.tanh()
    return x + 0 * layer.first * layer.notes.get("scale")


def keeps_statistics(layer, x):
    layer.steps += 1
    layer.history.append(x.abs().max().item())
    layer.mean = 0.9 * layer.mean + 0.1 * x.detach().mean(0)
    layer.array += x.detach().numpy().mean(0)
    layer.slotted.steps = max(layer.slotted.steps, layer.history[-1])
    if len(layer.history) > 5:
        layer.history.pop(0)
    if layer.steps % 100 == 0:
        print(f"{layer.steps:,} steps")
    return x


def caches_by_batch_size(layer, x):
    if layer.first is None or len(layer.first) != len(x):
        layer.first = torch.ones_like(x)
    return x * layer.first


def grows_a_cache_late(layer, x):
    if len(x) > 15 and (layer.first is None or len(layer.first) < len(x)):
        layer.first = torch.ones_like(x)
    return x * layer.first[: len(x)] if len(x) > 15 else x


def collects_within_a_pass(layer, x):
    layer.history.clear()
    layer.history.append(x)
    return torch.cat(layer.history)


MASKS, CALLS, SEEN = {}, 0, {}


def caches_in_a_global(layer, x):
    key = len(x), x.dtype
    if key not in MASKS:
        MASKS[key] = torch.ones_like(x)
    return x * MASKS[key]


def only_writes_globals(layer, x):
    global CALLS
    CALLS += 1
    SEEN["last"] = x.detach()
    return x


@may_fall_back
@pytest.mark.parametrize("settings", [{}, {"executor": "reference"}, {"privacy": PRIVACY}])
@pytest.mark.parametrize(
    ("function", "stacks"),
    [
        (keeps_its_activations, True),
        (keeps_statistics, False),
        (caches_by_batch_size, True),
        (grows_a_cache_late, True),
        (collects_within_a_pass, True),
        (caches_in_a_global, True),
        (only_writes_globals, True),
    ],
)
def test_variables_without_effect_may_change(function, stacks, settings, level):
    MASKS.clear()
    job = {"data": CLIENTS, "rounds": 2, **settings}
    result, expected = run(model=model_with(function), **job), run(model=model_with(plain), **job)
    assert_same_model(result.model, expected.model, 1e-12)
    assert not stacks or result.summary["executor"] == expected.summary["executor"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_derived_weights_are_not_state(level):
    net = model_with(plain)
    nn.utils.weight_norm(net[0])
    prune.l1_unstructured(net[2], "weight", 0.5)
    assert run(model=net, data=CLIENTS).summary["executor"] == "batched"


def remembers_outliers(layer, x):
    if layer.training and x.abs().max() > 100:
        layer.first = x.detach().mean(0) / 1000
    return x if layer.first is None else x - layer.first


def carries_over_on_outliers(layer, x):
    if not layer.training:
        return x
    earlier, layer.first = layer.first, x.detach().mean(0)
    return x - earlier if x.abs().max() > 100 and earlier is not None else x


@may_fall_back
def test_state_that_the_first_check_does_not_show_never_reaches_another_client(level):
    first, (x, y) = CLIENTS[2], random_clients([2], seed=1)[0]
    outlier = 1000 * x, y
    with pytest.raises(widefed.InputError, match=r"attribute 1\.first,"):
        run(model=model_with(remembers_outliers), data=[first, outlier, first, first], privacy=PRIVACY)
    job = {"data": [first, outlier, first, first], "batch_size": "full", "lr": 1e-4}
    assert_same_model(
        run(model=model_with(carries_over_on_outliers), **job).model,
        run(model=model_with(plain), **job).model,
        1e-12,
    )


@may_fall_back
def test_a_models_own_generator_is_refused_only_under_privacy():
    net = model_with(lambda layer, x: x * layer.generator.uniform(0.9, 1.1))
    net[1].generator = np.random.default_rng(0)
    assert run(model=net, data=CLIENTS).summary["executor"] == "reference"
    with pytest.raises(widefed.InputError, match=r"own generator 1\.generator,"):
        run(model=net, data=CLIENTS, privacy=PRIVACY)


STEP, STATE, STEPS, TENSOR, TICKS = 0, {"step": 0}, [0], torch.zeros(()), itertools.count()
schedule = ModuleType("schedule")
schedule.step = 0


def next_step():
    global STEP
    STEP += 1
    return STEP


def next_in_a_dict():
    STATE["step"] += 1
    return STATE["step"]


def next_in_a_list():
    STEPS[0] += 1
    return STEPS[0]


def next_in_a_module():
    schedule.step += 1
    return schedule.step


def next_by_import():
    import schedule

    schedule.step += 1
    return schedule.step


def counter_in_a_closure():
    count = 0

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


COUNTERS = [
    (next_step, "STEP"),
    (next_in_a_dict, "STATE['step']"),
    (next_in_a_list, "STEPS"),
    (lambda: TENSOR.add_(1), "TENSOR"),
    (lambda: next(TICKS), "TICKS"),
    (next_in_a_module, "schedule.step"),
    (next_by_import, "schedule.step"),
    (counter_in_a_closure(), "count"),
]


@pytest.mark.parametrize("place", ["forward", "hook", "loss"])
@pytest.mark.parametrize(("counter", "path"), COUNTERS)
def test_a_counter_in_a_global_is_refused(counter, path, place, monkeypatch):
    def scaled(x):
        return x * (2 if counter() > 10**6 else 1)

    monkeypatch.setitem(sys.modules, "schedule", schedule)
    net = model_with((lambda layer, x: scaled(x)) if place == "forward" else plain)
    if place == "hook":
        net[0].register_forward_hook(lambda layer, inputs, outputs: scaled(outputs))
    loss = {"loss": lambda scores, labels: F.cross_entropy(scaled(scores), labels)} if place == "loss" else {}
    with pytest.raises(widefed.InputError, match="register_buffer") as caught:
        run(model=net, data=CLIENTS, **loss)
    assert f"variable {path}," in str(caught.value)


def centres_by_a_global(layer, x):
    STATE["mean"] = 0.9 * STATE.get("mean", 0) + 0.1 * x.detach().mean(0)
    return x - STATE["mean"]


def test_the_reference_takes_a_global_counter_but_no_global_that_holds_data(monkeypatch):
    monkeypatch.setitem(globals(), "STEP", 0)
    job = {"data": CLIENTS, "executor": "reference", "rounds": 3}
    net = model_with(lambda layer, x: x * (next_step() > 10))
    assert not torch.equal(run(model=net, **job).model[0].weight, net[0].weight)
    with pytest.raises(widefed.InputError, match="variable STEP,"):
        run(model=net, privacy=PRIVACY, **job)
    with pytest.raises(widefed.InputError, match="variable STATE,"):
        run(model=model_with(centres_by_a_global), **job)


CONFIG = SimpleNamespace(scale=1.0, table=torch.ones(6), rounds_seen=0)


def reads_the_config(layer, x):
    return x * CONFIG.scale * CONFIG.table.to(x)


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(CONFIG, "scale", 1.0)
    return CONFIG


class SetsTheScale(FedAvg):
    def client_update(self, client, weights):
        CONFIG.scale = 1 / (1 + client.round)
        return super().client_update(client, weights)


class TogglesTheScale(FedAvg):
    def gradient(self, client, weights, gradient_at):
        CONFIG.scale = 0.5
        gradient = gradient_at(weights)
        CONFIG.scale = 1.0
        return gradient


def test_a_global_that_the_algorithm_sets_gives_the_references_answer_or_a_refusal(config, level):
    job = {"model": model_with(reads_the_config), "data": CLIENTS, "rounds": 3}
    with pytest.warns(widefed.RunWarning, match=r"reads CONFIG\.scale"):
        result = run(**job, algorithm=SetsTheScale())
    config.scale = 1.0
    assert_same_model(result.model, run(**job, algorithm=SetsTheScale(), executor="reference").model)
    config.scale = 1.0
    with pytest.raises(widefed.InputError, match=r"reads CONFIG\.scale"):
        run(**job, algorithm=TogglesTheScale())


def test_a_global_that_changes_between_rounds_reaches_training_and_scoring(
    config, compiled_evaluation, level
):
    class Annealing(widefed.reporter.Reporter):
        def progress(self, metrics):
            config.rounds_seen += 1
            config.scale = 1.0 if metrics["round"] < 2 or constant else 0.5

    job = {"model": model_with(reads_the_config), "data": CLIENTS, "test": CLIENTS[2], "rounds": 4}
    constant = True
    assert run(**job, progress=Annealing()).summary["executor"] == "batched"
    constant = False
    with pytest.warns(widefed.RunWarning, match=r"reads CONFIG\.scale"):
        result = run(**job, progress=Annealing())
    config.scale = 1.0
    expected = run(**job, progress=Annealing(), executor="reference")
    assert_same_model(result.model, expected.model, 1e-12)
    assert result.metrics["test_loss"].tolist() == pytest.approx(expected.metrics["test_loss"], abs=1e-12)
    assert result.summary["executor"] == "reference"


FILE = """
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.mean = 0

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x - self.mean)
"""


@pytest.mark.parametrize(
    "study", [partial(widefed.sweep, vary={"lr": [0.1, 0.2]}), widefed.compare, widefed.advise]
)
def test_studies_refuse_state_in_a_model_from_a_file(study, tmp_path):
    (tmp_path / "net.py").write_text(FILE)
    with pytest.raises(widefed.InputError, match="attribute mean,"):
        study(model=f"{tmp_path}/net.py:Net", data=CLIENTS, rounds=2, progress=False)
