"""Writing a pool's training batches into a staging buffer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from widefed.compiler.cpu.targets import native_target
from widefed.data.augmentation import AugmentedBatches, Changes
from widefed.data.compact import CompactInputs, select_into
from widefed.data.federation import BatchKey, Examples, Indices, Pair
from widefed.data.pixels import ScaledPixels
from widefed.data.trees import tree_map

# It fills the pair with `pool.training_batches(rows, keys)`. `keys` ends with the last batch.
Writer = Callable[[Indices, Iterator[BatchKey], Pair], None]


def writer_for(pool: Examples) -> Writer:
    return _image_writer(pool) or partial(_copy, pool)


def _copy(pool: Examples, rows: Indices, keys: Iterator[BatchKey], out: Pair) -> None:
    if pool.batch_source:
        tree_map(Tensor.copy_, out, pool.training_batches(rows, keys))
        return
    index = torch.from_numpy(rows.ravel()).to(pool.inputs.device)
    for source, buffer in zip((pool.inputs, pool.targets), out, strict=True):
        select_into(source, index, buffer)


def _image_writer(pool: Examples) -> Writer | None:
    """For images in a CPU's memory, as bytes or real numbers, with at most the built-in augmentations."""
    source, stored = pool.batch_source, pool.inputs
    if not (source is None or (isinstance(source, AugmentedBatches) and source.source is None)):
        return None
    if isinstance(stored, CompactInputs) and isinstance(stored.decode, ScaledPixels):
        scale, stored = stored.decode, stored.stored[0]
    elif isinstance(stored, Tensor) and stored.is_floating_point():
        scale = ScaledPixels(stored.dtype)
    else:
        return None
    if not (stored.is_cpu and stored.ndim == 4 and stored.is_contiguous()):
        return None
    try:
        from widefed.compiler.cpu.images import MAX_WIDTH, REAL_TYPES, ImageLookup
    except (ImportError, OSError, AttributeError):  # It needs llvmlite, and PyTorch's C interface.
        return None
    target = native_target()
    if target is None or stored.shape[3] > MAX_WIDTH or scale.dtype not in REAL_TYPES:
        return None
    constants = scale.mean, scale.deviation, source.images.black if source else (0.0,)
    by_channel = [torch.tensor(each, dtype=scale.dtype).expand(stored.shape[1]) for each in constants]
    look_up = ImageLookup(stored, torch.stack(by_channel, 1), target)

    def write(rows: Indices, keys: Iterator[BatchKey], out: Pair) -> None:
        shape = out[0].shape
        changes = (
            source.changes(list(keys), rows.shape[1], shape) if source else Changes.none(rows.size, shape)
        )
        look_up(rows.ravel(), changes, out[0])
        torch.index_select(pool.targets, 0, torch.from_numpy(rows.ravel()), out=out[1])

    return write
