"""A defining property of each method in examples/experiments/."""

import copy
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Point, assert_same_model, half_square, holding, random_clients, run, seeded
from sklearn.mixture import GaussianMixture
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from widefed.models.builtin import architecture
from widefed.models.imported import import_object

FOLDER = Path(__file__).parents[2] / "examples" / "experiments"
IMAGES, LABELS = random_clients([12], (1, 4, 4))[0]
IMAGES = IMAGES.double()
EXACT = {"dtype": "float64", "batch_size": "full"}


def example(file, name):
    return import_object(f"{FOLDER / file}.py:{name}", "example")


def client_with(**fields):
    given = {name: torch.tensor(value) if isinstance(value, int) else value for name, value in fields.items()}
    return SimpleNamespace(criterion=F.cross_entropy, outputs=lambda model, inputs: model(inputs), **given)


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


def gradient_of(loss, model):
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (("dasha", "DASHA", {"momentum": 1 / 3}), {"compress": "randk:fraction=0.5", "lr": 0.2}),
        (("tamuna", "TAMUNA", {"sparsity": 2, "p": 0.5}), {"local_steps": 4, "per_round": 3, "lr": 0.5}),
    ],
    ids=["dasha", "tamuna"],
)
def test_unlike_clients_reach_the_exact_optimum_despite_compression(algorithm, settings):
    file, name, fields = algorithm
    data = random_clients([6] * 4, (1,))
    data = [(x.double(), x.double() * k + k) for k, (x, _) in enumerate(data)]
    inputs, targets = (torch.cat(each) for each in zip(*data, strict=True))
    optimum = torch.linalg.lstsq(F.pad(inputs, (0, 1), value=1), targets).solution[:, 0]
    given = {"data": data, "model": "linear", "loss": half_square, "rounds": 150, "executor": "reference"}
    result = run(**given, **EXACT, **settings, algorithm=example(file, name)(**fields))
    assert (weights_of(result.model) - optimum).abs().max() < 1e-5


def test_fedmeta_differentiates_through_the_adapting_step():
    # On (x − y)²/2, a step of α on the support row gives x' = x − α(x − 1), and dx'/dx = 1 − α.
    model, client = Point(3.0).double(), SimpleNamespace(criterion=half_square)
    inputs, targets = holding(1.0, 5.0)
    loss = example("fedmeta", "FedMeta")(alpha=0.25).loss(client, model, inputs, targets)
    assert gradient_of(loss, model).item() == pytest.approx(0.75 * (2.5 - 5))


def test_fedmlb_averages_over_every_path_from_the_local_to_the_global_model():
    own, shared = (
        seeded(lambda: architecture("resnet20")((1, 4, 4), 3), seed).double().eval() for seed in (0, 1)
    )
    scores, hybrid, penalties = own(IMAGES), copy.deepcopy(shared), []
    for names in (("conv1", "bn1"), ("layer1",), ("layer2",), ("layer3",)):
        for name in names:
            setattr(hybrid, name, getattr(own, name))
        p = hybrid(IMAGES).softmax(1)
        penalties.append(
            2 * F.nll_loss(p.log(), LABELS) + 3 * (p * (p / scores.softmax(1)).log()).sum(1).mean()
        )
    loss = example("fedmlb", "FedMLB")(2, 3).loss(client_with(global_model=shared), own, IMAGES, LABELS)
    torch.testing.assert_close(loss, F.cross_entropy(scores, LABELS) + sum(penalties) / 4)


def test_a_fedpara_kernel_has_full_rank_with_a_tenth_of_the_weights():
    layer = seeded(lambda: example("fedpara", "HadamardConv")(64, 64, 0)).double()
    assert torch.linalg.matrix_rank(layer.kernel().flatten(1)) == 64
    assert len(weights_of(layer)) < 64 * 64 * 9 / 10


def submodel(name, channels):
    return seeded(lambda: example("submodels", name)((1, 4, 4), 3, channels)).double()


def test_a_masked_width_computes_what_a_narrow_network_does():
    wide, narrow = submodel("AnyWidth", (5, 10)), submodel("AnyWidth", (3, 6))
    nn.utils.vector_to_parameters(weights_of(wide)[wide.held(0.6).bool()], narrow.parameters())
    hidden = IMAGES
    for layer in narrow.layers:
        hidden = F.max_pool2d(F.group_norm(layer(hidden), 1).relu(), 2)
    torch.testing.assert_close(wide(IMAGES, 0.6), narrow.head(hidden.mean((2, 3))))


@pytest.mark.parametrize(("name", "network"), [("HeteroFL", "AnyWidth"), ("DepthFL", "AnyDepth")])
def test_each_weight_is_averaged_over_the_clients_that_hold_it(name, network):
    model, data = submodel(network, (4, 4)), random_clients([3, 9], (1, 4, 4))
    algorithm, sizes = example("submodels", name)(tiers=2), (1, 0.5) if name == "HeteroFL" else (0.5, 1)
    result = run(data=data, model=model, algorithm=algorithm, lr=0.1, weight_decay=0.5, **EXACT)
    total = holders = 0
    for k, ((x, y), size) in enumerate(zip(data, sizes, strict=True)):
        slope = gradient_of(algorithm.loss(client_with(id=k), model, x.double(), y), model)
        assert not slope[model.held(size) == 0].any()
        total += len(x) * model.held(size) * (slope + 0.5 * weights_of(model))
        holders += len(x) * model.held(size)
    torch.testing.assert_close(weights_of(result.model), weights_of(model) - 0.1 * total / holders)


