"""Whatever stops a run, resuming it ends with the bits of an unbroken one."""

import errno
import itertools
import os
import signal
import time
import weakref

import pytest
import torch
import zoo
from helpers import assert_same_run, random_clients, run, seeded, thread_count
from processes import ENVIRONMENT, TIMEOUT_SECONDS, forked, widefed_command
from torch import nn

import widefed
from widefed.callbacks.run_writer import RunWriter
from widefed.federated import checkpoint_schedule
from widefed.io import folder as files
from widefed.reporter import Reporter

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {
    "partition": "dirichlet",
    "per_round": 4,
    "optimizer": "adam",
    "lr_schedule": "exponential",
    "eval_every": 3,
}


needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
both_executors = pytest.mark.parametrize(
    ("executor", "used"), [("auto", "batched"), ("reference", "reference")]
)


def own_objects(seed=0):
    net = seeded(lambda: nn.Sequential(zoo.frozen(), nn.BatchNorm1d(3), nn.Dropout(0.2)), seed)
    for ours, first in zip(net[0].parameters(), seeded(zoo.frozen).parameters(), strict=True):
        if not ours.requires_grad:
            ours.copy_(first)
    return {"model": net, "data": random_clients([31, 45, 12, 45])}


@both_executors
def test_four_rounds_and_six_more_equal_ten(tmp_path, executor, used, several_threads, level):
    run(**JOB, rounds=4, validation=0.1, executor=executor, out=tmp_path)
    resumed = widefed.resume(tmp_path, rounds=10)
    assert (resumed.settings["rounds"], resumed.summary["executor"]) == (10, used)
    assert_same_run(tmp_path, run(**JOB, rounds=10, validation=0.1, executor=executor))


@both_executors
def test_own_objects_resume_from_a_model_with_other_trained_weights(tmp_path, executor, used):
    run(**own_objects(), per_round=3, rounds=2, executor=executor, out=tmp_path)
    with pytest.raises(widefed.InputError, match=r"widefed.resume\(folder, model=…, data=…\)"):
        widefed.resume(tmp_path)
    assert widefed.resume(tmp_path, rounds=5, **own_objects(seed=1)).summary["executor"] == used
    assert_same_run(tmp_path, run(**own_objects(), per_round=3, rounds=5, executor=executor))


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(("at_first", "later"), [(1, 2), (2, 1)])
def test_resume_uses_the_runs_own_number_of_threads(at_first, later, tmp_path):
    with thread_count(at_first):
        run(out=tmp_path)
        straight = run(rounds=2)
    with thread_count(later):
        assert widefed.resume(tmp_path, rounds=2).summary["threads"] == at_first
        assert torch.get_num_threads() == later
    assert_same_run(tmp_path, straight)


