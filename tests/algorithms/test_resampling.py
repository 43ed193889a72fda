"""Resampling is unbiased, and in no order of the neurons does it err more than independent draws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from widefed import wide
from widefed.algorithms.neurons import Mixture
from widefed.wide import Network


def marked(masses, kinds, count):
    """Neurons (a, w) of these masses, whose w is the unit vector of their kind."""
    a = torch.tensor(masses, dtype=torch.float64)
    return torch.cat([a[:, None], torch.eye(count, dtype=torch.float64)[kinds]], 1)


def mass_by_kind(neurons):
    """The function's value at each kind's unit vector."""
    return neurons[:, 0] @ neurons[:, 1:]


@pytest.mark.parametrize(("clients", "width"), [(5, 1024), (2, 512), (3, 999), (10, 2000)])
@pytest.mark.parametrize("draws", ["even", "independent"])
def test_equal_clients_each_keep_their_share_of_the_neurons(clients, width, draws):
    networks = torch.stack([marked([1.0] * width, [k] * width, clients) for k in range(clients)])
    shares = torch.full((clients,), 1 / clients, dtype=torch.float64)
    deviation = (width / clients * (1 - 1 / clients)) ** 0.5
    for seed in range(5):
        neurons = Mixture(draws=draws).combine(networks, shares, 1, np.random.default_rng(seed))
        counts = (neurons[:, 1:] > 0).sum(0)
        assert ((counts - width / clients).abs() < 4.5 * deviation).all()


@settings(max_examples=25)
@given(
    period=st.lists(st.sampled_from([0.0, 0.5, 1.0, 1.0, 3.0]), min_size=2, max_size=6).filter(any),
    block=st.integers(1, 3),
    repeats=st.sampled_from([24, 48, 60]),
    width=st.sampled_from([7, 12, 24, 48, 100]),
)
def test_a_periodic_order_is_resampled_without_bias_and_within_the_error_of_independent_draws(
    period, block, repeats, width
):
    kinds = np.tile(np.repeat(np.arange(len(period)), block), repeats)
    neurons = marked(np.array(period)[kinds].tolist(), kinds, len(period))
    network, seeds = Network(neurons[:, 0], neurons[:, 1:], scaling="sum"), 200
    drawn = torch.stack([wide.resample(network, width, seed=seed).particles for seed in range(seeds)])
    expected = mass_by_kind(neurons)
    errors = (torch.stack([mass_by_kind(each) for each in drawn]) - expected) / expected.sum()
    # A kind's share of independent draws is binomial.
    chances = expected / expected.sum()
    variances = chances * (1 - chances) / width
    assert (errors.mean(0).abs() <= 4.5 * (variances / seeds).sqrt() + 1e-12).all()
    assert errors.square().mean(0).sum() <= 1.4 * variances.sum() + 1e-24


def test_a_network_of_equal_masses_is_resampled_to_itself():
    network = Network.random(30, 3)
    torch.testing.assert_close(wide.resample(network, 30).particles, network.particles)
