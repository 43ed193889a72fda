"""Models that take several tensors or return more than a tensor, against the same model without either."""

from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

from widefed.errors import InputError

DATA = random_clients([7, 5])


class Wrapped(nn.Module):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.layer, self.wrap = seeded(lambda: nn.Linear(6, 3)).double(), wrap

    def forward(self, first, second=None):
        return self.wrap(self.layer(first if second is None else torch.cat([first, second], 1)))


def trained(model, data=DATA, **settings):
    return run(model=model, data=data, validation=0.3, executor="reference", **settings)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_logits_are_unwrapped(kind, loss):
    ours, plain = trained(Wrapped(lambda logits: kind(logits=logits)), loss=loss), trained(Wrapped())
    assert_same_model(ours.model, plain.model)
    assert ours.summary["validation_accuracy"] == plain.summary["validation_accuracy"]


def test_a_loss_that_takes_the_whole_output_gets_it():
    model = Wrapped(lambda logits: {"logits": logits, "penalty": logits.square().mean()})
    ours = trained(model, loss=lambda outputs, y: F.cross_entropy(outputs["logits"], y) + outputs["penalty"])
    plain = trained(Wrapped(), loss=lambda logits, y: F.cross_entropy(logits, y) + logits.square().mean())
    assert_same_model(ours.model, plain.model, 1e-15)


def test_a_loss_that_takes_neither_is_reported_with_both_failures():
    with pytest.raises(InputError, match=r"KeyError: 'scores'.*on their logits"):
        trained(Wrapped(lambda logits: {"logits": logits}), loss=lambda outputs, y: outputs["scores"].sum())


@pytest.mark.parametrize("split", [lambda a, b: (a, b), lambda a, b: {"second": b, "first": a}])
def test_several_inputs_train_as_their_concatenation_does(split):
    data = [(split(x[:, :2], x[:, 2:]), y) for x, y in DATA]
    assert_same_model(trained(Wrapped(), data).model, trained(Wrapped()).model)


def test_a_wrong_key_is_named():
    with pytest.raises(InputError, match=r"model\(\*\*inputs\).*'frist'"):
        trained(Wrapped(), [({"frist": x}, y) for x, y in DATA])


@pytest.mark.parametrize("buffer", [torch.eye(2).to_sparse(), torch.zeros(2, dtype=torch.uint32)])
def test_a_buffer_that_cannot_be_averaged_is_refused(buffer):
    model = Wrapped()
    model.register_buffer("table", buffer)
    with pytest.raises(InputError, match="buffer 'table'"):
        trained(model)
