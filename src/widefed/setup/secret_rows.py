"""The checks that keep a published model from depending on the clients' rows, when those are secret."""

import numpy as np
import torch
from numpy.typing import NDArray

from widefed.config.settings import Settings
from widefed.data.compact import blocks_of
from widefed.data.federation import Source
from widefed.data.preprocessing import Preprocessing
from widefed.data.records import Records
from widefed.data.trees import tree_leaves
from widefed.errors import InputError


def require_public_rows(settings: Settings) -> None:
    if settings.public is None:
        raise InputError(
            "With privacy, scaling, categories and classes cannot be fitted on the clients' rows. Give "
            "public: a file in the format of data, with rows that are not secret. Made-up rows will "
            "do, if they have every class and category, and typical numbers."
        )


def require_public_classes(source: Source) -> None:
    """A model whose output size comes from the data would reveal their largest label."""
    known = max(2, 1 + int(source.test.targets.max())) if source.test else 2
    if not source.train.targets.is_floating_point() and source.outputs > known:
        raise InputError(
            "With privacy, the number of classes cannot be taken from the clients' rows. Pass the model as "
            "an nn.Module, or a test set that has the largest label."
        )


def require_no_copies(records: Records, public: Records, fitted: Preprocessing) -> None:
    """If the clients' rows mostly differ from each other, public rows do not match them by chance."""

    def hashes(each: Records) -> NDArray[np.int64]:
        blocks = blocks_of(each.features.encode(fitted.inputs, torch.float32))
        firsts = (tree_leaves(block)[0] for block in blocks)  # Of a text, its tokens.
        return np.array([hash(row.tobytes()) for block in firsts for row in block.numpy()])

    distinct, counts = np.unique(hashes(records)[~records.is_test], return_counts=True)
    copied = np.isin(hashes(public), distinct)
    if (counts == 1).sum() > 0.9 * counts.sum() and copied.mean() > 0.5:
        raise InputError(
            f"{copied.sum():,} of the {len(copied):,} rows in public are clients' rows, and whatever is "
            "fitted on them is published with the model. Use made-up rows, or take these out of data."
        )
