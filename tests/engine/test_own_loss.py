"""An algorithm's own loss on both executors, against plain PyTorch."""

import random

import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from plain_loop import federated_average
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import FedAvg, FedProx
from widefed.engine.stacked.slots import Slots

CLIENTS = random_clients([7, 7, 4])
MODEL = seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double())
JOB = {"model": MODEL, "data": CLIENTS, "batch_size": "full", "local_steps": 8, "rounds": 2, "lr": 0.1}
UNEQUAL = {"data": random_clients([21, 12, 12, 5]), "batch_size": 4, "lr": 0.1}
COUNTER = torch.zeros(())
pytestmark = pytest.mark.usefixtures("level")
on_both = pytest.mark.parametrize("executor", ["auto", "reference"])


def with_loss(function):
    return type("Own", (FedAvg,), {"loss": lambda self, *arguments: function(*arguments)})


def plain_sgd(parameters, _round):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1)


def distilled(client, model, inputs, targets):
    scores, teacher = model(inputs), client.global_model(inputs)
    features = model[:2](inputs) - client.global_model[:2](inputs)
    return F.cross_entropy(scores, targets) + F.mse_loss(scores, teacher) + features.square().mean()


def distilled_by_hand(model, x, y, start, **_):
    features = model[:2](x) - start[:2](x).detach()
    return F.cross_entropy(model(x), y) + F.mse_loss(model(x), start(x).detach()) + features.square().mean()


def counting(client, model, inputs, targets):
    weight = (1 + client.id) * 0.9 ** client.step.double() / client.round
    return weight * F.cross_entropy(model(inputs) + (1 + client.label_counts).log(), targets)


def counting_by_hand(model, x, y, client, step, round, **_):
    prior = (1 + y.bincount(minlength=3).double()).log()
    return (1 + client) * 0.9**step / round * F.cross_entropy(model(x) + prior, y)


def head_first(client, model, inputs, targets):
    features = model[:2](inputs)
    if client.step < 2 + client.id and client.round > 1:
        features = features.detach()
    return F.cross_entropy(model[2](features), targets)


def head_first_by_hand(model, x, y, client, step, round, **_):
    features = model[:2](x)
    return F.cross_entropy(model[2](features.detach() if step < 2 + client and round > 1 else features), y)


@on_both
@pytest.mark.parametrize(
    ("own", "by_hand"),
    [(distilled, distilled_by_hand), (counting, counting_by_hand), (head_first, head_first_by_hand)],
)
def test_a_loss_trains_as_in_a_plain_loop(own, by_hand, executor, monkeypatch):
    monkeypatch.setattr(Slots, "through_module", _only_for_lone_clients(Slots.through_module))
    result = run(
        **JOB, algorithm=with_loss(own), optimizer="sgd:momentum=0.5", weight_decay=0.1, executor=executor
    )
    assert result.summary["executor"] == {"auto": "batched"}.get(executor, executor)
    assert_same_model(result.model, federated_average(MODEL, CLIENTS, plain_sgd, 8, loss=by_hand), 1e-9)


def _only_for_lone_clients(through_module):
    def checked(slots, state, form, own, rows):
        is_a_check = slots.slots == 1
        assert is_a_check or rows.shape[1] != 7, "the two clients of 7 rows were not traced"
        return through_module(slots, state, form, own, rows)

    return checked


@pytest.mark.parametrize("work", [{"local_epochs": 3}, {"local_steps": 7}])
def test_epochs_are_counted_for_clients_of_unequal_size(work):
    def by_epoch(client, model, inputs, targets):
        loss = F.cross_entropy(model(inputs), targets) / (1 + client.epoch)
        return 2 * loss if client.epoch == client.epochs - 1 else loss

    assert_agrees_with_reference(model=MODEL, algorithm=with_loss(by_epoch), **UNEQUAL, **work)
    seen = []

    def recording(client, model, inputs, targets):
        seen.append([int(each) for each in (client.id, client.epoch, client.epochs, client.steps)])
        return F.cross_entropy(model(inputs), targets)

    run(model=MODEL, algorithm=with_loss(recording), executor="reference", **UNEQUAL, **work)
    epochs = [0, 0, 1, 1, 2, 2, 3][: work.get("local_steps", 6)]  # The last client has 5 rows.
    assert seen[-len(epochs) :] == [[3, epoch, epochs[-1] + 1, len(epochs)] for epoch in epochs]


def test_a_proximal_term_in_the_loss_is_fedprox():
    def proximal(client, model, inputs, targets):
        pairs = zip(model.parameters(), client.global_model.parameters(), strict=True)
        return client.criterion(model(inputs), targets) + sum((a - b).square().sum() for a, b in pairs)

    own = run(model=MODEL, algorithm=with_loss(proximal), local_epochs=3, rounds=2, **UNEQUAL)
    prox = run(model=MODEL, algorithm=FedProx(mu=2), local_epochs=3, rounds=2, **UNEQUAL)
    assert_same_model(own.model, prox.model, 1e-9)


class Remembering(FedProx):
    def server_state(self, weights):
        return {"scale": weights.new_tensor(0.5)}

    def broadcast(self, state):
        return state

    def server_update(self, server, aggregate):
        return server.weights + aggregate["update"], {"scale": 2 * server.state["scale"]}

    def client_state(self, weights):
        return {"previous": weights}

    def remember(self, client, trained, sent):
        return {"previous": trained}

    def loss(self, client, model, inputs, targets):
        scores, before = model(inputs), client.model_with(client.state["previous"])(inputs)
        return F.cross_entropy(scores, targets) + client.received["scale"] * F.mse_loss(scores, before)


