"""Texts of unequal length, and frozen layers, in compiled and stacked steps."""

import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from hypothesis import given
from hypothesis import strategies as st
from plain_loop import federated_average
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.engine.padding import rounded_up

WIDTH = 40


def texts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(WIDTH) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1, 9, mask.shape, generator=generator) * mask
    return {"input_ids": ids, "attention_mask": mask}, torch.randint(3, (len(lengths),), generator=generator)


CLIENTS = [texts(3, 5, 2, 9, 4, 4), texts(8, 8, 8, 8, 8, 8, seed=1), texts(1, 17, 3, 40, 2, seed=2)]


class Reader(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.pool = pool

    def forward(self, input_ids, attention_mask):
        return self.head(self.pool(self, self.embedding(input_ids), attention_mask[..., None]))


def masked_mean(_model, x, mask):
    # Transformers skips a mask that hides nothing in this way.
    return x.mean(1) if mask.all() else (x * mask).sum(1) / mask.sum(1)


POOLS = {
    "masked": (masked_mean, True),
    "unmasked": (lambda model, x, mask: x.mean(1), False),
    "statistics over padding": (lambda model, x, mask: masked_mean(model, model.norm(x.mT).mT, mask), False),
    "fixed width": (lambda model, x, mask: x[:, WIDTH - 1] + x[:, 0], False),
}


@pytest.mark.parametrize("name", POOLS)
def test_padding_is_cut_off_only_where_that_changes_nothing(name, level):
    pool, is_cut = POOLS[name]
    model, found = seeded(lambda: Reader(pool).double()), []
    callback = [lambda r: found.append(r.engine.executor.learner.ignores_padding)]
    job = {"model": model, "data": CLIENTS, "lr": 0.3}
    result = run(**job, batch_size="full", local_steps=2, executor="reference", callbacks=callback)
    expected = federated_average(
        model,
        CLIENTS,
        lambda parameters, _: torch.optim.SGD(parameters, 0.3),
        steps=2,
        rounds=1,
        loss=lambda local, x, y, **_: F.cross_entropy(local(**x), y),
    )
    assert found == [is_cut]
    torch.testing.assert_close(
        list(result.model.parameters()), list(expected.parameters()), rtol=0, atol=1e-9
    )
    assert_agrees_with_reference(**job, batch_size=2, local_epochs=5)


class PairReader(Reader):
    def forward(self, input_ids, attention_mask, other_ids):
        other = self.embedding(other_ids) * (other_ids > 0)[..., None]
        return super().forward(input_ids, attention_mask) + self.head(other.sum(1))


def test_a_second_sequence_is_not_cut_to_the_first():
    (first, labels), (second, _) = texts(1, 1, 1, 5, 6, 40), texts(1, 1, 1, 30, 30, 2)
    inputs = first | {"other_ids": second["input_ids"]}
    test = {name: each[:5] for name, each in inputs.items()}, labels[:5]
    result = run(model=seeded(lambda: PairReader(masked_mean).double()), data=[(inputs, labels)], test=test)
    assert result.summary["test_loss"] == pytest.approx(
        F.cross_entropy(result.model(**test[0]), test[1]).item()
    )


@given(st.integers(1, 5000))
def test_a_width_is_rounded_up_a_little(width):
    assert width <= rounded_up(width) <= max(width + 7, 1.25 * width)
    assert rounded_up(rounded_up(width)) == rounded_up(width)


def backbone(first_is_trained):
    frozen = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, groups=2, bias=False), nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1d(5)),
    )
    for norm in frozen[1], frozen[7]:
        norm.running_mean.normal_()
    first = nn.Conv2d(2, 2, 1) if first_is_trained else nn.Identity()
    return nn.Sequential(first, frozen.requires_grad_(False).eval(), nn.Linear(5, 3))


@pytest.mark.parametrize("first_is_trained", [False, True])
def test_a_frozen_backbone_and_its_statistics_are_neither_sent_nor_changed(first_is_trained, level):
    model = seeded(lambda: backbone(first_is_trained).double())
    data = random_clients([9, 4, 9], shape=(2, 8, 8))
    result = assert_agrees_with_reference(model=model, data=data, batch_size=4, local_epochs=2)
    trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert set(result.metrics["bytes_up"]) == set(result.metrics["bytes_down"]) == {3 * trained}
    assert_same_model(result.model[1], model[1])


def test_a_frozen_norm_that_the_model_switches_to_training_is_refused():
    model = backbone(False)
    model.register_forward_pre_hook(lambda module, _inputs: module[1].train() and None)
    with pytest.raises(widefed.InputError, match="all clients share its running statistics"):
        run(model=model, data=random_clients([9, 4], shape=(2, 8, 8)))
