"""The measured rates: curves against `watch` and a closed form, and fits against known exponents."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import widefed
from widefed.data.problems import ProblemInstance, read_problem
from widefed.reporter import SilentReporter
from widefed.research.reproduce import rates
from widefed.research.reproduce.rate_curves import train_curves
from widefed.research.reproduce.rate_fits import PowerLaw, at_best_lr, fit_power_law, rounds_to


@pytest.mark.parametrize("cohort", [{}, {"per_round": 2}])
def test_a_curve_in_a_mixed_stack_is_what_watch_records_of_that_run_alone(cohort):
    base = {"data": "logistic:dim=3,rows=4", "rounds": 3, "lr": 0.1, "seed": 1, "watch": True, **cohort}
    curves = train_curves(
        base | {"vary": {"clients": [3, 4], "local_steps": [2, 5]}}, "cpu", SilentReporter()
    )
    for (clients, steps), curve in list(curves.groupby(["clients", "local_steps"]))[1:3]:
        alone = widefed.run(**base, clients=int(clients), local_steps=int(steps), progress=False).metrics
        np.testing.assert_allclose(curve["gradient"], alone["gradient_norm"] ** 2, rtol=1e-9)
        if not cohort:
            np.testing.assert_allclose(curve["gap"], alone["shadow_loss"], rtol=1e-9)


def exact_mean_gaps(data, lr, steps, rounds):
    """The shadow sequence's mean gap after each number of `rounds`, for two quadratics without noise.

    After j steps from w, the clients' mean is A_j·w + b_j, so the sums over rounds are geometric series.
    """
    problem = ProblemInstance(read_problem(data), 2)
    hessian, centres = problem.hessians.mean(0), problem.centres - problem.optimum
    identity, counts = np.eye(len(hessian)), np.array(rounds)[:, None]
    powers = np.array([np.linalg.matrix_power(identity - lr * problem.hessians, j + 1) for j in range(steps)])
    slopes, shifts = powers.mean(1), ((identity - powers) @ centres[..., None]).mean(1)[..., 0]
    end = np.linalg.solve(identity - slopes[-1], shifts[-1])
    decays, axes = np.linalg.eigh(slopes[-1])
    # Coordinates are the modes of a round and then a constant, which is a mode that does not decay.
    modes = np.dstack([slopes @ axes * (axes.T @ (-problem.optimum - end)), slopes @ end + shifts])
    gaps = (modes.mT @ hessian @ modes).mean(0).ravel() / 2
    ratios = np.outer(*[np.append(decays, 1)] * 2).ravel()[:-1]
    return (1 - ratios**counts) / (1 - ratios) @ gaps[:-1] / counts[:, 0] + gaps[-1]


def test_by_the_closed_form_the_heterogeneity_exponent_reaches_two_thirds_only_for_large_t():
    sweep = next(job.settings for job in rates.jobs(False) if job.name == "heterogeneity")
    problems, steps = sweep["vary"]["data"], sweep["local_steps"]
    one = sweep | {"data": problems[0], "rounds": 8, "vary": {"lr": [0.1]}}
    trained = train_curves(one, "cpu", SilentReporter())["gap"].expanding().mean()
    np.testing.assert_allclose(trained, exact_mean_gaps(problems[0], 0.1, steps, range(1, 9)), rtol=1e-9)

    def exponent(rounds, lrs):
        gaps = np.mean([[exact_mean_gaps(data, lr, steps, rounds) for lr in lrs] for data in problems], 0)
        return np.polyfit(np.log(rounds), np.log([at_best_lr(each) for each in gaps.T]), 1)[0]

    assert exponent(2 ** np.arange(6, 10), sweep["vary"]["lr"]) == pytest.approx(-0.635, abs=5e-4)
    fine = 0.2 * 2 ** -np.arange(0, 7, 0.25)
    exponents = [exponent(2 ** np.arange(first, first + 4), fine) for first in (6, 9, 15)]
    assert exponents == pytest.approx([-0.63, -0.654, -0.664], abs=1e-3)


def test_the_minimum_between_grid_points_and_the_crossing_between_rounds():
    lrs = 2.0 ** np.arange(5)
    assert at_best_lr(3 * np.exp(np.log(lrs / 5.5) ** 2)) == pytest.approx(3)
    assert at_best_lr(1 / lrs) == 1 / 16
    errors = np.arange(1, 20) ** -0.5
    assert rounds_to(errors, 0.4) == pytest.approx(6.25)
    assert math.isnan(rounds_to(errors, 0.1))


def test_the_interval_covers_the_true_exponent_as_often_as_it_says():
    rng, x = np.random.default_rng(0), np.array([1.0, 2, 4, 8])
    # A repeat's settings share part of their noise, as they share a seed.
    noise = 1 + 0.1 * rng.normal(size=(600, 6, 4)) + 0.1 * rng.normal(size=(600, 6, 1))
    laws = [fit_power_law(x, x**-0.5 * each, list) for each in noise]
    assert np.mean([abs(law.exponent + 0.5) <= law.margin for law in laws]) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("rate", [each for each in rates.RATES if each.quantity == "gap"], ids=str)
def test_each_grid_recovers_its_exponent_from_the_errors_that_theory_predicts(rate):
    sweep = next(job.settings for job in rates.jobs(False) if job.name == rate.job)
    axes = sweep["vary"] | {"round": range(1, sweep["rounds"] + 1)}
    curves = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    lr, (clients, steps) = (
        curves["lr"],
        (curves.get(key, sweep.get(key)) for key in ("clients", "local_steps")),
    )
    floors = {"heterogeneity": 0.005 * (5 * lr * steps) ** 2, "heterogeneity-control": 0}
    curves["gap"] = (curves["round"] == 1) / (4 * lr * steps) + floors.get(rate.job, lr / (4 * clients))
    law = rates.measure_rate(rate, sweep, curves.sample(frac=1, random_state=0))
    assert law.exponent == pytest.approx(float(rate.exponent), abs=0.01)


@pytest.mark.parametrize(
    ("exponent", "margin", "verdict"),
    [
        (-0.55, 0.02, "met"),
        (-0.55, 0.2, "not judged"),
        (-0.62, 0.02, "missed"),
        (math.nan, math.nan, "missed"),
    ],
)
def test_an_exponent_is_met_only_if_its_whole_interval_is_near(exponent, margin, verdict):
    law = PowerLaw(*np.ones((3, 1)), exponent, margin)
    assert rates.judge(rates.Rate("", "", "gap", "rounds", Fraction(-1, 2), "gap"), law).verdict == verdict


def test_a_job_is_reported_and_a_damaged_one_is_run_again_with_the_same_bits(tmp_path):
    result = widefed.reproduce("rates", out=tmp_path, quick=True, only="control", progress=False)
    assert result.check_counts == {"not judged": 1, "not run": 1}
    assert pd.read_csv(tmp_path / "exponents.csv")["job"].tolist() == ["heterogeneity-control"]
    assert (tmp_path / "figures" / "heterogeneity-rounds.svg").is_file()
    path = tmp_path / "jobs" / "heterogeneity-control" / "curves.csv"
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert widefed.load(tmp_path).check_counts == {"not run": 2}
    widefed.resume(tmp_path, progress=False)
    assert path.read_bytes() == whole
