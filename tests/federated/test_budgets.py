"""DP-SGD's ε against published values and dp-accounting's own accountants, and clients' budgets."""

import functools
import logging
import math
from collections import Counter

import numpy as np
import pytest
from helpers import Point, assert_same_run, holding, run, slope
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import widefed
from widefed.algorithms import FedAvg, accounting
from widefed.algorithms.dp_sgd import DPSGD, MAX_PAIRS_BY_PLD
from widefed.federated.clients import ClientRound
from widefed.io.summary import spent_epsilon
from widefed.report.run_text import cautions

dp_accounting = pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.usefixtures("without_reports")
SIZES = [2, 5, 9, 16]


def job(sizes=SIZES, **changes):
    data = [holding(*[1.0] * size) for size in sizes]
    plan = {"model": Point(), "loss": slope, "data": data, "batch_size": 2, "executor": "reference"}
    return plan | {"lr": 0.1, "local_steps": 3} | changes


@functools.cache
def by_library(rate, noise, steps, accountant=dp_accounting.rdp.RdpAccountant):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    logging.disable()
    try:
        return accountant().compose(event, steps).get_epsilon(1e-5) if steps else 0.0
    finally:
        logging.disable(logging.NOTSET)


@pytest.fixture
def steps_taken(monkeypatch):
    """By client, the steps that executors were given."""
    taken, task = Counter(), ClientRound.task

    def counted(self):
        made = task(self)
        assert made.steps.all()
        taken.update(dict(zip(made.cohort.tolist(), made.steps.tolist(), strict=True)))
        return made

    monkeypatch.setattr(ClientRound, "task", counted)
    return taken


@pytest.mark.parametrize(
    ("noise", "steps", "rdp", "pld"), [(1.3, 3750, 0.922, 0.834), (1.1, 15000, 2.503, 2.295)]
)
def test_epsilon_has_its_reference_values(noise, steps, rdp, pld):
    assert DPSGD(noise).epsilon_after(0.004, steps) == pytest.approx(rdp, abs=1e-3)
    assert DPSGD(noise, accountant="pld").epsilon_after(0.004, steps) == pytest.approx(pld, abs=1e-3)


@settings(max_examples=15)
@given(st.floats(-3, 0), st.floats(-0.3, 2), st.integers(1, 5000))
def test_the_search_for_the_best_order_finds_the_librarys_epsilon(rate, noise, steps):
    expected = by_library(10**rate, 10**noise, steps)
    assert DPSGD(10**noise).epsilon_after(10**rate, steps) == pytest.approx(expected, 1e-8)


def test_dominated_clients_are_skipped_and_change_no_answer():
    rng = np.random.default_rng(0)
    rates, steps = np.minimum(1, 8 / rng.integers(1, 40, 2000)), rng.integers(0, 60, 2000)
    privacy = DPSGD(noise=8, epsilon=1)
    accounting.epsilon_after.cache_clear()
    largest = privacy.largest_epsilon(rates, steps)
    assert accounting.epsilon_after.cache_info().misses < 10
    each = np.array(list(map(privacy.epsilon_after, rates.tolist(), steps.tolist())))
    assert largest == each.max()
    assert privacy.epsilons(rates, steps, largest).tolist() == each.tolist()
    assert privacy.within_budget(rates, steps).tolist() == (each <= 1).tolist()


def test_pld_is_exact_for_the_highest_of_many_clients_and_bounds_the_rest():
    privacy, steps = DPSGD(noise=40, accountant="pld"), np.arange(1, 2 * MAX_PAIRS_BY_PLD)
    rates = np.ones(len(steps))
    largest = privacy.largest_epsilon(rates, steps)
    found = privacy.epsilons(rates, steps, largest)
    assert found[-1] == largest == pytest.approx(by_library(1, 40, 31, dp_accounting.pld.PLDAccountant), 1e-4)
    assert found[0] == by_library(1, 40, 1) > privacy.epsilon_after(1, 1)


def test_the_noise_suits_the_worst_client_whichever_that_is():
    # At little noise, one step on all rows costs more than many on a few, although q√steps is smaller.
    rates, steps = np.array([1, 0.011]), np.array([1, 10_000])
    for epsilon in (1, 8):
        noise = DPSGD(epsilon=epsilon).with_noise_for(rates, steps).noise
        spent = [by_library(*pair) for pair in zip(rates, [noise] * 2, steps.tolist(), strict=True)]
        assert epsilon * 0.998 < max(spent) <= epsilon


