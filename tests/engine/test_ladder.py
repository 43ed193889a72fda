"""Failures of the CPU's compiled steps: the run steps down, says so, and stays right."""

import gc
import json
import sys
import weakref

import pytest
import torch
import zoo
from engine.fault_helpers import (
    ALONE,
    ON_OWN,
    ON_PYTORCH,
    assert_a_sweep_steps_down,
    assert_every_level_is_tried,
    assert_steps_down,
    failing_from,
    job,
    steps_of,
    with_each_kind_of_state,
)
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from torch import nn

import widefed
from widefed.compiler import kernels
from widefed.engine.stacked.slots import Slots

pytestmark = pytest.mark.usefixtures("compiler")


def fail_in_kernels(monkeypatch, call):
    """The fault comes from within one of the threads, in training."""
    from widefed.compiler.cpu.executable import Executable
    from widefed.engine.compiled import programs

    fault, steps, check, checking = failing_from(call), Executable._run, programs.require_same_step, []

    def failing(*given):
        for _ in steps(*given):
            yield checking or fault(None)

    def without_fault(*given):
        checking.append(True)
        shown = check(*given)
        checking.clear()
        return shown

    monkeypatch.setattr(Executable, "_run", failing)
    monkeypatch.setattr(programs, "require_same_step", without_fault)


def test_a_faultless_run_names_widefeds_kernels(engines):
    assert run(**job()).summary["executor_reason"].endswith(ON_OWN)
    assert run(**job(executor="reference")).summary["executor_reason"] == "it was asked for"
    assert [each.fallbacks for each in engines] == [[], []]


def test_a_model_that_cannot_be_traced_steps_down_once(engines):
    wiring, reason = zoo.UNSTACKABLE["branch"]
    assert_steps_down(ALONE, reason, model=seeded(lambda: zoo.Layers(wiring)), data=random_clients([5, 12]))
    assert engines[0].fallbacks == [
        {"from": "widefed-kernels", "to": "reference", "reason": engines[0].reason}
    ]


def test_a_model_too_large_to_stack_is_compiled_and_would_step_down_past_the_stack(monkeypatch, engines):
    monkeypatch.setattr("widefed.engine.builder.CHECK_COPIES", 1 << 50)
    assert run(**job()).summary["executor_reason"].endswith(ON_OWN)
    fail_in_kernels(monkeypatch, 2)
    assert_steps_down(ALONE, "too large to stack")
    assert steps_of(engines[1]) == [("widefed-kernels", "pytorch-kernels"), ("pytorch-kernels", "reference")]


def test_a_type_that_the_compiler_does_not_cover_gets_a_reason_and_no_warning():
    net = seeded(lambda: zoo.Layers(lambda net, x: net.a(x) + x.half().to(x.dtype)))
    summary = assert_agrees_with_reference(model=net, data=random_clients([20, 20])).summary
    assert f"{ON_PYTORCH} since widefed's kernels do not cover torch.float16" in summary["executor_reason"]
    assert summary["fallbacks"] == []


@pytest.fixture
def reloaded():
    kernels.load_failure.cache_clear()
    yield
    kernels.load_failure.cache_clear()


@pytest.mark.usefixtures("reloaded")
def test_kernels_that_cannot_be_imported(monkeypatch, engines):
    monkeypatch.setitem(sys.modules, "widefed.compiler.cpu.executable", None)
    assert_steps_down(ON_PYTORCH, "could not be loaded (ModuleNotFoundError")
    assert steps_of(engines[0]) == [("widefed-kernels", "pytorch-kernels")]


@pytest.mark.usefixtures("reloaded")
def test_a_processor_without_kernels_gets_a_reason_and_no_warning(monkeypatch, engines):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert "PyTorch's kernels, since widefed has no kernels" in run(**job()).summary["executor_reason"]
    assert engines[0].fallbacks == []


def test_a_kernel_that_cannot_be_compiled(monkeypatch, tmp_path, without_reports):
    monkeypatch.setattr("widefed.compiler.cpu.executable.addresses_of", lambda *kernels: 1 / 0)
    assert_steps_down(ON_PYTORCH, "ZeroDivisionError", out=tmp_path)
    assert ON_PYTORCH in json.loads((tmp_path / "summary.json").read_text())["executor_reason"]


