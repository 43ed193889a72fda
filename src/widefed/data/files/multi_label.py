"""Targets with several 0/1 labels for each example."""

from dataclasses import replace

import numpy as np

from widefed.data.files.features import ArrayFeatures
from widefed.data.records import Records


def with_multi_label_targets(records: Records) -> Records:
    """If the targets are rows of 0s and 1s, make each position a label. Otherwise change nothing."""
    values, features = records.targets.values, records.features
    if not isinstance(features, ArrayFeatures) or values.ndim != 2 or not np.isin(values, (0, 1)).all():
        return records
    # A user's sequence model may predict one of two classes at each position.
    shape = features.values.shape[1:]
    is_sequence = values.shape[1] in shape and (len(shape) > 1 or not features.are_quantities)
    if is_sequence and not features.built_in_model and values.dtype.kind != "f":
        return records
    names = [str(position) for position in range(values.shape[1])]
    return replace(records, targets=replace(records.targets, values=values.astype(np.int64), classes=names))
