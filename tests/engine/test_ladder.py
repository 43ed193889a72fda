"""Faults injected into kernels and captured steps: the run steps down, says so, and stays right."""

import gc
import itertools
import json
import sys
import warnings
import weakref

import pytest
import torch
import zoo
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from widefed.engine.stacked.forward import StackedForward

import widefed
from widefed.algorithms.optimizers import add_scaled
from widefed.compiler import kernels, replay
from widefed.compiler.cpu.recording import RecordedStep
from widefed.compiler.fusions import linear_relu
from widefed.compiler.rewrites import cross_entropy_and_gradient
from widefed.compiler.rules import RULES, gather_rows
from widefed.engine import evaluation
from widefed.engine.choice import Engine
from widefed.engine.stacked.stack import Stack

aten = torch.ops.aten

OWN = kernels.kernel_rules(torch.device("cpu"))
pytestmark = pytest.mark.skipif(not OWN, reason="needs widefed's own kernels")

ON_OWN, ON_PYTORCH = "on widefed's kernels", "on PyTorch's kernels,"
UNCAPTURED, ALONE = "on PyTorch's kernels without captured steps,", "one client at a time"


@pytest.fixture(autouse=True)
def few_threads():
    """With two threads or more for each client, a chunk does not take the fused loop."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, 2))
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def engines(monkeypatch):
    """The engines that the test's runs have used, in order."""
    made, create = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *call, **kw: made.append(call[0]) or create(*call, **kw))
    return made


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
    monkeypatch.setitem(rules, op, lambda *args: fault(rule(*args), *args))


def failing_from(call):
    """A fault that starts at this call, once the operation has written its result."""
    calls = itertools.count(1)

    def fault(result, *_args):
        if next(calls) >= call:
            raise RuntimeError("out of resource: shared memory")
        return result

    return fault


def test_a_faultless_run_names_widefeds_kernels(engines):
    assert run(**job()).summary["executor_reason"].endswith(ON_OWN)
    assert run(**job(executor="reference")).summary["executor_reason"] == "it was asked for"
    assert [each.fallbacks for each in engines] == [[], []]


def test_a_model_that_cannot_be_stacked_steps_down_once(engines):
    wiring, reason = zoo.UNSTACKABLE["branch"]
    assert_steps_down(ALONE, reason, model=seeded(lambda: zoo.Layers(wiring)), data=random_clients([5, 12]))
    assert engines[0].fallbacks == [
        {"from": "widefed-kernels", "to": "reference", "reason": engines[0].reason}
    ]


def test_a_model_too_large_for_the_equivalence_check_is_not_stacked(monkeypatch, engines):
    monkeypatch.setattr("widefed.engine.choice.CHECK_COPIES", 1 << 50)
    assert_steps_down(ALONE, "too large to stack")
    assert steps_of(engines[0]) == [("widefed-kernels", "reference")]


@pytest.fixture
def reloaded():
    kernels._loaded.cache_clear()
    yield
    kernels._loaded.cache_clear()


@pytest.mark.usefixtures("reloaded")
def test_kernels_that_cannot_be_imported(monkeypatch, engines):
    monkeypatch.setitem(sys.modules, "widefed.compiler.cpu.rules", None)
    assert_steps_down(ON_PYTORCH, "could not be loaded (ModuleNotFoundError")
    assert steps_of(engines[0]) == [("widefed-kernels", "pytorch-kernels")]


@pytest.mark.usefixtures("reloaded")
def test_a_processor_without_kernels_gets_a_reason_and_no_warning(monkeypatch, engines):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert "PyTorch's kernels, since widefed has no kernels" in run(**job()).summary["executor_reason"]
    assert engines[0].fallbacks == []


def test_a_kernel_that_cannot_be_compiled(monkeypatch, tmp_path, without_reports):
    monkeypatch.setattr("widefed.compiler.cpu.contraction._kernel", lambda problem: 1 / 0)
    assert_steps_down(ON_PYTORCH, "ZeroDivisionError", out=tmp_path)
    assert ON_PYTORCH in json.loads((tmp_path / "summary.json").read_text())["executor_reason"]