def _tied():
    first, last = nn.Linear(6, 6), nn.Linear(6, 6)
    last.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.ReLU(), last, nn.Linear(6, 3).requires_grad_(False))


def _attention():
    layer = nn.TransformerEncoderLayer(2, 2, 4, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), nn.Linear(6, 3))


@pytest.mark.parametrize("build", [_tied, _attention])
def test_state_and_messages_reach_the_loss_beside_a_correction(build):
    assert_agrees_with_reference(model=seeded(build), algorithm=Remembering(), local_epochs=2, **UNEQUAL)


def test_a_broadcast_may_change_its_shape_between_rounds():
    class Growing(FedAvg):
        def server_state(self, weights):
            return {"count": weights.new_ones(())}

        def server_update(self, server, aggregate):
            return super().server_update(server, aggregate)[0], {"count": server.state["count"] + 1}

        def broadcast(self, state):
            return {"scales": torch.arange(1, 1 + state["count"], dtype=torch.float64)}

        def loss(self, client, model, inputs, targets):
            return F.cross_entropy(model(inputs), targets) * client.received["scales"].mean()

    assert_agrees_with_reference(**JOB, algorithm=Growing())


def test_one_hot_labels_stack_and_their_range_is_checked():
    def squared(classes):
        return with_loss(
            lambda _, model, x, y: (model(x)[:, :classes] - F.one_hot(y, classes)).square().mean()
        )

    assert_agrees_with_reference(model=MODEL, algorithm=squared(3), **UNEQUAL)
    data = [(x, (torch.arange(len(y)) == 17) * 2) for x, y in random_clients([300, 300])]
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        run(model=MODEL, algorithm=squared(2), data=data)


def test_fedrep_trains_a_head_that_has_two_names():
    class Aliased(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    job = {"algorithm": "fedrep:head=2", "local_epochs": 2, "test_share": 0.2, "rounds": 2, **UNEQUAL}
    aliased, plain = run(model=Aliased(*MODEL, MODEL[2]), **job), run(model=MODEL, **job)
    assert aliased.summary["executor"] == "batched"
    assert_same_model(aliased.personal_model(0)[2], plain.personal_model(0)[2], 1e-12)
    assert not plain.personal_model(0)[2].weight.equal(MODEL[2].weight)


def test_a_comparison_watches_the_variables_of_a_loss():
    weight = {"now": 1.0}
    algorithm = with_loss(lambda client, model, x, y: weight["now"] * F.cross_entropy(model(x), y))
    job = {"model": MODEL, "algorithm": algorithm, "rounds": 2, "seeds": 1, "progress": False, **UNEQUAL}
    with pytest.warns(widefed.RunWarning, match="changes during the run"):
        compared = widefed.compare(**job, callbacks=[lambda _: weight.update(now=0.0)])
    assert list(compared.results[0].metrics["train_loss"] > 0) == [True, False]


def test_a_sweep_keeps_its_algorithms_apart():
    algorithms = ["fedavg", with_loss(distilled), Remembering(mu=0.5), Remembering(mu=1)]
    results = widefed.sweep(**JOB, vary={"algorithm": algorithms, "seed": [0, 1]}, progress=False).results
    for result, algorithm in zip(results[::2], algorithms, strict=True):
        assert_same_model(result.model, run(**JOB, algorithm=algorithm, executor="reference").model, 1e-9)


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda client, scores: float(client.round), "depend on the data"),
        (lambda client, scores: 1 if scores.sum() > 0 else 2, "depend on the data"),
        (lambda client, scores: 1 + 0 * random.random(), "draws random numbers in Python"),
    ],
)
def test_a_loss_that_cannot_be_traced_trains_one_client_at_a_time(factor, reason):
    algorithm = with_loss(lambda client, model, x, y: factor(client, model(x)) * F.cross_entropy(model(x), y))
    with pytest.warns(widefed.RunWarning, match=f"with the algorithm's loss.*{reason}"):
        result = run(**JOB, algorithm=algorithm)
    assert_same_model(result.model, run(**JOB, algorithm=algorithm, executor="reference").model)


def test_a_variable_that_a_callback_changes_reaches_the_loss():
    weight = {"now": 1.0}
    algorithm = with_loss(lambda client, model, x, y: weight["now"] * F.cross_entropy(model(x), y))
    with pytest.warns(widefed.RunWarning, match="changes during the run"):
        result = run(**JOB, algorithm=algorithm, callbacks=[lambda _: weight.update(now=0.0)])
    weight["now"] = 1.0
    assert_same_model(result.model, run(**JOB | {"rounds": 1}, algorithm=algorithm).model, 1e-12)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda client, model, x, y: model(x), "must return one number"),
        (lambda client, model, x, y: client.global_model(x).sum(), "depends on the model's weights"),
        (lambda client, model, x, y: model.features(x), "Own.loss failed on a batch.*features"),
        (lambda client, model, x, y: client.model_with(x)(x), "flat weights like client.start"),
        (lambda client, model, x, y: client.start.zero_().sum() + model(x).sum(), "use remember"),
        (lambda client, model, x, y: MODEL(x).sum() + model(x).sum(), "in place of your original module"),
        (lambda client, model, x, y: COUNTER.add_(1) * model(x).sum(), "changes COUNTER"),
        (
            lambda client, model, x, y: model[0].requires_grad_(False)(x).sum() + model(x).sum(),
            "freezes some",
        ),
        (lambda client, model, x, y: model.eval()(x).sum(), "Put each layer's mode back"),
    ],
)
def test_a_faulty_loss_is_refused_before_training(loss, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, algorithm=with_loss(loss))
