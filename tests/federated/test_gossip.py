"""Gossip against a plain PyTorch loop, FedAvg and known optima."""

import copy
import math

import pytest
import torch
from helpers import assert_same_model, pushing, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")

# A triangle with a tail, and its Metropolis weights.
EDGES = "source,target\n0,1\n1,2\n2,0\n2,3\n"
MIXING = torch.tensor([[5, 4, 3, 0], [4, 5, 3, 0], [3, 3, 3, 3], [0, 0, 3, 9]]).double() / 12


def network():
    return seeded(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()
    )


def plain_loop(data, steps, tracking, rounds, lr):
    """The clients' mean state, and the consensus distance after each round."""
    flat = nn.utils.parameters_to_vector
    models, distances = [copy.deepcopy(network()) for _ in data], []
    corrections = torch.zeros(len(data), len(flat(models[0].parameters())), dtype=torch.float64)
    for _ in range(rounds):
        directions = torch.zeros_like(corrections)
        for k, (model, (inputs, targets)) in enumerate(zip(models, data, strict=True)):
            for _ in range(steps[k]):
                loss = F.cross_entropy(model(inputs), targets)
                direction = flat(torch.autograd.grad(loss, list(model.parameters()))) + corrections[k]
                nn.utils.vector_to_parameters(flat(model.parameters()) - lr * direction, model.parameters())
                directions[k] += direction / steps[k]
        if tracking:
            corrections += MIXING @ directions - directions
        states = [model.state_dict() for model in models]
        real = [key for key, value in states[0].items() if value.is_floating_point()]
        mixed = {key: torch.tensordot(MIXING, torch.stack([s[key] for s in states]), 1) for key in real}
        for k, model in enumerate(models):
            model.load_state_dict({key: rows[k] for key, rows in mixed.items()}, strict=False)
        weights = torch.stack([flat(model.parameters()).detach() for model in models])
        distances.append(float(weights.var(0, correction=0).sum()))
    return {key: rows.mean(0) for key, rows in mixed.items()}, distances


@pytest.mark.parametrize("tracking", [False, True])
def test_unequal_clients_with_buffers_follow_a_plain_loop(tracking, tmp_path):
    (tmp_path / "edges.csv").write_text(EDGES)
    data, steps = random_clients([8, 8, 5, 8]), [2, 3, 1, 4]
    result = run(
        algorithm=f"gossip:topology={tmp_path / 'edges.csv'},tracking={tracking}",
        **{"model": network(), "data": data, "batch_size": "full", "local_steps": 1, "work_factor": steps},
        **{"rounds": 4, "lr": 0.2, "bandwidth": 100},
    )
    mean, distances = plain_loop(data, steps, tracking, 4, 0.2)
    assert result.summary["executor"] == "batched"
    torch.testing.assert_close({key: result.model.state_dict()[key] for key in mean}, mean, rtol=0, atol=1e-9)
    assert result.metrics["consensus_distance"].tolist() == pytest.approx(distances, rel=1e-9)
    assert result.summary["spectral_gap"] == pytest.approx(1 - torch.linalg.eigvalsh(MIXING)[-2].item())
    # 63 weights, and BatchNorm's 10 statistics and its count. Client 2 sends three and receives three.
    message = 8 * (63 + 11 + 63 * tracking)
    first = result.metrics.iloc[0]
    assert (first["bytes_up"], first["bytes_down"]) == (8 * message, 0)
    assert first["simulated_seconds"] == pytest.approx(6 * message / 100)


def test_the_complete_graph_is_fedavg_with_uniform_weights():
    job = {"model": network(), "data": random_clients([11, 20, 0, 6]), "rounds": 3, "executor": "reference"}
    gossip, fedavg = run(**job, algorithm="gossip:topology=complete"), run(**job, weighting="uniform")
    assert_same_model(gossip.model, fedavg.model, 1e-12)
    assert gossip.metrics["consensus_distance"].max() < 1e-28
    assert "consensus_distance" not in fedavg.metrics


def test_tracking_reaches_the_optimum_of_unlike_quadratics_and_plain_gossip_stays_apart():
    """F_k = h_k(x − c_k)², whose mean is least at Σh_k·c_k / Σh_k."""
    curvatures, centres = torch.tensor([[1, 4, 2, 0.5, 3], [-3, 1, 5, 9, 2]], dtype=torch.float64)[
        ..., None, None
    ]
    data = list(zip(curvatures.sqrt(), curvatures.sqrt() * centres, strict=True))
    job = {"model": seeded(lambda: nn.Linear(1, 1, bias=False).double()), "data": data, "loss": F.mse_loss}
    job |= {"lr": 0.03, "local_steps": 3, "work_factor": [1, 1, 2, 1, 0.4], "rounds": 100}
    tracked, plain = (run(**job, algorithm=f"gossip:tracking={each}") for each in (True, False))
    assert tracked.model.weight.item() == pytest.approx(21.5 / 10.5, abs=1e-9)
    assert tracked.metrics["consensus_distance"].iloc[-1] < 1e-18
    assert abs(plain.model.weight.item() - 21.5 / 10.5) > 0.1
    assert plain.metrics["consensus_distance"].iloc[-1] > 0.1


