"""Without kernels, each thread runs whole clients of a heavy model through its own copy of the module."""

import random

import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded, thread_count
from torch import nn
from torch.utils.checkpoint import checkpoint

import widefed
from widefed.engine import builder

CLIENTS = random_clients([9, 6, 4, 7], (2, 4, 4))
SEEN = []


@pytest.fixture(autouse=True)
def heavy(monkeypatch):
    monkeypatch.setattr(builder, "HEAVY_STEP_BYTES", 0)
    with thread_count(2):
        yield


class Net(nn.Module):
    def __init__(self, flatten=lambda images: images.flatten(1), dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh())
        self.flatten, self.head = flatten, nn.Sequential(nn.Dropout(dropout), nn.Linear(12, 3))
        self.unused = nn.Linear(1, 1)

    def forward(self, images):
        return self.head(self.flatten(self.body(images)))


def is_threaded(result):
    return "side by side" in result.summary["executor_reason"]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Net, {"optimizer": "sgd:momentum=0.9,nesterov=true", "weight_decay": 0.1}),
        (Net, {"optimizer": "adamw:eps=1e-3", "local_epochs": 2}),
        (Net, {"optimizer": "adam:eps=1e-3", "weight_decay": 0.1}),
        (Net, {"algorithm": "scaffold"}),
        (Net, {"clip_grad": 0.1, "augment": "flip"}),
        (lambda: Net(dropout=0.5), {}),  # Each client draws what it draws on the reference.
        (lambda: Net(lambda images: images.view(len(images), -1)), {}),
    ],
)
def test_threads_agree_with_the_reference(on_pytorchs_kernels, model, settings):
    job = {"model": seeded(model), "data": CLIENTS, "batch_size": 4, "rounds": 2}
    assert is_threaded(assert_agrees_with_reference(**job, **settings))
    assert torch.get_num_threads() == 2


def test_a_model_that_cannot_be_traced_takes_threads(compiler):
    model = seeded(lambda: Net(lambda images: images.flatten(1) * (2 if images.sum() > 0 else 1)))
    with pytest.warns(widefed.RunWarning, match="depend on the data"):
        assert is_threaded(assert_agrees_with_reference(model=model, data=CLIENTS, batch_size=4))


def shares_a_variable(images):
    SEEN[:] = [images.flatten(1)]
    return SEEN[0]


@pytest.mark.filterwarnings("ignore::widefed.RunWarning")
@pytest.mark.parametrize("flatten", [shares_a_variable, lambda images: images.flatten(1) * random.random()])
def test_python_state_keeps_a_model_out_of_threads(on_pytorchs_kernels, flatten):
    result = run(model=seeded(lambda: Net(flatten)), data=CLIENTS, batch_size=4)
    assert not is_threaded(result)
    assert not any("failed" in each["reason"] for each in result.summary["fallbacks"])


def test_a_draw_that_only_some_batches_make_steps_down(on_pytorchs_kernels):
    def flatten(images):
        return images.flatten(1) * (torch.rand(()) if len(images) == 3 else 1)

    with pytest.warns(widefed.RunWarning, match="drew random numbers"):
        assert not is_threaded(run(model=seeded(lambda: Net(flatten)), data=CLIENTS, batch_size=4))


class Checkpointed(Net):
    def forward(self, images):
        return checkpoint(self.head, self.flatten(self.body(images)), use_reentrant=False)


@pytest.mark.filterwarnings("ignore::widefed.RunWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_checkpointed_layer_draws_the_same_mask_again(on_pytorchs_kernels, dropout):
    job = {"model": seeded(lambda: Checkpointed(dropout=dropout)), "data": CLIENTS, "batch_size": 4}
    result = run(**job)
    assert is_threaded(result) == (not dropout)
    assert_same_model(result.model, run(**job, executor="reference").model, 1e-5)
