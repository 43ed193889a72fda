"""Ctrl-C and SIGTERM in work that was started from Python."""

import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import assert_same_run, run

import widefed
from widefed.io.checkpoint import Checkpoint, read_checkpoint

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {"model": "linear", "clients": 3, "local_steps": 1, "executor": "reference", "device": "cpu"}
STOPS = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook


@pytest.fixture(autouse=True)
def as_in_a_new_interpreter(monkeypatch):
    """No checkpoint falls due by the clock, so only a stop can save a round."""
    monkeypatch.setattr("widefed.federated.checkpoint_schedule.SHORTEST_INTERVAL_SECONDS", 1e9)
    before = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.signal(signal.SIGTERM, signal.SIG_DFL),
    )
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGTERM, before[1])


def send(number):
    assert signal.getsignal(number) != signal.SIG_DFL, "The signal would kill the process."
    signal.raise_signal(number)


def after(rounds, action):
    return [lambda run: run.round == rounds and action()]


def rounds_saved(folder):
    return [len(read_checkpoint(path).history) for path in folder.rglob("checkpoint.safetensors")]


@pytest.mark.parametrize(("number", "error"), STOPS)
@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_signal_saves_the_finished_rounds(command, number, error, tmp_path):
    before, more = handlers(), {"vary": {"lr": [0.1, 0.2]}} if command == "sweep" else {}
    with pytest.raises(error):
        getattr(widefed, command)(
            **JOB, **more, rounds=7, out=tmp_path, callbacks=after(2, lambda: send(number))
        )
    assert set(rounds_saved(tmp_path)) == {2}
    with pytest.raises(error):
        widefed.resume(tmp_path, callbacks=after(5, lambda: send(number)))
    assert set(rounds_saved(tmp_path)) == {5}
    widefed.resume(tmp_path, progress=False)
    assert handlers() == before
    if command == "run":
        assert_same_run(tmp_path, run(**JOB, rounds=7))


@pytest.mark.parametrize(("number", "error"), STOPS)
@pytest.mark.parametrize("rounds", [2, 3000])
def test_a_signal_that_lands_in_a_finaliser_is_not_lost(rounds, number, error, tmp_path):
    before = handlers()
    with pytest.raises(error):
        run(
            **JOB,
            rounds=rounds,
            out=tmp_path,
            callbacks=after(2, lambda: weakref.finalize(set(), send, number)),
        )
    assert 2 <= rounds_saved(tmp_path)[0] < 3000
    assert handlers() == before


def test_ctrl_c_during_the_last_checkpoint_and_again_during_the_next_loses_nothing(tmp_path, monkeypatch):
    def interrupted(*arguments, save=Checkpoint.save, **how):
        send(signal.SIGINT)
        save(*arguments, **how)

    arm = after(3, lambda: monkeypatch.setattr(Checkpoint, "save", interrupted))
    with pytest.raises(KeyboardInterrupt):
        run(**JOB, rounds=3, out=tmp_path, callbacks=arm)
    assert rounds_saved(tmp_path) == [3]


def test_the_callers_own_handler_decides_what_sigterm_means():
    heard = []
    signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    before = handlers()
    assert len(run(**JOB, rounds=3, callbacks=after(2, lambda: send(signal.SIGTERM))).metrics) == 3
    assert (heard, handlers()) == ([signal.SIGTERM], before)


def test_a_run_in_another_thread_finishes_or_saves(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(run, **JOB, rounds=4, out=tmp_path, callbacks=after(2, lambda: 1 / 0))
        assert isinstance(failing.exception(), ZeroDivisionError)
        assert rounds_saved(tmp_path) == [2]
        assert len(pool.submit(widefed.resume, tmp_path).result().metrics) == 4
