"""Algorithms that choose their cohort, and stragglers that are drawn in each round."""

import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import assert_same_model, exactly, pushing, random_clients, run, seeded
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import FedAvg, FedPer, PowerOfChoice
from widefed.algorithms.views import Server
from widefed.federated.stragglers import Stragglers

pytestmark = pytest.mark.usefixtures("without_reports")
DATA = random_clients([5, 9, 0, 3, 7, 4])
NET = seeded(lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)).double())
JOB = {"model": NET, "data": DATA, "batch_size": "full", "lr": 0.5, "per_round": 2, "executor": "reference"}
CALLS = itertools.count()
MODEL_BYTES = 8 * 43
PRIVATE = "gaussian:noise=1,clip=1"


def selecting(rule, base=FedAvg):
    return type("Rule", (base,), {"select": lambda self, server, clients: rule(server, clients)})()


def units(count, rows=1):
    """Each client moves a weight of its own, by 1 in each step."""
    return pushing(*np.eye(count).tolist(), rows=rows) | {"executor": "reference"}


@pytest.mark.parametrize("stale", [False, True])
def test_power_of_choice_matches_a_plain_loop(executor, stale):
    net, holding = copy.deepcopy(NET), [0, 1, 3, 4, 5]
    size, last = (4 if stale else 2), dict.fromkeys(holding, np.inf)
    job = JOB | {"algorithm": f"power-of-choice:candidates=9,stale={stale}", "per_round": size}
    first = run(**job, weight_decay=0, rounds=1) if stale else None
    expected = []
    for left_out in holding if stale else [None]:  # Under rpow-d, all tie in the first round.
        net, last = copy.deepcopy(NET), dict.fromkeys(holding, np.inf)
        for number in range(4):
            now = {k: F.cross_entropy(net(DATA[k][0]), DATA[k][1]) for k in holding}
            ranks = last if stale else {k: loss.item() for k, loss in now.items()}
            cohort = sorted(holding, key=lambda k: (-ranks[k], k == left_out))[:size]
            last |= {k: now[k].item() for k in cohort}
            net.zero_grad()
            (sum(now[k] for k in cohort) / size).backward()
            torch.optim.SGD(net.parameters(), 0.5).step()
            if not number and first and not torch.allclose(net[0].weight, first.model[0].weight):
                break
        else:
            expected.append(net)
    result = run(**job | {"executor": executor}, rounds=4)
    assert len(expected) == 1
    assert_same_model(result.model, expected[0], 1e-12)
    asked = 0 if stale else 5
    assert set(result.metrics["bytes_down"]) == {max(asked, size) * MODEL_BYTES}
    assert set(result.metrics["bytes_up"]) == {size * MODEL_BYTES + asked * 8}


def test_power_of_choice_draws_by_size_and_breaks_ties_at_random():
    class Tied:
        cohort_size, examples = 1, torch.tensor([1.0, 0.0, 3.0])

        def loss(self, ids):
            return torch.ones(len(ids))

    def share_of_the_largest(rule):
        picks = seeded(lambda: torch.cat([rule.select(Server(*[None] * 6), Tied()) for _ in range(2000)]))
        assert 1 not in picks
        return (picks == 2).double().mean().item()

    assert share_of_the_largest(PowerOfChoice(candidates=1)) == pytest.approx(0.75, abs=0.04)
    assert share_of_the_largest(PowerOfChoice(candidates=2)) == pytest.approx(0.5, abs=0.04)


def test_a_rule_sees_the_clients_as_they_are():
    seen = {}

    def rule(server, clients):
        names = "ids", "examples", "label_counts", "last_round", "last_loss"
        seen[server.round] = {name: getattr(clients, name).tolist() for name in names}
        seen[server.round]["loss"] = clients.loss([4, 2, 0, 4]).tolist()
        return [server.round - 1, 4]

    result = run(**JOB, algorithm=selecting(rule), rounds=2)
    first, fifth = (F.cross_entropy(NET(DATA[k][0]), DATA[k][1]).item() for k in (0, 4))
    assert seen[1]["ids"] == list(range(6))
    assert seen[1]["examples"] == [5, 9, 0, 3, 7, 4]
    assert seen[1]["label_counts"] == [y.bincount(minlength=3).tolist() for _, y in DATA]
    assert seen[1]["loss"] == exactly([fifth, 0, first, fifth])
    assert seen[2]["last_round"] == [1, 0, 0, 0, 1, 0]
    assert seen[2]["last_loss"] == exactly([first, np.inf, np.inf, np.inf, fifth, np.inf])
    assert result.metrics["bytes_down"].tolist() == [3 * MODEL_BYTES, 4 * MODEL_BYTES]


def test_a_client_with_layers_of_its_own_reports_the_loss_with_them():
    seen = {}

    def rule(server, clients):
        seen[server.round] = clients.loss([1]).item()
        return [0, 1]

    before = run(**JOB, algorithm=selecting(rule, FedPer))
    run(**JOB, algorithm=selecting(rule, FedPer), rounds=2)
    own = before.personal_model(before.clients["client"][1])
    assert seen[2] == exactly(F.cross_entropy(own(DATA[1][0]), DATA[1][1]).item())


def test_the_inherited_rule_gives_fedavgs_cohorts():
    inherited = selecting(lambda server, clients: FedAvg().select(server, clients))
    assert_same_model(run(**JOB, algorithm=inherited, rounds=4).model, run(**JOB, rounds=4).model)


