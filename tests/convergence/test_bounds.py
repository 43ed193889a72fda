"""The real engine, watched on generated problems, against both bounds and both lemmas."""

import math

import numpy as np
import pytest
import scipy.stats

import widefed
from widefed import theory
from widefed.convergence.verdict import Verdict

PROBLEMS, NOISE_SEEDS = 200, 6


def excesses(data, seeds, without=None, **settings):
    """For each bound that applies, whether the mean over seeds is above it, perhaps `without` a term."""
    sweep = widefed.sweep(
        data=data,
        watch=True,
        eval_every=settings["rounds"],
        vary={"seed": range(seeds)},
        progress=False,
        **settings,
    )
    assert sweep.results[0].summary["executor"] == "batched"
    verdict = Verdict.model_validate(sweep.results[0].summary["theory"])
    known, rounds = verdict.constants, settings["rounds"]

    def column(name):
        return np.array([result.metrics[name] for result in sweep.results])

    def value(bound):
        return bound - bound.terms.get(without, 0)

    def broken(margins):
        # Only the lemma on one round has little room to spare, so its own noise must be allowed for.
        error = scipy.stats.t.ppf(0.9999, seeds - 1) * scipy.stats.sem(margins) if seeds > 1 else 0
        return bool(margins.mean() > error + 1e-12)

    found = {}
    if verdict.status_of("convex") == "guarantee":
        found["convex"] = column("shadow_loss").mean() > value(verdict.convex(rounds)) + 1e-12
        found["drift"] = column("largest_drift").mean(0).max() > value(verdict.drift()) + 1e-12
        ends = column("distance")
        starts = np.hstack([np.full((seeds, 1), known.distance), ends[:, :-1]])
        fixed = {
            "L": known.L,
            "sigma": known.sigma,
            "clients": verdict.clients,
            "local_steps": verdict.local_steps,
            "lr": verdict.lr,
        }
        bounds = np.vectorize(
            lambda a, b, drift: value(
                theory.round_bound(**fixed, start_distance=a, end_distance=b, drift=drift)
            )
        )
        margins = column("shadow_loss") - bounds(starts, ends, column("drift"))
        found["round"] = broken(margins.mean(1)) if seeds > 1 else bool((margins > 1e-12).any())
    if verdict.status_of("nonconvex") == "guarantee":
        found["nonconvex"] = (column("gradient_norm") ** 2).mean() > value(verdict.nonconvex(rounds)) + 1e-12
    return found


def random_problem(number):
    rng = np.random.default_rng(number)

    def size():
        return float(f"{10 ** rng.uniform(-1.5, 1):.3g}")

    kind = ["quadratic", "logistic", "logistic", "quadratic"][number % 4]
    curvature, steps, noisy, mismatched = (
        size(),
        int(rng.choice([1, 2, 5, 12])),
        rng.random() < 0.5,
        number % 8 == 3,
    )
    parameters = f"L={curvature},sigma={size() * noisy},zeta={size() * (rng.random() < 0.8)}"
    parameters += f",distance={size()},condition={2 if mismatched else 1 + 10 * size()}"
    data = f"{kind}:{parameters},dim={rng.choice([2, 5])},rows=4,seed={number}" + ",mismatch=0.2" * mismatched
    # Up to the convex limit, or to the lower one at which both bounds hold.
    limit = (
        1 / (4 * curvature)
        if number % 3 == 0 and not mismatched
        else theory.nonconvex_limit(L=curvature, beta=math.sqrt(2), local_steps=steps)
    )
    settings = {"clients": int(rng.integers(2, 6)), "local_steps": steps, "rounds": int(rng.integers(1, 9))}
    return data, NOISE_SEEDS if noisy else 1, settings | {"lr": limit * rng.choice([1, rng.uniform(0.05, 1)])}


@pytest.mark.parametrize("first", range(0, PROBLEMS, 50))
def test_no_random_problem_breaks_a_bound_or_a_lemma(first):
    checked = []
    for number in range(first, first + 50):
        data, seeds, settings = random_problem(number)
        found = excesses(data, seeds, **settings)
        assert found, (data, settings)
        assert not any(found.values()), (data, settings, found)
        checked += found
    assert all(checked.count(name) >= 30 for name in ("convex", "drift", "round", "nonconvex"))


SETTLED = {"local_steps": 1, "lr": 0.02, "rounds": 100, "clients": 1}
DRIFTING = {"local_steps": 8, "lr": 0.02, "rounds": 5, "clients": 3}


@pytest.mark.parametrize(
    ("term", "data", "seeds", "settings", "results"),
    [
        ("start", "quadratic:sigma=0,zeta=0", 1, DRIFTING, {"convex", "nonconvex"}),
        ("progress", "quadratic:sigma=0,zeta=0", 1, DRIFTING, {"round"}),
        ("noise", "quadratic:zeta=0,distance=0,condition=1.1", 12, SETTLED, {"convex", "nonconvex", "round"}),
        ("noise", "quadratic:zeta=0", 6, DRIFTING, {"drift"}),
        ("heterogeneity", "quadratic:sigma=0", 1, DRIFTING, {"drift"}),
        # Equal quadratics drift apart, but their mean still descends as if they did not. Other losses' mean
        # does not.
        (
            "drift from heterogeneity",
            "logistic:sigma=0,zeta=30,distance=0",
            1,
            DRIFTING,
            {"convex", "nonconvex"},
        ),
        ("drift", "logistic:sigma=0,zeta=30,distance=0", 1, DRIFTING, {"round"}),
    ],
)
def test_without_a_term_that_matters_the_bound_is_broken(term, data, seeds, settings, results):
    assert not any(excesses(data, seeds, **settings).values())
    assert {name for name, broken in excesses(data, seeds, term, **settings).items() if broken} == results