def test_depthfl_has_each_exit_teach_the_others():
    model = submodel("AnyDepth", (2, 2, 2, 2))
    p = model.exits(IMAGES).softmax(2)[:3]
    taught = sum((a.detach() * (a.detach() / b).log()).sum(1).mean() for a, b in itertools.permutations(p, 2))
    expected = sum(F.nll_loss(each.log(), LABELS) for each in p) + taught / 2
    loss = example("submodels", "DepthFL")().loss(client_with(id=2), model, IMAGES, LABELS)
    torch.testing.assert_close(gradient_of(loss, model), gradient_of(expected, model))


def test_fjord_trains_every_width_up_to_the_clients_own():
    model, algorithm = submodel("AnyWidth", (5, 5)), example("submodels", "FjORD")(distil=False)
    losses = seeded(
        lambda: {algorithm.loss(client_with(id=7), model, IMAGES, LABELS).item() for _ in range(30)}
    )
    expected = [F.cross_entropy(model(IMAGES, width), LABELS).item() for width in (0.2, 0.4, 0.6)]
    assert sorted(losses) == pytest.approx(sorted(expected))


def test_flanders_forecasts_a_matrix_autoregression():
    left, right, state = seeded(lambda: [torch.randn(shape).double() for shape in ((3, 3), (4, 4), (3, 4))])
    left, right = torch.linalg.qr(left).Q, torch.linalg.qr(right).Q
    history = torch.stack([state := left @ state @ right for _ in range(12)])
    predicted = example("flanders", "forecast")(history[:-1], iterations=200, ridge=1e-9)
    torch.testing.assert_close(predicted, history[-1], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "name", "fields"), [("flanders", "FLANDERS", {"keep": 4}), ("feddebug", "FedDebug", {"side": 4})]
)
def test_a_filter_leaves_out_the_faulty_client_and_no_other(file, name, fields):
    data = random_clients([4, 5, 6, 7, 8], (1, 4, 4))
    given = {"model": "mlp1", "rounds": 3, "executor": "reference", **EXACT}
    result = run(
        **given, data=data, faults="noise:deviation=1,share=0.2", algorithm=example(file, name)(**fields)
    )
    honest = [rows for rows, faulty in zip(data, result.clients["faulty"], strict=True) if not faulty]
    assert_same_model(result.model, run(**given, data=honest).model, 1e-12)


def test_fedpft_fits_scikit_learns_gaussians_and_learns_all_classes_in_one_round():
    model = seeded(lambda: nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 3))).double()
    data = [(x / 5 + torch.eye(3)[k], y * 0 + k) for k, (x, y) in enumerate(random_clients([20] * 3, (3,)))]
    count, variance, *mean = example("fedpft", "gaussians")(model, *data[1])[1].tolist()
    fitted = GaussianMixture(covariance_type="spherical", reg_covar=0).fit(
        model[0](data[1][0]).detach().numpy()
    )
    np.testing.assert_allclose(
        [count, variance, *mean], [20, *fitted.covariances_, *fitted.means_[0]], atol=1e-6
    )
    test = tuple(torch.cat(each) for each in zip(*data, strict=True))
    algorithm = example("fedpft", "FedPFT")(epochs=30)
    result = run(data=data, test=test, model=model, freeze="backbone", algorithm=algorithm, server_lr=0.1)
    assert result.summary["test_accuracy"] > 0.9


def test_fedstar_learns_only_from_guesses_above_a_rising_threshold():
    # At temperature 4, the confidences are 0.5, 0.8 and 0.95.
    scores = 4 * torch.tensor([[0.5, 0.5], [0.8, 0.2], [0.05, 0.95]]).log()
    algorithm, targets = example("fedstar", "FedSTAR")(), torch.tensor([0, -100, -100])
    first, last = (algorithm.loss(client_with(round=t), nn.Identity(), scores, targets) for t in (1, 101))
    unsure, sure = math.log(1 + 4**-4), math.log(1 + 19**-4)
    assert first.item() == pytest.approx(math.log(2) + (unsure + sure) / 4, abs=1e-6)
    assert last.item() == pytest.approx(math.log(2) + sure / 4, abs=1e-6)


def test_floco_gives_alike_clients_nearby_places_in_the_simplex():
    data = [(IMAGES[:6] + k / 100, LABELS[:6] * 0 + k % 2) for k in range(4)]
    model = seeded(lambda: example("floco", "SimplexNet")((1, 4, 4), 2))
    algorithm = example("floco", "Floco")(clients=4, classes=2, tau=1)
    result = run(data=data, model=model, algorithm=algorithm, rounds=2, local_steps=20, lr=0.01)
    places = torch.stack([result.personal[str(k)]["place"] for k in range(4)])
    torch.testing.assert_close(places.sum(1), torch.ones(4))
    assert places.min() >= 0
    assert (torch.cdist(places, places) + 9 * torch.eye(4)).argmin(1).tolist() == [2, 3, 0, 1]
