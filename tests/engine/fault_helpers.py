"""Injecting a fault into a run, and asserting that the run steps down, says so, and stays right."""

import itertools

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn

import widefed
from widefed.compiler import replay

ON_OWN, ON_PYTORCH = "on widefed's kernels", "on PyTorch's kernels,"
UNCAPTURED, ALONE = "on PyTorch's kernels without captured steps,", "one client at a time"


def steps_of(engine):
    return [(each["from"], each["to"]) for each in engine.fallbacks]


def job(**settings):
    data = random_clients([47, 47, 33, 25, 20], (1, 8, 8))
    return {"model": "mlp1", "data": data, "rounds": 3, "lr": 0.01, "chunk_size": 2, **settings}


def assert_steps_down(level, cause, **settings):
    """The run warns at most once for each level, and gives the reference's result."""
    settings = job(**settings)
    with pytest.warns(widefed.RunWarning) as caught:
        result = run(**settings)
    *earlier, notice = (str(each.message) for each in caught if each.category is widefed.RunWarning)
    assert len(earlier) <= (level != ON_PYTORCH)
    assert notice.startswith(f"Training {level}")
    assert cause in notice
    assert "\n" not in notice
    assert result.summary["executor"] == ("reference" if level == ALONE else "batched")
    assert level == ALONE or level in result.summary["executor_reason"]
    assert cause in result.summary["executor_reason"]
    reference = run(**settings | {"executor": "reference", "out": None})
    assert_same_model(result.model, reference.model, 1e-6)
    assert result.metrics["train_loss"].tolist() == pytest.approx(reference.metrics["train_loss"].tolist())
    return result, reference


def spoil(monkeypatch, rules, op, fault):
    """`fault` gets the rule's result and arguments, and returns what stands for the result."""
    rule = rules[op]
    monkeypatch.setitem(rules, op, lambda *args, **options: fault(rule(*args, **options), *args))


def failing_from(call):
    """A fault that starts at this call, once the operation has written its result."""
    calls = itertools.count(1)

    def fault(result, *_args):
        if next(calls) >= call:
            raise RuntimeError("out of resource: shared memory")
        return result

    return fault


def slightly_wrong(rows, factor=1.001):
    """Only in float32, and at one batch size."""

    def fault(result, *args):
        first, *rest = result if isinstance(result, tuple) else (result,)
        if result is NotImplemented or first.dtype != torch.float32:
            return result
        batch = next(each for each in args if isinstance(each, torch.Tensor) and each.ndim > 2)
        first = first * (factor if batch.shape[1] == rows else 1)
        return (first, *rest) if rest else first

    return fault


def assert_a_sweep_steps_down():
    settings = job(per_round="all", device="cpu", progress=False, vary={"seed": [0, 1, 2]})
    with pytest.warns(widefed.RunWarning, match="shared memory"):
        sweep = widefed.sweep(**settings)
    for ours, theirs in zip(
        sweep.results, widefed.sweep(**settings, executor="reference").results, strict=True
    ):
        assert ON_PYTORCH in ours.summary["executor_reason"]
        assert_same_model(ours.model, theirs.model, 1e-6)


with_each_kind_of_state = pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd:momentum=0.9", "weight_decay": 0.1},
        {"algorithm": "scaffold"},
        {"algorithm": "ditto"},
        {"model": seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.BatchNorm1d(3)))},
    ],
    ids=["sgd", "momentum", "scaffold", "ditto", "batchnorm"],
)


def assert_every_level_is_tried(monkeypatch, engines):
    fault, take = failing_from(9), replay.Replayer.run

    def failing(self, key, step, current, *rest):
        take(self, key, step, current, *rest)
        if current.shape[2] > 3:  # Not in the check before the run.
            fault(None)

    monkeypatch.setattr(replay.Replayer, "run", failing)
    result, _ = assert_steps_down(ALONE, "shared memory", algorithm="scaffold")
    levels = ["widefed-kernels", "pytorch-kernels", "uncaptured-steps", "reference"]
    assert steps_of(engines[0]) == list(itertools.pairwise(levels))
    assert all("shared memory" in each["reason"] for each in engines[0].fallbacks)
    assert result.summary["executor_reason"].count("shared memory") == 1
