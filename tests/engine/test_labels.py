"""Accuracy and pooled losses count the labels that the loss counts, wherever the classes lie."""

from functools import partial

import pytest
import torch
from helpers import assert_agrees_with_reference, exactly, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.engine import evaluation

X = random_clients([40])[0][0]


@pytest.mark.parametrize("model", ["linear", seeded(lambda: nn.Linear(6, 4).double())])
@pytest.mark.parametrize("loss", [{}, {"loss": "binary-cross-entropy"}])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_binary_cross_entropy_reports_the_mean_accuracy_over_labels(model, loss, dtype):
    pair = X, (X[:, :4] > 0).to(dtype)
    result = run(model=model, data=[pair], test=pair, dtype="float64", **loss)
    assert result.settings["loss"] == "binary-cross-entropy"
    logits, targets = result.model(X), pair[1].double()
    shares = widefed.predict(result, X).filter(like="probability").to_numpy()
    assert shares == exactly(logits.sigmoid().detach().numpy())
    assert result.summary["test_loss"] == exactly(F.binary_cross_entropy_with_logits(logits, targets).item())
    assert result.summary["test_accuracy"] == exactly(((logits > 0) == targets).double().mean().item())


def test_binary_cross_entropy_takes_two_class_scores_and_refuses_other_targets():
    job = {"model": "linear", "data": [(X, (X[:, 0] > 0).long())]}
    assert run(**job, loss="binary-cross-entropy").clients.equals(run(**job).clients)
    with pytest.raises(widefed.InputError, match="from 0 to 1, but the data hold -1"):
        run(model="linear", data=[(X, X.sign())], loss="binary-cross-entropy")


def masked_binary(logits, targets):
    known = targets >= 0
    losses = F.binary_cross_entropy_with_logits(logits, targets.where(known, 0), reduction="none")
    return (losses * known).sum() / known.sum()


@pytest.mark.parametrize(
    ("loss", "missing", "last"),
    [
        (lambda z, y: F.binary_cross_entropy_with_logits(z, y), None, nn.Identity()),
        (lambda z, y: F.binary_cross_entropy(z.sigmoid(), y), None, nn.Identity()),
        (lambda z, y: -(y * F.logsigmoid(z) + (1 - y) * F.logsigmoid(-z)).mean(), None, nn.Identity()),
        (lambda p, y: F.binary_cross_entropy(p, y), None, nn.Sigmoid()),
        (lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(), None, nn.Sigmoid()),
        (masked_binary, -1, nn.Identity()),
        (masked_binary, torch.nan, nn.Identity()),
    ],
)
def test_a_binary_cross_entropy_inside_a_function_has_an_accuracy(loss, missing, last):
    targets = (X[:, :4] > 0).double()
    if missing:
        targets[X[:, 2:] > 0.5] = missing
    net = seeded(lambda: nn.Sequential(nn.Linear(6, 4), last).double())
    result = run(model=net, data=[(X, targets)], loss=loss)
    right = (result.model[0](X) > 0) == targets
    assert result.clients["accuracy"][0] == exactly(right[targets >= 0].double().mean().item())


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.cross_entropy])
def test_other_losses_on_targets_of_0_and_1_have_no_accuracy(loss):
    data = [(X, F.one_hot(X[:, :3].argmax(1)).double())]
    assert run(model="linear", data=data, loss=loss).clients["accuracy"].isna().all()


def by_hand(scores, labels, ignored):
    counts = labels != ignored
    chosen = scores.log_softmax(1).gather(1, labels.where(counts, 0)[:, None])[:, 0]
    return -(chosen * counts).sum() / counts.sum()


IGNORING = {
    "module": lambda v: nn.CrossEntropyLoss(ignore_index=v),
    "partial": lambda v: partial(F.cross_entropy, ignore_index=v),
    "wrapper": lambda v: lambda z, y: nn.CrossEntropyLoss(ignore_index=v, label_smoothing=0.1)(z, y),
    "selection": lambda v: lambda z, y: F.cross_entropy(z[y != v], y[y != v]),
    "by hand": lambda v: partial(by_hand, ignored=v),
    "over all rows": lambda v: lambda z, y: F.cross_entropy(z, y, ignore_index=v, reduction="none").mean(),
    "weighted": lambda v: partial(F.cross_entropy, weight=torch.tensor([1.0, 9, 2]).double(), ignore_index=v),
}