def test_changed_data_model_or_loss_is_refused_and_the_folder_left_as_it_was(tmp_path):
    run(**own_objects(), loss=nn.CrossEntropyLoss(), out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    nudged, swapped, rewired = own_objects()["data"], own_objects()["data"][::-1], own_objects()["model"]
    nudged[3][0][44, 5] += 1e-3
    rewired[0].wiring = lambda net, x: net.b(net.a(x).relu())
    for change, message in [
        ({"data": nudged}, "data differ"),
        ({"data": swapped}, "data differ"),
        ({"model": nn.Linear(6, 3)}, "parameters or buffers differ"),
        ({"model": rewired}, "model or the loss has changed"),
        ({"loss": nn.MultiMarginLoss()}, "model or the loss has changed"),
    ]:
        with pytest.raises(widefed.InputError, match=message):
            widefed.resume(tmp_path, rounds=3, **own_objects() | {"loss": nn.CrossEntropyLoss()} | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_edited_settings_fewer_rounds_and_damaged_checkpoints_are_refused(tmp_path):
    run(rounds=3, out=tmp_path)
    with pytest.raises(widefed.InputError, match="already done 3"):
        widefed.resume(tmp_path, rounds=2)
    config, checkpoint = tmp_path / files.CONFIG, tmp_path / files.CHECKPOINT
    config.write_text(config.read_text().replace("lr = 0.05", "lr = 0.5"))
    with pytest.raises(widefed.InputError, match=r"edited: lr was 0\.05"):
        widefed.resume(tmp_path)
    intact = checkpoint.read_bytes()
    for damaged in (b"", intact[:-100], intact[:-1] + bytes([intact[-1] ^ 1])):
        checkpoint.write_bytes(damaged)
        with pytest.raises(widefed.InputError, match="damaged"):
            widefed.resume(tmp_path)


def test_a_folder_in_use_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(widefed.InputError, match="not empty"):
        run(out=tmp_path)
    with pytest.raises(widefed.InputError, match="Cannot use"):
        run(out=tmp_path / "notes.txt")
    run(out=tmp_path / "run")
    with pytest.raises(widefed.InputError, match="already holds a run"):
        run(out=tmp_path / "run")


def test_an_interrupt_keeps_every_finished_round(tmp_path):
    class Interrupter(Reporter):
        def progress(self, metrics):
            # metrics.csv grows as the run goes.
            assert widefed.load(tmp_path).metrics["round"].iloc[-1] == metrics["round"]
            if metrics["round"] == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(**JOB, rounds=7, out=tmp_path, progress=Interrupter())
    seconds = widefed.load(tmp_path).metrics["train_seconds"].tolist()
    assert widefed.resume(tmp_path).metrics["train_seconds"].tolist()[:4] == seconds
    assert_same_run(tmp_path, run(**JOB, rounds=7))


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("widefed.federated.checkpoint_schedule.SHORTEST_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("widefed.federated.checkpoint_schedule.WORK_PER_CHECKPOINT", 0)
    job = {**JOB, "rounds": 4, "model": "linear", "executor": "reference"}
    straight = run(**job)
    for room in itertools.count():
        folder, writes = tmp_path / str(room), itertools.count()

        def fsync(descriptor, room=room, writes=writes):
            if next(writes) >= room:
                os.ftruncate(descriptor, 5)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as disk:
            disk.setattr(os, "fsync", fsync)
            try:
                run(**job, out=folder)
                break
            except widefed.RunError as error:
                message = str(error)
        assert "No space left" in message
        if "start the run again" in message:
            run(**job, out=folder)
        else:
            with (folder / files.METRICS).open("a") as metrics:
                metrics.write("9,0.12")  # A row that was cut short.
            widefed.resume(folder)
        assert_same_run(folder, straight)
    assert room > 10


def wait_for_rounds(process, folder, rounds):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (folder / files.METRICS).exists() or (folder / files.METRICS).read_text().count("\n") <= rounds:
        assert process.is_alive(), process.output
        assert time.monotonic() < deadline
        time.sleep(0.005)


def command_with_a_checkpoint_every_round(*arguments):
    """A kill is then likely to land in one."""
    checkpoint_schedule.SHORTEST_INTERVAL_SECONDS = checkpoint_schedule.WORK_PER_CHECKPOINT = 0
    widefed_command(*arguments)


@needs_signals
def test_a_real_process_is_killed_terminated_and_interrupted_and_shuts_others_out(tmp_path):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in JOB.items()]
    command = ["run", *flags, "--rounds=100000", "--device=cpu", "--out", tmp_path]
    for rounds, stop in [
        (1, signal.SIGKILL),
        (10, signal.SIGINT),
        (20, signal.SIGTERM),
        (30, signal.SIGKILL),
    ]:
        done = len(widefed.load(tmp_path).metrics) if files.holds_a_run(tmp_path) else 0
        with forked(command_with_a_checkpoint_every_round, *command, folder=tmp_path.parent) as process:
            wait_for_rounds(process, tmp_path, max(rounds, done + 2))
            with pytest.raises(widefed.InputError, match="Another process"):
                widefed.resume(tmp_path)
            process.send_signal(stop)
            assert process.wait() == (-stop if stop == signal.SIGKILL else 130)
            assert stop == signal.SIGKILL or f"widefed resume {tmp_path}" in process.output
            assert "Traceback" not in process.output
        command = ["resume", tmp_path]
    total = len(widefed.load(tmp_path).metrics) + 3
    widefed.resume(tmp_path, rounds=total)
    with thread_count(int(ENVIRONMENT["OMP_NUM_THREADS"])):
        assert_same_run(tmp_path, run(**JOB, rounds=total))


def command_that_is_terminated_in_a_finaliser(*arguments):
    begin = RunWriter.on_train_begin

    def begin_and_finalise(*arguments):
        begin(*arguments)
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)

    RunWriter.on_train_begin = begin_and_finalise
    widefed_command(*arguments)


@needs_signals
def test_an_interrupt_that_lands_in_a_finaliser_still_stops_the_run(tmp_path):
    arguments = ["run", "--rounds=1000", "--executor=reference", "--out=out"]
    with forked(command_that_is_terminated_in_a_finaliser, *arguments, folder=tmp_path) as process:
        assert process.wait() == 130
        assert "widefed resume out" in process.output
    assert len(widefed.load(tmp_path / "out").metrics) < 1000
