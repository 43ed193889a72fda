"""The experiments on deep networks, against the theory's orders and values worked out on paper."""

import math

import pandas as pd
import pytest
import torch
from scipy import stats

import widefed
from widefed.research.flow.deep_width import barrier, drift
from widefed.research.flow.rate_transfer import best_rates

SMALL = {"data": "digits", "depth": 1, "repeats": 3, "progress": False, "device": "cpu"}


def test_activations_change_alike_at_every_width_only_under_maximal_update():
    result = widefed.flow("activations", widths=[1024, 4096], steps=1, **SMALL)
    orders = pd.DataFrame(result.summary["orders"]).set_index(["scaling", "optimizer", "layer"])["order"]
    assert orders["maximal-update"].abs().max() < 0.2
    assert orders["standard", "sgd", "layer 1"] == pytest.approx(-0.5, abs=0.2)
    assert orders["standard", "sgd", "outputs"] == pytest.approx(1, abs=0.2)


def test_the_margins_of_the_activations_orders_are_over_seeds():
    """A seed has the same batches at every width, so its runs are not independent."""
    result = widefed.flow("activations", widths=[16, 64], steps=1, **SMALL)
    keys = ["optimizer", "scaling", "layer"]
    changes = result.results.pivot(index=[*keys, "repeat"], columns="width", values="change")
    by_seed = (changes[64] / changes[16]).map(math.log) / math.log(4)
    for row in result.summary["orders"]:
        interval = stats.ttest_1samp(by_seed[tuple(map(row.get, keys))], 0).confidence_interval()
        assert (row["order"] - row["margin"], row["order"] + row["margin"]) == pytest.approx(tuple(interval))


def test_the_barrier_is_the_height_over_the_chord():
    left, right = torch.tensor(-1.0), torch.tensor(1.0)
    assert barrier(lambda w: float((w**2 - 1) ** 2 + 3 * w), left, right) == 1
    assert barrier(lambda w: float(w**2), left, right) == -0.75


def test_drift_is_the_mean_squared_distance_from_the_average():
    assert drift(torch.tensor([[0.0, 0.0], [6.0, 8.0]])) == 25


def test_a_rate_at_which_one_seed_diverges_is_not_the_best():
    losses = {8: [[3, 1, 2]] * 3, 64: [[3, 2, 1], [3, 2, 1], [3, 2, math.inf]]}
    rows = [
        {"optimizer": "sgd", "scaling": "standard", "width": width, "repeat": seed, "lr": lr, "test_loss": x}
        for width, seeds in losses.items()
        for seed, curve in enumerate(seeds)
        for lr, x in zip((0.1, 0.2, 0.4), curve, strict=True)
    ]
    best = best_rates(pd.DataFrame(rows))
    assert (best["rates"], best["at_an_end"]) == ([0.2, 0.2], False)
    assert best["doublings"] == pytest.approx(2 / 3)
