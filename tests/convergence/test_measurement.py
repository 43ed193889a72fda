"""The measured constants, against closed forms and whole Hessians."""

import numpy as np
import pytest
import torch
import zoo
from helpers import random_clients, seeded
from torch import nn
from torch.nn import functional as F

from widefed.config.settings import FROM_PYTHON, read_settings
from widefed.convergence.measurement import ConstantEstimator
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare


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
