"""Runs that reuse a frozen part's features, against the reference executor on the whole model."""

import random

import numpy as np
import pytest
import torch
from helpers import assert_same_outcome, assert_same_run, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.data.federation import Examples
from widefed.engine.frozen.features import FeatureStore, FrozenPart
from widefed.engine.frozen.program import NotSeparable
from widefed.engine.frozen.split import split_model
from widefed.engine.learner import Learner
from widefed.errors import RunWarning

SCALE = 1.0
DATA = {"data": random_clients([9, 5, 12]), "test": random_clients([20], seed=1)[0], "batch_size": 4}


class Net(nn.Module):
    """`glue(net, inputs)` is its forward pass."""

    def __init__(self, glue, frozen=True):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 8))
        self.backbone.requires_grad_(not frozen).eval()
        self.register_buffer("shift", torch.randn(6))
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout(0.5, inplace=True)
        self.head, self.gain = nn.Linear(8, 3), nn.Parameter(torch.ones(8))
        self.glue = glue

    def forward(self, x):
        return self.glue(self, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def plain(net, x):
    return net.head(net.backbone(x - net.shift) * SCALE)


def with_norm(net, x):
    return net.head(net.norm(net.backbone(x)))


def with_reshaping(net, x):
    features = net.backbone(x)
    features += net.gain
    pairs = features.view(len(x) * 2, 4).softmax(1).reshape(x.size(0), -1)
    return {"logits": net.head(pairs + torch.ones(len(x), 8)) + x[:, :3]}


def without_gradients(net, x):
    with torch.no_grad():
        features = net.backbone(x)
    return net.head(features)


def model(glue, **options):
    return seeded(lambda: Net(glue, **options).double())


def reuses(result):
    return "reused" in result.summary["executor_reason"]


def checked(**settings):
    """The result of a run that equals the reference's."""
    settings = {**DATA, "rounds": 2, "dtype": "float64", **settings}
    ours, reference = run(**settings), run(**settings, executor="reference")
    assert not reuses(reference)
    assert_same_outcome(ours, reference, 1e-9)
    return ours


def separable(module):
    learner, rows = Learner(module, F.cross_entropy), Examples.in_order(*DATA["test"])
    try:
        return bool(split_model(learner, rows, [4], ()))
    except NotSeparable:
        return False


@pytest.mark.parametrize(
    ("glue", "settings"),
    [
        (plain, {"algorithm": "ditto", "faults": "label-flip:share=0.4", "metrics": "f1"}),
        (with_norm, {"algorithm": "scaffold"}),
        (with_reshaping, {"optimizer": "adam"}),
    ],
)
def test_a_head_on_reused_features_trains_as_the_whole_model_does(glue, settings, level):
    result = checked(model=model(glue), **settings)
    assert reuses(result)
    assert result.summary["executor"] == "batched"
    assert type(result.model) is Net


def test_a_backbone_under_no_grad_is_reused_until_something_moves_it():
    net = model(without_gradients, frozen=False)
    assert reuses(checked(model=net, weight_decay=0.1))
    assert not reuses(checked(model=net, faults="noise:share=0.4"))


def test_a_global_that_changes_between_rounds_reaches_the_frozen_part(monkeypatch):
    def scale_up(row):
        monkeypatch.setitem(globals(), "SCALE", 3.0 if row["round"] < 2 else 1.0)

    with pytest.warns(RunWarning, match="the model reads SCALE"):
        assert not reuses(checked(model=model(plain), progress=scale_up))


@pytest.mark.parametrize(
    "glue",
    [
        lambda net, x: net.head(net.drop(net.backbone(x))),
        lambda net, x: net.head(F.dropout(net.backbone(x), 0.5, net.training)),
    ],
)
def test_dropout_on_the_features_belongs_to_the_remainder(glue):
    assert separable(model(glue))


@pytest.mark.parametrize(
    "glue",
    [
        lambda net, x: net.head(net.backbone(F.dropout(x, 0.1, net.training))),
        lambda net, x: net.head(net.backbone(x * (1 + net.training))),
        lambda net, x: net.head(net.backbone(x / x.clamp(max=0.1).max())),  # Every row has that maximum.
        lambda net, x: net.head(net.backbone(x).cumsum(0)),
        lambda net, x: net.head(net.backbone(x) + torch.arange(len(x))[:, None]),
        lambda net, x: net.head(net.backbone(x / len(x))),
        lambda net, x: net.head(net.backbone(x * 2 if x.max() > 100 else x)),
        lambda net, x: net.head(net.backbone(x * 2 if random.random() < 1e-9 else x)),
        lambda net, x: net.head(net.backbone(x * net.gain[0])),
        lambda net, x: net.head(Reversed.apply(net.backbone(x) * net.gain)),
    ],
)
def test_features_that_could_differ_between_batches_are_not_reused(glue):
    assert not separable(model(glue))


def test_augmented_rows_an_own_loss_and_too_many_features_train_on_the_whole_model(monkeypatch):
    given = {**DATA, "model": model(plain)}
    assert not reuses(checked(**given, augment=lambda x: x + torch.randn_like(x)))
    assert not reuses(checked(**given, algorithm="fedlc"))
    monkeypatch.setattr("widefed.engine.frozen.reuse.MEMORY_SHARE", 0)
    assert not reuses(run(**given))


def test_a_row_has_the_same_bits_whatever_was_computed_before():
    net, inputs = model(plain).float(), torch.randn(3000, 6, generator=torch.Generator().manual_seed(0))
    rows = Examples.in_order(inputs, torch.zeros(3000).long())
    part = split_model(Learner(net, F.cross_entropy), rows, [4], ()).part
    together = FeatureStore(part, inputs).read(np.arange(3000))
    torch.testing.assert_close(together, net.backbone(inputs - net.shift))
    store, rng = FeatureStore(part, inputs), np.random.default_rng(0)
    for count in (1, 7, 300, 2000):
        some = rng.integers(3000, size=count)
        assert store.read(some).equal(together[some])


def test_rows_are_computed_about_once_and_only_when_needed(monkeypatch):
    counts, features = [], FrozenPart.features
    monkeypatch.setattr(FrozenPart, "features", lambda part, x: counts.append(len(x)) or features(part, x))
    monkeypatch.setattr("widefed.engine.frozen.split.MAX_BATCH_ROWS", 8)
    monkeypatch.setattr("widefed.federated.evaluation.LARGEST_WHOLE_SCORING", 0)
    given = {**DATA, "model": model(plain), "batch_size": 50}
    run(**given | {"data": random_clients([200] * 4)}, rounds=5)
    assert 820 < sum(counts) < 1200
    counts.clear()
    run(**given | {"data": random_clients([200] * 100)}, per_round=2)
    assert 400 < sum(counts) < 3000


@pytest.mark.parametrize("flatten", [lambda x: x.flatten(1), lambda x: x.view(len(x), -1)])
def test_a_comparison_computes_the_features_of_images_once(flatten, monkeypatch):
    net = model(lambda net, x: net.head(flatten(net.backbone(x))))
    net.backbone = seeded(lambda: nn.Conv2d(2, 2, 3).double().requires_grad_(False))
    computed, compute = [], FeatureStore._compute
    monkeypatch.setattr(FeatureStore, "_compute", lambda x, rows: computed.extend(rows) or compute(x, rows))
    net.gain.requires_grad = False
    net.norm.requires_grad_(False)
    data, test = random_clients([9, 12], (2, 4, 4)), random_clients([20], (2, 4, 4), seed=1)[0]
    widefed.compare(model=net, data=data, test=test, rounds=1, seeds=1, device="cpu", progress=False)
    assert 0 < len(computed) <= 9 + 12 + 20


def test_a_resumed_run_has_the_same_bits(tmp_path):
    given = {**DATA, "model": model(with_norm).float(), "per_round": 1}
    straight = run(**given, rounds=4)
    run(**given, rounds=2, out=tmp_path)
    objects = {key: given[key] for key in ("model", "data", "test")}
    assert reuses(widefed.resume(tmp_path, rounds=4, progress=False, **objects))
    assert_same_run(tmp_path, straight)


def test_a_frozen_encoder_of_padded_texts():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=9, num_labels=3, classifier_dropout=0.0, **sizes)
    bert = seeded(lambda: transformers.BertForSequenceClassification(config))
    generator = torch.Generator().manual_seed(0)

    def texts(count):
        mask = (torch.arange(20) < torch.randint(2, 25, (count, 1), generator=generator)).long()
        tokens = torch.randint(1, 9, (count, 20), generator=generator) * mask
        return {"input_ids": tokens, "attention_mask": mask}, tokens[:, 1] % 3

    given = {"data": [texts(30), texts(25)], "test": texts(20), "batch_size": 16}
    assert reuses(checked(**given, model=bert, freeze="backbone"))


def test_a_branch_on_any_size_of_batch_is_kept():
    def doubled_for_three_rows(net, x):
        return net.head(net.backbone(x)) * (2 if len(x) == 3 else 1)

    job = {
        "model": seeded(lambda: Net(doubled_for_three_rows)),
        "data": random_clients([7, 8]),
        "batch_size": 4,
        "dtype": "float64",
    }
    assert_same_outcome(run(**job), run(**job, executor="reference"), 1e-9)
