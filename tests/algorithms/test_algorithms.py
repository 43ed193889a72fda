"""Each algorithm against steps worked by hand from its paper's equations, and a property of its own."""

import copy
import math

import pytest
import torch
from helpers import (
    Point,
    assert_same_model,
    exactly,
    final_x,
    half_square,
    holding,
    pushing,
    random_clients,
    run,
    seeded,
    slope,
    two_quadratics,
)
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import Client, FedProx
from widefed.algorithms.optimizers import SGD

pytestmark = pytest.mark.usefixtures("without_reports")


def lectures_x(**settings):
    return run(**two_quadratics() | {"lr": 0.05, "local_steps": 10} | settings).model.weight.item()


def test_fedprox_pulls_back_by_mu_times_the_offset(executor):
    # The first step goes to (3, 4). There the second is (3, 4) again, less the proximal gradient (0.3, 0.4).
    x = run(**pushing((3, 4)), algorithm="fedprox:mu=0.1", local_steps=2, executor=executor).model.x
    assert x.tolist() == exactly([5.7, 7.6])
    start = torch.tensor([[1.0, -2.0]], dtype=torch.float64)
    slope, offset = FedProx(0.1).correction(Client(start, {}, {}, *[start] * 3, 1, 1, (2,)))

    def objective(w):
        return float(slope / 2 * w.square().sum() + (offset * w).sum())

    assert objective(start + torch.tensor([3, 4])) - objective(start) == exactly(1.25)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01),
        lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.01),
    ],
)
def test_fedprox_is_plain_pytorch_with_the_penalty_in_the_loss(executor, optimizer):
    (data,), net = (
        random_clients([9]),
        seeded(lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)).double()),
    )
    local = copy.deepcopy(net)
    stepper = optimizer(local.parameters())
    for _ in range(6):
        stepper.zero_grad()
        distance = sum(
            (p - q.detach()).square().sum() for p, q in zip(local.parameters(), net.parameters(), strict=True)
        )
        (F.cross_entropy(local(data[0]), data[1]) + 0.7 / 2 * distance).backward()
        stepper.step()
    name = "adam" if isinstance(stepper, torch.optim.Adam) else "sgd:momentum=0.9"
    settings = {"optimizer": name, "lr": 0.1, "weight_decay": 0.01, "local_steps": 6, "executor": executor}
    assert_same_model(run(model=net, data=[data], algorithm="fedprox:mu=0.7", **settings).model, local, 1e-10)


def test_fedprox_at_mu_zero_is_fedavg(executor):
    job = {"model": "mlp1", "data": random_clients([25, 12]), "rounds": 3, "executor": executor}
    assert_same_model(run(**job, algorithm="fedprox:mu=0").model, run(**job).model)


def test_a_finished_client_feels_no_proximal_term(executor):
    # One step takes both to 1. The larger client's second is 1 − 0.5·1.
    settings = {
        "data": [holding(-1), holding(-1, -1)],
        "loss": slope,
        "batch_size": 1,
        "weighting": "uniform",
    }
    assert final_x(**settings, lr=1, algorithm="fedprox:mu=0.5", executor=executor) == exactly((1 + 1.5) / 2)


def test_scaffold_takes_two_rounds_as_its_paper_says(executor):
    # Round 1 has no controls. Two steps at 0.05 take the clients from 0 to 0.19 and 1.8, so x = 0.995,
    # c₁ = −1.9, c₂ = −18 and c = −9.95. In round 2 they add −8.05 and +8.05 to their gradients:
    # 0.995 → 1.398 → 1.7607, and 0.995 → 1.3935 → 1.7123.
    settings = {"algorithm": "scaffold", "local_steps": 2, "executor": executor}
    assert lectures_x(**settings) == exactly(0.995)
    assert lectures_x(**settings, rounds=2) == exactly((1.7607 + 1.7123) / 2)


@pytest.mark.parametrize("optimizer", ["sgd", "sgd:momentum=0.9"])
def test_scaffolds_server_control_moves_by_the_cohorts_share(executor, optimizer, tmp_path):
    settings = {"algorithm": "scaffold", "per_round": 2, "local_steps": 3, "optimizer": optimizer}
    final_x(data=[holding(1)] * 10, loss=slope, lr=0.1, **settings, executor=executor, out=tmp_path)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert saved["server/control"].item() == exactly(0.2)
    assert saved["rows/algorithm/control"].flatten().tolist() == exactly([1, 1])


