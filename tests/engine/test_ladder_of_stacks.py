"""Faults injected into a stack's kernels and captured steps. The CPU stands in for a GPU."""

import gc
import warnings
import weakref

import pytest
import torch
import zoo
from engine.fault_helpers import (
    ALONE,
    ON_OWN,
    ON_PYTORCH,
    UNCAPTURED,
    assert_a_sweep_steps_down,
    assert_every_level_is_tried,
    assert_steps_down,
    failing_from,
    job,
    slightly_wrong,
    spoil,
    steps_of,
    with_each_kind_of_state,
)
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn

import widefed
from widefed.algorithms.optimizers import add_scaled
from widefed.compiler import replay
from widefed.compiler.cpu.recording import RecordedStep
from widefed.compiler.ops import cross_entropy_and_gradient, linear_relu
from widefed.compiler.rules import RULES
from widefed.engine.stacked.stack import Stack

aten = torch.ops.aten

OWN = {op: RULES[op] for op in (linear_relu, cross_entropy_and_gradient, aten.convolution.default)}
OWN[add_scaled] = add_scaled


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """The top level is a stack, and `OWN` has its kernels."""
    monkeypatch.setattr("widefed.engine.choice.should_have_kernels", lambda device: True)
    monkeypatch.setattr("widefed.engine.builder.native_target", lambda: None)
    monkeypatch.setattr("widefed.engine.stacked.stack.kernel_rules", lambda device: OWN)


def test_a_model_that_cannot_be_stacked_steps_down_once(engines):
    wiring, reason = zoo.UNSTACKABLE["branch"]
    assert_steps_down(ALONE, reason, model=seeded(lambda: zoo.Layers(wiring)), data=random_clients([5, 12]))
    assert engines[0].fallbacks == [
        {"from": "widefed-kernels", "to": "reference", "reason": engines[0].reason}
    ]


def test_a_model_too_large_for_the_equivalence_check_is_not_stacked(monkeypatch, engines):
    monkeypatch.setattr("widefed.engine.builder.CHECK_COPIES", 1 << 50)
    assert_steps_down(ALONE, "too large to stack")
    assert steps_of(engines[0]) == [("widefed-kernels", "reference")]


@with_each_kind_of_state
@pytest.mark.parametrize("call", [3, 70])
def test_a_launch_that_fails_halfway_through_an_update(monkeypatch, call, settings):
    spoil(monkeypatch, OWN, add_scaled, failing_from(call))
    monkeypatch.setattr("widefed.engine.stacked.stack.STEPS_BEFORE_CAPTURE", 1000)
    assert_steps_down(ON_PYTORCH, "shared memory", **settings)


def test_every_run_of_a_sweep_survives_a_failure_in_a_shared_chunk(monkeypatch):
    spoil(monkeypatch, OWN, add_scaled, failing_from(150))
    monkeypatch.setattr("widefed.engine.stacked.stack.STEPS_BEFORE_CAPTURE", 1000)
    assert_a_sweep_steps_down()


@pytest.mark.parametrize(
    ("model", "op"),
    [("mlp1", linear_relu), ("mlp1", cross_entropy_and_gradient), ("cnn1", aten.convolution.default)],
)
def test_a_kernel_that_is_wrong_only_at_the_runs_type_and_batch_size(monkeypatch, model, op):
    spoil(monkeypatch, OWN, op, slightly_wrong(10))
    assert_steps_down(ON_PYTORCH, "did not match PyTorch", model=model)


def test_a_kernel_that_is_wrong_only_at_an_odd_batch_size(monkeypatch):
    spoil(monkeypatch, OWN, linear_relu, slightly_wrong(7))
    assert_steps_down(ON_PYTORCH, "[7, 64]")


def test_an_update_that_is_wrong_only_for_the_last_client(monkeypatch):
    spoil(monkeypatch, OWN, add_scaled, lambda _result, stack, *_: stack[1:][-1:].mul_(1.001))
    assert_steps_down(ON_PYTORCH, "add_scaled did not match", weight_decay=0.1)


@pytest.mark.parametrize("optimizer", ["sgd:momentum=0.9", "adam"])
def test_a_recorded_step_that_loses_its_last_call(monkeypatch, optimizer):
    def short(step):
        recorded = RecordedStep(step)
        recorded._calls[-1].function = lambda *args, **kwargs: None
        return recorded

    monkeypatch.setattr(replay, "RecordedStep", short)
    assert_steps_down(UNCAPTURED, "a captured step did not match", optimizer=optimizer, dtype="float64")


