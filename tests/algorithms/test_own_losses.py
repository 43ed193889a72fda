"""moon, fedrep and fedlc against plain PyTorch loops, and how algorithms with a loss join others."""

import copy

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import MOON, FedAvg, FedLC, FedProx, FedRep
from widefed.algorithms.registry import built_in
from widefed.randomness import Purpose, stream

pytestmark = pytest.mark.usefixtures("without_reports")
both_executors = pytest.mark.parametrize(("asked", "used"), [("reference", "reference"), ("auto", "batched")])
# The last client lacks the label 2.
DATA = [*random_clients([8, 14]), *random_clients([3], classes=2, seed=1)]
NET = seeded(lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4), nn.Linear(4, 3)).double())
BATCH, ROUNDS = 4, 3
JOB = {"model": NET, "data": DATA, "batch_size": BATCH, "rounds": ROUNDS}
JOB |= {"optimizer": "sgd:momentum=0.5", "lr": 0.1, "weight_decay": 0.05}


def plain_loop(loss_of, epochs, own_head=False):
    """The global model and each client's last one. Only the order of the rows comes from widefed."""
    shared, last = copy.deepcopy(NET), {}
    for number in range(1, ROUNDS + 1):
        for client, (x, y) in enumerate(DATA):
            net, rng = copy.deepcopy(shared), stream(0, Purpose.BATCHES, number, client)
            if own_head and client in last:
                net[3].load_state_dict(last[client][3].state_dict())
            optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5, weight_decay=0.05)
            orders = [torch.from_numpy(rng.permutation(len(y))) for _ in range(epochs)]
            batches = [(epoch, rows) for epoch, order in enumerate(orders) for rows in order.split(BATCH)]
            for step, (epoch, rows) in enumerate(batches):
                optimizer.zero_grad()
                known = {"shared": shared, "previous": last.get(client, shared), "labels": y}
                loss_of(net, x[rows], y[rows], **known, epoch=epoch, step=step, steps=len(batches)).backward()
                optimizer.step()
            last[client] = net.requires_grad_()
        total = sum(len(y) for _, y in DATA)
        for name, value in (shared[:3] if own_head else shared).state_dict().items():
            value.copy_(sum(len(y) / total * last[k].state_dict()[name] for k, (_, y) in enumerate(DATA)))
    return shared, last


@both_executors
@pytest.mark.parametrize(("head", "depth"), [("", 3), (",head=2", 2)])
def test_moon_matches_a_plain_loop(asked, used, head, depth):
    def loss(net, x, y, shared, previous, **_):
        features, cosine = net[:depth](x), nn.CosineSimilarity(dim=-1)
        pairs = torch.stack([cosine(features, other[:depth](x).detach()) for other in (shared, previous)], 1)
        return F.cross_entropy(net(x), y) + 5 * F.cross_entropy(pairs / 0.3, torch.zeros_like(y))

    result = run(**JOB, algorithm=f"moon:mu=5,temperature=0.3{head}", local_epochs=2, executor=asked)
    assert result.summary["executor"] == used
    assert_same_model(result.model, plain_loop(loss, 2)[0], 1e-9)


@both_executors
def test_fedlc_matches_a_plain_loop_that_leaves_out_absent_labels(asked, used):
    def loss(net, x, y, labels, **_):
        terms = (net(x) - 2 * labels.bincount(minlength=3).double() ** -0.25).exp()
        return -(terms[range(len(y)), y] / terms.sum(1)).log().mean()

    result = run(**JOB, algorithm="fedlc:tau=2", executor=asked)
    assert result.summary["executor"] == used
    assert_same_model(result.model, plain_loop(loss, 1)[0], 1e-9)


@both_executors
@pytest.mark.parametrize(("epochs", "body_epochs"), [(3, 1), (3, 2), (1, 1)])
def test_fedrep_matches_a_plain_loop(asked, used, epochs, body_epochs):
    def loss(net, x, y, epoch, step, steps, **_):
        trains_head = epoch < epochs - body_epochs if epochs > 1 else step < steps // 2
        net[:3].requires_grad_(steps == 1 or not trains_head)
        net[3].requires_grad_(steps == 1 or trains_head)
        return F.cross_entropy(net(x), y)

    result = run(**JOB, algorithm=f"fedrep:body_epochs={body_epochs}", local_epochs=epochs, executor=asked)
    shared, last = plain_loop(loss, epochs, own_head=True)
    assert result.summary["executor"] == used
    assert_same_model(result.model, shared, 1e-9)
    for client, name in enumerate(result.clients["client"]):
        assert_same_model(result.personal_model(name)[3], last[client][3], 1e-9)


@pytest.mark.parametrize("steps", [2, 5])
def test_fedrep_moves_both_parts_of_every_client_under_local_steps(steps, level):
    for pair in DATA:
        job = JOB | {"data": [pair], "rounds": 1, "local_steps": steps, "executor": "reference"}
        own = (result := run(**job, algorithm="fedrep")).personal_model(result.clients["client"][0])
        assert not any(torch.equal(own[layer].weight, NET[layer].weight) for layer in (0, 3))


def test_joined_algorithms_keep_parameters_of_one_name_apart():
    class ByHand(MOON):
        def correction(self, client):
            return 0.3, -0.3 * client.start

    joined = run(**JOB, algorithm="moon+fedprox:moon_mu=5,fedprox_mu=0.3", executor="reference")
    assert_same_model(joined.model, run(**JOB, algorithm=ByHand(mu=5), executor="reference").model)
    assert (
        str(built_in("fedlc+fedadam")())
        == "fedlc+fedadam:beta1=0.9,beta2=0.99,fedlc_tau=1.0,fedadam_tau=0.001"
    )


def test_a_subclass_of_fedrep_is_not_taken_for_a_join_with_fedper():
    job = JOB | {"executor": "reference", "rounds": 1}
    mine = type("Mine", (FedRep,), {})
    assert_same_model(run(**job, algorithm=mine()).model, run(**job, algorithm="fedrep").model)


class TooFewArguments(FedAvg):
    def loss(self, model, inputs, targets):
        return F.cross_entropy(model(inputs), targets)


class Misspelled(FedLC):
    def selects(self, server, clients):
        return [0]


class TwoMus(MOON, FedProx):
    pass


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "moon", "model": "linear"}, "trains the layers before the head"),
        ({"algorithm": "moon:head=top"}, "'top', but the model's submodules are: 0, 1, 2, 3"),
        ({"algorithm": "fedlc", "data": [(DATA[0][0], DATA[0][0][:, :3])]}, "one class label for each row"),
        ({"algorithm": "moon+fedlc"}, "both decide the clients' loss"),
        ({"algorithm": "moon+fedprox:mu=1"}, "moon_mu"),
        ({"algorithm": "fedrep+scaffold"}, "would move the part that fedrep freezes"),
        ({"algorithm": "fedrep+fednova"}, "steps of the head"),
        ({"algorithm": "moon", "start": "independent"}, "draws its own initial weights"),
        (
            {"algorithm": "fedbn", "freeze": "0", "model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))},
            "all frozen",
        ),
        ({"algorithm": TooFewArguments()}, r"\(self, client, model, inputs, targets\)"),
        ({"algorithm": Misspelled()}, "never called.*select"),
        ({"algorithm": TwoMus()}, "both have a parameter mu"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(settings, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**JOB | settings)