@pytest.mark.parametrize("form", [list, set, np.array, torch.tensor, lambda ids: list(torch.tensor(ids))])
def test_ids_may_come_in_any_usual_form(form):
    result = run(**units(4), algorithm=selecting(lambda server, clients: form([3, 1])))
    assert result.model.x.tolist() == [0, 0.5, 0, 0.5]


def test_asking_for_losses_takes_simulated_time_and_the_model_is_sent_once():
    def rule(server, clients):
        clients.loss([0, 1])
        return [0]

    # The slower answer takes 24/8 + 5/1 s. Client 0 then trains for 5/10 s, and uploads for 24/12 s.
    job = units(3, rows=5) | {"speed": [10, 1, 0.1], "bandwidth": [12, 8, 1]}
    assert run(**job, algorithm=selecting(rule)).summary["simulated_seconds"] == 8 + 2.5


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda server, clients: [1, 1], "id 1 more than once"),
        (lambda server, clients: [-1], "id -1, but ids run from 0 to 5"),
        (lambda server, clients: [server.round], "id 9, but ids run from 0 to 5"),
        (lambda server, clients: clients.ids, "6 ids, but per_round is 2"),
        (lambda server, clients: clients.examples > 6, "mask in place of ids"),
        (lambda server, clients: [0.5], "float64 values"),
        (lambda server, clients: clients.examples.topk(2), "flat tensor, array or list"),
        (lambda server, clients: None, "returned None"),
        (lambda server, clients: clients.loss([6]), "clients.loss was given the id 6"),
        (lambda server, clients: server.weights.zero_()[:0], "changes its arguments"),
        (lambda server, clients: [next(CALLS) % 2], "would not repeat"),
    ],
)
def test_a_wrong_answer_is_refused_before_training(rule, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**JOB, algorithm=selecting(rule), rounds=9)


def test_a_wrong_answer_that_the_dry_run_misses_names_its_round():
    with pytest.raises(widefed.RunError, match=r"Round 3: Rule\.select returned the id 0 more than once"):
        run(**JOB, algorithm=selecting(lambda server, clients: [0] * (1 + (server.round == 3))), rounds=9)


def test_a_changed_rule_does_not_resume(tmp_path):
    run(**JOB, algorithm=selecting(lambda server, clients: [0, 1]), out=tmp_path)
    with pytest.raises(widefed.InputError, match="algorithm"):
        widefed.resume(tmp_path, rounds=2, model=NET, data=DATA, algorithm=selecting(lambda *_: [0, 3]))


def test_stragglers_do_fewer_whole_epochs_or_are_dropped(executor):
    job = units(20, rows=4) | {
        "batch_size": 2,
        "local_epochs": 4,
        "straggler_share": 0.9,
        "executor": executor,
    }
    partial = run(**job, stragglers="partial", server_lr=20)
    steps, dropped = partial.model.x.detach().round(), run(**job, algorithm="fedprox:mu=0")
    assert (steps == 8).sum() == 2
    assert set(steps.tolist()) == {2, 4, 6, 8}
    assert dropped.model.x.tolist() == exactly((4.0 * (steps == 8)).tolist())
    assert [each.metrics.loc[0, "late"] for each in (partial, dropped)] == [0, 18]
    # The loss at step s is −s, so the mean shows which steps were counted.
    assert partial.metrics.loc[0, "train_loss"] == pytest.approx(
        -(steps * (steps - 1) / 2).sum() / steps.sum()
    )


@given(st.integers(1, 100), st.integers(0, 30), st.integers(1, 12), st.integers(1, 4), st.integers(0, 99))
def test_the_share_is_exact_and_a_straggler_does_some_but_not_all_epochs(percent, size, epochs, unit, seed):
    stragglers = Stragglers(percent / 100, partial=True, units=np.full(60, unit))
    slow, steps = stragglers.draw(2 * np.arange(size), np.full(60, epochs * unit), seed, 1)
    assert len(set(slow)) == len(slow) == percent * size // 100
    assert not (slow % 2).any()
    assert set(steps / unit) <= set(range(1, max(epochs, 2)))


def test_stragglers_change_by_round_and_fednova_knows_their_steps():
    job = units(4) | {"local_steps": 9, "straggler_share": 0.75, "stragglers": "partial"}
    once, twice = (run(**job, rounds=rounds).model.x for rounds in (1, 2))
    assert not torch.equal(twice, 2 * once)
    assert run(**job, algorithm="fednova").model.x.tolist() == exactly([once.mean().item()] * 4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            {"algorithm": "power-of-choice", "privacy": PRIVATE},
            "sampled in secret, but power-of-choice chooses",
        ),
        ({"algorithm": "power-of-choice+fedbuff"}, "fedbuff samples one client"),
        ({"algorithm": "power-of-choice:candidates=1"}, "Raise candidates"),
        ({"straggler_share": 0.5, "privacy": PRIVATE}, "who else is in the cohort"),
        ({"straggler_share": 0.5, "algorithm": "fedbuff"}, "share of each round's cohort"),
        ({"straggler_share": 0.5, "speed": 3}, "one or the other"),
        ({"straggler_share": 0.4}, "is no client"),
        ({"straggler_share": 1}, "every client would be dropped"),
        ({"straggler_share": 0.5, "stragglers": "partial"}, "cannot take fewer"),
        ({"stragglers": "partial"}, "needs a deadline or a straggler_share"),
    ],
)
def test_what_would_break_a_promise_is_refused(settings, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**JOB, **settings)
