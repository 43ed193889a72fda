"""Staged images against the batches that the reference executor gets."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from compiled import needs_a_target
from torch.nn import functional as F

from widefed.data.augmentation import AugmentedBatches, Crop, Cutout, Flip, Images, keyed_uniforms
from widefed.data.compact import CompactInputs
from widefed.data.federation import BatchKey, Examples
from widefed.data.pixels import ScaledPixels
from widefed.engine.stacked.staging import _image_writer

pytestmark = needs_a_target

ORDERS = [each for count in range(4) for each in itertools.permutations([Crop(3), Flip(), Cutout(3)], count)]
KEYS = [BatchKey(0, 1, 2, 0, step) for step in range(6)]


def by_hand(image, augmentations, draws, black):
    """Each change in turn, on one image."""
    height, width = image.shape[1:]
    for each, (first, second) in zip(augmentations, draws, strict=True):
        if isinstance(each, Flip):
            image = image.flip(-1) if first < 0.5 else image
        elif isinstance(each, Crop):
            top, left = int(first * 7), int(second * 7)
            padded = F.pad(image, [3] * 4, value=black)
            image = padded[:, top : top + height, left : left + width]
        else:
            top, left, image = int(first * height) - 1, int(second * width) - 1, image.clone()
            image[:, max(top, 0) : top + 3, max(left, 0) : left + 3] = 0
    return image


@pytest.mark.parametrize(("shape", "dtype"), [((3, 32, 32), torch.float32), ((2, 5, 19), torch.float64)])
@pytest.mark.parametrize("as_bytes", [True, False])
def test_the_kernel_and_pytorch_give_the_pixels_of_each_change_in_turn(shape, dtype, as_bytes):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (5, *shape), generator=generator, dtype=torch.uint8)
    scale = ScaledPixels(dtype, (120.3, 99.1, 7.7)[: shape[0]], (61.7,))
    pool = Examples.in_order(CompactInputs([pixels], scale) if as_bytes else scale(pixels), torch.arange(5))
    rows = np.random.default_rng(0).integers(5, size=(len(KEYS), 4))
    for order in ORDERS:
        source = AugmentedBatches(order, Images(0, (-2.0,), (1.0,)), None) if order else None
        data = replace(pool, batch_source=source)
        draws = keyed_uniforms(KEYS, 8 * len(order)).reshape(rows.size, len(order), 2)
        images = zip(scale(pixels)[rows.ravel()], draws, strict=True)
        expected = torch.stack([by_hand(image, order, own, -2.0) for image, own in images])
        staged = torch.empty_like(expected), torch.empty(rows.size, dtype=torch.int64)
        _image_writer(data)(rows, iter(KEYS), staged)
        assert staged[0].equal(expected)
        assert staged[1].tolist() == rows.ravel().tolist()
        assert data.training_batches(rows, iter(KEYS))[0].equal(expected)


def test_a_row_beyond_the_pool_is_refused():
    write = _image_writer(Examples.in_order(torch.zeros(2, 1, 4, 4), torch.arange(2)))
    with pytest.raises(IndexError):
        write(np.array([[2]]), iter(KEYS), (torch.empty(1, 1, 4, 4), torch.arange(1)))
