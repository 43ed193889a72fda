"""Injecting a fault into a run, and asserting that the run steps down, says so, and stays right."""

import itertools

import pytest
import torch
from helpers import assert_same_model, random_clients, run

import widefed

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
