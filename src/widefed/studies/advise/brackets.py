"""The ranges within which the pilot looks. Candidates are round numbers: 1, 2, 5, 10, 20, …"""

import math

import numpy as np

from widefed.algorithms.optimizers import SGD
from widefed.federated.experiment import Experiment

# As multiples of 1/L. Gradient descent on a quadratic is stable below 2/L, but a cross-entropy flattens as it
# falls.
LOWEST_RATE, HIGHEST_RATE = 0.08, 8.0
MOST_STEP_CANDIDATES = 4
# More local work than this many times the default is not tried, because the pilot would take too long.
MOST_STEPS_OVER_DEFAULT = 10


def notch(position: int) -> float:
    """0 gives 1, 1 gives 2, and −1 gives 0.5."""
    decade, place = divmod(position, 3)
    return float(f"{(1, 2, 5)[place]}e{decade}")


def notch_near(value: float) -> int:
    return round(3 * math.log10(value))


def rate_notches(experiment: Experiment, curvature: float) -> range:
    optimizer = experiment.config.work.optimizer
    if not isinstance(optimizer, SGD) or not curvature:  # Adam's steps do not scale with the loss.
        middle = notch_near(optimizer.default_lr)
        return range(middle - 2, middle + 4)
    unit = (1 - optimizer.momentum) / curvature
    near = range(notch_near(LOWEST_RATE * unit) - 1, notch_near(HIGHEST_RATE * unit) + 2)
    inside = [position for position in near if LOWEST_RATE <= notch(position) / unit < HIGHEST_RATE]
    return range(inside[0], inside[-1] + 1)


def step_candidates(default: int, free: float, round_cost: float) -> list[int]:
    """From the steps that in theory are free, up to where communication is a quarter of a round's cost."""
    most = min(max(2, 3 * round_cost), MOST_STEPS_OVER_DEFAULT * default)
    fewest = max(1, min(free, most / 2), most / 50)
    spread = np.geomspace(fewest, most, MOST_STEP_CANDIDATES)
    candidates = {round(notch(notch_near(each))) for each in spread}
    # One that is close to the default would tell nothing new.
    return sorted({default} | {each for each in candidates if not 2 / 3 < each / default < 3 / 2})
