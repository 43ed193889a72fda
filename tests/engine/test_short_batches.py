"""A short batch runs padded in a longer one's program, wherever that gives the module's result."""

import numpy as np
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms.optimizers import SGD
from widefed.engine.compiled import stack
from widefed.engine.compiled.short_batches import padded_sizes
from widefed.engine.work import LocalWork

CLIENTS = random_clients([17, 10, 3, 21, 8, 14])  # With batches of 8, the short ones have 1, 2, 3, 5 and 6.
SHORT = {1, 2, 3, 5, 6}


@pytest.fixture
def unpadded(monkeypatch):
    """The sizes of the batches that went through the module."""
    sizes, original = set(), stack.CompiledStack._through_module

    def through_module(self, blocks):
        sizes.update(block.shape[1] for block in blocks.values())
        original(self, blocks)

    monkeypatch.setattr(stack.CompiledStack, "_through_module", through_module)
    return sizes


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 4), middle, nn.Linear(4, 3)

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs)).tanh())


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, hidden):
        if self.training:
            self.mean.lerp_(hidden.detach().mean(0), 0.1)
        return hidden


def gradient_scaled_by_size(hidden):
    return hidden.detach() + (hidden - hidden.detach()) * len(hidden)


class NormOfLargeBatches(nn.BatchNorm1d):
    def forward(self, hidden):
        trains = self.training and len(hidden) > 1
        return F.batch_norm(hidden, self.running_mean, self.running_var, self.weight, self.bias, trains)


def over_positions(norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Unflatten(1, (2, 2)), norm(2), nn.Flatten())


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        (nn.Identity, set()),
        (over_positions, set()),
        (lambda: nn.BatchNorm1d(4), {1}),
        (lambda: over_positions(NormOfLargeBatches), {1}),
        (lambda: lambda hidden: hidden * 2 if len(hidden) == 5 else hidden, {5}),
        (lambda: lambda hidden: hidden / len(hidden), SHORT),
        (lambda: lambda hidden: hidden - hidden.mean(0), SHORT),
        (lambda: gradient_scaled_by_size, SHORT),
        (RunningMean, SHORT),
    ],
)
def test_a_batch_is_padded_only_if_that_changes_nothing(unpadded, middle, expected):
    model = seeded(lambda: Net(middle()))
    assert_agrees_with_reference(model=model, data=CLIENTS, batch_size=8, local_epochs=2, rounds=2)
    assert unpadded == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": F.mse_loss}, set()),
        ({"loss": F.mse_loss, "optimizer": "rmsprop", "lr": 0.01}, set()),
        ({"loss": lambda outputs, targets: F.mse_loss(outputs, targets).sqrt()}, SHORT),
    ],
)
def test_another_loss_is_padded_if_it_is_a_mean_over_rows(unpadded, settings, expected):
    data = [(inputs, inputs[:, :3].sin()) for inputs, _ in CLIENTS]
    model = seeded(lambda: Net(nn.Identity()))
    assert_agrees_with_reference(model=model, data=data, batch_size=8, rounds=2, **settings)
    assert unpadded == expected


def test_a_run_resumes_to_the_same_bits_after_a_smaller_size_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(stack, "padded_sizes", lambda *_: {8: 0, 3: 2})
    model = seeded(lambda: Net(nn.Dropout()))
    job = {"model": model, "data": CLIENTS, "batch_size": 8}
    run(**job, rounds=2, out=tmp_path / "run")
    resumed = widefed.resume(tmp_path / "run", model=model, data=CLIENTS, rounds=3, progress=False)
    assert_same_model(resumed.model, run(**job, rounds=3).model)


def test_dropout_in_an_unpadded_batch_does_not_depend_on_the_chunk(unpadded):
    model = seeded(lambda: Net(nn.Sequential(nn.Dropout(), RunningMean())))
    alone, together = (run(model=model, data=CLIENTS, batch_size=8, chunk_size=size) for size in (1, 6))
    assert unpadded == SHORT
    assert_same_model(alone.model, together.model, 1e-6)


def test_the_size_that_saves_the_most_padding_is_compiled_first():
    # 10 saves 90 · 6 rows a round, and then 40 saves 60 · 2, and then 8 saves 2 · 5.
    assert padded_sizes({100: 1, 40: 2, 10: 1, 8: 5}, 1080) == {100: 0, 10: 2, 40: 9, 8: 108}


def test_a_clients_rows_end_to_end_are_those_of_its_batches():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, steps, batch, by_epochs, replacement = rng.integers([1, 1, 0, 0, 0], [12, 9, 8, 2, 2]).tolist()
        work = LocalWork(SGD(), batch or None, by_epochs or None, None if by_epochs else 3, bool(replacement))
        held = rng.permutation(50)[:size]
        batches = [rows for block in work.batches(held, steps, 1, 2, 3) for rows in block]
        expected = np.concatenate(batches)
        assert work.rows_seen(held, len(expected), 1, 2, 3).tolist() == expected.tolist()
        assert work.batch_sizes_at(np.full(steps, size), np.arange(steps)).tolist() == list(map(len, batches))


class CentredAfterWarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, hidden):
        self.steps += 1
        return torch.where(self.steps > 3, hidden - hidden.mean(0), hidden)


def capped(hidden):
    return hidden / (hidden.square().mean() / 100).clamp(min=1)


def flooded(outputs, labels):
    return (F.cross_entropy(outputs, labels) - 0.3).abs() + 0.3


def focal(outputs, labels):
    log_chances = outputs.log_softmax(1).gather(1, labels[:, None])
    return -2 * ((1 - log_chances.exp()) ** 2 * log_chances).mean()


@pytest.mark.parametrize(
    ("middle", "loss", "expected"),
    [
        (CentredAfterWarmUp, F.cross_entropy, SHORT),
        (lambda: capped, F.cross_entropy, SHORT),
        (nn.Identity, flooded, SHORT),
        (nn.Identity, focal, set()),
    ],
)
def test_rows_that_could_mix_only_at_other_weights_are_not_padded(middle, loss, expected, unpadded):
    assert_agrees_with_reference(
        model=seeded(lambda: Net(middle())), data=CLIENTS, loss=loss, batch_size=8, test_share=0
    )
    assert unpadded == expected


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 3)
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.body, self.rnn = nn.TransformerEncoder(layer, 1), nn.GRU(4, 4, batch_first=True)
        self.register_buffer("mask", torch.ones(6, 6, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        return self.out(self.rnn(self.body(self.embed(tokens), mask=self.mask))[0][:, -1])


def test_attention_under_a_stored_mask_and_a_recurrence_are_padded(unpadded):
    data = [((inputs.abs() * 2).long().clamp(max=4), labels) for inputs, labels in CLIENTS]
    assert_agrees_with_reference(model=seeded(Causal), data=data, batch_size=8, test_share=0)
    assert not unpadded


def test_reused_features_are_padded(unpadded):
    frozen = seeded(
        lambda: nn.Sequential(nn.Linear(6, 16).requires_grad_(False), nn.Tanh(), nn.Linear(16, 3))
    )
    assert "reused" in run(model=frozen, data=CLIENTS, batch_size=8, test_share=0).summary["executor_reason"]
    assert not unpadded