def test_a_library_kernel_that_is_wrong_at_the_runs_type_ends_on_the_reference(monkeypatch):
    monkeypatch.delitem(OWN, linear_relu)
    spoil(monkeypatch, RULES, linear_relu, lambda result, *_: result * (1.1 if result.shape[1] > 64 else 1))
    result, _ = assert_steps_down(
        ALONE, "did not match PyTorch", data=random_clients([90, 90]), batch_size=70
    )
    assert result.summary["chunk_size"] == 1


def test_a_failure_of_every_stacked_level_in_mid_run_ends_on_the_reference(monkeypatch, engines):
    assert_every_level_is_tried(monkeypatch, engines)


def test_a_stack_is_freed_at_a_step_down_without_the_garbage_collector(monkeypatch):
    stacks, alive, create = [], [], Stack.__init__

    def record(stack, *args, **kwargs):
        if kwargs["checked"]:
            alive.append(sum(each() is not None for each in stacks))
            stacks.append(weakref.ref(stack))
        create(stack, *args, **kwargs)

    monkeypatch.setattr(Stack, "__init__", record)
    spoil(monkeypatch, OWN, add_scaled, failing_from(20))
    gc.disable()
    try:
        with pytest.warns(widefed.RunWarning, match="shared memory"):
            run(**job())
    finally:
        gc.enable()
    assert alive == [0, 0]


class Graphs:
    """Stands in for `CudaGraphs`, so that the CPU takes ten steps at a time as a GPU does."""

    def __init__(self, replay_of):
        self._replay_of = replay_of

    def capture(self, step):
        replayed = self._replay_of(step)
        step()
        return replayed


@pytest.fixture
def ten_steps_at_a_time(monkeypatch):
    build = Stack.__init__

    def with_stride(stack, *args, **kwargs):
        build(stack, *args, **kwargs)
        stack._stride, stack._rows = 10, stack._rows.repeat(10)

    monkeypatch.setattr(Stack, "__init__", with_stride)
    return lambda replay_of: monkeypatch.setattr(replay.Replayer, "_gpu", Graphs(replay_of), raising=False)


def test_a_capture_that_fails(ten_steps_at_a_time):
    ten_steps_at_a_time(lambda step: failing_from(1)(None))
    assert_steps_down(UNCAPTURED, "shared memory", local_steps=30)


def test_a_graph_of_ten_steps_that_keeps_the_rows_of_its_capture(ten_steps_at_a_time):
    def replay_of(step):
        *others, rows = step.args
        kept = rows.clone() if len(rows) == 10 else rows
        return lambda: step.func(*others, kept)

    ten_steps_at_a_time(replay_of)
    assert_steps_down(UNCAPTURED, "a captured step did not match", local_steps=31)


@pytest.mark.parametrize(("optimizer", "lr"), [("adam", 0.01), ("sgd", 0.05), ("sgd", 2), ("sgd", 30)])
def test_steps_that_do_not_repeat_their_bits_raise_no_alarm(ten_steps_at_a_time, monkeypatch, optimizer, lr):
    """As with atomic additions. The first bias has no gradient, so Adam magnifies its rounding."""
    noise = torch.Generator().manual_seed(0)

    def rounded(result, *_args):
        return result[0], result[1] * (1 + 1e-7 * torch.randn(result[1].shape, generator=noise))

    spoil(monkeypatch, OWN, cross_entropy_and_gradient, rounded)
    ten_steps_at_a_time(lambda step: step)
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    try:
        with warnings.catch_warnings(action="ignore", category=widefed.RunWarning):
            result = run(**job(model=net, optimizer=optimizer, lr=lr, local_steps=50, rounds=1))
    except widefed.Diverged as error:
        result = error.result
    assert result.summary["executor_reason"].endswith(ON_OWN)


def test_attention_under_adam_and_weight_decay_raises_no_alarm():
    """The keys' bias starts at zero, and its gradient is rounding alone."""
    settings = {"model": seeded(zoo.Attention), "optimizer": "adam", "weight_decay": 0.01}
    assert run(**settings, data=random_clients([9, 9])).summary["executor"] == "batched"


def test_the_checks_change_no_bit_of_a_run_with_dropout(monkeypatch):
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Dropout(0.5), nn.Linear(8, 3)))
    checked = run(**job(model=net, optimizer="adam"))
    monkeypatch.setattr(replay, "require_same_effect", lambda *given: None)
    monkeypatch.setattr("widefed.engine.stacked.stack.checked_kernels", lambda rules: rules)
    assert_same_model(checked.model, run(**job(model=net, optimizer="adam")).model)
