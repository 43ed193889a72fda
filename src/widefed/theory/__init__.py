"""What is proved about FedAvg, as plain functions of a problem's constants.

K `clients` take τ `local_steps` at the learning rate η (`lr`) in each of T `rounds`. `L` bounds the curvature
of every client's loss F_k, and σ² the variance of a minibatch's gradient, where σ is `sigma`. Theorems and
equations are numbered as in Otiobo 2023, whose proofs follow Wang et al. 2021.
"""

from widefed.theory.bound import Bound
from widefed.theory.convex import (
    convex_bound,
    convex_rate,
    convex_rounds,
    drift_bound,
    free_local_steps,
    round_bound,
    synchronous_bound,
    tuned_bound,
)
from widefed.theory.nonconvex import nonconvex_bound, nonconvex_limit, nonconvex_rate
from widefed.theory.participation import participation_bound, participation_limit, participation_rate
from widefed.theory.quadratics import contraction, fixed_point, stability_limit
from widefed.theory.sampled import (
    nonconvex_rounds,
    sampled_bound,
    sampled_limit,
    sampled_rate,
    sampling_variance,
)

sampled_rounds = nonconvex_rounds

__all__ = [
    "Bound",
    "contraction",
    "convex_bound",
    "convex_rate",
    "convex_rounds",
    "drift_bound",
    "fixed_point",
    "free_local_steps",
    "nonconvex_bound",
    "nonconvex_limit",
    "nonconvex_rate",
    "nonconvex_rounds",
    "participation_bound",
    "participation_limit",
    "participation_rate",
    "round_bound",
    "sampled_bound",
    "sampled_limit",
    "sampled_rate",
    "sampled_rounds",
    "sampling_variance",
    "stability_limit",
    "synchronous_bound",
    "tuned_bound",
]
