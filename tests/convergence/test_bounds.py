"""The real engine, watched on generated problems, against both bounds and both lemmas."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch

import widefed
from widefed import theory
from widefed.config.settings import read_settings
from widefed.convergence.monitor import ConvergenceMonitor
from widefed.convergence.verdict import Verdict
from widefed.data.problems import read_problem
from widefed.federated.loop import train
from widefed.federated.run import Run
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import repeatable
from widefed.setup.prepare import prepare
from widefed.setup.stacking import engine_for

PROBLEMS, SAMPLED_PROBLEMS, NOISE_SEEDS = 200, 48, 6


def excesses(verdict, histories, without=None):
    """For each bound that applies, whether the mean over seeds is above it, perhaps `without` a term."""
    verdict = Verdict.model_validate(verdict)
    known, seeds, rounds = verdict.constants, len(histories), len(histories[0])

    def column(name):
        return np.array([[row[name] for row in history] for history in histories])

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
    curvature = size()
    steps = int(rng.choice([1, 2, 5, 12]))
    noisy = rng.random() < 0.5
    mismatched = number % 8 == 3
    parameters = f"L={curvature},sigma={size() * noisy},zeta={size() * (rng.random() < 0.8)}"
    parameters += f",distance={size()},condition={2 if mismatched else 1 + 10 * size()}"
    data = f"{kind}:{parameters},dim={rng.choice([2, 5])},rows=4,seed={number}"
    if mismatched:
        data += ",mismatch=0.2"
    # Up to the convex limit, or to the lower one at which both bounds hold.
    limit = (
        1 / (4 * curvature)
        if number % 3 == 0 and not mismatched
        else theory.nonconvex_limit(L=curvature, beta=math.sqrt(2), local_steps=steps)
    )
    settings = {"clients": int(rng.integers(2, 6)), "local_steps": steps, "rounds": int(rng.integers(1, 9))}
    return data, NOISE_SEEDS if noisy else 1, settings | {"lr": limit * rng.choice([1, rng.uniform(0.05, 1)])}


def train_by_shape(problems):
    """Each problem's runs, by seed. A sweep would build and check an engine for every value of `data`."""
    stacks = defaultdict(list)
    for number, (data, seeds, settings) in enumerate(problems):
        job = {"data": data, "watch": True, "eval_every": settings["rounds"], "device": "cpu", **settings}
        first = prepare(read_settings(job), {}, DataProvider({}, Reporter()))
        shape = first.settings.model, first.settings.local_steps, first.federation.train.inputs.shape[1:]
        # A generated problem's rows and initial weights do not depend on the run's seed.
        stacks[shape] += [
            (number, replace(first, settings=first.settings.changed(seed=seed))) for seed in range(seeds)
        ]
    runs = defaultdict(list)
    for stack in stacks.values():
        engine = engine_for([experiment for _, experiment in stack], Reporter())
        callbacks = {}
        for number, experiment in stack:
            runs[number].append(run := Run(experiment, engine))
            callbacks[run] = [ConvergenceMonitor(experiment)]
        train(callbacks)
        assert engine.name == "batched"
    return runs


def test_no_random_problem_breaks_a_bound_or_a_lemma():
    problems = [random_problem(number) for number in range(PROBLEMS)]
    with repeatable(torch.device("cpu")):
        runs = train_by_shape(problems)
    checked = Counter()
    for number, problem in enumerate(problems):
        found = excesses(runs[number][0].summary_entries["theory"], [run.history for run in runs[number]])
        assert found, problem
        assert not any(found.values()), (problem, found)
        checked.update(found.keys())
    assert all(checked[name] >= 0.6 * PROBLEMS for name in ("convex", "drift", "round", "nonconvex"))

    # Sharing an engine with other problems changes nothing.
    noisy = max(number for number, (_, seeds, _) in enumerate(problems) if seeds > 1)
    data, seeds, settings = problems[noisy]
    alone = widefed.run(data=data, watch=True, seed=seeds - 1, device="cpu", progress=False, **settings)
    stacked = [row["shadow_loss"] for row in runs[noisy][-1].history]
    assert stacked == pytest.approx(alone.metrics["shadow_loss"].tolist(), rel=1e-9)


