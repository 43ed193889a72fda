"""Wide models in the engine against the exact recursions, and aggregators against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    assert_agrees_with_reference,
    assert_same_model,
    assert_same_run,
    exactly,
    random_clients,
    run,
    seeded,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from wide_cases import gaussian

import widefed
from widefed import wide
from widefed.algorithms.optimizers import SGD, Product
from widefed.research.flow.federated.training import half_square
from widefed.wide import Network, WideNetwork

FULL = {"loss": half_square, "batch_size": "full"}


def regressions(sizes=(7, 12, 20), dim=3, outputs=1):
    return [
        ((1 + k / 2) * gaussian(size, dim, seed=k), gaussian(size, outputs, seed=9 + k) + k)
        for k, size in enumerate(sizes)
    ]


def model(width, *kind, inputs=3, outputs=1, seed=0, **options):
    return seeded(lambda: WideNetwork(inputs, outputs, width, *kind, **options).double(), seed)


def covariance(network):
    z = network.particles()
    return z.T @ z / len(z)


@pytest.mark.parametrize("width", [2, 50])
def test_the_engines_linear_network_follows_the_covariance_recursion(width, executor):
    net, clients, work = (
        model(width, activation="linear", bias=False),
        regressions(),
        {"lr": 0.03, "local_steps": 4, "rounds": 15},
    )
    trained = run(model=net, data=clients, **FULL, **work, executor=executor).model
    limit = wide.linear_limit(clients, covariance=covariance(net), **work)
    torch.testing.assert_close(covariance(trained), limit.covariances[-1], rtol=0, atol=1e-10)
    torch.testing.assert_close(trained(torch.eye(3).double())[:, 0], limit.predictors[-1], rtol=0, atol=1e-10)
    assert (limit.predictors[-1] - limit.predictors[0]).norm() > 0.1


def test_the_recursion_for_mixing_is_the_union_of_neurons_that_autograd_trains():
    clients, z = regressions(), gaussian(5, 4)
    limit = wide.linear_limit(
        clients,
        lr=0.05,
        local_steps=3,
        rounds=3,
        aggregate="mixture",
        covariance=z.T @ z / 5,
        weights=[1, 1, 1],
    )
    for _ in range(3):
        ends = []
        for x, y in clients:
            own = z.clone().requires_grad_()
            for _ in range(3):
                loss = half_square((x @ own[:, 1:].T @ own[:, :1]) / len(own), y)
                own = own - 0.05 * len(own) * torch.autograd.grad(loss, own)[0]
            ends.append(own.detach())
        z = torch.cat(ends)
    torch.testing.assert_close(limit.covariances[-1], z.T @ z / 135, rtol=0, atol=1e-12)


def test_the_kernel_recursion_is_fedavg_on_features_and_ends_at_the_least_interpolant():
    clients, new, work = (
        regressions((2, 3), dim=8, outputs=2),
        gaussian(4, 8, seed=5),
        {"lr": 0.02, "local_steps": 6},
    )
    line = nn.Linear(8, 2, bias=False).double()
    nn.init.zeros_(line.weight)
    limit = wide.lazy_limit(clients, kernel=lambda x, other: x @ other.T, rounds=3000, **work)
    torch.testing.assert_close(
        limit(new, every_round=True)[4],
        run(model=line, data=clients, **FULL, **work, rounds=4).model(new),
        rtol=0,
        atol=1e-12,
    )
    x, y = map(torch.cat, zip(*clients, strict=True))
    torch.testing.assert_close(limit(new), new @ torch.linalg.pinv(x) @ y)


def test_the_finite_lazy_network_approaches_the_kernel_recursion():
    clients, new, work = (
        regressions(outputs=2),
        gaussian(20, 3, seed=7),
        {"lr": 0.05, "local_steps": 5, "rounds": 8},
    )
    limit, widths = wide.lazy_limit(clients, kernel=wide.wide_kernel, **work)(new), [64, 512, 4096]
    vary = {"model.width": widths, "seed": range(8)}
    sweep = widefed.sweep(
        model="wide:scaling=lazy", data=clients, **FULL, **work, dtype="float64", vary=vary, progress=False
    )
    errors = (
        torch.stack([(each.model(new) - limit).norm() / limit.norm() for each in sweep.results])
        .detach()
        .view(3, 8)
        .mean(1)
    )
    assert errors[-1] < 2 / 4096**0.5
    assert np.polyfit(np.log(widths), errors.log(), 1)[0] == pytest.approx(-0.5, abs=0.12)


@pytest.mark.parametrize("scaling", ["mean-field", "lazy"])
def test_averaging_after_one_step_is_centralised_descent_on_the_particles(scaling):
    net, clients = model(11, scaling), regressions()
    trained = run(model=net, data=clients, **FULL, lr=0.1, weight_decay=0.01, rounds=6).model
    x, y = map(torch.cat, zip(*clients, strict=True))
    central = wide.simulate(
        Network.of(net), wide.DataRisk(x, y[:, 0], weight_decay=0.01), wide.Descent(0.1), 6
    ).network
    torch.testing.assert_close(trained.particles(), central.particles, rtol=0, atol=1e-12)
    torch.testing.assert_close(trained(x)[:, 0], central(x))
    assert scaling != "lazy" or net(x).abs().max() < 1e-14


def test_one_learning_rate_means_the_same_at_every_width_except_under_standard_scaling():
    def losses(width, scaling):
        job = {"data": regressions(outputs=2), **FULL, "lr": 0.02, "local_steps": 3, "rounds": 3}
        return run(**job, model=f"wide:width={width},scaling={scaling}").metrics["train_loss"].tolist()

    for scaling in ("mean-field", "lazy"):
        # A finite network's own noise, about 1/√m, must lie below the tolerance.
        narrow, broad = losses(8000, scaling), losses(128_000, scaling)
        assert narrow == pytest.approx(broad, rel=0.02)
        assert broad[-1] < 0.95 * broad[0]
    with pytest.raises(widefed.Diverged):
        losses(16000, "standard")


@pytest.mark.parametrize("scaling", ["mean-field", "lazy"])
def test_wide_models_stay_on_the_fused_path(scaling, monkeypatch, level):
    step, kinds = SGD.step, set()

    def recording_step(self, weights, gradient, *rest):
        kinds.add((weights.ndim, isinstance(gradient, Product)))
        return step(self, weights, gradient, *rest)

    monkeypatch.setattr(SGD, "step", recording_step)
    run(model=f"wide:width=20,scaling={scaling}")
    assert level == "compiled" or kinds == {(3, True), (2, False)}
    assert_agrees_with_reference(model=f"wide:width=20,scaling={scaling}", data=random_clients([9, 25]))


def test_advice_on_a_wide_model_comes_from_a_narrow_one():
    job = {"rounds": 10, "local_epochs": 1, "algorithm": "fedavg", "progress": False}
    job["data"] = [(x, x[:, :3].argmax(1)) for x, _ in random_clients([40, 60])]
    broad, narrow = (widefed.advise(**job, model=f"wide:width={width}") for width in (5000, 128))
    assert broad.pilot.equals(narrow.pilot)
    assert "width=5000" in broad.summary["settings"]["model"]
    assert "ran at width 128" in broad.reasons
    assert "ran at width" not in widefed.advise(**job, model="wide:width=300,scaling=standard").reasons


@given(
    seed=st.integers(0, 999), scaling=st.sampled_from(["mean-field", "lazy", "sum"]), count=st.integers(1, 4)
)
def test_an_unresampled_mixture_is_the_mean_of_the_functions(seed, scaling, count):
    networks, x = (
        list(Network.random(5, 3, repeats=count, start="normal", seed=seed, scaling=scaling, bias=True)),
        gaussian(9, 3),
    )
    shares = torch.arange(1.0, count + 1).double()
    mixed = wide.mixture(networks, shares)
    assert mixed.width == 5 * count
    torch.testing.assert_close(
        mixed(x), shares @ torch.stack([each(x) for each in networks]) / shares.sum(), rtol=0, atol=1e-12
    )


def test_resampling_is_unbiased_with_the_stated_error_and_even_draws_err_less():
    network, x = Network.random(40, 3, start="normal"), gaussian(5, 3)
    risk, size = wide.TeacherRisk(network), (network.a.abs() * network.w.norm(dim=1)).mean()
    stated = (size**2 / 2 - 2 * risk(replace(network, a=0 * network.a))).item() / 10
    errors = {}
    for independently in (True, False):
        drawn = [wide.resample(network, 10, seed=seed, independently=independently) for seed in range(1500)]
        outputs = torch.stack([each(x) for each in drawn])
        assert ((outputs.mean(0) - network(x)).abs() < 4 * outputs.std(0) / 1500**0.5).all()
        errors[independently] = np.mean([2 * risk(each).item() for each in drawn])
    assert errors[True] == pytest.approx(stated, rel=0.06)
    assert errors[False] < errors[True]


@given(seed=st.integers(0, 999), count=st.integers(1, 5))
def test_the_barycentre_of_shuffled_copies_is_that_network(seed, count):
    network, rng = Network.random(12, 3, start="normal", seed=seed), np.random.default_rng(seed)
    copies = [network.with_particles(network.particles[rng.permutation(12)]) for _ in range(count)]
    assert wide.wasserstein(wide.barycentre(copies, rng.uniform(0.1, 1, count)), network).item() == exactly(0)


def test_the_barycentre_of_two_lies_on_the_shortest_way_between_them():
    first, second = Network.random(15, 2, repeats=2, start="normal")
    centre, apart = wide.barycentre([first, second], [3, 1]), wide.wasserstein(first, second).item()
    assert [wide.wasserstein(centre, each).item() for each in (first, second)] == exactly(
        [apart / 4, 3 * apart / 4]
    )


def test_in_the_engine_the_barycentre_of_nearby_models_is_their_average():
    job = {"model": "mlp1", "data": random_clients([9, 25, 14]), "rounds": 2, "dtype": "float64"}
    assert_same_model(run(**job, aggregate="barycentre").model, run(**job).model, 1e-12)


def test_in_the_engine_the_mixture_is_on_average_the_mean_of_the_clients_functions():
    net, clients, x = (
        seeded(lambda: nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2)).double()),
        regressions(outputs=2),
        gaussian(4, 3),
    )
    job = {"model": net, **FULL, "lr": 0.1, "local_steps": 30, "rounds": 1}
    expected = sum(len(each[0]) / 39 * run(**job, data=[each]).model(x) for each in clients)
    sweep = widefed.sweep(**job, data=clients, aggregate="mixture", vary={"seed": range(100)}, progress=False)
    outputs = torch.stack([each.model(x) for each in sweep.results])
    allowed = 4 * outputs.std(0) / 10
    assert ((outputs.mean(0) - expected).abs() < allowed).all()
    assert ((run(**job, data=clients).model(x) - expected).abs() > allowed).any()


def test_independent_starts_are_averaged_and_nothing_is_sent_for_them():
    result = run(model="wide:width=4000", data=random_clients([5] * 4), start="independent", lr=0, rounds=2)
    assert result.model.particles()[:, :3].std().item() == pytest.approx(1 / 2, rel=0.03)
    assert result.metrics["bytes_down"].tolist() == [0, result.metrics["bytes_up"][0]]


@pytest.mark.parametrize("aggregate", ["mixture", "barycentre"])
def test_they_agree_on_each_executor_and_resume(aggregate, tmp_path, without_reports):
    job = {
        "model": "wide:width=16",
        "aggregate": aggregate,
        "start": "independent",
        "partition": "dirichlet",
        "per_round": 4,
    }
    assert_agrees_with_reference(**job, chunk_size=3)
    run(**job, rounds=2, out=tmp_path)
    widefed.resume(tmp_path, rounds=4)
    assert_same_run(tmp_path, run(**job, rounds=4))


class Ordered(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x.flatten(1)).cumsum(1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "mlp2", "aggregate": "mixture"}, "for two-layer networks"),
        ({"model": "linear", "aggregate": "barycentre"}, "for two-layer networks"),
        (
            {"model": Ordered(nn.Linear(64, 5), nn.Linear(5, 10)), "aggregate": "barycentre"},
            "order of its neurons",
        ),
        (
            {
                "model": nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.Tanh(), nn.Linear(5, 10)),
                "aggregate": "mixture",
            },
            "Use barycentre",
        ),
        ({"aggregate": "mixture", "algorithm": "fedavgm"}, "reorders the neurons"),
        ({"aggregate": "barycentre", "compress": "topk"}, "error feedback of topk"),
        ({"start": "independent", "compress": "topk:feedback=false"}, "compress topk"),
        ({"aggregate": "barycentre", "server_lr": 0.5}, "server_lr"),
        ({"start": "independent", "algorithm": "fedprox"}, "fedprox .* start independent"),
        ({"start": "independent", "data": "quadratic"}, "draws nothing"),
    ],
)
def test_other_models_and_methods_are_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**settings)
