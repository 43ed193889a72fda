"""The values that the pilot tries. They lie on a grid of round numbers: …, 0.5, 1, 2, 5, 10, …"""

import math

import numpy as np

from widefed.algorithms.optimizers import SGD, Adam, Optimizer
from widefed.algorithms.torch_optimizers import TorchOptimizer

# These are multiples of 1/L. Gradient descent on a quadratic is stable only below 2/L, but a cross-entropy
# loss flattens as it falls.
MIN_LR, MAX_LR = 0.08, 8.0
MAX_STEP_CANDIDATES = 4
# More local steps than this many times the default would make the pilot too slow.
MAX_STEPS_OVER_DEFAULT = 10


def grid_value(index: int) -> float:
    """Index 0 gives 1, index 1 gives 2, and index −1 gives 0.5."""
    decade, place = divmod(index, 3)
    return float(f"{(1, 2, 5)[place]}e{decade}")


def grid_index(value: float) -> int:
    return round(3 * math.log10(value))


def lr_indices(optimizer: Optimizer, curvature: float) -> list[int]:
    """The grid indices of the first learning rates to try."""
    if not isinstance(optimizer, SGD) or not curvature:  # Adam's steps do not scale with the loss.
        default = optimizer.lr if isinstance(optimizer, TorchOptimizer) else optimizer.default_lr
        middle = grid_index(default or Adam().default_lr)
        return list(range(middle - 2, middle + 4))
    unit = (1 - optimizer.momentum) / curvature
    near = range(grid_index(MIN_LR * unit) - 1, grid_index(MAX_LR * unit) + 2)
    return [index for index in near if MIN_LR <= grid_value(index) / unit < MAX_LR]


def step_candidates(default: int, free: float, round_cost: float) -> list[int]:
    """From the steps that are free in theory, up to where communication is a quarter of a round's cost."""
    most = min(max(2, 3 * round_cost), MAX_STEPS_OVER_DEFAULT * default)
    fewest = max(1, min(free, most / 2), most / 50)
    candidates = {
        round(grid_value(grid_index(each))) for each in np.geomspace(fewest, most, MAX_STEP_CANDIDATES)
    }
    # The default is tried anyway, and a count close to it would show nothing new.
    return sorted(each for each in candidates if not 2 / 3 < each / default < 3 / 2)