@pytest.mark.parametrize(
    "changes",
    [
        {"local_steps": None, "local_epochs": 1},
        {"per_round": 2, "work_factor": [1, 2, 0.5, 1], "client_dropout": 0.3},
        {"straggler_share": 0.5, "stragglers": "partial"},
        {"speed": [1, 2, 9, 9], "deadline": 3, "stragglers": "partial"},
        {"algorithm": "fedbuff:buffer=2", "speed": [1, 2, 5, 9]},
    ],
)
def test_each_clients_epsilon_is_that_of_the_steps_that_it_took(changes, steps_taken):
    result = run(**job(privacy="dp-sgd:noise=4", rounds=4, **changes))
    table = result.clients
    assert table["sampling_rate"].tolist() == [2 / size for size in SIZES]
    assert table["steps"].tolist() == [steps_taken[client] for client in range(4)]
    expected = [by_library(2 / n, 4, steps_taken[k]) for k, n in enumerate(SIZES)]
    assert table["epsilon"].tolist() == pytest.approx(expected, 1e-8)
    assert result.summary["epsilon"] == result.metrics["epsilon"].iloc[-1] == table["epsilon"].max()


@pytest.mark.parametrize("algorithm", ["fedavg", "fedbuff:buffer=1"])
def test_a_late_update_counts(algorithm):
    result = run(
        **job(privacy="dp-sgd:noise=4", rounds=9, speed=[1, 9, 9, 9], deadline=1, algorithm=algorithm)
    )
    assert result.clients["steps"][0] == 3 * result.summary["late_clients"] > 0


def test_a_round_that_diverged_counts(tmp_path):
    with pytest.raises(widefed.Diverged):
        run(**job(privacy="dp-sgd:noise=4", lr=1e200, weight_decay=1, rounds=2, out=tmp_path))
    summary = widefed.load(tmp_path, model=Point()).summary
    assert (summary["rounds"], summary["epsilon"]) == (0, by_library(1, 4, 3))


def test_epsilon_alone_is_spent_by_the_worst_client_in_the_last_round():
    result = run(**job(privacy="dp-sgd:epsilon=2", rounds=3))
    noise = result.summary["noise"]
    assert f"noise={noise},epsilon=2" in result.settings["privacy"]
    assert 1.995 < by_library(1, noise, 9) == result.summary["epsilon"] <= 2
    assert (result.clients["steps"].tolist(), result.summary["exhausted_clients"]) == ([9] * 4, 0)


@pytest.mark.filterwarnings("ignore:.*dropped out")
def test_the_noise_is_for_the_rounds_that_a_client_expects():
    result = run(**job(privacy="dp-sgd:epsilon=2", rounds=8, per_round=2, client_dropout=0.5))
    assert by_library(1, result.summary["noise"], 6) == pytest.approx(2, abs=0.005)
    assert result.summary["epsilon"] <= 2


@pytest.mark.parametrize("changes", [{}, {"per_round": 1}, {"algorithm": "fedbuff:buffer=2"}])
def test_clients_stop_at_their_budgets_and_then_the_run_does(changes, steps_taken):
    result = run(**job([2, 3, 4], privacy="dp-sgd:noise=4,epsilon=2", rounds=99, **changes))
    for client, rate in enumerate([1, 2 / 3, 2 / 4]):
        assert by_library(rate, 4, steps_taken[client]) <= 2 < by_library(rate, 4, steps_taken[client] + 1)
    assert (result.summary["stopped_by"], result.summary["empty_rounds"]) == ("budget", 0)
    assert "because every client had spent its privacy budget. To train for longer" in cautions(result)[0]


def test_a_client_that_cannot_afford_one_step_takes_none():
    result = run(**job([2, 200], privacy="dp-sgd:noise=2,epsilon=1"))
    assert result.clients["steps"].tolist() == [0, 3]
    assert "Clients that spent their privacy budget before the last round: 1." in cautions(result)
    with pytest.raises(widefed.InputError, match="a single step spends at least"):
        run(**job([2], privacy="dp-sgd:noise=2,epsilon=1"))


