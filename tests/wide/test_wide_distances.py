"""Distances between measures, by hand and by brute force."""

import itertools
import math

import pytest
import torch
from helpers import exactly
from hypothesis import given
from hypothesis import strategies as st
from wide_cases import SEEDS

from widefed import wide
from widefed.wide import Network


def test_distances_by_hand():
    first, second = [[0.0], [1]], [[1.0], [7]]
    assert wide.wasserstein(first, second).item() == exactly(math.sqrt((1 + 36) / 2))
    assert wide.wasserstein(first, second, 1, second_weights=[3, 1]).item() == exactly(0.5 + 0.25 * 6)
    # The shared point stays, and the other pays 2.
    assert wide.bounded_lipschitz(first, second).item() == exactly(1)


@given(seed=SEEDS, q=st.sampled_from([1, 2, 3]))
def test_wasserstein_is_the_best_of_all_matchings(seed, q):
    first, second = Network.random(4, 2, repeats=2, seed=seed), Network.random(4, 2, seed=seed + 1)
    best = min(
        (first.particles[1] - second.particles[list(turn)]).norm(dim=1).pow(q).mean()
        for turn in itertools.permutations(range(4))
    )
    assert wide.wasserstein(first, second, q)[1].item() == exactly(best.item() ** (1 / q))


def test_a_diverged_repeat_has_no_distance_and_harms_no_other():
    points = torch.tensor([[[0.0], [2.0]], [[torch.nan], [2.0]]])
    assert wide.wasserstein(points, [[1.0]]).tolist() == pytest.approx([1, math.nan], nan_ok=True)
