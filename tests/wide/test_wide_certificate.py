"""The certificate against the true gap to the global optimum."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from wide_cases import SEEDS, gaussian, pair

import widefed
from widefed import wide
from widefed.wide import DataRisk, Descent, Network, SampledRisk, TeacherRisk, simulate


@given(seed=SEEDS, dim=st.integers(1, 3), width=st.integers(1, 6), steps=st.sampled_from([0, 30, 300]))
def test_the_certificate_is_never_below_the_true_gap(seed, dim, width, steps):
    student, risk = pair(width, dim=dim, seed=seed)
    network = simulate(student, risk, Descent(0.1), steps).network
    certificate = wide.certify(network, risk)
    assert certificate.rigorous
    assert certificate.gap >= risk(network) - 1e-12  # The teacher's own risk is 0.
    anywhere = torch.nn.functional.normalize(gaussian(2000, dim + 1, seed=seed), dim=1)
    assert certificate.least_potential <= risk.potential(network, anywhere).min() + 1e-6


@settings(max_examples=8)
@given(seed=SEEDS, loss=st.sampled_from(["square", "logistic"]))
def test_under_weight_decay_the_certificate_covers_the_gap_to_a_wide_well_trained_network(seed, loss):
    risk = DataRisk(gaussian(12, 1, seed=seed), gaussian(12, seed=seed + 1).sign(), loss, weight_decay=0.02)
    best = simulate(Network.random(100, 1, bias=True), risk, Descent(0.3), 1500).network
    narrow = simulate(Network.random(2, 1, bias=True, repeats=5), risk, Descent(0.3), 300).network
    assert (wide.certify(narrow, risk).gap >= risk(narrow) - risk(best)).all()
    assert wide.certify(best, risk).gap < 0.5 * risk(best)


def test_a_student_without_a_negative_neuron_is_stuck_until_it_gets_the_certificates():
    risk = TeacherRisk(Network([1.0, -1], torch.eye(6).double()[:2], "sum"))
    start = Network.random(2, 6)
    stuck = simulate(replace(start, a=start.a.abs()), risk, Descent(0.2), 1500).network
    certificate = wide.certify(stuck, risk)
    assert risk.potential_gradient(stuck).norm() < 1e-2 < risk(stuck) <= certificate.gap
    assert not certificate.rigorous
    assert certificate.can_descend
    assert certificate.neuron[0] < 0
    assert "estimated, not proved" in str(certificate)
    wider = certificate.escape()
    x = gaussian(9, 6)
    torch.testing.assert_close(replace(wider, a=wider.a * torch.tensor([1, 1, 0]))(x), stuck(x))
    # For the square loss, the best mass lowers the risk by g²/(2·E relu²) = g² = 4J².
    assert (risk(stuck) - risk(wider)).item() == pytest.approx(
        4 * certificate.least_potential.item() ** 2, rel=0.01
    )
    assert simulate(wider, risk, Descent(0.2), 1500)["risk"][-1] < 1e-4


def test_without_a_bound_on_the_mass_or_on_samples_nothing_is_claimed():
    student, risk = pair(dim=2)
    assert wide.certify(student, DataRisk(gaussian(9, 2), gaussian(9))).gap == math.inf
    assert not wide.certify(student, SampledRisk(risk.teacher, evaluation_size=200), mass=6).rigorous


def test_a_certificate_says_what_it_rests_on():
    student, risk = wide.Network.random(5, 2), wide.TeacherRisk(wide.Network.random(4, 2, scaling="sum"))
    assert "only if" in str(wide.certify(student, risk, mass=0.1))
    assert "only if" not in str(wide.certify(student, risk, mass=1000))
    with pytest.raises(widefed.InputError, match="mass should be above 0"):
        wide.certify(student, risk, mass=0)
    broken = wide.certify(student.with_particles(student.particles * torch.nan), risk)
    assert broken.gap == torch.inf
    assert "not finite" in str(broken)
