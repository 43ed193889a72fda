"""The formulas against values by hand and each other, and those on quadratics against the engine."""

import math
import pickle

import numpy as np
import pytest
import torch
from helpers import exactly
from hypothesis import given
from hypothesis import strategies as st

import widefed
from widefed import theory
from widefed.data.problems import ProblemInstance, Quadratic

KNOWN = {"L": 2, "sigma": 3, "zeta": 5, "distance": 7, "clients": 4, "local_steps": 10}
LECTURE = [[[2.0]], [[4.0]]], [[1.0], [5.0]], [1, 1]
SIZES = st.floats(-3, 3).map(lambda power: 10**power)
COUNTS = st.integers(1, 1000)
PROBLEMS = st.fixed_dictionaries(
    {
        "L": SIZES,
        "sigma": SIZES | st.just(0),
        "zeta": SIZES | st.just(0),
        "distance": SIZES,
        "clients": COUNTS,
        "local_steps": COUNTS,
    }
)


def test_each_term_by_hand():
    bound = theory.convex_bound(**KNOWN, rounds=100, lr=0.01)
    assert list(bound.terms.values()) == exactly([49 / 20, 0.0225, 0.072, 9])
    assert (bound, bound.applies) == (exactly(11.5445), True)
    assert not theory.convex_bound(**KNOWN, rounds=100, lr=0.126).applies
    assert theory.convex_bound(**KNOWN, rounds=100, lr=1e200) == math.inf
    assert pickle.loads(pickle.dumps(bound)).terms == bound.terms
    assert theory.drift_bound(L=2, sigma=3, zeta=5, local_steps=10, lr=0.01) == exactly(0.036 + 4.5)
    one_round = theory.round_bound(
        L=2, sigma=3, clients=4, local_steps=10, lr=0.01, start_distance=3, end_distance=2, drift=0.5
    )
    assert list(one_round.terms.values()) == exactly([25, 0.0225, 1])
    assert theory.synchronous_bound(L=2, sigma=3, distance=7, clients=4, steps=1000, lr=0.01) == exactly(
        2.4725
    )
    tuned = theory.tuned_bound(L=1, sigma=8, zeta=27, distance=1, clients=16, local_steps=1, rounds=64)
    assert list(tuned.terms.values()) == exactly([1 / 32, 0.5, 5 * 4 / 16, 19 * 9 / 16])
    nonconvex = theory.nonconvex_bound(
        L=2, sigma=3, beta=2, kappa=5, gap=7, weights=[1, 3], local_steps=10, rounds=100, lr=0.01
    )
    assert list(nonconvex.terms.values()) == exactly([2.8, 0.72 * 10 / 16, 0.1944, 10.8])
    assert (nonconvex.applies, theory.nonconvex_limit(L=2, beta=2, local_steps=10)) == (
        False,
        exactly(1 / 120),
    )
    assert theory.nonconvex_rate(clients=10, local_steps=4, rounds=250) == exactly(0.1)


@pytest.mark.parametrize(
    ("changes", "lr"),
    [
        ({}, 0.25),
        ({"sigma": 10, "clients": 1}, 1 / 400),
        ({"sigma": 10, "clients": 10**6}, (1 / 640_000) ** (1 / 3)),
        ({"zeta": 10}, (1 / 2_560_000) ** (1 / 3)),
    ],
)
def test_the_lr_is_the_least_of_four_and_a_zero_denominator_sets_no_limit(changes, lr):
    known = {"L": 1, "sigma": 0, "zeta": 0, "distance": 1, "clients": 4, "local_steps": 4, "rounds": 400}
    assert theory.convex_rate(**known | changes) == exactly(lr)


@given(known=PROBLEMS, rounds=COUNTS)
def test_the_final_form_is_the_theorem_at_its_lr_within_its_constants(known, rounds):
    at_lr = theory.convex_bound(**known, rounds=rounds, lr=theory.convex_rate(**known, rounds=rounds))
    assert at_lr.applies
    assert at_lr * (1 - 1e-12) <= theory.tuned_bound(**known, rounds=rounds) <= 100 * at_lr


@given(known=PROBLEMS, epsilon=SIZES, lr=st.none() | SIZES)
def test_the_rounds_needed_are_the_fewest(known, epsilon, lr):
    def bound(rounds):
        return (
            theory.convex_bound(**known, rounds=rounds, lr=lr)
            if lr
            else theory.tuned_bound(**known, rounds=rounds)
        )

    rounds = theory.convex_rounds(**known, epsilon=epsilon, lr=lr)
    assert bound(1e18) > epsilon if math.isinf(rounds) else bound(rounds) <= epsilon
    assert not 1 < rounds < 1e12 or bound(rounds - 1) > epsilon


