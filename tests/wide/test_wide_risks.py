"""Networks, risks and kernels, against Monte Carlo and autograd."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import exactly, run
from hypothesis import given
from hypothesis import strategies as st
from wide_cases import SEEDS, gaussian, order, pair

import widefed
from widefed import wide
from widefed.wide import DataRisk, Descent, Network, PolarFlow, SampledRisk, TeacherRisk


def test_the_exact_risk_by_hand_from_arrays_or_tensors():
    # E relu(x)² = ½, and two orthogonal neurons have the product 1/(2π).
    assert wide.population_risk(np.zeros(1), np.eye(2)[:1], np.ones(1), np.eye(2)[1:]) == exactly(0.25)
    risk = wide.population_risk(torch.ones(2), torch.tensor([[1.0, 0], [1, 0]]), [1], [[0, 1]])
    assert (risk.dtype, risk.item()) == (torch.float32, pytest.approx(0.5 - 1 / (2 * math.pi)))
    assert wide.population_risk([2, -2], [[1, 0], [0, 1]], [1, -1], [[1, 0], [0, 1]]) == exactly(0)


@pytest.mark.parametrize("scaling", ["mean-field", "lazy"])
def test_the_exact_risk_and_its_gradient_are_monte_carlos(scaling):
    student, risk = pair(scaling=scaling)
    x = gaussian(1_000_000, 4)
    outputs = (student.a * (x @ student.w.T).relu()).sum(1) / 6 ** (1 if scaling == "mean-field" else 0.5)
    halves = (outputs - (x @ risk.teacher.w.T).relu() @ risk.teacher.a).square() / 2
    assert risk(student).item() == pytest.approx(halves.mean().item(), abs=4 * halves.std().item() / 1000)
    sampled = SampledRisk(risk.teacher, evaluation_size=1_000_000).potential_gradient(student)
    torch.testing.assert_close(risk.potential_gradient(student), sampled, rtol=0, atol=0.01)


@given(seed=SEEDS, decay=st.sampled_from([0, 0.3]))
def test_the_closed_form_gradient_is_autograds_through_the_kernel(seed, decay):
    student, risk = pair(seed=seed)
    z = student.particles.requires_grad_()
    c, u = torch.cat([z[:, 0] / 6, -risk.teacher.a]), torch.cat([z[:, 1:], risk.teacher.w])
    lengths, apart = u.norm(dim=1), 1 - torch.eye(9)
    angles = (u @ u.T / lengths.outer(lengths) * apart).acos()  # The diagonal, where this fails, is ‖u‖²/2.
    kernel = lengths.outer(lengths) * (angles.sin() + (math.pi - angles) * angles.cos()) / (2 * math.pi)
    value = c @ (kernel * apart + torch.diag(lengths**2 / 2)) @ c / 2 + decay / 2 * z.square().sum() / 6
    risk = replace(risk, weight_decay=decay)
    assert risk(student).item() == pytest.approx(value.item(), abs=1e-11)
    expected = torch.autograd.grad(value, z)[0]
    torch.testing.assert_close(risk.potential_gradient(student), 6 * expected)
    torch.testing.assert_close(torch.autograd.grad(risk(student.with_particles(z)), z)[0], expected)


def test_the_potential_is_what_a_little_mass_at_a_point_adds_to_the_risk():
    (student, risk), z = pair(scaling="sum"), gaussian(1, 5)
    risk = replace(risk, weight_decay=0.1)
    grown = student.with_particles(torch.cat([student.particles, 1e-3 * z]))
    assert (risk(grown) - risk(student)).item() / 1e-6 == pytest.approx(
        risk.potential(student, z).item(), rel=1e-4
    )


def test_the_tangent_kernel_is_autograds_and_approaches_its_closed_form():
    x, narrow = gaussian(6, 3), Network.random(7, 3, scaling="lazy", activation="tanh", bias=True)
    jacobian = torch.autograd.functional.jacobian(
        lambda z: narrow.with_particles(z)(x), narrow.particles
    ).flatten(1)
    torch.testing.assert_close(narrow.tangent_kernel(x), jacobian @ jacobian.T)
    limit, widths = wide.tangent_kernel(x), [64, 1024, 16384]
    errors = [
        (Network.random(m, 3, repeats=40, scaling="lazy").tangent_kernel(x) - limit).square().mean().sqrt()
        for m in widths
    ]
    assert order(widths, errors) == pytest.approx(-0.5, abs=0.07)
    assert wide.relu_kernel(x).diag().tolist() == exactly((x.square().sum(1) / 2).tolist())


def test_sgd_on_data_is_unbiased_and_draws_a_new_batch_at_each_step():
    student, risk = pair()[0], DataRisk(gaussian(30, 4), gaussian(30), batch_size=5)
    drawn = torch.stack([risk.draw(step).potential_gradient(student) for step in range(2000)])
    assert ((drawn.mean(0) - risk.potential_gradient(student)).abs() < 4.5 * drawn.std(0) / 2000**0.5).all()
    assert drawn.std(0).min() > 0


def test_the_exact_risk_is_the_same_in_blocks_and_never_holds_all_pairs(monkeypatch):
    student, risk = pair(width=300)
    whole, sizes, acos = risk(student), [], torch.Tensor.acos_
    monkeypatch.setattr("widefed.wide.kernels.PAIRS_PER_BLOCK", 5000)
    monkeypatch.setattr(torch.Tensor, "acos_", lambda block: sizes.append(block.numel()) or acos(block))
    assert risk(student).item() == exactly(whole.item())
    assert max(sizes) <= 5000
    assert sum(sizes) == 303**2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Network([1, 2], [[1, 2]]), "shapes"),
        (lambda: Network.random(2, 2, activation="gelu"), "Unknown activation"),
        (lambda: pair()[1](Network.random(2, 4, bias=True)), "without biases"),
        (lambda: pair()[1](Network.random(2, 5)), "5 inputs, and the teacher 4"),
        (
            lambda: TeacherRisk(Network.random(2, 2, repeats=2))(Network.random(2, 2, repeats=3)),
            "repeats do not match",
        ),
        (lambda: DataRisk([[1], [2]], [0, 1], "logistic"), "labels of −1 and"),
        (lambda: Descent(-1), "lr should be a finite number that is at least 0"),
        (lambda: DataRisk([[1]], [1], weight_decay=math.inf), "weight_decay should be a finite number"),
        (lambda: wide.CircleDensities.uniform(8).evolved(pair(dim=2)[1], -1), "time should be a finite"),
        (lambda: wide.lazy_limit([([[1]], [1])], lr=-1, local_steps=1, rounds=1), "lr should be a finite"),
        (
            lambda: wide.mixture([Network.random(2, 1, activation="tanh")]),
            "needs relu or leaky-relu, not tanh",
        ),
        (lambda: PolarFlow(1).step(*pair(activation="tanh")), "The polar form needs relu"),
        (lambda: wide.certify(Network.random(2, 1, activation="tanh"), DataRisk([[1]], [1])), "needs relu"),
        (lambda: run(model="residual:deep=3"), "Did you mean 'depth'"),
        (lambda: run(model="mlp1:width=3"), "has no parameters"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(widefed.InputError, match=message):
        call()
