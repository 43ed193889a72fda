"""Robust aggregators against their definitions, and the faulty clients that try them."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from helpers import assert_same_model, exactly, pushing, random_clients, run
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import widefed
from widefed.algorithms.robust import GeometricMedian, Krum, Median, TrimmedMean

RULES = [Median(), TrimmedMean(0.3), Krum(), Krum(3, keep=4), GeometricMedian()]
SEEDS = st.integers(0, 10**6)


def updates_from(seed, count, length=4):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(count, length)))


@pytest.mark.parametrize(
    ("aggregate", "updates", "expected"),
    [
        ("median", [(1, 9), (2, 0), (4, 5), (100, 6)], (3, 5.5)),
        ("trimmed-mean", [(1,), (2,), (6,), (-50,), (70,)], (3,)),
        # With one faulty of five, a score sums the two nearest: 10, 5, 13, 65 and 17,000 or so.
        ("krum:faulty=1", [(0,), (1,), (3,), (7,), (100,)], (1,)),
        ("krum:faulty=1,keep=2", [(0,), (1,), (3,), (7,), (100,)], (0.5,)),
        # Where the diagonals of a convex quadrilateral cross.
        ("geometric-median", [(0, 0), (4, 4), (0, 2), (2, 0)], (1, 1)),
    ],
)
def test_each_rule_by_hand(aggregate, updates, expected):
    x = run(**pushing(*updates), aggregate=aggregate, chunk_size=2).model.x
    assert x.tolist() == pytest.approx(expected, abs=1e-8)


@given(seed=SEEDS, count=st.integers(1, 14))
def test_median_and_trimmed_mean_are_numpys_and_scipys(seed, count):
    updates = updates_from(seed, count)
    assert Median().combine(updates).tolist() == exactly(np.median(updates, 0))
    assert TrimmedMean(0.25).combine(updates).tolist() == exactly(scipy.stats.trim_mean(updates, 0.25))


@given(seed=SEEDS, count=st.integers(5, 12), faulty=st.integers(0, 1))
def test_krum_is_its_definition(seed, count, faulty):
    updates = updates_from(seed, count)
    scores = [
        sum(sorted(float((u - v).square().sum()) for v in updates)[1 : count - faulty - 1]) for u in updates
    ]
    assert torch.equal(Krum(faulty).combine(updates), updates[np.argmin(scores)])


@given(seed=SEEDS, count=st.integers(1, 9), length=st.integers(1, 4))
def test_no_search_finds_a_smaller_sum_of_distances_than_the_geometric_median(seed, count, length):
    updates = updates_from(seed, count, length)

    def total(point):
        return np.linalg.norm(updates.numpy() - point, axis=1).sum()

    found = GeometricMedian().combine(updates).numpy()
    assert total(found) <= scipy.optimize.minimize(total, found, method="Nelder-Mead").fun + 1e-5


@pytest.mark.parametrize("rule", RULES, ids=str)
@given(
    seed=SEEDS,
    scale=st.sampled_from([1e3, 1e15, 1e37]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_three_wild_updates_of_ten_cannot_carry_a_rule_away(rule, seed, scale, dtype):
    honest = 5 + updates_from(seed, 7)
    wild = scale * updates_from(seed + 1, 3).abs()
    result = rule.combine(torch.cat([wild, honest]).to(dtype))
    assert (result - honest.mean(0)).norm() <= 2 * (honest - honest.mean(0)).norm(dim=1).max()


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("count", [1, 2, 10])
def test_updates_that_agree_are_the_result(rule, count):
    update = updates_from(0, 1)
    assert rule.combine(update.expand(count, -1)).tolist() == exactly(update[0].tolist())


def test_a_trimmed_mean_cuts_as_many_when_a_client_is_late():
    job = pushing((1,), (2,), (3,), (4,), (900,)) | {"speed": [0.1, 1, 1, 1, 1], "deadline": 2}
    assert run(**job, aggregate="trimmed-mean").model.x.item() == exactly(3.5)


def test_buffers_take_the_median_under_a_robust_rule():
    data = [(torch.full((2, 1), value), torch.zeros(2, 1)) for value in (1.0, 2.0, 900.0)]
    norm = run(model=nn.BatchNorm1d(1, momentum=1.0), data=data, aggregate="krum", lr=0).model
    assert norm.running_mean.item() == 2


def test_sign_flips_are_as_many_as_asked_and_named():
    job = pushing(*np.eye(10).tolist()) | {"server_lr": 10}
    result = run(**job, faults="sign-flip:share=0.3,scale=2", rounds=2)
    assert result.clients["faulty"].sum() == 3
    assert result.model.x.tolist() == exactly([-4 if faulty else 2 for faulty in result.clients["faulty"]])
    # Two of each cohort, but not the same two.
    x = run(**job, faults="sign-flip:per_round=2", rounds=8).model.x
    assert x.sum().item() == exactly(8 * (8 - 2))
    assert (x < 7).sum() > 2


def test_noise_has_the_deviation_asked_for():
    x = run(**pushing(*[[0.0] * 5000] * 2), faults="noise:deviation=3,share=0.5", server_lr=2).model.x
    assert x.std().item() == pytest.approx(3, rel=0.03)


def test_flipping_labels_is_training_on_flipped_labels(executor):
    data = random_clients([9, 14, 9, 5], classes=4)
    job = {"model": "linear", "rounds": 3, "batch_size": 4, "dtype": "float64", "executor": executor}
    result = run(**job, data=data, faults="label-flip:share=0.5")
    flipped = [
        (x, 3 - y if faulty else y) for (x, y), faulty in zip(data, result.clients["faulty"], strict=True)
    ]
    assert_same_model(result.model, run(**job, data=flipped).model, 1e-12)


def test_on_mnist_two_flippers_of_ten_break_the_mean_and_no_robust_rule(mnist_folder):
    job = {
        "data": "mnist",
        "model": "mlp1",
        "clients": 100,
        "rounds": 40,
        "eval_every": 40,
        "progress": False,
    }
    clean = widefed.run(**job).summary["test_accuracy"]
    rules = ["mean", "median", "trimmed-mean", "krum", "geometric-median"]
    attacked = widefed.sweep(**job, faults="sign-flip:per_round=2,scale=10", vary={"aggregate": rules}).runs
    assert clean > 0.94
    assert not attacked["test_accuracy"][0] > 0.2
    assert (attacked["test_accuracy"][1:] > clean - 0.03).all(), (clean, attacked["test_accuracy"])