@pytest.mark.parametrize("ignored", [0, 255, -1])
@pytest.mark.parametrize("spelling", IGNORING)
def test_ignored_labels_count_in_no_score(spelling, ignored, monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_BYTES", 200)
    loss, labels = IGNORING[spelling](ignored), 1 + (X[:, 0] > 0).long()
    labels[:13] = ignored
    net = seeded(lambda: nn.Linear(6, 3).double())
    data = [(X[:10], labels[:10]), (X[10:], labels[10:])]
    result = run(model=net, data=data, test=(X, labels), loss=loss, executor="reference", lr=0.5)
    scores = result.model(X)
    assert result.summary["test_accuracy"] == exactly(
        (scores.argmax(1) == labels)[13:].double().mean().item()
    )
    assert result.summary["test_loss"] == exactly(loss(scores, labels).item())
    assert result.clients["accuracy"].isna().tolist() == [True, False]
    assert result.metrics["train_loss"].notna().all()


@pytest.mark.parametrize("spelling", ["partial", "by hand"])
def test_batches_without_a_counted_label_stack_and_leave_pooled_scores_finite(spelling, level):
    data = random_clients([20, 20, 20])
    data[0][1][:] = 255
    data[1][1][3:] = 255
    job = {"model": seeded(lambda: nn.Linear(6, 3)), "data": data, "loss": IGNORING[spelling](255)}
    result = assert_agrees_with_reference(**job, batch_size=4, finetune=1, test_share=0.5)
    assert result.metrics["rejected"].sum() == 0
    losses = result.clients["personal_test_loss"]
    assert losses.min() <= result.summary["personal_test_loss"] <= losses.max()


def test_rows_with_an_ignored_label_still_train_on_the_rest_of_the_loss():
    def with_entropy(scores, labels):
        entropy = -(scores.softmax(1) * scores.log_softmax(1)).sum(1).mean()
        return F.cross_entropy(scores, labels) + entropy

    net, labels = seeded(lambda: nn.Linear(6, 3).double()), torch.full((40,), -100)
    result = run(model=net, data=[(X, labels)], loss=with_entropy, lr=1, batch_size=40)
    (gradient,) = torch.autograd.grad(with_entropy(net(X), labels), net.weight)
    torch.testing.assert_close(result.model.weight, net.weight - gradient)


def test_a_label_that_a_function_cannot_take_is_named_before_training():
    labels = torch.tensor([0, 1, 255, 2] * 9 + [0, 1, 2, 7])
    with pytest.raises(widefed.InputError, match="label 7, but the model has 3 outputs"):
        run(model=nn.Linear(6, 3), data=[(X, labels)], loss=IGNORING["partial"](255))


def test_a_loss_on_the_hardest_rows_ignores_no_label():
    def hardest(scores, labels):
        return F.cross_entropy(scores, labels, reduction="none").max()

    x, y = random_clients([40])[0]
    result = run(model="linear", data=[(x, y)], loss=hardest, dtype="float64")
    assert result.clients["accuracy"][0] == exactly((result.model(x).argmax(1) == y).double().mean().item())


class Tagger(nn.Module):
    """With a position table, it takes sequences of one length only."""

    def __init__(self, time, classes_first, head):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 8), nn.Parameter(torch.zeros(time, 8))
        self.head, self.classes_first = (
            nn.Conv1d(8, 5, 1) if head == "conv" else nn.Linear(8, 5),
            classes_first,
        )

    def forward(self, tokens):
        hidden = self.words(tokens) + self.places
        scores = self.head(hidden.mT).mT if isinstance(self.head, nn.Conv1d) else self.head(hidden)
        return (scores.mT if self.classes_first else scores).contiguous()


