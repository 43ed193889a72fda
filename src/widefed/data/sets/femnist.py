"""FEMNIST: handwritten digits and letters by writer, as TensorFlow Federated publishes them."""

import string
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from widefed.data.download import OnDownload, Published
from widefed.data.federation import Source, offsets_of
from widefed.data.sets.base import NamedSet, data_folder, images_in_order, labelled_source, pixel_scaling
from widefed.data.sets.cache import Arrays, decoded_once
from widefed.data.sets.tff import import_h5py, read_clients

CLASSES = string.digits + string.ascii_uppercase + string.ascii_lowercase
SHAPE = 1, 28, 28


@dataclass(frozen=True, kw_only=True)
class Femnist(NamedSet):
    natural_by_default = True

    archive: Published
    mean: float
    deviation: float

    def source(self, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
        import_h5py(self.name)
        folder = data_folder(self.name)
        path = self.archive.located(folder, report)
        arrays = decoded_once(self.name, [path], lambda: _decode(self.archive.verified(folder, report)))
        scaling = pixel_scaling(SHAPE, [self.mean], [self.deviation])
        pool = images_in_order(arrays["pixels"], arrays["labels"], scaling, dtype)
        halves = np.split(pool.rows, [arrays["sizes"][0].sum()])
        train, test = (
            replace(pool, rows=rows, offsets=offsets_of(sizes))
            for rows, sizes in zip(halves, arrays["sizes"], strict=True)
        )
        source = labelled_source(train, test, scaling, CLASSES)
        return (
            replace(source, train=train, own_test=test, names=arrays["writers"].tolist())
            if natural
            else source
        )


def _decode(archive: Path) -> Arrays:
    """Every writer's training rows, and then every writer's test rows. Its pixels are bytes over 255."""
    pixels, labels = {}, {}
    for writer, is_test, arrays in read_clients(archive):
        pixels[is_test, writer] = np.rint(255 * arrays["pixels"][()]).astype(np.uint8).reshape(-1, *SHAPE)
        labels[is_test, writer] = arrays["label"][()].astype(np.uint8).ravel()
    order, writers = sorted(labels), sorted({writer for _, writer in labels})
    return {
        "pixels": np.concatenate([pixels[key] for key in order]),
        "labels": np.concatenate([labels[key] for key in order]),
        "writers": np.array(writers),
        "sizes": np.array(
            [[len(labels.get((side, each), ())) for each in writers] for side in (False, True)]
        ),
    }