def test_tracking_reaches_the_optimum_of_the_others_if_one_client_never_counts():
    """F_k = h_k(x − c_k)², and client 1's gradient is infinite."""
    curvatures, centres = torch.tensor([[1, 1, 4, 2], [-3, math.inf, 1, 5]]).double()[..., None, None]
    job = {"model": seeded(lambda: nn.Linear(1, 1, bias=False).double())}
    job |= {"data": list(zip(curvatures.sqrt(), curvatures.sqrt() * centres.nan_to_num(), strict=True))}
    job |= {"loss": F.mse_loss, "lr": 0.03, "local_steps": 3, "rounds": 120}
    with pytest.warns(widefed.RunWarning, match="client '1' was not finite"):
        result = run(**job, algorithm="gossip:tracking=true")
    assert result.model.weight.item() == pytest.approx(11 / 7, abs=1e-9)


def test_a_client_whose_update_is_not_finite_mixes_the_weights_that_it_had():
    with pytest.warns(widefed.RunWarning, match="client '1' was not finite"):
        result = run(**pushing((3,), (math.inf,), (0,), (9,)), algorithm="gossip", executor="reference")
    assert (result.model.x.item(), result.metrics["rejected"].item()) == (pytest.approx(3), 1)
    assert result.metrics["consensus_distance"].item() == pytest.approx(1.5)  # They hold 4, 1, 3 and 4.


def test_a_client_whose_privacy_budget_is_spent_still_mixes():
    job = {"model": seeded(lambda: nn.Linear(6, 3)), "data": random_clients([20, 400, 400, 400])}
    job |= {"privacy": "dp-sgd:noise=2,epsilon=3,seeded=true", "batch_size": 20, "local_steps": 1}
    metrics = run(**job, algorithm="gossip:topology=complete", rounds=3, executor="reference").metrics
    assert metrics["accepted"].tolist()[::2] == [4, 3]
    assert metrics["bytes_up"].nunique() == 1
    assert metrics["consensus_distance"].max() < 1e-12


def test_every_client_takes_part_by_default():
    result = run(**pushing(*[(1,)] * 12), algorithm="gossip", per_round=None, executor="reference")
    assert result.metrics["accepted"].item() == 12


def test_a_run_finds_its_edges_from_anywhere_and_resumes_only_with_the_same(tmp_path, monkeypatch):
    job, edges = pushing((1,), (2,), (3,), (4,)), tmp_path / "edges.csv"
    objects = {key: job[key] for key in ("model", "data", "loss")}
    edges.write_text(EDGES)
    monkeypatch.chdir(tmp_path)
    run(**job, algorithm="gossip:topology=edges.csv", out="run", executor="reference")
    monkeypatch.chdir("run")
    assert widefed.resume(".", rounds=2, **objects).metrics["consensus_distance"].count() == 2
    edges.write_text(EDGES + "0,3\n")
    with pytest.raises(widefed.InputError, match="edges differ"):
        widefed.resume(".", rounds=3, **objects)


@pytest.mark.parametrize(
    ("sizes", "edges", "reason"),
    [
        ([3, 3, 3, 3], "0,1\n1,2\n", "not connected, .* from '0' to '3'. Add"),
        ([3, 3, 0, 3], EDGES, "from '0' to '3'. Clients that do not train pass nothing on: '2'"),
    ],
)
def test_a_graph_that_is_not_connected_is_refused(sizes, edges, reason, tmp_path):
    (tmp_path / "edges.csv").write_text(edges)
    with pytest.raises(widefed.InputError, match=reason):
        run(model=network(), data=random_clients(sizes), algorithm=f"gossip:topology={tmp_path}/edges.csv")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"per_round": 3}, "every client in every round, but per_round is 3 of 5"),
        ({"client_dropout": 0.1}, "every round, but under client_dropout"),
        ({"straggler_share": 0.5}, "straggler_share drops some"),
        ({"speed": [1, 9, 9, 9, 9], "deadline": 1}, "1 of them would miss the deadline"),
        ({"weighting": "examples"}, "counts every client once"),
        ({"server_lr": 0.5}, "server's step, but under gossip there is no server"),
        ({"aggregate": "median"}, "no server"),
        ({"compress": "topk"}, "no server"),
        ({"watch": True}, "start from one model"),
        ({"privacy": "gaussian:noise=1,clip=1"}, "neighbours see its weights. Use dp-sgd"),
        *(({"algorithm": f"gossip+{other}"}, "no server") for other in ("scaffold", "fedadam", "fedper")),
        ({"algorithm": "gossip+fedbuff"}, "cannot be joined"),
        ({"algorithm": "gossip:tracking=true", "optimizer": "adam"}, "only for sgd"),
        ({"algorithm": "gossip:tracking=true", "lr": 0}, "divides by the learning rate"),
        ({"algorithm": "gossip:topology=torus"}, "not prime"),
        ({"algorithm": "gossip:topology=star"}, "neither a file of edges nor one of ring, torus"),
    ],
)
def test_what_makes_no_sense_is_refused(settings, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**{"algorithm": "gossip", "model": "linear", "data": random_clients([3] * 5)} | settings)
