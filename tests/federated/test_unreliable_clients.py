"""Unequal devices on the simulated clock, against timelines worked out by hand."""

import numpy as np
import pytest
from helpers import assert_same_model, exactly, pushing, random_clients, run

import widefed
from widefed.algorithms import FedAvg

# Each client takes 4 steps on 5 rows, and a model is 16 bytes. The times are 2 + 2, 5 + 4 and 20 + 1.
THREE = pushing((1, 0), (0, 1), (1, 1), rows=5) | {
    "local_steps": 4,
    "speed": [10, 4, 1],
    "bandwidth": "16,8,32",
}


def test_a_round_lasts_as_long_as_its_slowest_client():
    result = run(**THREE, rounds=2)
    assert result.metrics["simulated_seconds"].tolist() == [21, 42]
    assert result.summary["simulated_seconds"] == 42
    assert result.clients["speed"].tolist() == [10, 4, 1]
    assert (
        run(**THREE | {"speed": None}, compress="topk:fraction=0.5").summary["simulated_seconds"]
        == (16 + 12) / 8
    )
    assert run(**pushing((1,))).summary["simulated_seconds"] is None


def test_a_late_client_is_sent_the_model_and_sends_nothing():
    result = run(**THREE, deadline=9)
    assert result.model.x.tolist() == exactly([2, 2])
    columns = ["simulated_seconds", "late", "accepted", "bytes_up", "bytes_down"]
    assert result.metrics.loc[0, columns].tolist() == [9, 1, 2, 32, 48]
    with pytest.raises(widefed.InputError, match="the fastest needs 4 s"):
        run(**THREE, deadline=3)


def test_a_straggler_can_send_the_steps_that_it_has_time_for():
    result = run(**THREE, deadline=8, stragglers="partial", server_lr=3)
    assert result.clients["local_steps"].tolist() == [4, 3, 1]
    assert result.model.x.tolist() == exactly([4 + 1, 3 + 1])
    assert result.summary["simulated_seconds"] == 4 + 15 / 4


def test_dropouts_come_at_their_rate_and_the_rest_are_averaged():
    result = run(**pushing(*[(1,)] * 40), client_dropout=0.3, rounds=25)
    metrics = result.metrics
    assert metrics["dropped"].mean() / 40 == pytest.approx(0.3, abs=0.04)
    assert (metrics["accepted"] + metrics["dropped"] == 40).all()
    assert (metrics["bytes_up"] == 8 * metrics["accepted"]).all()
    assert result.model.x.item() == exactly(25)


def test_a_round_in_which_everyone_drops_out_changes_nothing_and_says_so():
    with pytest.warns(widefed.RunWarning, match="every client dropped out"):
        result = run(**pushing((1,)), client_dropout=0.5, rounds=12, algorithm="fedavgm:momentum=0.5")
    steps = result.metrics["accepted"].sum()
    assert 0 < steps == 12 - result.summary["empty_rounds"]
    assert result.model.x.item() == exactly(sum(2 - 0.5**step for step in range(steps)))


def test_drawn_speeds_follow_their_distribution():
    job = pushing(*[(1,)] * 2000) | {"per_round": 1}
    clients = run(**job, speed="lognormal:median=50,sigma=0.5", bandwidth="uniform:low=2,high=4").clients
    assert (clients["speed"].median(), np.log(clients["speed"]).std()) == pytest.approx((50, 0.5), rel=0.05)
    assert (clients["bandwidth"].min(), clients["bandwidth"].max()) == pytest.approx((2, 4), rel=0.01)


def test_fedbuff_follows_a_timeline_by_hand():
    # The fast client replies at 1, 2 and 3, and the slow one at 2.5, two steps after it was sent the model.
    result = run(**pushing((1, 0), (0, 1)), speed=[1, 0.4], algorithm="fedbuff:buffer=1", rounds=4)
    assert result.metrics["simulated_seconds"].tolist() == [1, 2, 2.5, 3]
    assert result.metrics["staleness"].tolist() == [0, 0, 2, 1]
    assert result.metrics["bytes_down"].tolist() == [32, 16, 16, 16]
    assert result.model.x.tolist() == exactly([2 + 2**-0.5, 3**-0.5])


def test_a_stale_update_comes_from_the_model_that_was_sent():
    class Echo(widefed.algorithms.FedBuff):
        def client_update(self, client, trained):
            return {"update": client.start + 1}

    # As above: the updates are 0 + 1, 1 + 1, the slow client's 0 + 1, and then 3 + 1.
    result = run(**pushing((0,), (0,)), speed=[1, 0.4], algorithm=Echo(1, exponent=0), rounds=4)
    assert result.model.x.item() == 1 + 2 + 1 + 4


def test_fedbuff_that_waits_for_everyone_is_fedavg():
    job = {
        "model": "linear",
        "data": random_clients([9, 25, 14]),
        "rounds": 3,
        "speed": "3,1,2",
        "weighting": "uniform",
    }
    buffered, plain = run(**job, algorithm="fedbuff:buffer=3"), run(**job, algorithm=FedAvg())
    assert_same_model(buffered.model, plain.model)
    assert buffered.metrics["simulated_seconds"].equals(plain.metrics["simulated_seconds"])


def test_fedbuff_keeps_so_many_at_work_and_accounts_for_each():
    settings = {
        "speed": "lognormal:median=1",
        "client_dropout": 0.2,
        "deadline": 3,
        "per_round": 8,
        "rounds": 30,
    }
    metrics = run(**pushing(*[(1,)] * 30), algorithm="fedbuff", **settings).metrics
    assert (metrics["accepted"] == 4).all()
    assert min(metrics["dropped"].sum(), metrics["late"].sum()) > 0
    ended = metrics[["accepted", "dropped", "late"]].sum(axis=1)
    assert ((metrics["bytes_down"] / 8 - ended).cumsum() == 8 - 1).all()
    assert metrics["simulated_seconds"].is_monotonic_increasing
