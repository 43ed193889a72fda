"""The warning about a warm-up that outlasts the run."""

import warnings

import pytest

import widefed

JOB = {"model": "linear", "rounds": 2, "local_steps": 1, "executor": "reference", "progress": False}


def test_a_warm_up_that_outlasts_the_run_is_reported_with_the_rate_that_it_reaches():
    with pytest.warns(UserWarning, match=r"takes 8 rounds and the run has 2, .* only 0\.25 times lr"):
        result = widefed.run(**JOB, lr=0.1, lr_schedule="constant:warmup=8")
    assert result.metrics["lr"].max() == pytest.approx(0.025)


def test_one_that_ends_with_the_run_is_not():
    with warnings.catch_warnings(record=True, action="always") as caught:
        widefed.run(**JOB, lr_schedule="constant:warmup=2")
    assert not [each for each in caught if "warm-up" in str(each.message)]
