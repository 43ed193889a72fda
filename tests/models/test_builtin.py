import pytest
import torch

from widefed.models.builtin import MODELS

ON_MNIST = {
    "linear": 7_850,
    "mlp1": 159_010,
    "mlp2": 199_210,
    "cnn1": 26_450,
    "cnn2": 1_663_370,
    "resnet1": 29_660,
    "resnet2": 1_793_642,
}


@pytest.mark.parametrize("name", MODELS)
def test_parameter_counts_on_mnist(name):
    assert sum(p.numel() for p in MODELS[name]((1, 28, 28), 10).parameters()) == ON_MNIST[name]


@pytest.mark.parametrize("name", MODELS)
def test_models_are_sized_from_the_data(name):
    assert MODELS[name]((3, 9, 14), 7)(torch.zeros(2, 3, 9, 14)).shape == (2, 7)
