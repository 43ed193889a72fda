"""The wide-network library against Monte Carlo, autograd, conserved quantities and orders of convergence."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_same_model, exactly, run, seeded
from hypothesis import given, settings
from hypothesis import strategies as st

import widefed
from widefed import wide
from widefed.wide import JKO, DataRisk, Descent, Flow, Network, PolarFlow, SampledRisk, TeacherRisk, simulate

SEEDS = st.integers(0, 10**6)


def gaussian(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def pair(width=6, neurons=3, dim=4, seed=0, **options):
    """A student with unbalanced neurons, and its teacher's risk."""
    teacher = Network.random(neurons, dim, scaling="sum", seed=seed)
    return Network.random(width, dim, start="normal", seed=seed, **options), TeacherRisk(teacher)


def order(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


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


@pytest.mark.parametrize("activation", ["relu", "leaky-relu", "tanh", "sigmoid"])
@pytest.mark.parametrize(
    ("loss", "scaling", "bias"),
    [("square", "mean-field", True), ("logistic", "lazy", False), ("logistic", "sum", True)],
)
def test_on_data_descent_is_pytorchs_sgd_at_the_scaled_rate(activation, loss, scaling, bias, monkeypatch):
    monkeypatch.setattr("widefed.wide.risks.ACTIVATIONS_AT_ONCE", 40)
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
def test_repeats_in_a_batch_are_the_same_alone_and_a_run_can_go_on(sampled):
    teachers, students = Network.random(3, 4, repeats=3, scaling="sum"), Network.random(5, 4, repeats=3)
    risk_of = SampledRisk if sampled else TeacherRisk
    together = simulate(students, risk_of(teachers), Descent(0.1), 20).network
    half = simulate(students[2], risk_of(teachers[2]), Descent(0.1), 8).network
    alone = simulate(half, risk_of(teachers[2]), Descent(0.1), 12, first_step=8).network
    torch.testing.assert_close(together.particles[2], alone.particles)
    assert torch.equal(Network.random(5, 4, repeats=7).w[:3], students.w)


def test_sgd_on_data_is_unbiased_and_draws_afresh():
    student, risk = pair()[0], DataRisk(gaussian(30, 4), gaussian(30), batch_size=5)
    drawn = torch.stack([risk.draw(step).potential_gradient(student) for step in range(2000)])
    assert ((drawn.mean(0) - risk.potential_gradient(student)).abs() < 4.5 * drawn.std(0) / 2000**0.5).all()
    assert drawn.std(0).min() > 0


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


def test_the_exact_risk_is_the_same_in_blocks_and_never_holds_all_pairs(monkeypatch):
    student, risk = pair(width=300)
    whole, sizes, acos = risk(student), [], torch.Tensor.acos_
    monkeypatch.setattr("widefed.wide.kernels.PAIRS_AT_ONCE", 5000)
    monkeypatch.setattr(torch.Tensor, "acos_", lambda block: sizes.append(block.numel()) or acos(block))
    assert risk(student).item() == exactly(whole.item())
    assert (max(sizes) <= 5000, sum(sizes)) == (True, 303**2)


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


def test_distances_by_hand():
    first, second = [[0.0], [1]], [[1.0], [7]]
    assert wide.wasserstein(first, second).item() == exactly(math.sqrt((1 + 36) / 2))
    assert wide.wasserstein(first, second, 1, second_weights=[3, 1]).item() == exactly(0.5 + 0.25 * 6)
    assert wide.bounded_lipschitz(first, second).item() == exactly(
        1
    )  # The shared point stays, and the other pays 2.


@given(seed=SEEDS, q=st.sampled_from([1, 2, 3]))
def test_wasserstein_is_the_best_of_all_matchings(seed, q):
    first, second = Network.random(4, 2, repeats=2, seed=seed), Network.random(4, 2, seed=seed + 1)
    best = min(
        (first.particles[1] - second.particles[list(turn)]).norm(dim=1).pow(q).mean()
        for turn in itertools.permutations(range(4))
    )
    assert wide.wasserstein(first, second, q)[1].item() == exactly(best.item() ** (1 / q))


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
    assert (certificate.rigorous, bool(certificate.can_descend), certificate.neuron[0] < 0) == (
        False,
        True,
        True,
    )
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


def test_the_residual_network_approaches_the_ode_at_first_order_and_so_do_its_gradients():
    ode, x, depths = (
        seeded(lambda: wide.NeuralODE(3, 2, width=5, steps=32).double()),
        gaussian(7, 3),
        [16, 32, 64, 128],
    )

    def outputs_and_gradient(network):
        outputs = network(x)
        return torch.cat(
            [
                outputs.detach().flatten(),
                torch.autograd.grad(outputs.square().sum(), network.lift.weight)[0].flatten(),
            ]
        )

    errors = [
        (outputs_and_gradient(ode.discretised(depth)) - outputs_and_gradient(ode)).norm() for depth in depths
    ]
    assert order(depths, errors) == pytest.approx(-1, abs=0.03)


def test_the_adjoint_gradient_is_a_finite_difference():
    ode, x = seeded(lambda: wide.NeuralODE(3, 2, width=4, steps=16).double()), gaussian(5, 3)
    weight, nudge = ode.layers[1].weight, gaussian(4, 4)
    slope = (torch.autograd.grad(ode(x).sum(), weight)[0] * nudge).sum().item()
    with torch.no_grad():
        ends = [ode(x).sum().item() for step in (1e-5, -2e-5) if weight.add_(step * nudge) is weight]
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-5, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Training one client at a time")
@pytest.mark.parametrize("model", ["residual:depth=4", "neural-ode:steps=2"])
def test_deep_models_federate_and_load(model, tmp_path, without_reports):
    result = run(model=model, clients=3, rounds=2, batch_size=32, lr=0.2, out=tmp_path)
    assert result.summary["test_accuracy"] > 0.75
    assert "width=32" in result.settings["model"]
    assert_same_model(widefed.load(tmp_path).model, result.model)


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
        (lambda: Descent(-1), "at least 0"),
        (lambda: wide.certify(Network.random(2, 1, activation="tanh"), DataRisk([[1]], [1])), "needs relu"),
        (lambda: run(model="residual:deep=3"), "Did you mean 'depth'"),
        (lambda: run(model="mlp1:width=3"), "has no parameters"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(widefed.InputError, match=message):
        call()


def test_the_adjoint_gradient_stays_right_over_a_long_time():
    ode, x = seeded(lambda: wide.NeuralODE(3, 2, width=4, time=10).double()), gaussian(5, 3)
    bias = ode.layers[0].bias
    (slope,) = torch.autograd.grad(ode(x).sum(), bias)
    differences = []
    with torch.no_grad():
        for nudge in 1e-6 * torch.eye(4, dtype=torch.float64):
            bias += nudge
            above = ode(x).sum()
            bias -= 2 * nudge
            differences.append((above - ode(x).sum()) / 2e-6)
            bias += nudge
    assert (slope - torch.stack(differences)).norm() < 0.01 * slope.norm()


def test_a_certificate_says_what_it_rests_on():
    student, risk = wide.Network.random(5, 2), wide.TeacherRisk(wide.Network.random(4, 2, scaling="sum"))
    assert "only if" in str(wide.certify(student, risk, mass=0.1))
    assert "only if" not in str(wide.certify(student, risk, mass=1000))
    with pytest.raises(widefed.InputError, match="mass should be above 0"):
        wide.certify(student, risk, mass=0)
    broken = wide.certify(student.with_particles(student.particles * torch.nan), risk)
    assert broken.gap == torch.inf
    assert "not finite" in str(broken)


@pytest.mark.parametrize("dynamics", [wide.Descent, wide.Flow, wide.PolarFlow, wide.JKO])
def test_one_student_of_several_teachers_is_a_student_for_each(dynamics):
    student, teachers = wide.Network.random(5, 2), wide.Network.random(4, 2, scaling="sum", repeats=3)
    history = wide.simulate(student, wide.TeacherRisk(teachers), dynamics(0.05), 2.0, every=np.array([1]))
    alone = wide.simulate(student, wide.TeacherRisk(teachers[2]), dynamics(0.05), 2, every=np.int64(1))
    torch.testing.assert_close(history["risk"][:, 2], alone["risk"], rtol=1e-5, atol=0)
    assert wide.certify(student, wide.TeacherRisk(teachers)).escape().w.shape == (3, 6, 2)


def test_a_diverged_repeat_has_no_distance_and_harms_no_other():
    points = torch.tensor([[[0.0], [2.0]], [[torch.nan], [2.0]]])
    assert wide.wasserstein(points, [[1.0]]).tolist() == pytest.approx([1, math.nan], nan_ok=True)
