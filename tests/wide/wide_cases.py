"""Random networks and inputs for the tests of widefed.wide."""

import numpy as np
import torch
from hypothesis import strategies as st

from widefed.wide import Network, TeacherRisk

SEEDS = st.integers(0, 10**6)


def gaussian(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def pair(width=6, neurons=3, dim=4, seed=0, **options):
    """A student with unbalanced neurons, and its teacher's risk."""
    teacher = Network.random(neurons, dim, scaling="sum", seed=seed)
    return Network.random(width, dim, start="normal", seed=seed, **options), TeacherRisk(teacher)


def order(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]
