"""The dynamics against PyTorch's SGD, conserved quantities and orders of convergence."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import exactly
from wide_cases import gaussian, order, pair

from widefed import wide
from widefed.wide import JKO, DataRisk, Descent, Flow, Network, PolarFlow, SampledRisk, TeacherRisk, simulate


@pytest.mark.parametrize("activation", ["relu", "leaky-relu", "tanh", "sigmoid"])
@pytest.mark.parametrize(
    ("loss", "scaling", "bias"),
    [("square", "mean-field", True), ("logistic", "lazy", False), ("logistic", "sum", True)],
)
def test_on_data_descent_is_pytorchs_sgd_at_the_scaled_learning_rate(
    activation, loss, scaling, bias, monkeypatch
):
    monkeypatch.setattr("widefed.wide.risks.ACTIVATIONS_PER_BLOCK", 40)
    x, y = gaussian(20, 3), gaussian(20, seed=1).sign()
    start = Network.random(5, 3, scaling=scaling, activation=activation, bias=bias)
    scale, pace = {"mean-field": (1 / 5, 5), "lazy": (5**-0.5, 1), "sum": (1, 1)}[scaling]
    sigma = {"leaky-relu": torch.nn.LeakyReLU()}.get(activation) or getattr(torch, activation)
    a, w = start.a.clone().requires_grad_(), start.w.clone().requires_grad_()
    stepper = torch.optim.SGD(
        [{"params": [a], "lr": 0.3 * pace}, {"params": [w]}], 0.1 * pace, weight_decay=0.2 / pace
    )
    for _ in range(4):
        stepper.zero_grad()
        f = scale * sigma(x @ w[:, :3].T + (w[:, 3] if bias else 0)) @ a
        ((f - y).square() / 2 if loss == "square" else (1 + (-y * f).exp()).log()).mean().backward()
        stepper.step()
    end = simulate(start, DataRisk(x, y, loss, weight_decay=0.2), Descent(0.1, output_lr=0.3), 4).network
    torch.testing.assert_close((end.a, end.w), (a.detach(), w.detach()))


def test_the_flow_conserves_each_neurons_imbalance_and_a_step_changes_it_as_stated():
    student, risk = pair()
    history = simulate(
        student,
        risk,
        Flow(1, tolerance=1e-10),
        3,
        record={"imbalance": lambda net: net.imbalance, "risk": risk},
        every=1,
    )
    assert history.times == [0, 1, 2, 3]
    torch.testing.assert_close(history["imbalance"], student.imbalance.expand(4, -1), rtol=0, atol=1e-7)
    assert (history["risk"].diff() < 0).all()
    squares = risk.potential_gradient(student).square()
    change = Descent(0.3).step(student, risk).imbalance - student.imbalance
    assert change.tolist() == exactly((0.09 * (squares[:, 0] - squares[:, 1:].sum(1))).tolist())


@pytest.mark.parametrize("decay", [0, 0.2])
def test_the_polar_flow_is_the_cartesian_one(decay):
    student, risk = pair(repeats=2)
    polar, cartesian = (
        way(2, tolerance=1e-10).step(student, replace(risk, weight_decay=decay)).particles
        for way in (PolarFlow, Flow)
    )
    torch.testing.assert_close(polar, cartesian, rtol=0, atol=1e-7)
    assert (polar - student.particles).norm() > 1


@pytest.mark.parametrize("scheme", [Descent, JKO])
def test_euler_and_jko_approach_the_flow_at_first_order(scheme):
    student, risk = pair()
    exact, counts = Flow(1, tolerance=1e-10).step(student, risk).particles, [8, 16, 32, 64]
    errors = [(simulate(student, risk, scheme(1 / n), n).network.particles - exact).norm() for n in counts]
    assert order(counts, errors) == pytest.approx(-1, abs=0.04)


def test_a_long_jko_step_is_implicit_and_pays_for_its_transport():
    student, risk = pair(repeats=3)
    moved = JKO(5).step(student, risk)
    torch.testing.assert_close(
        moved.particles, student.particles - 5 * risk.potential_gradient(moved), rtol=0, atol=1e-5
    )
    assert (risk(moved) + wide.wasserstein(student, moved) ** 2 / 10 < risk(student)).all()


@pytest.mark.parametrize("sampled", [False, True])
def test_repeats_in_a_batch_are_the_same_alone_and_a_run_can_continue(sampled):
    teachers, students = Network.random(3, 4, repeats=3, scaling="sum"), Network.random(5, 4, repeats=3)
    risk_of = SampledRisk if sampled else TeacherRisk
    together = simulate(students, risk_of(teachers), Descent(0.1), 20).network
    half = simulate(students[2], risk_of(teachers[2]), Descent(0.1), 8).network
    alone = simulate(half, risk_of(teachers[2]), Descent(0.1), 12, first_step=8).network
    torch.testing.assert_close(together.particles[2], alone.particles)
    assert torch.equal(Network.random(5, 4, repeats=7).w[:3], students.w)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "dynamics", [Descent(0.1), Flow(0.5), PolarFlow(0.5), JKO(0.5)], ids=lambda each: type(each).__name__
)
def test_parallel_opposite_and_zero_neurons_give_no_nan(dynamics, dtype):
    w = torch.tensor([[1.0, 2], [3, 6], [-1, -2], [0, 0], [0, 0]], dtype=dtype)
    student, risk = Network([1, 1, -1, 0, 1], w), TeacherRisk(Network([1.0, 1], w[[0, 3]], "sum"))
    end = simulate(student, risk, dynamics, 2)
    assert end.network.particles.isfinite().all()
    assert end["risk"][1] < end["risk"][0]
    assert not end.network.particles[3].any()
    assert wide.certify(student, risk).gap.isfinite()


def test_the_grid_converges_at_second_order_to_evenly_spread_particles():
    risk = TeacherRisk(Network.random(3, 2, scaling="sum", seed=1), weight_decay=0.05)
    circle = wide.CircleDensities.uniform(400).network.w
    particles = Flow(1.5, 1e-8).step(
        Network(torch.tensor([1.0, -1]).repeat_interleave(400), circle.repeat(2, 1)), risk
    )
    grids = [wide.CircleDensities.uniform(cells).evolved(risk, 1.5) for cells in (32, 64, 128)]
    errors = [(2 * TeacherRisk(particles)(grid.network)).sqrt().item() for grid in grids]
    assert errors[-1] < 1e-3
    assert order([32, 64, 128], errors) < -1.7
    assert grids[-1].densities.min() >= 0
    assert (grids[-1].densities.sum() * grids[-1].cell).item() == pytest.approx(
        particles.particles.square().sum().item() / 800, rel=2e-3
    )


@pytest.mark.parametrize("dynamics", [wide.Descent, wide.Flow, wide.PolarFlow, wide.JKO])
def test_one_student_of_several_teachers_is_a_student_for_each(dynamics):
    student, teachers = wide.Network.random(5, 2), wide.Network.random(4, 2, scaling="sum", repeats=3)
    history = wide.simulate(student, wide.TeacherRisk(teachers), dynamics(0.05), 2.0, every=np.array([1]))
    alone = wide.simulate(student, wide.TeacherRisk(teachers[2]), dynamics(0.05), 2, every=np.int64(1))
    torch.testing.assert_close(history["risk"][:, 2], alone["risk"], rtol=1e-5, atol=0)
    assert wide.certify(student, wide.TeacherRisk(teachers)).escape().w.shape == (3, 6, 2)