@pytest.mark.parametrize(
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
@pytest.mark.parametrize("call", [3, 70])
def test_a_launch_that_fails_halfway_through_an_update(monkeypatch, call, settings):
    spoil(monkeypatch, OWN, add_scaled, failing_from(call))
    monkeypatch.setattr("widefed.engine.stacked.stack.STEPS_BEFORE_CAPTURE", 1000)
    assert_steps_down(ON_PYTORCH, "shared memory", **settings)


def test_a_replay_that_fails_in_a_later_round_leaves_each_client_reported_once(monkeypatch):
    from widefed.compiler.cpu.fused_loop import FusedLoop

    call, fault = FusedLoop.__call__, failing_from(3)

    def break_after_round_two(row):
        if row["round"] == 2:
            monkeypatch.setattr(FusedLoop, "__call__", lambda *given: fault(call(*given)))

    settings = {"watch": True, "dtype": "float64", "rounds": 4, "progress": break_after_round_two}
    result, reference = assert_steps_down(ON_PYTORCH, "shared memory", **settings)
    watched = [name for name in result.metrics if "drift" in name]
    assert watched
    for name in watched:
        assert result.metrics[name].tolist() == pytest.approx(reference.metrics[name].tolist(), rel=1e-9)


def test_every_run_of_a_sweep_survives_a_failure_in_a_shared_chunk(monkeypatch):
    spoil(monkeypatch, OWN, add_scaled, failing_from(150))
    monkeypatch.setattr("widefed.engine.stacked.stack.STEPS_BEFORE_CAPTURE", 1000)
    settings = job(per_round="all", device="cpu", progress=False, vary={"seed": [0, 1, 2]})
    with pytest.warns(widefed.RunWarning, match="shared memory"):
        sweep = widefed.sweep(**settings)
    for ours, theirs in zip(
        sweep.results, widefed.sweep(**settings, executor="reference").results, strict=True
    ):
        assert ON_PYTORCH in ours.summary["executor_reason"]
        assert_same_model(ours.model, theirs.model, 1e-6)


@pytest.mark.parametrize(("call", "cause"), [(1, "could not be traced"), (3, "forward pass failed")])
def test_a_kernel_that_first_fails_in_evaluation_is_recorded_without_a_warning(
    monkeypatch, engines, call, cause
):
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 1 << 14)
    settings = job(test=random_clients([200], (1, 8, 8))[0])
    expected, forward, fault = run(**settings), StackedForward.__call__, failing_from(call)
    monkeypatch.setattr(StackedForward, "__call__", lambda *given: fault(forward(*given)))
    summary = run(**settings).summary
    assert summary["test_loss"] == pytest.approx(expected.summary["test_loss"])
    assert summary["executor_reason"].endswith(ON_OWN)
    assert [steps_of(each) for each in engines] == [[], [("traced-evaluation", "module-evaluation")]]
    assert f"{cause} (RuntimeError: out of resource" in engines[1].fallbacks[0]["reason"]


SCALE = 0.5


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(SCALE * x.flatten(1))


def test_a_model_whose_globals_are_watched_steps_down_as_visibly(monkeypatch):
    spoil(monkeypatch, OWN, add_scaled, failing_from(20))
    assert_steps_down(ON_PYTORCH, "shared memory", model=seeded(lambda: ReadsAGlobal(64, 3)))


def test_a_global_that_changes_between_rounds_ends_both_kinds_of_tracing(monkeypatch, engines):
    def change_it(_row):
        monkeypatch.setitem(globals(), "SCALE", 0.25)

    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 1 << 14)
    with pytest.warns(widefed.RunWarning, match="one client at a time.*reads SCALE") as caught:
        summary = run(**job(model=seeded(lambda: ReadsAGlobal(64, 3)), progress=change_it)).summary
    assert (len(caught), summary["executor"], summary["chunk_size"]) == (1, "reference", 1)
    assert steps_of(engines[0]) == [
        ("widefed-kernels", "reference"),
        ("traced-evaluation", "module-evaluation"),
    ]
    assert {each["reason"] for each in engines[0].fallbacks} == {summary["executor_reason"]}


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


