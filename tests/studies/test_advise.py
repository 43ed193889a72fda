"""The advisor's measurements against known values, and what it recommends."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
import zoo
from helpers import random_clients, run, seeded, two_quadratics
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.cli.app import execute
from widefed.config.settings import FROM_PYTHON, read_settings
from widefed.convergence.measurement import ConstantEstimator
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare

FIXED = {"algorithm": "fedavg", "local_steps": 5}


def advise(**settings):
    return widefed.advise(**{"progress": False, "device": "cpu", **settings})


def measured(model, data, beta=2**0.5, loss=None, **settings):
    objects = {"model": model, "data": data} | ({"loss": loss} if loss else {})
    experiment = prepare(
        read_settings(dict.fromkeys(objects, FROM_PYTHON) | settings),
        objects,
        DataProvider(objects, Reporter()),
    )
    return ConstantEstimator(experiment, beta).measure(0, experiment.start.weights, curvature=True)


def logistic_clients(sizes, shift, dim=12):
    generator = torch.Generator().manual_seed(1)
    clients = []
    for size in sizes:
        x = torch.randn(size, dim, generator=generator, dtype=torch.float64) * torch.linspace(0.5, 2, dim)
        x += shift * torch.randn(dim, generator=generator)
        clients.append((x, (x[:, :1] + torch.randn(size, 1, generator=generator) > 0).double()))
    return clients


def logistic_truth(line, clients, decay=0.0):
    """Each client's gradient, the variance of its rows' gradients and its curvature, in closed form."""
    w, truths = line.weight.detach()[0], []
    for x, y in clients:
        p = (x @ w).sigmoid()
        rows = (p - y[:, 0])[:, None] * x
        hessian = (x.T * p * (1 - p)) @ x / len(x)
        truths.append(
            (
                rows.mean(0) + decay * w,
                rows.var(0, correction=0).sum(),
                torch.linalg.eigvalsh(hessian)[-1] + decay,
            )
        )
    return [torch.stack(each).numpy() for each in zip(*truths, strict=True)]


LOGISTIC = {"loss": F.binary_cross_entropy_with_logits}


@pytest.mark.parametrize(("sampling", "beta"), [("replacement", 1.2), ("shuffle", 1.05)])
def test_on_logistic_regression_the_constants_are_the_closed_forms(sampling, beta):
    sizes, line = np.array([30, 200, 75]), seeded(lambda: nn.Linear(12, 1, bias=False).double())
    clients = logistic_clients(sizes, shift=1)
    point = measured(line, clients, beta, **LOGISTIC, batch_size=8, sampling=sampling, weight_decay=0.1)
    gradients, variances, curvatures = logistic_truth(line, clients, 0.1)
    shares = sizes / sizes.sum()
    mean = shares @ gradients
    variances = variances / 8 * (1 if sampling == "replacement" else (sizes - 8) / (sizes - 1))
    assert point.L == pytest.approx(curvatures.max(), rel=0.005)  # noqa: SIM300
    assert (point.sigma.least**2, point.sigma.most**2) == pytest.approx((variances.min(), variances.max()))
    assert point.zeta.most == pytest.approx(np.linalg.norm(gradients - mean, axis=1).max())
    assert point.kappa**2 == pytest.approx(shares @ (gradients**2).sum(1) - beta**2 * mean @ mean)
    assert point.kappa > 0


@pytest.mark.parametrize("row_by_row", [True, False])
def test_from_a_sample_of_clients_and_rows_the_noise_is_taken_off(monkeypatch, row_by_row):
    monkeypatch.setattr("widefed.convergence.measurement.CURVATURE_WORK", 0)
    monkeypatch.setattr("widefed.convergence.measurement.ROW_BY_ROW_WORK", 10**9 * row_by_row)
    line = seeded(lambda: nn.Linear(12, 1, bias=False).double())
    clients = logistic_clients([1500] * 60, shift=0.25)
    gradients, variances, _ = logistic_truth(line, clients)
    points = [measured(line, clients, **LOGISTIC, seed=seed, sampling="replacement") for seed in range(16)]
    truth = gradients.var(0).sum()
    assert variances.mean() / 200 > truth  # So without the subtraction, it would be more than doubled.
    assert np.mean([point.zeta.typical**2 for point in points]) == pytest.approx(truth, rel=0.15)
    assert np.mean([point.sigma.typical**2 for point in points]) == pytest.approx(
        variances.mean() / 10, rel=0.03
    )


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].cosh() ** 2


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.a(x).tanh(),
        lambda net, x: net.a(x).tanh() if x.sum() > -1e9 else x,
        lambda net, x: Once.apply(net.a(x)),
    ],
    ids=["stacked", "branching", "differentiable once"],
)
def test_a_networks_curvature_is_that_of_its_whole_hessian(wiring):
    data, net = random_clients([20, 20, 9]), seeded(lambda: zoo.Layers(wiring).double())
    plain = seeded(lambda: zoo.Layers(lambda net, x: net.a(x).tanh()).double())
    names, shapes = zip(*((name, each.shape) for name, each in plain.named_parameters()), strict=True)

    def curvature(inputs, labels):
        def loss(w):
            pieces = [
                piece.view(shape)
                for piece, shape in zip(w.split([each.numel() for each in shapes]), shapes, strict=True)
            ]
            return F.cross_entropy(
                torch.func.functional_call(plain, dict(zip(names, pieces, strict=True)), inputs), labels
            )

        hessian = torch.autograd.functional.hessian(
            loss, nn.utils.parameters_to_vector(plain.parameters()).detach()
        )
        return torch.linalg.eigvalsh(hessian).abs().max().item()

    assert measured(net, data).L == pytest.approx(max(curvature(*each) for each in data), rel=0.02)  # noqa: SIM300


@pytest.mark.parametrize("name", zoo.STACKABLE)
def test_any_module_can_be_measured(name):
    build, shape = zoo.STACKABLE[name]
    point = measured(seeded(build), random_clients([1, 24, 24], shape))
    assert point.is_finite
    assert min(point.L, point.sigma.most, point.zeta.most) > 0


@pytest.mark.parametrize("name", ["quadratic", "logistic"])
def test_on_a_generated_problem_the_estimates_are_the_chosen_constants(name):
    summary = advise(data=f"{name}:L=3,sigma=2,zeta=0.5", batch_size=4, lr=0.02, **FIXED).summary
    assert [summary[key] for key in ("L", "sigma", "zeta")] == pytest.approx([3, 1, 0.5], rel=0.005)
    assert summary["bounds"]["convex"]["kind"] == "guarantee"
    known = {"L": 3, "sigma": 1, "zeta": 0.5, "distance": 3, "clients": 10, "local_steps": 5, "rounds": 50}
    assert summary["bounds"]["convex"]["value"] == pytest.approx(
        widefed.theory.convex_bound(**known, lr=0.02)
    )


def test_the_two_clients_kappa_is_found_where_the_run_passes_its_peak():
    summary = advise(
        **two_quadratics(), lr=0.05, local_steps=10, algorithm="fedavg", batch_size="full"
    ).summary
    assert (summary["L"], summary["beta"] ** 2, summary["sigma"]) == pytest.approx((4, 2, 0))
    assert 31.5 < summary["kappa"] ** 2 <= 32
    assert "training rows" in summary["cautions"][0]


def test_the_command_writes_settings_that_run_accepts_and_that_beat_the_default(tmp_path, capsys):
    folder, job = tmp_path / "advice", ["--model", "cnn1", "--partition", "dirichlet", "--rounds", "12"]
    assert (
        execute(["advise", *job, "--local-epochs", "1", "--algorithm", "fedavg", "--out", str(folder)]) == 0
    )
    advice = json.loads((folder / "advice.json").read_text(encoding="utf-8"))
    assert advice["reasons"][0] in capsys.readouterr().out
    assert "guarantee" not in {result["kind"] for result in advice["bounds"].values()}
    assert "Each client's loss is smooth" in advice["bounds"]["nonconvex"]["unmet_assumptions"]
    result = widefed.run(folder / "recommended.toml")
    assert {key: result.settings[key] for key in advice["recommended"]} == advice["recommended"]
    assert (result.settings["validation"], result.settings["rounds"]) == (0, 12)
    assert (
        result.summary["test_accuracy"]
        > run(model="cnn1", partition="dirichlet", rounds=12).summary["test_accuracy"] + 0.05
    )
    assert widefed.load(folder).summary == advice
    assert [execute([command, str(folder)]) for command in ("report", "resume")] == [0, 2]


def test_dear_rounds_get_more_local_steps_than_free_ones_at_the_same_total_cost():
    job = {"data": "quadratic:sigma=0.001,zeta=0.1,condition=10000", "algorithm": "fedavg"}
    dear = advise(**job, round_cost=300).recommended
    assert dear["local_steps"] >= 50
    assert dear["rounds"] * (300 + dear["local_steps"]) == pytest.approx(50 * 310, rel=0.02)
    job["data"] = "quadratic:sigma=0,mismatch=0.9"
    assert advise(**job, round_cost=0).recommended["local_steps"] <= 2


def test_clients_that_differ_get_a_correction_and_equal_ones_do_not():
    job = {"local_steps": 20, "rounds": 60}
    assert (
        advise(data="quadratic:sigma=0,mismatch=0.9", **job)
        .recommended["algorithm"]
        .startswith(("scaffold", "feddyn"))
    )
    advice = advise(data="quadratic:zeta=0", **job)
    assert (advice.recommended["algorithm"], set(advice.pilot["search"])) == ("fedavg", {"lr"})


def test_a_given_rate_stays_and_is_called_too_high_if_it_is():
    advice = advise(data="quadratic:L=10", lr=0.5, **FIXED)
    assert advice.recommended == {"lr": 0.5, "rounds": 50, **FIXED}
    assert "too high" in advice.reasons
    assert "stable below a rate of 0.2" in advice.reasons


@pytest.mark.parametrize("scale", [1e-2, 1e3])
def test_the_rate_follows_the_scale_of_the_inputs(scale):
    data = [(scale * x, x[:, :1] + 0.1 * x[:, 1:2] ** 2) for x, _ in random_clients([60, 60])]
    job = {"model": seeded(lambda: nn.Linear(6, 1, bias=False)), "data": data, "rounds": 20, **FIXED}
    nn.init.zeros_(job["model"].weight)
    assert run(**job | advise(**job).recommended).clients["loss"].max() < 0.05


def test_test_rows_have_no_say():
    data, (first, second) = random_clients([40, 40]), random_clients([30, 30], seed=1)
    one, other = (advise(model="linear", data=data, test=test, rounds=8).summary for test in (first, second))
    assert one == other


def test_a_rare_category_adam_and_privacy_are_no_obstacle():
    rows = pd.DataFrame(
        {"x": np.linspace(-1, 1, 80), "kind": [f"k{k // 2}" if k < 30 else "usual" for k in range(80)]}
    )
    advice = advise(data=rows.assign(y=rows["x"] > 0), target="y", clients=2, optimizer="adam", rounds=6)
    assert "no scale for this optimiser" in advice.reasons
    private = advise(
        model="linear", partition="shards", privacy="gaussian:noise=0.1,seeded=true", rounds=6, local_epochs=1
    )
    assert set(private.pilot["algorithm"]) == {"fedavg", "fedadam"}
    assert "ε does not cover" in private.summary["cautions"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.5}, "beta should be greater"),
        ({"round_cost": -1}, "round_cost"),
        ({"data": [(torch.full((9, 2), math.nan), torch.ones(9))]}, "not finite"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        advise(**settings)


@pytest.mark.parametrize(
    "fixing",
    [
        {"rounds": 10},
        {"privacy": "gaussian:noise=0.01,clip=5,seeded=true"},
        {"lr_schedule": "cosine:rounds=50"},
    ],
)
def test_where_rounds_are_fixed_fewer_steps_cannot_win_by_having_more_of_them(fixing):
    advice = advise(model="linear", partition="shards", algorithm="fedavg", round_cost=1, **fixing)
    assert advice.recommended["rounds"] == fixing.get("rounds", 50)
    assert advice.pilot["rounds"].max() <= 0.5 * advice.recommended["rounds"]


def test_too_high_a_rate_is_not_hidden_by_another_algorithm():
    advice = advise(data="quadratic", lr=3)
    assert ("too high" in advice.reasons, advice.recommended["algorithm"]) == (True, "fedavg")


def test_an_epochs_smaller_last_batch_voids_the_guarantee():
    bounds = advise(
        data="quadratic", lr=0.01, local_epochs=1, batch_size=19, algorithm="fedavg", rounds=5
    ).summary["bounds"]
    assert bounds["convex"]["unmet_assumptions"] == ["A client's batches have one size"]
