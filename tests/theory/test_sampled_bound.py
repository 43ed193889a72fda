"""The bounds for sampled cohorts, against enumeration and FedAvg's exact moments on quadratics."""

import itertools
import math

import numpy as np
import pytest

from widefed import InputError, theory

KNOWN = {"L": 2, "sigma": 1, "beta": 1.5, "kappa": 3, "gap": 5, "local_steps": 4}


@pytest.mark.parametrize("per_round", [1, 2, 5, 6])
def test_the_sampling_variance_is_that_over_every_possible_cohort(per_round):
    values = np.random.default_rng(0).normal(size=6)
    means = [np.mean(cohort) for cohort in itertools.combinations(values, per_round)]
    share = theory.sampling_variance(clients=6, per_round=per_round)
    assert share * values.var() == pytest.approx(np.var(means))


def test_the_terms_by_hand_and_with_every_client():
    bound = theory.sampled_bound(**KNOWN, clients=5, per_round=2, rounds=50, lr=0.01)
    assert list(bound.terms.values()) == pytest.approx([10, 0.04, 0.0072, 0.5184, 2.16])
    whole = theory.sampled_bound(**KNOWN, clients=5, per_round=5, rounds=50, lr=0.01)
    assert whole == theory.nonconvex_bound(**KNOWN, clients=5, rounds=50, lr=0.01)
    with pytest.raises(InputError, match="at most clients"):
        theory.sampled_bound(**KNOWN, clients=5, per_round=6, rounds=50, lr=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_the_exact_expectation_on_unequal_quadratics_is_within_the_bound(seed):
    # F_k = h_k·x²/2 + t_k·x with some h_k negative. A cohort's round is x ← ax + b, so E x and E x² recur.
    rng = np.random.default_rng(seed)
    clients, steps, rounds = int(rng.integers(2, 6)), int(rng.integers(1, 6)), 2000
    shape = {"clients": clients, "per_round": int(rng.integers(1, clients)), "local_steps": steps}
    h, t = rng.normal(size=(2, clients))
    h, t = h - h.mean() + 1, t - t.mean()
    beta = math.sqrt(np.mean(h**2) + 0.5)
    kappa = math.sqrt(np.mean(t**2) + np.mean(h * t) ** 2 / 0.5)
    known = {"L": np.abs(h).max(), "beta": beta, **shape}
    lr = theory.sampled_limit(**known)
    slopes = (1 - lr * h) ** steps
    cohorts = np.array(list(itertools.combinations(range(clients), shape["per_round"])))
    a, b = slopes[cohorts].mean(1), ((slopes - 1) * t / h)[cohorts].mean(1)
    step = np.mean([[a * a, 2 * a * b, b * b], [0 * a, a, b], [0 * a, 0 * a, 1 + 0 * a]], 2)
    moments, total = np.ones(3), 0
    for _ in range(rounds):
        moments, total = step @ moments, total + moments[0]
    bound = theory.sampled_bound(**known, sigma=0, kappa=kappa, gap=0.5, rounds=rounds, lr=lr)
    assert bound.applies
    assert total / rounds <= bound


def test_the_rate_is_near_the_best_and_the_rounds_are_the_fewest():
    known = KNOWN | {"clients": 20, "per_round": 3}

    def bound(rounds, lr=None):
        return theory.sampled_bound(
            **known, rounds=rounds, lr=lr or theory.sampled_rate(**known, rounds=rounds)
        )

    rounds = theory.nonconvex_rounds(**known, epsilon=0.1)
    assert theory.nonconvex_rounds(**KNOWN, clients=20, epsilon=0.1) < rounds
    assert theory.sampled_rounds(**known, epsilon=0.1) == rounds
    assert bound(rounds).applies
    assert bound(rounds) <= 0.1 < bound(rounds - 1)
    assert bound(rounds) < 1.01 * min(bound(rounds, lr) for lr in np.geomspace(1e-6, 1e-2, 200))
    assert theory.nonconvex_rounds(**known | {"kappa": math.inf}, epsilon=0.1) == math.inf


PAPER = {"L": 2, "sigma": 1, "zeta": 3, "gap": 5, "local_steps": 4, "clients": 5, "per_round": 2}


def test_the_published_terms_and_conditions_by_hand():
    bound = theory.participation_bound(**PAPER, rounds=50, lr=0.01, server_lr=0.5)
    assert list(bound.terms.values()) == pytest.approx([20, 0.02, 0.0096, 1.3824, 1.62])
    assert bound.applies
    assert not theory.participation_bound(**PAPER, rounds=50, lr=0.01).applies
    limits = [theory.participation_limit(L=2, local_steps=4, server_lr=each) for each in (0.1, 1, 2)]
    assert limits == pytest.approx([1 / 64, 1 / 192, 1 / 384])
    alone = PAPER | {"zeta": math.inf, "local_steps": 1, "per_round": 5}
    unbounded = theory.participation_bound(**alone, rounds=50, lr=0.01)
    assert (unbounded, unbounded.applies) == (pytest.approx(40.016), False)
    with pytest.raises(InputError, match="server_lr should be above 0"):
        theory.participation_bound(**PAPER, rounds=50, lr=0.01, server_lr=0)


@pytest.mark.parametrize("server_lr", [0.2, 1, 3])
def test_the_published_bounds_rate_is_near_the_best(server_lr):
    known = PAPER | {"rounds": 10**6, "server_lr": server_lr}
    bound = theory.participation_bound(**known, lr=theory.participation_rate(**known))
    assert bound.applies
    assert bound < 1.01 * min(
        theory.participation_bound(**known, lr=lr) for lr in np.geomspace(1e-6, 1e-2, 200)
    )


def test_our_bound_is_below_the_published_one_and_allows_six_times_its_learning_rate():
    rng = np.random.default_rng(0)
    for _ in range(100):
        L, sigma, zeta, gap, lr = 10 ** rng.uniform(-2, 1, 5)
        steps, per_round, others = rng.integers(1, 9, 3)
        shape = {"L": L, "clients": per_round + others, "per_round": per_round, "local_steps": steps}
        known = shape | {"sigma": sigma, "gap": gap, "rounds": 10, "lr": lr}
        ours = theory.sampled_bound(**known, beta=1, kappa=zeta).terms
        published = theory.participation_bound(**known, zeta=zeta).terms
        assert all(ours[name] <= published[name] * (1 + 1e-12) for name in published)
        assert theory.sampled_limit(**shape, beta=1) > 5.999 * theory.participation_limit(
            L=L, local_steps=steps
        )
