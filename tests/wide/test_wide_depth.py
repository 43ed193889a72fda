"""Residual networks and the neural ODE, against finite differences and orders of convergence."""

import sys

import pytest
import torch
from helpers import assert_same_model, run, seeded
from wide_cases import gaussian, order

import widefed
from widefed import wide


def test_the_flow_works_after_a_run_of_the_neural_ode_has_imported_the_solver(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchdiffeq"]:
        monkeypatch.delitem(sys.modules, name)
    run(model="neural-ode:width=2", clients=1, batch_size="full", rounds=1, executor="reference")

    student = wide.Network.random(3, dim=2)
    risk = wide.TeacherRisk(wide.Network.random(2, dim=2, scaling="sum"))
    assert risk(wide.Flow(0.1).step(student, risk)) < risk(student)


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
