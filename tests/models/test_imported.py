"""The arguments that a user's model class or function gets, by the names of its parameters."""

import pytest
from torch import nn

from widefed.models.imported import build_imported


def receiving(*arguments):
    module = nn.Identity()
    module.received = arguments
    return module


@pytest.mark.parametrize(
    ("factory", "shape", "expected"),
    [
        (lambda input_shape, outputs: receiving(input_shape, outputs), (3, 4, 5), ((3, 4, 5), 7)),
        (lambda classes, in_channels: receiving(classes, in_channels), (3, 4, 5), (7, 3)),
        (lambda input_dim, depth=2, **options: receiving(input_dim, depth), (3, 4, 5), (60, 2)),
        (lambda input_size: receiving(input_size), (3, 4, 5), (60,)),
        (lambda input_size: receiving(input_size), (9, 4), (4,)),
        (lambda num_classes=10: receiving(num_classes), (4,), (7,)),
        (lambda a, b, /: receiving(a, b), (4,), ((4,), 7)),
        (lambda a, n_classes: receiving(a, n_classes), (4,), ((4,), 7)),
    ],
)
def test_parameters_are_filled_in_by_name(factory, shape, expected):
    assert build_imported("net.py:Net", factory, shape, 7).received == expected
