"""The accountant against the integral that defines it, and against Google's dp-accounting."""

import itertools
import math

import mpmath
import numpy as np
import pytest

from widefed.algorithms import accounting
from widefed.algorithms.gaussian_bounds import ORDERS, exact_epsilon, exact_noise, renyi_divergence


@pytest.fixture
def library():
    return pytest.importorskip("dp_accounting")


def by_integral(noise, rate, order):
    with mpmath.workdps(30):
        sigma, q = mpmath.mpf(noise), mpmath.mpf(rate)

        def integrand(z):
            return mpmath.npdf(z, 0, sigma) * (1 - q + q * mpmath.exp((2 * z - 1) / (2 * sigma**2))) ** order

        return float(
            mpmath.log(mpmath.quad(integrand, [-15 * noise, 0, order, order + 15 * noise])) / (order - 1)
        )


@pytest.mark.parametrize(("noise", "rate"), [(0.6, 0.3), (1.1, 0.004), (4, 0.9), (300, 1e-5)])
def test_the_divergence_is_the_integral_at_whole_orders_and_no_less_at_others(noise, rate):
    for order in (2, 9):
        assert renyi_divergence(noise, rate, order) == pytest.approx(
            by_integral(noise, rate, order), 1e-10, 0
        )
    assert by_integral(noise, rate, 5.5) - 1e-14 <= renyi_divergence(noise, rate, 5.5) < math.inf


@pytest.mark.parametrize(("noise", "rate"), [(0.3, 0.5), (0.8, 0.01), (1.1, 1), (2, 0.99), (30, 0.2), (1, 0)])
def test_a_curve_and_its_epsilon_are_the_librarys(library, noise, rate):
    event = library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise))
    theirs, ours = library.rdp.RdpAccountant().compose(event, 50), 50 * accounting.renyi_curve(noise, rate)
    assert theirs.orders.tolist() == list(ORDERS)
    # The library ends its series sooner, so its sums are a little smaller.
    np.testing.assert_allclose(ours, theirs.rdp, rtol=1e-8, atol=5e-8)
    for delta in (1e-12, 1e-5, 0.3):
        assert accounting.epsilon_of_curve(ours, delta) == pytest.approx(theirs.get_epsilon(delta), 1e-8)


def test_without_sampling_epsilon_and_the_noise_are_the_librarys(library):
    for value, delta in itertools.product([0.01, 0.3, 1, 8, 500], [1e-12, 1e-5, 0.1]):
        assert exact_epsilon(value, delta) == pytest.approx(library.get_epsilon_gaussian(value, delta), 1e-9)
        assert exact_noise(value, delta) == pytest.approx(library.get_sigma_gaussian(value, delta), 1e-9)


def test_no_noise_is_no_privacy():
    assert (
        exact_epsilon(0, 1e-5)
        == accounting.epsilon_of_curve(accounting.renyi_curve(0, 0.1), 1e-5)
        == math.inf
    )


def test_an_infinite_epsilon_needs_no_noise():
    assert accounting.gaussian_noise(math.inf, 3, 1e-5) == 0


@pytest.mark.parametrize(("noise", "rate"), [(6000, 7e-8), (1e4, 1e-5), (1e7, 0.02), (1e8, 0.9)])
def test_rounding_never_makes_a_tiny_divergence_smaller(noise, rate):
    """It is αq²/2σ² to first order, and the next term is smaller by a factor of about σ²."""
    least = np.array(ORDERS) * (rate / noise) ** 2 / 2
    curve = accounting.renyi_curve(noise, rate)
    assert (curve >= least * (1 - 1e-9)).all()
    assert accounting.epsilon_of_curve(1e6 * curve, 1e-10) > 0
