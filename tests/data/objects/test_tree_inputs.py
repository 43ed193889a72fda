"""Inputs that are dicts or tuples, and sequences of unequal length, against plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, run, seeded
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")
RNG = np.random.default_rng(0)
A, B = (torch.tensor(RNG.normal(size=(12, width))) for width in (3, 2))
Y = torch.arange(12) % 3
TEXTS = [RNG.integers(0, 9, length).tolist() for length in (1, 5, 3, 2, 4, 4, 7, 2, 3, 1, 6, 2)]
TAGS = [[token % 3 for token in text] for text in TEXTS]


class Items(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 3), nn.Linear(2, 3)

    def forward(self, b, a):
        return self.left(a) + self.right(b)


class MaskedMean(nn.Module):
    def __init__(self, pools=True, padding_idx=None):
        super().__init__()
        self.embedding, self.pools = nn.Embedding(10, 3, padding_idx), pools

    def forward(self, input_ids, attention_mask):
        vectors = self.embedding(input_ids) * attention_mask[..., None]
        mean = vectors.sum(1) / attention_mask.sum(1, keepdim=True)
        return mean if self.pools else vectors + mean[:, None]


class Sum(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).sum(1)


def built(kind, *arguments, **keywords):
    return seeded(lambda: kind(*arguments, **keywords).double())


def assert_one_gradient_step(model, loss_of, **settings):
    """With full batches, one round of FedAvg is a step of gradient descent on all the rows."""
    trained = run(model=model, batch_size="full", lr=0.5, executor="reference", **settings).model
    expected = copy.deepcopy(model)
    loss_of(expected).backward()
    torch.optim.SGD(expected.parameters(), lr=0.5).step()
    assert_same_model(trained, expected, 1e-12)


def unpadded(model, text):
    return model(torch.tensor([text]), torch.ones(1, len(text)))


@pytest.mark.parametrize(
    "data",
    [
        ({"a": A, "b": B}, Y),
        ((B, A.numpy()), Y),
        {"a": A, "b": B, "labels": Y},
        [((B[:5], A[:5]), Y[:5]), ((B[5:], A[5:]), Y[5:])],
        {"north": ({"a": A[:5], "b": B[:5]}, Y[:5]), "labels": ({"b": B[5:], "a": A[5:]}, Y[5:])},
        Items(((b, a), y) for a, b, y in zip(A, B, Y, strict=True)),
        [Items({"a": a, "b": b, "label": int(y)} for a, b, y in zip(A, B, Y, strict=True)), Items([])],
    ],
)
def test_every_form_of_two_inputs_reaches_the_model(data):
    assert_one_gradient_step(built(TwoInputs), lambda net: F.cross_entropy(net(B, A), Y), data=data)


@pytest.mark.parametrize(
    "data",
    [
        Items({"image": a, "label": y} for a, y in zip(A, Y, strict=True)),
        [(tuple(A), tuple(Y.tolist()))],
        (A.tolist(), Y.tolist()),
    ],
)
def test_a_lone_input_is_passed_by_position(data):
    assert_one_gradient_step(built(nn.Linear, 3, 3), lambda net: F.cross_entropy(net(A), Y), data=data)


@pytest.mark.parametrize(
    "data",
    [
        (TEXTS, Y),
        [
            ({"input_ids": TEXTS[:4]}, Y[:4]),
            ({"input_ids": TEXTS[4:6]}, Y[4:6]),
            ({"input_ids": TEXTS[6:]}, Y[6:]),
        ],
        Items(
            {"input_ids": t, "attention_mask": [1] * len(t), "labels": y}
            for t, y in zip(TEXTS, Y, strict=True)
        ),
    ],
)
@pytest.mark.parametrize("max_length", [None, 3])
def test_padding_changes_nothing_for_a_model_that_masks_it(data, max_length):
    def loss_of(net):
        return F.cross_entropy(torch.cat([unpadded(net, text[:max_length]) for text in TEXTS]), Y)

    assert_one_gradient_step(built(MaskedMean), loss_of, data=data, max_length=max_length)


def test_the_padding_of_a_label_for_each_token_is_not_counted():
    def loss_of(net):
        scores = torch.cat([unpadded(net, text)[0] for text in TEXTS])
        return F.cross_entropy(scores, torch.tensor([tag for tags in TAGS for tag in tags]))

    data = Items({"input_ids": text, "labels": tags} for text, tags in zip(TEXTS, TAGS, strict=True))
    assert_one_gradient_step(built(MaskedMean, pools=False), loss_of, data=[data])


def test_bare_tokens_are_padded_with_the_models_own_padding_index():
    def loss_of(net):
        return F.cross_entropy(torch.cat([net(torch.tensor([text])) for text in TEXTS]), Y)

    assert_one_gradient_step(built(Sum, 10, 3, padding_idx=9), loss_of, data=(TEXTS, Y))


def test_both_executors_a_resume_and_predict_take_padded_dicts(tmp_path, level):
    longer = [[1] * 9, [2, 3]]
    job = {
        "model": built(MaskedMean),
        "data": ({"input_ids": TEXTS}, Y),
        "test": ({"input_ids": longer}, Y[:2]),
    }
    straight = assert_agrees_with_reference(**job, clients=3, batch_size=2)
    run(**job, clients=3, batch_size=2, out=tmp_path / "run")
    resumed = widefed.resume(tmp_path / "run", rounds=3, progress=False, **job)
    assert_same_model(resumed.model, straight.model)
    expected = torch.cat([unpadded(straight.model, text) for text in longer])
    assert straight.metrics["test_loss"].iloc[-1] == pytest.approx(F.cross_entropy(expected, Y[:2]).item())
    predicted = widefed.predict(straight, {"input_ids": longer}).filter(like="probability")
    np.testing.assert_allclose(predicted, expected.softmax(1).detach(), atol=1e-12)
    changed = {"data": ({"input_ids": [*TEXTS[:-1], [*TEXTS[-1], 0]]}, Y)}
    with pytest.raises(widefed.InputError, match="data"):
        widefed.resume(tmp_path / "run", rounds=4, progress=False, **job | changed)


def test_random_sequences_are_padded_whenever_they_are_drawn():
    class Cropped(Items):
        def __getitem__(self, index):
            return {"input_ids": TEXTS[index][: np.random.randint(1, 8)], "labels": Y[index]}

    assert_agrees_with_reference(model=built(MaskedMean), data=Cropped(TEXTS), clients=2, batch_size=3)


def test_under_privacy_no_row_decides_the_length():
    job = {"model": built(MaskedMean), "data": (TEXTS, Y), "privacy": "gaussian:noise=1,clip=1", "clients": 2}
    with pytest.raises(widefed.InputError, match="Set max_length"):
        run(**job)
    assert run(**job, max_length=20).preprocessing.inputs.shapes == ((20,), (20,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"data": ({"a": A, "b": B}, Y), "model": "mlp1"},
            "built-in model takes one tensor.*dict of 'a', 'b'",
        ),
        ({"data": (TEXTS, Y), "model": "linear"}, "built-in model takes one tensor.*differ in length"),
        ({"data": ({"a": A, "b": B[:5]}, Y)}, "the input 'b' has 5 rows but 12 targets"),
        ({"data": [({"a": A, "b": B}, Y), ((B, A), Y)]}, "Client '1' has inputs that are a tuple of 2"),
        ({"data": ({"a": A, "b": B}, Y), "test": ({"a": A, "b": A}, Y)}, r"test has inputs\['b'\]"),
        ({"data": ({0: A}, Y)}, "names of the model's arguments"),
        ({"data": Items([{"a": A[0], "y": 1}])}, "needs its targets as labels"),
        ({"data": Items([{"a": A[0], "id": "x", "label": 1}])}, "the input 'id' must hold arrays of numbers"),
        ({"data": Items([({"a": A[0]}, 1), ({"b": A[0]}, 1)])}, "do not all have the same inputs"),
        ({"data": Items([(A[:2], 1), (B[:2], 0)])}, "Only their first axis can be padded"),
        ({"data": Items([(A[:2], 1), (A[:3], 0)])}, "could not tell padding from them"),
        ({"data": (TEXTS, Y), "model": Sum(10, 3)}, "use the token 0"),
        ({"data": ({"a": TEXTS, "b": TEXTS[::-1]}, Y)}, "one attention_mask cannot describe both"),
        ({"data": ({"a": TEXTS}, [np.array(tags, float) for tags in TAGS])}, "only labels can be padded"),
        ({"data": ({"a": TEXTS}, TAGS), "loss": "mse"}, "padded with -100"),
        ({"data": (A, Y), "max_length": 2}, "max_length applies to"),
        ({"data": (A, Y), "target": "y"}, "target applies to"),
    ],
)
def test_what_cannot_be_used_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**{"model": TwoInputs(), **settings})