def test_feddyn_takes_two_rounds_as_its_paper_says(executor):
    # Round 1: the clients reach 0.1 and 1, so g = (−0.1, −1), h = −0.55 and x = 0.55 + 0.55 = 1.1.
    # Round 2: gradients 0.2 + 0.1 and −15.6 + 1 give changes −0.015 and 0.73, whose mean is 0.3575.
    settings = {"algorithm": "feddyn:alpha=1", "local_steps": 1, "executor": executor}
    assert lectures_x(**settings) == exactly(1.1)
    assert lectures_x(**settings, rounds=2) == exactly(1.1 + 0.3575 + (0.55 + 0.3575))
    # A second step adds the proximal gradient: 0.1 → 0.185 and 1 → 1.75.
    assert lectures_x(**settings | {"local_steps": 2}) == exactly(0.185 + 1.75)


@pytest.mark.parametrize("algorithm", ["scaffold", "feddyn:alpha=1"])
@pytest.mark.parametrize("settings", [{}, {"per_round": 1}, {"work_factor": [1, 0.3]}])
def test_drift_corrections_end_at_the_optimum_where_fedavg_does_not(executor, algorithm, settings):
    x = lectures_x(
        algorithm=algorithm, rounds=150 if "per_round" in settings else 70, executor=executor, **settings
    )
    assert x == pytest.approx(11 / 3, abs=1e-6)


@pytest.mark.parametrize("algorithm", ["scaffold", "feddyn:alpha=1"])
@pytest.mark.parametrize("compress", ["none", "topk:fraction=0.5", "quantize:bits=4"])
def test_drift_corrections_find_the_pooled_least_squares_of_unequal_clients(executor, algorithm, compress):
    data = [(x, x[:, :1] * k + k) for k, (x, _) in enumerate(random_clients([5, 9, 14], (3,)))]
    inputs, targets = map(torch.cat, zip(*data, strict=True))
    best = torch.linalg.lstsq(inputs, targets).solution.T
    settings = {"batch_size": "full", "local_steps": 5, "lr": 0.05, "rounds": 150, "compress": compress}
    line = seeded(lambda: nn.Linear(3, 1, bias=False).double())
    result = run(model=line, data=data, algorithm=algorithm, **settings, executor=executor)
    torch.testing.assert_close(result.model.weight, best, rtol=0, atol=1e-6)


def test_fednova_gives_each_client_an_equal_say_whatever_its_steps(executor):
    # Changes of 1·1 and 3·5: FedAvg's mean is 8, and FedNova's is mean(1, 3) × mean(1, 5) = 6.
    settings = pushing((1,), (3,)) | {"work_factor": [1, 5], "executor": executor}
    assert run(**settings).model.x.item() == exactly(8)
    assert run(**settings, algorithm="fednova").model.x.item() == exactly(6)
    # With momentum 0.5, five steps count as 1 + 1.5 + 1.75 + 1.875 + 1.9375.
    x = run(**settings, algorithm="fednova", optimizer="sgd:momentum=0.5").model.x.item()
    assert x == exactly(2 * (1 + 8.0625) / 2)


@pytest.mark.parametrize("optimizer", [SGD(), SGD(0.9), SGD(0.6, nesterov=True)])
def test_effective_steps_are_how_far_a_unit_gradient_moves_a_weight(executor, optimizer):
    x = run(**pushing((1,)), optimizer=optimizer, local_steps=7, executor=executor).model.x.item()
    assert optimizer.effective_steps(torch.tensor(7.0).double()).item() == exactly(x)


def test_fednova_loses_the_bias_of_unequal_steps_as_the_rate_shrinks(executor):
    def bias(algorithm, lr):  # The server's rate speeds the approach, and leaves the fixed point alone.
        settings = {"lr": lr, "server_lr": 0.03 / lr, "work_factor": [1, 0.2], "rounds": 45}
        return abs(lectures_x(algorithm=algorithm, **settings, executor=executor) - 11 / 3)

    # FedAvg minimises 10·F₁ + 2·F₂, whose optimum is 15/7.
    assert bias("fedavg", 1e-4) == pytest.approx(11 / 3 - 15 / 7, abs=1e-2)
    assert bias("fednova", 1e-3) / bias("fednova", 1e-4) == pytest.approx(10, rel=0.02)


def test_fedavgm_with_one_step_is_pytorchs_momentum_on_the_pooled_rows(executor):
    data, net = random_clients([3, 20]), seeded(lambda: nn.Linear(6, 3).double())
    pooled = copy.deepcopy(net)
    stepper = torch.optim.SGD(pooled.parameters(), 0.1 * 0.5, momentum=0.8)
    inputs, labels = map(torch.cat, zip(*data, strict=True))
    for _ in range(5):
        stepper.zero_grad()
        F.cross_entropy(pooled(inputs), labels).backward()
        stepper.step()
    settings = {"lr": 0.1, "server_lr": 0.5, "batch_size": "full", "rounds": 5, "executor": executor}
    assert_same_model(
        run(model=net, data=data, algorithm="fedavgm:momentum=0.8", **settings).model, pooled, 1e-12
    )