@with_each_kind_of_state
@pytest.mark.parametrize("call", [1, 5])
def test_a_kernel_that_fails_after_it_has_updated_clients(monkeypatch, call, settings):
    fail_in_kernels(monkeypatch, call)
    assert_steps_down(ON_PYTORCH, "shared memory", **settings)


def test_every_run_of_a_sweep_survives_a_failure_in_a_shared_chunk(monkeypatch):
    fail_in_kernels(monkeypatch, 10)
    assert_a_sweep_steps_down()


def test_a_kernel_that_fails_in_a_later_round_leaves_each_client_reported_once(monkeypatch):
    def break_after_round_two(row):
        if row["round"] == 2:
            fail_in_kernels(monkeypatch, 3)

    settings = {"watch": True, "dtype": "float64", "rounds": 4, "progress": break_after_round_two}
    result, reference = assert_steps_down(ON_PYTORCH, "shared memory", **settings)
    watched = [name for name in result.metrics if "drift" in name]
    assert watched
    for name in watched:
        assert result.metrics[name].tolist() == pytest.approx(reference.metrics[name].tolist(), rel=1e-9)


def test_a_failure_of_every_level_in_mid_run_ends_on_the_reference(monkeypatch, engines):
    fail_in_kernels(monkeypatch, 2)
    assert_every_level_is_tried(monkeypatch, engines)


def test_the_clients_state_is_freed_at_a_step_down_without_the_garbage_collector(monkeypatch):
    made, alive, create = [], [], Slots.__init__

    def record(slots, *args):
        create(slots, *args)
        if slots.slots == job()["chunk_size"]:  # Not those of the checks.
            alive.append(sum(each() is not None for each in made))
            made.append(weakref.ref(slots))

    monkeypatch.setattr(Slots, "__init__", record)
    fail_in_kernels(monkeypatch, 3)
    gc.disable()
    try:
        with pytest.warns(widefed.RunWarning, match="shared memory"):
            run(**job())
    finally:
        gc.enable()
    assert alive == [0, 0]


@pytest.mark.parametrize("call", [1, 3])
def test_a_kernel_that_fails_in_evaluation_is_recorded_without_a_warning(
    monkeypatch, engines, compiled_evaluation, call
):
    from widefed.engine.compiled.forward import CompiledForward

    settings = job(test=random_clients([200], (1, 8, 8))[0])
    expected, forward, fault = run(**settings), CompiledForward.__call__, failing_from(call)
    monkeypatch.setattr(CompiledForward, "__call__", lambda *given: fault(forward(*given)))
    summary = run(**settings).summary
    assert summary["test_loss"] == pytest.approx(expected.summary["test_loss"])
    assert summary["executor_reason"].endswith(ON_OWN)
    assert [steps_of(each) for each in engines] == [[], [("traced-evaluation", "module-evaluation")]]
    assert "RuntimeError: out of resource" in engines[1].fallbacks[0]["reason"]


SCALE = 0.5


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(SCALE * x.flatten(1))


def test_a_model_whose_globals_are_watched_steps_down_as_visibly(monkeypatch):
    fail_in_kernels(monkeypatch, 3)
    assert_steps_down(ON_PYTORCH, "shared memory", model=seeded(lambda: ReadsAGlobal(64, 3)))


def test_a_global_that_changes_between_rounds_ends_both_kinds_of_tracing(
    monkeypatch, engines, compiled_evaluation
):
    def change_it(_row):
        monkeypatch.setitem(globals(), "SCALE", 0.25)

    settings = job(model=seeded(lambda: ReadsAGlobal(64, 3)), test=random_clients([50], (1, 8, 8))[0])
    with pytest.warns(widefed.RunWarning, match="one client at a time.*reads SCALE") as caught:
        summary = run(**settings, progress=change_it).summary
    assert (len(caught), summary["executor"], summary["chunk_size"]) == (1, "reference", 1)
    assert steps_of(engines[0]) == [
        ("widefed-kernels", "reference"),
        ("traced-evaluation", "module-evaluation"),
    ]
    assert {each["reason"] for each in engines[0].fallbacks} == {summary["executor_reason"]}
