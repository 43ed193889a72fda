"""Means over seeds, with their uncertainty."""

import numpy as np
import pandas as pd

CONFIDENCE = 0.95


def mean_and_margin(samples: pd.DataFrame) -> tuple["pd.Series[float]", "pd.Series[float]"]:
    """For each row, x̄ and t·s/√n over its n values, where t is Student's quantile with n − 1 degrees.

    The margin is NaN for a single value. A NaN among the values is not skipped, which would flatter the mean.
    """
    from scipy.special import stdtrit  # It is slow to import, and a single run needs no interval.

    count = samples.shape[1]
    with np.errstate(all="ignore"):
        factor = stdtrit(count - 1, (1 + CONFIDENCE) / 2) / np.sqrt(count)
        return samples.mean(axis=1, skipna=False), samples.std(axis=1, skipna=False) * factor