def test_a_resumed_run_continues_the_count(tmp_path):
    plan = job(privacy="dp-sgd:noise=4,epsilon=2,seeded=true", per_round=2)
    run(**plan, rounds=4, out=tmp_path)
    widefed.resume(
        tmp_path, rounds=10, progress=False, **{key: plan[key] for key in ("model", "loss", "data")}
    )
    straight = run(**plan, rounds=10)
    assert straight.summary["exhausted_clients"]
    assert_same_run(tmp_path, straight)


class Chooses(FedAvg):
    def select(self, server, clients):
        return clients.sample(2)


def killed_and_resumed(folder, **plan):
    """The folder is left with round 1's checkpoint and three rounds' metrics, as a kill can leave it."""
    checkpoint = folder / "checkpoint.safetensors"
    objects = {key: plan[key] for key in ("model", "loss", "data")} | {"progress": False}
    if isinstance(plan.get("algorithm"), FedAvg):
        objects["algorithm"] = plan["algorithm"]
    run(**plan, rounds=1, out=folder)
    assert not len(load_file(checkpoint)["run/secret"])
    first = checkpoint.read_bytes()
    widefed.resume(folder, rounds=3, **objects)
    checkpoint.write_bytes(first)
    return widefed.resume(folder, rounds=9, **objects)


@pytest.mark.parametrize("limit", ["", ",epsilon=3"])
@pytest.mark.parametrize("changes", [{}, {"per_round": 2}, {"algorithm": "fedbuff:buffer=2"}])
def test_rounds_that_a_kill_lost_count_because_their_noise_is_drawn_again(
    tmp_path, steps_taken, changes, limit
):
    result = killed_and_resumed(tmp_path, **job([3, 3, 3, 4], privacy=f"dp-sgd:noise=4{limit}", **changes))
    assert result.clients["steps"].tolist() == [steps_taken[client] for client in range(4)]
    spent = max(map(by_library, result.clients["sampling_rate"], [4] * 4, result.clients["steps"].tolist()))
    assert pytest.approx(spent, 1e-8) == result.summary["epsilon"] <= (3 if limit else math.inf)


def test_lost_rounds_count_for_every_client_if_an_algorithm_chose_their_cohorts(tmp_path, steps_taken):
    result = killed_and_resumed(tmp_path, **job(privacy="dp-sgd:noise=4", algorithm=Chooses()))
    assert all(result.clients["steps"] >= [steps_taken[client] for client in range(4)])


def test_lost_rounds_cost_nothing_if_the_seed_repeats_them(tmp_path):
    plan = job(privacy="dp-sgd:noise=4,seeded=true")
    killed_and_resumed(tmp_path, **plan)
    assert_same_run(tmp_path, run(**plan, rounds=9))


def test_a_budget_that_lost_rounds_spent_is_reported_in_full(tmp_path):
    result = killed_and_resumed(tmp_path, **job([2], privacy="dp-sgd:noise=4,epsilon=3.5"))
    assert len(result.metrics) == 1
    assert spent_epsilon(result) == by_library(1, 4, 9) > result.metrics["epsilon"][0]


def test_an_unfinished_run_states_no_guarantee_that_it_has_outgrown(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(**job(privacy="dp-sgd:noise=4"), rounds=2, out=tmp_path, callbacks=[lambda _: 1 / 0])
    result = widefed.load(tmp_path, model=Point())
    assert "differentially private" not in result.summary["privacy_statement"]
    assert spent_epsilon(result) == pytest.approx(by_library(1, 4, 3))


@pytest.mark.parametrize(
    ("parameters", "is_private", "words"),
    [
        ("noise=4", True, "against adding or removing any one training row"),
        ("noise=4,delta=0.1", True, "δ is not below 1/32"),
        ("noise=4,seeded=true", False, "not private: its noise"),
        ("noise=0", False, "adds no noise"),
    ],
)
def test_the_summary_states_what_is_protected(parameters, is_private, words):
    result = run(**job(privacy=f"dp-sgd:{parameters}"))
    assert result.summary["private"] == is_private
    assert words in result.summary["privacy_statement"]
    assert math.isinf(result.metrics["epsilon"][0]) == (parameters == "noise=0")