@pytest.mark.parametrize(
    ("algorithm", "means", "squares"),
    [
        # Updates of 3 and then 1.5, from m = 0 and v = τ² = 1.
        ("fedadagrad:tau=1", (3, 1.5), (10, 12.25)),
        ("fedadam:beta1=0.5,beta2=0.75,tau=1", (1.5, 1.5), (3, 2.8125)),
        ("fedyogi:beta1=0.5,beta2=0.75,tau=1", (1.5, 1.5), (3.25, 2.6875)),
    ],
)
def test_adaptive_servers_take_two_steps_as_their_paper_says(executor, algorithm, means, squares):
    settings = {"lr_schedule": "exponential:decay=0.5", "server_lr": 2, "rounds": 2, "executor": executor}
    x = run(**pushing((3,)), algorithm=algorithm, **settings).model.x.item()
    assert x == exactly(sum(2 * m / (math.sqrt(v) + 1) for m, v in zip(means, squares, strict=True)))


@pytest.mark.parametrize("algorithm", ["fedadagrad", "fedadam", "fedyogi"])
def test_adaptive_servers_step_alike_whatever_the_scale_of_an_update(executor, algorithm):
    x = run(
        **pushing((1e-3, 1e3, -1)), algorithm=f"{algorithm}:tau=1e-12", rounds=3, executor=executor
    ).model.x
    assert (x / x[1]).tolist() == pytest.approx([1, 1, -1], rel=1e-6)
    assert 0.02 < x[1] < 0.05  # Three steps at the default server rate of 0.01.


@pytest.mark.parametrize(
    "settings", [{"algorithm": "fedadam", "server_lr": 50}, {"compress": "topk:fraction=0.01"}]
)
def test_buffers_bypass_the_server_optimiser_and_compression(executor, settings):
    data = [(torch.tensor([[-1.0, 0], [1, 0]]) * size, torch.zeros(2, 2)) for size in (0.1, 0.3)]
    norm = run(model=nn.BatchNorm1d(2, momentum=1.0), data=data, **settings, executor=executor).model
    assert norm.running_var.tolist() == pytest.approx([(0.02 + 0.18) / 2, 0])


def test_best_client_takes_the_model_with_the_least_loss_and_only_it_is_sent(executor):
    # Half a step towards each mean leaves losses of 2, 0.125 + 2, 0.5 and 0.5. The first of equals wins.
    data = [holding(4), holding(-1, 3), holding(2), holding(-2)]
    settings = {"data": data, "lr": 0.5, "algorithm": "best-client", "executor": executor, "chunk_size": 3}
    result = run(model=Point(), loss=half_square, batch_size="full", **settings)
    assert result.model.x.item() == exactly(1)
    assert result.metrics.loc[0, ["accepted", "bytes_up", "bytes_down"]].tolist() == [1, 4 * 8 + 8, 4 * 8]


def test_best_client_among_equal_clients_is_fedavg(executor):
    job = {
        "model": "linear",
        "data": random_clients([8]) * 3,
        "rounds": 3,
        "dtype": "float64",
        "executor": executor,
    }
    assert_same_model(run(**job, algorithm="best-client").model, run(**job).model, 1e-12)


def test_joined_algorithms_each_do_their_part(executor):
    # FedProx's update is (5.7, 7.6) in each round, which momentum takes 1 + 1.5 times.
    settings = {"algorithm": "fedprox+fedavgm:mu=0.1,momentum=0.5", "local_steps": 2, "rounds": 2}
    result = run(**pushing((3, 4)), **settings, executor=executor)
    assert result.model.x.tolist() == exactly([2.5 * 5.7, 2.5 * 7.6])
    assert result.settings["algorithm"] == "fedprox+fedavgm:momentum=0.5,mu=0.1"


@pytest.mark.parametrize(
    ("algorithm", "up", "down"),
    [("fedprox", 3, 3), ("scaffold", 6, 6), ("fednova", 4, 3), ("feddyn", 3, 3), ("ditto", 3, 3)],
)
def test_bytes_count_what_each_algorithm_sends(executor, algorithm, up, down):
    metrics = run(**pushing((1, 2, 3), (4, 5, 6)), algorithm=algorithm, executor=executor).metrics
    assert metrics.loc[0, ["bytes_up", "bytes_down"]].tolist() == [2 * 8 * up, 2 * 8 * down]


def test_a_rejected_clients_state_does_not_advance(executor, tmp_path):
    with pytest.warns(widefed.RunWarning, match="rejected"):
        run(**pushing((1,), (math.nan,), (3,)), algorithm="scaffold", executor=executor, out=tmp_path)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert sorted(saved["holders/algorithm/control"].tolist()) == [0, 2]
    assert saved["server/control"].item() == exactly(-4 / 3)