def sampled_problem(number):
    """A random problem with a cohort of fewer than all clients, at a rate up to the limit for that."""
    data, _, settings = random_problem(number)
    rng = np.random.default_rng([number, 1])
    shape = {"clients": settings["clients"], "per_round": int(rng.integers(1, settings["clients"]))}
    shape["local_steps"] = settings["local_steps"]
    limit = theory.sampled_limit(L=read_problem(data).L, beta=math.sqrt(2), **shape)
    lr = limit * rng.choice([1, rng.uniform(0.05, 1)])
    return data, 4, shape | {"lr": lr, "rounds": 2 * settings["rounds"]}


def test_no_random_problem_breaks_the_bound_for_sampled_cohorts():
    problems = [sampled_problem(number) for number in range(SAMPLED_PROBLEMS)]
    with repeatable(torch.device("cpu")):
        runs = train_by_shape(problems)
    for number, problem in enumerate(problems):
        found = excesses(runs[number][0].summary_entries["theory"], [run.history for run in runs[number]])
        assert found == {"nonconvex": False}, problem


def published_bound(verdict, settings):
    arguments = {name: settings[name] for name in ("rounds", "lr", "server_lr")}
    return Verdict.model_validate(verdict).apply(theory.participation_bound, **arguments)


def test_no_random_problem_breaks_the_published_bound_for_sampled_cohorts():
    problems = []
    for number in range(SAMPLED_PROBLEMS):
        data, seeds, settings = sampled_problem(number)
        shape = {"local_steps": settings["local_steps"], "server_lr": [1, 1 / 3, 4][number % 3]}
        if "mismatch" not in data:  # That makes ζ infinite.
            lr = theory.participation_limit(L=read_problem(data).L, **shape)
            problems.append((data, seeds, settings | shape | {"lr": lr}))
    with repeatable(torch.device("cpu")):
        runs = train_by_shape(problems)
    for number, (data, _, settings) in enumerate(problems):
        bound = published_bound(runs[number][0].summary_entries["theory"], settings)
        observed = np.mean([row["gradient_norm"] ** 2 for run in runs[number] for row in run.history])
        assert bound.applies
        assert observed <= bound, (data, settings)


@pytest.mark.parametrize(
    ("term", "problem"),
    [("start", "sigma=0,zeta=0"), ("noise", "zeta=0,distance=0"), ("sampling", "sigma=0,distance=0")],
)
def test_without_a_term_that_matters_the_published_bound_is_broken(term, problem):
    job = SAMPLING | {"lr": 0.02, "server_lr": 2, "rounds": 30}
    run = widefed.run(data=f"quadratic:{problem},condition=1.1", **job, watch=True, progress=False)
    bound = published_bound(run.summary["theory"], job)
    assert bound.applies
    assert bound - bound.terms[term] + 1e-12 < (run.metrics["gradient_norm"] ** 2).mean() < bound


@pytest.mark.parametrize(
    ("settings", "unmet"),
    [
        ({"client_dropout": 0.1}, "Cohorts are uniform samples"),
        # That is within the limit for all clients, which is 0.22.
        ({"per_round": 1, "lr": 0.06}, "lr ≤"),
    ],
)
def test_what_the_bound_for_sampled_cohorts_does_not_cover_voids_it(settings, unmet):
    job = {"data": "quadratic", "per_round": 3, "local_steps": 1, "lr": 0.01, "rounds": 1} | settings
    verdict = Verdict.model_validate(widefed.run(**job, watch=True, progress=False).summary["theory"])
    assert [each.name[: len(unmet)] for each in verdict.unmet("nonconvex")] == [unmet]


SAMPLING = {"local_steps": 1, "lr": 0.04, "rounds": 60, "clients": 6, "per_round": 2}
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
        ("sampling", "quadratic:sigma=0,distance=0,condition=1.1", 4, SAMPLING, {"nonconvex"}),
        ("noise", "quadratic:zeta=0,distance=0,condition=1.1", 4, SAMPLING, {"nonconvex"}),
        ("start", "quadratic:sigma=0,zeta=0", 1, DRIFTING | {"per_round": 2, "lr": 0.01}, {"nonconvex"}),
        ("drift", "logistic:sigma=0,zeta=30,distance=0", 1, DRIFTING, {"round"}),
    ],
)
def test_without_a_term_that_matters_the_bound_is_broken(term, data, seeds, settings, results):
    job = {"data": data, "watch": True, "eval_every": settings["rounds"], **settings}
    runs = widefed.sweep(**job, vary={"seed": range(seeds)}, progress=False).results
    assert runs[0].summary["executor"] == "batched"
    watched = runs[0].summary["theory"], [run.metrics.to_dict("records") for run in runs]
    assert not any(excesses(*watched).values())
    assert {name for name, broken in excesses(*watched, term).items() if broken} == results
