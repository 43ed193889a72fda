"""What an interrupt leaves in memory, against uninterrupted runs of fewer rounds."""

import signal
import subprocess
import sys

import pytest
from helpers import assert_same_metrics, assert_same_model, run
from tables import COLUMNS, patients

import widefed
from widefed.engine.evaluation import Evaluator
from widefed.engine.learner import Learner
from widefed.federated.run import Run
from widefed.federated.server import ServerRound

JOB = {"model": "linear", "clients": 3, "local_steps": 2, "per_round": "all", "executor": "reference"}
JOB |= {"device": "cpu", "progress": False}


def interrupt(*_):
    raise KeyboardInterrupt


def after(rounds, **settings):
    return [lambda run: run.round == rounds and settings.items() <= run.settings.items() and interrupt()]


def interrupted(function, *arguments, **settings):
    with pytest.raises(KeyboardInterrupt) as caught:
        function(*arguments, **settings)
    assert type(caught.value) is KeyboardInterrupt
    if caught.value.result:
        assert caught.value.result is widefed.interrupted_result()
        assert "widefed.interrupted_result()" in str(caught.value)
    return caught.value.result


def assert_unfinished_like(partial, shorter):
    assert partial.summary["status"] == "unfinished"
    assert_same_metrics(partial.metrics, shorter.metrics)
    assert_same_model(partial.model, shorter.model)
    for key in ("rounds", "test_loss", "best_round", "epsilon", "privacy_statement"):
        assert partial.summary.get(key) == shorter.summary.get(key)
    assert partial.clients.equals(shorter.clients[partial.clients.columns])


@pytest.mark.parametrize(
    "more",
    [
        {"executor": "auto"},
        {"algorithm": "scaffold", "watch": True},
        {"privacy": "dp-sgd:noise=1,seeded=true"},
        {"privacy": "gaussian:noise=1,clip=1,seeded=true"},
        {"algorithm": "fedper", "model": "mlp1", "test_share": 0.2},
    ],
    ids=str,
)
def test_an_interrupt_within_a_round_leaves_the_round_before(more, monkeypatch):
    job = JOB | more
    shorter = run(**job, rounds=3)
    # The fourth round's clients have trained, and spent their budgets, when it comes.
    arm = [lambda run: run.round == 3 and monkeypatch.setattr(ServerRound, "step", interrupt)]
    partial = interrupted(run, **job, rounds=9, callbacks=arm)
    assert_unfinished_like(partial, shorter)
    assert partial.personal.keys() == shorter.personal.keys()
    for client in shorter.personal:
        assert_same_model(partial.personal_model(client), shorter.personal_model(client))
    assert ("epsilon" in partial.clients) == ("epsilon" in shorter.clients)
    assert "3 of 9 rounds" in partial._repr_html_()
    assert partial.plot().axes


def test_it_keeps_the_best_round_so_far_and_predicts():
    job = {"data": patients(90), **COLUMNS, "model": "mlp1", "lr": 1, "local_epochs": 5}
    job |= {"keep": "best", "validation": 0.3}
    shorter = run(**job, rounds=8, executor="reference")
    assert shorter.summary["best_round"] < 8
    partial = interrupted(run, **job, rounds=20, executor="reference", callbacks=after(8))
    assert_unfinished_like(partial, shorter)
    assert f"After 8 of 20 rounds, in round {shorter.summary['best_round']}," in repr(partial)
    assert widefed.predict(partial, job["data"]).equals(widefed.predict(shorter, job["data"]))


def test_nothing_is_scored_after_the_interrupt(monkeypatch):
    def stop(run):
        monkeypatch.setattr(Evaluator, "score", lambda *_: pytest.fail("It scored."))
        interrupt()

    partial = interrupted(run, **JOB, rounds=9, eval_every=5, finetune=1, callbacks=[stop])
    assert (len(partial.metrics), partial.summary["test_loss"]) == (1, None)


def test_a_run_says_that_it_was_interrupted_before_fine_tuning():
    partial = interrupted(run, **JOB, rounds=9, finetune=1, callbacks=after(1))
    with pytest.raises(widefed.InputError, match="interrupted before finetune"):
        partial.personal_model(0)
    with pytest.raises(widefed.InputError, match=r"no personal models.*fedrep.*newton-offsets"):
        interrupted(run, **JOB, rounds=9, callbacks=after(1)).personal_model(0)


