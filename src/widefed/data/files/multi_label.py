"""Targets with several 0/1 labels for each example."""

from dataclasses import replace

import numpy as np

from widefed.data.files.features import ArrayFeatures
from widefed.data.records import Records


def has_several_labels(records: Records) -> bool:
    values, features = records.targets.values, records.features
    if not isinstance(features, ArrayFeatures) or values.ndim != 2 or not np.isin(values, (0, 1)).all():
        return False
    # A user's model of sequences may name one of two classes at each position.
    shape = features.values.shape[1:]
    is_sequence = values.shape[1] in shape and (len(shape) > 1 or not features.are_quantities)
    return features.built_in or values.dtype.kind == "f" or not is_sequence


def as_multi_label(records: Records) -> Records:
    """The labels are named by their positions."""
    values = records.targets.values
    names = [str(position) for position in range(values.shape[1])]
    return replace(records, targets=replace(records.targets, values=values.astype(np.int64), classes=names))