def tokens_of(time):
    return torch.randint(5, (24, time), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize(
    ("time", "classes_first", "head"),
    [(7, False, "dense"), (7, True, "dense")]
    + [(5, first, head) for first in (False, True) for head in ("dense", "conv")],
)
def test_scores_for_each_position_in_either_layout(time, classes_first, head, own_loss, level):
    def pytorchs(scores, labels):
        return F.cross_entropy(scores if classes_first else scores.mT, labels)

    tokens = tokens_of(time)
    labels = ((tokens + 1) % 5).masked_fill(tokens == 0, -100)
    data = [(tokens[:12], labels[:12]), (tokens[12:], labels[12:])]
    net = seeded(lambda: Tagger(time, classes_first, head).double())
    result = run(
        model=net, data=data, test=(tokens, labels), lr=0.3, **({"loss": pytorchs} if own_loss else {})
    )
    scores = result.model(tokens)
    right = scores.argmax(1 if classes_first else 2) == labels
    assert result.summary["executor"] == "batched"
    assert result.summary["test_loss"] == exactly(pytorchs(scores, labels).item())
    assert result.summary["test_accuracy"] == exactly(right[labels >= 0].double().mean().item())


class Echo(nn.Module):
    """Without any layer, it gives each token the highest score."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, tokens):
        return self.scale * (tokens[..., None] == torch.arange(5))


def test_the_classes_are_on_the_axis_that_does_not_follow_the_length_of_the_input():
    tokens = tokens_of(5)
    assert run(model=Echo(), data=[(tokens, tokens)]).clients["accuracy"][0] == 1


def test_a_loss_that_shifts_the_labels_is_scored_on_the_next_one():
    def next_token(scores, labels):
        return F.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    tokens = tokens_of(7)
    result = run(
        model=Echo(), data=[(tokens, tokens.roll(1, 1).index_fill(1, torch.tensor(0), 2))], loss=next_token
    )
    assert result.clients["accuracy"][0] == 1


def test_a_client_without_a_counted_label_adds_nothing_to_the_training_loss():
    ((x, y),), net = random_clients([20]), seeded(lambda: nn.Linear(6, 3).double())
    job = {"model": net, "data": [(x, y), (x, torch.full_like(y, 255))], "loss": IGNORING["partial"](255)}
    assert run(**job, lr=0).metrics["train_loss"][0] == exactly(F.cross_entropy(net(x), y).item())


def test_a_faulty_client_does_not_flip_an_ignored_label():
    ((x, y),), net = random_clients([20]), seeded(lambda: nn.Linear(6, 3).double())
    job = {"model": net, "loss": IGNORING["partial"](255)}
    ignored = torch.arange(20) % 4 == 0
    flipped = run(**job, data=[(x, y.masked_fill(ignored, 255))], faults="label-flip:share=0.9")
    assert torch.equal(
        flipped.model.weight, run(**job, data=[(x, (2 - y).masked_fill(ignored, 255))]).model.weight
    )


def dice(logits, masks):
    shares = logits.sigmoid()
    return 1 - 2 * (shares * masks).sum() / (shares.sum() + masks.sum() + 1e-6)


def foreground_dice(scores, masks):
    return dice(scores[:, 1] - scores[:, 0], masks)


@pytest.mark.parametrize("loss", [dice, foreground_dice])
def test_a_dice_loss_counts_the_background(loss):
    images = torch.randn(12, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    masks = (images[:, :1] > 1).float() if loss is dice else (images[:, 0] > 1).long()
    everywhere = nn.Conv2d(2, 1 if loss is dice else 2, 1)
    nn.init.zeros_(everywhere.weight)
    everywhere.bias.data = torch.tensor([2.0] if loss is dice else [0.0, 2.0])
    result = run(model=everywhere, data=[(images, masks)], loss=loss, lr=0)
    assert result.clients["accuracy"][0] == pytest.approx(masks.float().mean().item())


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, lambda scores, targets: 1 - F.cosine_similarity(scores, targets).mean()]
)
def test_no_entry_of_one_hot_targets_is_ignored(loss):
    pair = X, F.one_hot(X[:, :4].argmax(1)).double()
    result = run(model=seeded(lambda: nn.Linear(6, 4).double()), data=[pair], test=pair, loss=loss)
    assert result.summary["test_loss"] == exactly(loss(result.model(X), pair[1]).item())


def test_labels_that_the_loss_derives_from_the_targets():
    tokens = torch.randint(5, (30, 7), generator=torch.Generator().manual_seed(0))
    net = seeded(lambda: nn.Embedding(5, 6))
    named = net(tokens).argmax(2)

    def accuracy(scored, labels):
        def loss(scores, targets):
            return F.cross_entropy(scored(scores, targets).flatten(0, -2), labels(targets).flatten())

        return run(model=net, data=[(tokens, tokens)], loss=loss, lr=0, executor="reference").clients[
            "accuracy"
        ][0]

    def before_end(targets):
        return targets.where((targets == 4).cumsum(1) == 0, -100)

    right = (named == tokens)[before_end(tokens) >= 0]
    assert accuracy(lambda scores, _: scores, before_end) == pytest.approx(right.float().mean().item())
    right = named == tokens + 1
    assert accuracy(lambda scores, _: scores, lambda y: y + 1) == pytest.approx(right.float().mean().item())
    right = named[:, :-2] == tokens[:, 2:]
    assert accuracy(lambda scores, _: scores[:, :-2], lambda y: y[:, 2:]) == pytest.approx(
        right.float().mean().item()
    )


def test_an_ordinal_loss_counts_its_middle_class():
    def ordinal(scores, targets):
        return (scores.softmax(1) @ torch.arange(5.0).double() - targets).square().mean()

    labels, net = X[:, 1:].argmax(1), seeded(lambda: nn.Linear(6, 5).double())
    result = run(model=net, data=[(X, labels)], loss=ordinal, lr=0)
    assert result.clients["accuracy"][0] == exactly((net(X).argmax(1) == labels).double().mean().item())