def test_the_nonconvex_rounds_by_hand():
    # Without noise or drift the bound is 4·gap/(ηT), and η is at most 1/6 here.
    known = {"L": 1, "sigma": 0, "beta": 2, "kappa": 0, "gap": 1, "clients": 100, "local_steps": 1}
    assert theory.nonconvex_rounds(**known, epsilon=0.7, lr=0.1) == 58
    assert theory.nonconvex_rounds(**known, epsilon=0.7) == 35
    assert theory.nonconvex_rounds(**known | {"sigma": 100}, epsilon=0.7, lr=0.1) == math.inf


def test_free_steps_grow_as_the_root_of_the_gradients_on_iid_data_and_the_fourth_root_otherwise():
    def free(zeta, clients, gradients):
        return theory.free_local_steps(
            L=1, sigma=2, zeta=zeta, distance=1, clients=clients, gradients=gradients
        )

    assert [free(0, 10, 1e8), free(0, 10, 16e8), free(0, 20, 1e8)] == exactly([200, 800, 50])
    assert [free(4, 10, 4e8), free(4, 10, 64e8), free(4, 20, 4e8)] == exactly([10, 20, 5])


@pytest.mark.parametrize(
    ("steps", "point"), [(1, 3.666667), (2, 3.618182), (5, 3.485862), (10, 3.312581), (100, 3.000027)]
)
def test_the_two_clients_fixed_points_from_lists_arrays_or_tensors(steps, point):
    for kind in (list, np.array, torch.tensor):
        assert theory.fixed_point(*map(kind, LECTURE), lr=0.05, local_steps=steps) == pytest.approx(
            [point], abs=1e-6
        )


def test_the_stability_limit_by_hand():
    # One step is gradient descent, on a curvature of 3. With two, the mean of (1 − 2η)² and (1 − 4η)² is 1 at
    # 0.6.
    hessians, _, weights = LECTURE
    assert theory.stability_limit(hessians, weights, local_steps=1) == exactly(2 / 3)
    assert theory.stability_limit(hessians, weights, local_steps=1, server_lr=10) == exactly(2 / 30)
    assert theory.stability_limit(hessians, weights, local_steps=2) == exactly(0.6)


@pytest.mark.parametrize("seed", range(6))
def test_the_engine_ends_at_the_fixed_point_below_the_stability_limit_and_diverges_above(seed):
    problem = Quadratic(sigma=0, mismatch=0.8, dim=3, condition=3, rows=2, seed=seed)
    instance, factors, server_lr = (
        ProblemInstance(problem, 4),
        [1, 1, 2, 3] if seed % 2 else [1] * 4,
        [1, 0.7, 1.6][seed % 3],
    )
    clients, work = (instance.hessians, [1] * 4), {"local_steps": (seed + 1) * np.array(factors)}
    limit = theory.stability_limit(*clients, **work, server_lr=server_lr)
    job = {
        "data": str(problem),
        "clients": 4,
        "local_steps": seed + 1,
        "work_factor": factors,
        "server_lr": server_lr,
    }
    lrs = [0.3 * limit, 0.98 * limit, 1.02 * limit]
    below = theory.contraction(*clients, **work, lr=lrs[1], server_lr=server_lr)
    rounds = max(150, math.ceil(-22 / math.log(below)))
    sweep = widefed.sweep(
        **job, batch_size="full", rounds=rounds, eval_every=rounds, vary={"lr": lrs}, progress=False
    )
    for lr, result in zip(lrs[:2], sweep.results, strict=False):
        point = theory.fixed_point(instance.hessians, instance.centres, [1] * 4, **work, lr=lr)
        assert result.model.w.tolist() == pytest.approx(point, abs=1e-8)
        assert seed == 0 or np.linalg.norm(point - instance.optimum) > 0.01
    assert sweep.results[2].model.w.abs().max() > 1e4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.convex_bound(**KNOWN, rounds=0, lr=0.1), "rounds should be at least 1"),
        (lambda: theory.convex_bound(**KNOWN, rounds=1, lr=0), "lr should be above 0"),
        (lambda: theory.convex_rate(**KNOWN | {"sigma": math.nan}, rounds=1), "sigma should be at least 0"),
        (lambda: theory.fixed_point(LECTURE[0], [1, 5], [1, 1], lr=0.1, local_steps=1), r"shape \[2, 1\]"),
        (
            lambda: theory.fixed_point(np.zeros((2, 1, 1)), *LECTURE[1:], lr=0.1, local_steps=1),
            "no single fixed point",
        ),
    ],
)
def test_numbers_that_no_theorem_allows_are_refused(call, message):
    with pytest.raises(widefed.InputError, match=message):
        call()