def test_a_run_is_unfinished_until_its_final_scores_exist(monkeypatch):
    whole = run(**JOB, rounds=2)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "score_clients", interrupt)
        assert_unfinished_like(interrupted(run, **JOB, rounds=2), whole)


def test_a_run_whose_report_is_interrupted_is_finished(monkeypatch, tmp_path):
    monkeypatch.setattr("widefed.report.run_report.write_report", interrupt)
    assert interrupted(run, **JOB, rounds=2, out=tmp_path).summary["status"] == "finished"


@pytest.mark.parametrize("place", ["widefed.api.training.prepare", "widefed.federated.loop.train_round"])
def test_an_interrupt_before_the_first_round_leaves_no_result_not_even_an_earlier_one(place, monkeypatch):
    assert interrupted(run, **JOB, rounds=2, callbacks=after(1))
    monkeypatch.setattr(place, interrupt)
    assert interrupted(run, **JOB, rounds=2) is None
    with pytest.raises(widefed.InputError, match="no interrupted result"):
        widefed.interrupted_result()


def test_a_second_interrupt_does_not_lose_the_result(monkeypatch):
    def export(*arguments, export=Learner.export, **how):
        signal.raise_signal(signal.SIGINT)
        return export(*arguments, **how)

    shorter = run(**JOB, rounds=2)
    monkeypatch.setattr(Learner, "export", export)
    assert_unfinished_like(interrupted(run, **JOB, rounds=5, callbacks=after(2)), shorter)


def test_a_failure_to_collect_it_does_not_replace_the_interrupt(monkeypatch):
    monkeypatch.setattr("widefed.trainer.unfinished_result", lambda run: 1 / 0)
    with pytest.raises(KeyboardInterrupt, match=r"could not be kept \(ZeroDivisionError"):
        run(**JOB, rounds=2, callbacks=after(1))


def test_an_interrupted_comparison_is_not_mistaken_for_an_earlier_run():
    assert interrupted(run, **JOB, rounds=2, callbacks=after(1))
    with pytest.raises(KeyboardInterrupt):
        widefed.compare(**JOB, rounds=2, seeds=1, tune=False, callbacks=after(1))
    with pytest.raises(widefed.InputError, match="no interrupted result"):
        widefed.interrupted_result()


def test_a_script_that_does_not_catch_the_interrupt_ends_by_the_signal():
    """Only then does a shell leave its loop over scripts."""
    stop = "lambda run: signal.raise_signal(signal.SIGINT)"
    script = "import signal, widefed; signal.signal(signal.SIGINT, signal.default_int_handler); "
    script += f"widefed.run(**{JOB}, rounds=2, callbacks=[{stop}])"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Stopped after 1 of 2 rounds" in ended.stderr
    assert ended.returncode == -signal.SIGINT


def test_a_resumed_run_has_its_earlier_rounds_too(tmp_path):
    first = interrupted(run, **JOB, rounds=9, out=tmp_path, callbacks=after(2))
    second = interrupted(widefed.resume, tmp_path, callbacks=after(5))
    assert_unfinished_like(first, run(**JOB, rounds=2))
    assert_unfinished_like(second, run(**JOB, rounds=5))
    assert second.folder == tmp_path


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_sweep_has_its_finished_and_its_partial_runs(has_folder, tmp_path):
    grid = {"vary": {"batch_size": [4, 5, 6], "seed": [0, 1]}, "rounds": 4, "validation": 0.1}
    out = tmp_path if has_folder else None
    partial = interrupted(widefed.sweep, **JOB, **grid, out=out, callbacks=after(2, batch_size=5, seed=1))
    assert partial.runs["status"].tolist() == ["finished"] * 2 + ["unfinished"] * 4
    assert partial.runs["rounds_done"].tolist() == [4, 4, 2, 2, 0, 0]
    assert partial.results[4:] == [None, None]
    assert partial.best.empty
    assert_unfinished_like(partial.results[3], run(**JOB, rounds=2, validation=0.1, batch_size=5, seed=1))
    assert "unfinished" in partial._repr_html_()
    assert "2 of 4 rounds" in repr(partial.results[3])
    if has_folder:  # The second stack is then known only from its folders.
        longer = interrupted(widefed.resume, tmp_path, rounds=6, callbacks=after(5))
        assert longer.runs["rounds_done"].tolist() == [5, 5, 2, 2, 0, 0]
