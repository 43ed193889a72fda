"""Callbacks that a user passes."""

import errno

import pytest
import torch
from helpers import assert_same_metrics, assert_same_model, assert_same_run, run

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {"model": "linear", "clients": 3, "local_steps": 1, "executor": "reference", "device": "cpu"}


class Recorder(widefed.Callback):
    def __init__(self):
        self.calls = []

    def on_train_begin(self, run):
        self.calls.append(("begin", run.round))

    def on_round_end(self, run):
        self.calls.append(("round", run.round))

    def on_train_end(self, run):
        self.calls.append(("end", run.round))


def test_hooks_are_called_in_order_in_a_run_and_in_its_resumption(tmp_path):
    recorder = Recorder()
    run(**JOB, rounds=2, out=tmp_path, callbacks=[recorder])
    widefed.resume(tmp_path, rounds=3, progress=False, callbacks=[recorder])
    assert recorder.calls == [
        ("begin", 0),
        ("round", 1),
        ("round", 2),
        ("end", 2),
        ("begin", 2),
        ("round", 3),
        ("end", 3),
    ]


def test_a_function_sees_each_rounds_model_and_metrics_and_cannot_change_the_run():
    seen = []

    def spoil(run):
        seen.append((run.model, run.metrics))
        run.metrics.clear()
        with torch.no_grad():
            for parameter in run.model.parameters():
                parameter.add_(torch.rand_like(parameter))

    watched, plain = run(**JOB, rounds=3, callbacks=[spoil]), run(**JOB, rounds=3)
    assert_same_model(watched.model, plain.model)
    assert_same_metrics(watched.metrics, plain.metrics)
    assert_same_model(seen[1][0], run(**JOB, rounds=2).model)
    assert [list(row) for _, row in seen] == [list(plain.metrics)] * 3
    assert [row["test_loss"] for _, row in seen] == plain.metrics["test_loss"].tolist()


def test_a_stopped_run_equals_a_shorter_one_and_resumes_to_its_full_length(tmp_path):
    job = JOB | {"eval_every": 2, "algorithm": "scaffold"}
    run(**job, rounds=6, out=tmp_path, callbacks=[lambda run: run.round == 3 and run.stop()])
    assert_same_run(tmp_path, run(**job, rounds=3))
    widefed.resume(tmp_path, progress=False)
    assert_same_run(tmp_path, run(**job, rounds=6))


def test_stopping_one_run_of_a_sweep_leaves_the_others_alone_and_keeps_its_scores(tmp_path):
    def stop_the_fast_one(run):
        if run.round == 2 and run.settings["lr"] == 0.1:
            run.stop()

    grid = JOB | {"rounds": 4, "vary": {"lr": [0.01, 0.1]}, "progress": False}
    stopped = widefed.sweep(**grid, out=tmp_path, callbacks=[stop_the_fast_one])
    assert_same_model(stopped.results[0].model, run(**JOB, rounds=4, lr=0.01).model)
    assert_same_model(stopped.results[1].model, run(**JOB, rounds=2, lr=0.1).model)
    assert [len(each.metrics) for each in widefed.load(tmp_path).results] == [4, 2]
    for sweep in (stopped, widefed.load(tmp_path)):
        assert sweep.runs["status"].tolist() == ["finished"] * 2
        assert sweep.table["test_loss"].tolist() == pytest.approx(
            [each.summary["test_loss"] for each in stopped.results]
        )
    assert ["stopped_early" in each.summary for each in stopped.results] == [False, True]


def test_the_last_hook_sees_the_final_scores_of_a_round_that_was_not_evaluated():
    class Last(widefed.Callback):
        def on_train_end(self, run):
            self.loss = run.metrics["test_loss"]

    last = Last()
    assert run(**JOB, rounds=3, eval_every=2, callbacks=[last]).summary["test_loss"] == last.loss


def test_runs_that_ended_before_an_interrupt_are_finished_on_disk(tmp_path):
    class Interrupt(widefed.Callback):
        def on_train_end(self, run):
            if run.settings["seed"] == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        widefed.sweep(
            **JOB, rounds=1, vary={"seed": [0, 1, 2]}, out=tmp_path, progress=False, callbacks=[Interrupt()]
        )
    assert widefed.load(tmp_path).runs["status"].tolist() == ["finished", "finished", "unfinished"]


def test_a_misspelled_keyword_says_where_callbacks_go():
    with pytest.raises(widefed.InputError, match="only to run, sweep, compare and resume"):
        widefed.compare(callback=print)


def test_a_callbacks_own_oserror_is_not_blamed_on_the_folder_and_the_rounds_are_kept(tmp_path):
    class Failing(widefed.Callback):
        def on_round_end(self, run):
            if run.round == 2:
                raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        run(**JOB, rounds=4, out=tmp_path, callbacks=[Failing()])
    recorder = Recorder()
    widefed.resume(tmp_path, progress=False, callbacks=[recorder])
    assert recorder.calls[0] == ("begin", 2)


class Misspelt(widefed.Callback):
    def on_epoch_end(self, run):
        pass


class Asynchronous(widefed.Callback):
    async def on_round_end(self, run):
        pass


class WithoutTheRun(widefed.Callback):
    def on_train_end(self):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Recorder, "not the class Recorder itself"),
        ("print", "not a value of type str"),
        (lambda: None, "as its one argument"),
        (Asynchronous(), "nothing would await it"),
        (widefed.Callback(), "Callback would do nothing"),
        (Misspelt(), "Misspelt.on_epoch_end would never be called"),
        (WithoutTheRun(), r"WithoutTheRun.on_train_end must take the arguments \(self, run\)"),
    ],
)
def test_a_mistake_is_refused_before_training(callback, message, tmp_path):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, out=tmp_path / "out", callbacks=[callback])
    assert not (tmp_path / "out").exists()
