"""Tiny problems whose answers can be worked out by hand, and assertions that many tests share."""

import math
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import widefed


class Point(nn.Module):
    """Outputs its one weight x, whatever the input."""

    def __init__(self, start=0.0):
        super().__init__()
        self.x = nn.Parameter(torch.tensor([start], dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs))


class Vector(nn.Module):
    """Outputs its weights x, whatever the input."""

    def __init__(self, *start):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs), -1)


def pushing(*updates, rows=1):
    """Settings under which a step at learning rate 1 gives each client exactly this update."""
    data = [(torch.zeros(rows, 1), -torch.tensor([each] * rows, dtype=torch.float64)) for each in updates]
    start = Vector(*[0.0] * len(updates[0]))
    return {"model": start, "data": data, "loss": _dot, "lr": 1, "batch_size": "full"}


def _dot(outputs, targets):
    return (outputs * targets).sum(1).mean()


def two_quadratics():
    """F₁ = (x − 1)² and F₂ = 2(x − 5)², as squared errors of a line through the origin. x* is 11/3."""
    root, line = torch.tensor([[math.sqrt(2)]], dtype=torch.float64), nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(line.weight)
    return {"model": line, "data": [(root / root, root / root), (root, 5 * root)], "loss": F.mse_loss}


def exactly(value):
    return pytest.approx(value, abs=1e-12)


def half_square(outputs, targets):
    """Its gradient for a Point is x − mean(targets)."""
    return ((outputs - targets) ** 2).mean() / 2


def slope(outputs, targets):
    """Its gradient for a Point is mean(targets)."""
    return (outputs * targets).mean()


def holding(*targets):
    return torch.zeros(len(targets), 1), torch.tensor(targets, dtype=torch.float64)


def random_clients(sizes, shape=(6,), classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, *shape, generator=generator, dtype=torch.float64),
            torch.randint(classes, (size,), generator=generator),
        )
        for size in sizes
    ]


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def run(**settings):
    return widefed.run(**{"rounds": 1, "per_round": "all", "device": "cpu", "progress": False, **settings})


@contextmanager
def thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def replace_page_writer(monkeypatch, stand_in):
    """Swap the function's code, which reaches every module that has imported it or will import it."""
    from widefed.report.page import write_page

    monkeypatch.setattr(write_page, "__code__", stand_in.__code__)


def final_x(**settings):
    return run(**{"model": Point(), "loss": half_square, "batch_size": "full", **settings}).model.x.item()


def assert_same_model(first, second, tolerance=0.0):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=0, atol=tolerance, check_device=False
    )


def assert_same_metrics(first, second):
    assert first.drop(columns="train_seconds").equals(second.drop(columns="train_seconds"))


def assert_same_outcome(first, second, tolerance):
    """The two results have the same model, metrics and clients' scores."""
    assert_same_model(first.model, second.model, tolerance)
    for table in ("metrics", "clients"):
        ours, theirs = (
            getattr(each, table).select_dtypes("number").drop(columns="train_seconds", errors="ignore")
            for each in (first, second)
        )
        torch.testing.assert_close(
            torch.tensor(ours.to_numpy(float)),
            torch.tensor(theirs.to_numpy(float)),
            rtol=0,
            atol=tolerance,
            equal_nan=True,
        )


def assert_same_run(folder, straight):
    resumed = widefed.load(folder, model=straight.model)
    assert_same_model(resumed.model, straight.model)
    assert_same_metrics(resumed.metrics, straight.metrics)
    assert resumed.clients.equals(straight.clients)
    assert resumed.summary["status"] == "finished"


def assert_agrees_with_reference(**settings):
    """The batched executor takes the run, and matches the reference to 1e-9 in float64."""
    settings = {"rounds": 3, "dtype": "float64", **settings}
    batched, reference = run(**settings), run(**settings, executor="reference")
    assert (batched.summary["executor"], reference.summary["executor"]) == ("batched", "reference")
    assert_same_model(batched.model, reference.model, 1e-9)
    assert (batched.metrics["train_loss"] - reference.metrics["train_loss"]).abs().max() < 1e-9
    assert batched.metrics["train_loss"].nunique() > 1
    return batched


def usable_peft():
    """For a test that adapts a model by itself, which Colab's peft refuses beside Colab's torchao."""
    from widefed.setup.adaptation import import_peft

    pytest.importorskip("peft")
    return import_peft()