@pytest.mark.parametrize(
    ("model", "op"),
    [("mlp1", linear_relu), ("mlp1", cross_entropy_and_gradient), ("cnn1", aten.convolution.default)],
)
def test_a_kernel_that_is_wrong_only_at_the_runs_type_and_batch_size(monkeypatch, model, op):
    spoil(monkeypatch, OWN, op, slightly_wrong(10))
    assert_steps_down(ON_PYTORCH, "did not match PyTorch", model=model)


def test_a_kernel_that_is_wrong_only_at_an_odd_batch_size(monkeypatch):
    spoil(monkeypatch, OWN, linear_relu, slightly_wrong(7))
    monkeypatch.setattr("widefed.engine.stacked.stack.LARGE_STACK", 2)
    assert_steps_down(ON_PYTORCH, "[7, 64]")


def test_an_update_that_is_wrong_only_for_the_last_client(monkeypatch):
    spoil(monkeypatch, OWN, add_scaled, lambda _result, stack, *_: stack[1:][-1:].mul_(1.001))
    assert_steps_down(ON_PYTORCH, "add_scaled did not match", weight_decay=0.1)


def test_a_lookup_of_the_wrong_rows(monkeypatch):
    spoil(monkeypatch, OWN, gather_rows, lambda rows, *_: rows.roll(1, 0))
    assert_steps_down(ON_PYTORCH, "gather_rows did not match")


def test_a_fused_loop_that_repeats_its_first_batch(monkeypatch):
    from widefed.compiler.cpu.fused_loop import FusedLoop

    call = FusedLoop.__call__
    monkeypatch.setattr(
        FusedLoop, "__call__", lambda self, now, rows: call(self, now, rows[:1].expand_as(rows))
    )
    assert_steps_down(ON_PYTORCH, "a captured step did not match", local_steps=8)


@pytest.mark.parametrize("optimizer", ["sgd:momentum=0.9", "adam"])
def test_a_recorded_step_that_loses_its_last_call(monkeypatch, optimizer):
    def short(step, room):
        recorded = RecordedStep(step, room)
        recorded._calls[-1].function = lambda *args, **kwargs: None
        return recorded

    monkeypatch.setattr(replay, "RecordedStep", short)
    assert_steps_down(UNCAPTURED, "a captured step did not match", optimizer=optimizer, dtype="float64")


def test_a_library_kernel_that_is_wrong_at_the_runs_type_ends_on_the_reference(monkeypatch):
    spoil(monkeypatch, RULES, linear_relu, lambda result, *_: result * (1.1 if result.shape[1] > 64 else 1))
    result, _ = assert_steps_down(
        ALONE, "did not match PyTorch", data=random_clients([90, 90]), batch_size=70
    )
    assert result.summary["chunk_size"] == 1


def test_a_failure_of_every_stacked_level_in_mid_run_ends_on_the_reference(monkeypatch, engines):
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


@pytest.mark.parametrize("model", ["mlp1", "cnn1"])
def test_tritons_kernels_pass_their_check_in_the_interpreter(monkeypatch, model):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton does not interpret where there is a GPU")
    from widefed.compiler.gpu.rules import RULES as TRITON

    monkeypatch.setattr("widefed.engine.stacked.stack.kernel_rules", lambda device: TRITON)
    settings = {"model": model, "data": random_clients([2, 2], (1, 8, 8)), "rounds": 1}
    assert run(**settings).summary["executor_reason"].endswith(ON_OWN)
    spoil(monkeypatch, TRITON, cross_entropy_and_gradient, slightly_wrong(2))
    assert_steps_down(ON_PYTORCH, "did not match PyTorch", **settings)
