"""The built-in architectures."""

import pytest
import torch
from helpers import assert_agrees_with_reference, random_clients
from torch import nn

from widefed.models.builtin import MODELS, architecture
from widefed.models.families import FAMILIES

ON_MNIST = {
    "linear": 7_850,
    "mlp1": 159_010,
    "mlp2": 199_210,
    "cnn1": 26_450,
    "cnn2": 1_663_370,
    "resnet1": 29_660,
    "resnet2": 1_793_642,
}


@pytest.mark.parametrize("name", ON_MNIST)
def test_parameter_counts_on_mnist(name):
    assert sum(p.numel() for p in MODELS[name]((1, 28, 28), 10).parameters()) == ON_MNIST[name]


@pytest.mark.parametrize("name", [*MODELS, *(name for name in FAMILIES if name != "lstm")])
def test_models_are_sized_from_the_data(name):
    assert architecture(name)((3, 9, 14), 7)(torch.zeros(2, 3, 9, 14)).shape == (2, 7)


def test_a_new_model_needs_only_an_entry_in_the_table(monkeypatch):
    def gelu_mlp(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], 4), nn.GELU(), nn.Linear(4, outputs))

    monkeypatch.setitem(MODELS, "gelu-mlp", gelu_mlp)
    result = assert_agrees_with_reference(model="gelu-mlp", data=random_clients([9, 12]))
    assert isinstance(result.model[1], nn.GELU)
