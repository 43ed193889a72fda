"""Whatever stops a run, resuming it ends with the bits of an unbroken one."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import zoo
from helpers import assert_same_run, random_clients, run, seeded
from torch import nn

import widefed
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


def own_objects(seed=0):
    net = seeded(lambda: nn.Sequential(zoo.frozen(), nn.BatchNorm1d(3), nn.Dropout(0.2)), seed)
    return {"model": net, "data": random_clients([31, 45, 12, 45])}


@pytest.mark.parametrize("executor", ["auto", "reference"])
def test_four_rounds_and_six_more_equal_ten(tmp_path, executor):
    run(**JOB, rounds=4, validation=0.1, executor=executor, out=tmp_path)
    assert widefed.resume(tmp_path, rounds=10).settings["rounds"] == 10
    assert_same_run(tmp_path, run(**JOB, rounds=10, validation=0.1, executor=executor))


@pytest.mark.parametrize("executor", ["auto", "reference"])
def test_own_objects_resume_from_a_model_with_other_weights(tmp_path, executor):
    run(**own_objects(), per_round=3, rounds=2, executor=executor, out=tmp_path)
    with pytest.raises(widefed.InputError, match=r"widefed.resume\(folder, model=…, data=…\)"):
        widefed.resume(tmp_path)
    widefed.resume(tmp_path, rounds=5, **own_objects(seed=1))
    assert_same_run(tmp_path, run(**own_objects(), per_round=3, rounds=5, executor=executor))


def test_resume_uses_the_runs_own_number_of_threads(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        run(out=tmp_path)
    finally:
        torch.set_num_threads(threads)
    assert widefed.resume(tmp_path, rounds=2).summary["threads"] == 1
    assert torch.get_num_threads() == threads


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
    sound = checkpoint.read_bytes()
    for damaged in (b"", sound[:-100], sound[:-1] + bytes([sound[-1] ^ 1])):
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
    deadline = time.monotonic() + 120
    while not (folder / files.METRICS).exists() or (folder / files.METRICS).read_text().count("\n") <= rounds:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_real_process_is_killed_terminated_and_interrupted_and_shuts_others_out(tmp_path):
    # Checkpoints follow every round here, so that a kill is likely to land in one.
    program = (
        "import signal, widefed.federated.checkpoint_schedule as j; j.SHORTEST_INTERVAL_SECONDS = "
        "j.WORK_PER_CHECKPOINT = 0; signal.signal(signal.SIGINT, signal.default_int_handler); import "
        "widefed.cli.app as a; a.main()"
    )
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in JOB.items()]
    command = ["run", *flags, "--rounds=100000", "--device=cpu", "--out", tmp_path]
    for rounds, stop in [
        (1, signal.SIGKILL),
        (10, signal.SIGINT),
        (20, signal.SIGTERM),
        (30, signal.SIGKILL),
    ]:
        done = len(widefed.load(tmp_path).metrics) if files.holds_a_run(tmp_path) else 0
        with subprocess.Popen(
            [sys.executable, "-c", program, *command], stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                wait_for_rounds(process, tmp_path, max(rounds, done + 2))
                with pytest.raises(widefed.InputError, match="Another process"):
                    widefed.resume(tmp_path)
                process.send_signal(stop)
                said = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        if stop != signal.SIGKILL:
            assert process.returncode == 130
            assert f"widefed resume {tmp_path}" in said
            assert "Traceback" not in said
        command = ["resume", tmp_path]
    total = len(widefed.load(tmp_path).metrics) + 3
    widefed.resume(tmp_path, rounds=total)
    assert_same_run(tmp_path, run(**JOB, rounds=total))


def test_an_interrupt_that_lands_in_a_finaliser_still_stops_the_run(tmp_path):
    program = (
        "import signal, weakref, widefed.cli.app as a, widefed.callbacks.run_writer as w; begin = "
        "w.RunWriter.on_train_begin; w.RunWriter.on_train_begin = lambda *args: (begin(*args), "
        "weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)); a.main()"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "run",
        "--rounds=1000",
        "--executor=reference",
        "--out",
        tmp_path,
    ]
    stopped = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (stopped.returncode, "To go on" in stopped.stderr) == (130, True)
