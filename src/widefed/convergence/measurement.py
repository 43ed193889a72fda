"""Measuring L, σ, ζ and κ at given weights, on a sample of the clients and their rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from widefed.data.federation import Indices
from widefed.data.problems import Reals
from widefed.engine.objective import Objective
from widefed.federated.experiment import Experiment
from widefed.randomness import Purpose, seed_global_rngs, stream

# Curvature is measured on this many rows, or on as many more as make up this number of rows × weights.
CURVATURE_ROWS, CURVATURE_WORK = 1024, 20_000_000
# Gradients take one pass where curvature takes dozens.
GRADIENT_ROWS_PER_CURVATURE_ROW = 6
# A client with few rows in the sample looks sharper and more unusual than it is, so fewer are sampled.
MIN_ROWS_PER_CLIENT = 200
MAX_BYTES = 1 << 30
# Up to this number of rows × weights, the noise is measured from every row's own gradient.
ROW_BY_ROW_WORK = 100_000_000
LANCZOS_VECTORS, EIGENVALUE_TOLERANCE, MAX_RESTARTS = 8, 0.02, 100


class ClientRange(BaseModel):
    """How a constant varies over the clients."""

    least: float
    typical: float  # The root of the weighted mean square.
    most: float


class Measurement(BaseModel):
    """The constants at one point of a run."""

    round: int
    loss: float
    gradient_norm: float
    L: float | None
    sigma: ClientRange
    zeta: ClientRange
    kappa: float

    @property
    def is_finite(self) -> bool:
        total = self.loss + self.gradient_norm + (self.L or 0) + self.sigma.most + self.zeta.most
        return math.isfinite(total)


def drift_crossover(points: Sequence[Measurement]) -> float:
    """σ²/ζ² for the typical client. Drift grows as τη²σ² + τ²η²ζ², so beyond this τ the second term leads."""
    noise = sum(point.sigma.typical**2 for point in points)
    heterogeneity = sum(point.zeta.typical**2 for point in points)
    is_rounding = not heterogeneity > 1e-12 * sum(point.gradient_norm**2 for point in points)
    return math.inf if is_rounding else noise / heterogeneity


@dataclass(frozen=True)
class _Sample:
    clients: Indices
    rows: list[Indices]


class ConstantEstimator:
    """Every point is measured on the same samples."""

    def __init__(self, experiment: Experiment, beta: float) -> None:
        learner, settings, train = experiment.learner, experiment.settings, experiment.federation.train
        self._train, self._work, self._seed, self._beta = train, experiment.config.work, settings.seed, beta
        self._client_weights = experiment.population.weights
        seed_global_rngs(learner.device, settings.seed, Purpose.MEASURING)
        self.objective = Objective(learner, experiment.start, train, experiment.config.weight_decay)
        footprint, length = self.objective.footprint, len(experiment.start.weights)
        rows = max(CURVATURE_ROWS, CURVATURE_WORK // length)
        self._clients = np.flatnonzero(train.sizes)
        self.for_gradients = self._sample(GRADIENT_ROWS_PER_CURVATURE_ROW * rows, MAX_BYTES // (8 * length))
        self.for_curvature = self._sample(
            min(rows, MAX_BYTES // (3 * footprint.per_example)),
            MAX_BYTES // (4 * LANCZOS_VECTORS * footprint.weights),
        )

    def _sample(self, rows: int, max_clients: int) -> _Sample:
        """All rows if they fit. Otherwise the largest clients give fewer, and then clients are dropped."""
        train, rng = self._train, stream(self._seed, Purpose.MEASURING)
        order = rng.permutation(self._clients)
        fitting = np.minimum(train.sizes_of(order), MIN_ROWS_PER_CLIENT).cumsum().searchsorted(rows, "right")
        clients = np.sort(order[: max(2, min(max_clients, int(fitting)))])
        sizes = np.sort(train.sizes_of(clients))
        # The rows that the smaller clients leave unused are shared among the larger ones.
        shares = (rows - (sizes.cumsum() - sizes)) // np.arange(len(sizes), 0, -1)
        most = max(4, int(shares[shares < sizes][0])) if (shares < sizes).any() else int(sizes[-1])
        return _Sample(clients, [rng.permutation(train.held_by(client))[:most] for client in clients])

    def sample_sizes(self) -> dict[str, int]:
        sizes = {"clients": len(self._clients), "rows": len(self._train)}
        for name, sample in (("gradient", self.for_gradients), ("curvature", self.for_curvature)):
            sizes |= {f"{name}_clients": len(sample.clients), f"{name}_rows": sum(map(len, sample.rows))}
        return sizes

    def measure(self, round_number: int, weights: Tensor, curvature: bool) -> Measurement:
        """With ĝ_k a client's gradient on its sampled rows, whose variance is v_k, and ĝ = Σp_kĝ_k:

        ζ_k² = ‖ĝ_k − ĝ‖² − (1 − 2p_k)v_k − Σp_j²v_j, and κ² = Σp_kζ_k² − (β² − 1)‖∇F‖².
        """
        seed_global_rngs(weights.device, self._seed, Purpose.MEASURING)
        clients = self.for_gradients.clients
        sizes = self._train.sizes_of(clients)
        shares = self._client_weights[clients] / self._client_weights[clients].sum()
        losses, gradients, scatter, used = self._client_gradients(weights)
        variances = scatter / used * (1 - used / sizes)
        mean = torch.from_numpy(shares).to(gradients) @ gradients
        mean_noise = shares**2 @ variances
        zeta_sq = (
            _square_norms(gradients.sub_(mean)).cpu().numpy() - (1 - 2 * shares) * variances - mean_noise
        )
        # Sampled clients lie nearer to their own mean than to everyone's.
        unseen = 1 - len(clients) / len(self._clients)
        concentration = float(shares @ shares)
        bias = unseen * concentration / (1 - concentration) * max(0.0, shares @ zeta_sq) if unseen else 0.0
        zeta_sq += bias
        square_norm = max(0.0, float(mean.square().sum()) - mean_noise - bias)
        return Measurement(
            round=round_number,
            loss=float(shares @ losses),
            gradient_norm=math.sqrt(square_norm),
            L=self._curvature(weights) if curvature else None,
            sigma=_client_range(self._minibatch_variance(scatter, sizes), shares),
            zeta=_client_range(zeta_sq, shares),
            kappa=math.sqrt(max(0.0, shares @ zeta_sq - (self._beta**2 - 1) * square_norm)),
        )

    def _client_gradients(self, weights: Tensor) -> tuple[Reals, Tensor, Reals, Indices]:
        """Each client's loss and gradient, the variance S² among its rows' gradients, and the rows used.

        From J blocks of b rows, S² = b·Σ‖g_j − ĝ‖²/(J − 1).
        """
        held = self.for_gradients.rows
        sizes = [len(rows) for rows in held]
        if sum(sizes) * len(weights) <= ROW_BY_ROW_WORK and self.objective.is_mean_over_rows:
            blocks = np.ones(len(held), np.int64)
        else:
            blocks = np.array([min(self._work.largest_batch(n), max(n // 2, min(2, n))) for n in sizes])
        counts = sizes // blocks
        batches: list[Indices] = []
        for rows, b, j in zip(held, blocks, counts, strict=True):
            batches.extend(rows[: b * j].reshape(j, b))
        owners = torch.from_numpy(np.repeat(np.arange(len(held)), counts)).to(weights.device)
        sums = weights.new_zeros((len(held), len(weights)), dtype=torch.float64)
        totals = sums.new_zeros((len(held), 2))
        for positions, losses, gradients in self.objective.gradients(weights, batches):
            exact = gradients.double()
            sums.index_add_(0, owners[positions], exact)
            totals.index_add_(0, owners[positions], torch.stack([losses.double(), _square_norms(exact)], 1))
        means = sums.div_(torch.from_numpy(counts).to(sums)[:, None])
        loss_sums, squares = totals.cpu().numpy().T
        deviations = squares - counts * _square_norms(means).cpu().numpy()
        deviations[deviations <= 1e-12 * squares] = 0  # Anything this small is rounding error.
        return loss_sums / counts, means, blocks * deviations / np.maximum(counts - 1, 1), blocks * counts

    def _minibatch_variance(self, scatter: Reals, sizes: Indices) -> Reals:
        """(S²/B)(1 − B/n) for B of n rows, or (S²/B)(1 − 1/n) with replacement."""
        work = self._work
        if work.batch_size is None:
            return 0 * scatter
        batch = work.largest_batches(sizes)
        variances: Reals = scatter / batch * (1 - (1 if work.replacement else batch) / sizes)
        return variances

    def _curvature(self, weights: Tensor) -> float:
        """The clients' Hessians are the blocks of one matrix, whose largest eigenvalue in magnitude is L."""
        from scipy.sparse import linalg  # It is slow to import.

        rows = self.for_curvature.rows
        multiply, size = self.objective.hessian_products(weights, rows), len(rows) * len(weights)

        def product(vector: NDArray[Any]) -> NDArray[np.floating]:
            products = multiply(torch.tensor(vector).to(weights).view(len(rows), -1))
            if not products.isfinite().all():
                raise FloatingPointError
            return products.cpu().numpy().ravel()

        dtype = np.float64 if weights.dtype == torch.float64 else np.float32
        start = stream(0, Purpose.MEASURING).standard_normal(size).astype(dtype)
        try:
            if size <= 2 * LANCZOS_VECTORS:
                return float(np.abs(np.linalg.eigvals([product(axis) for axis in np.eye(size)])).max())
            # One product removes the flat directions, and shows a Hessian of 0, on which the solver fails.
            if not (start := product(start)).any():
                return 0.0
            operator = linalg.LinearOperator((size, size), product, dtype=dtype)
            options = {"tol": EIGENVALUE_TOLERANCE, "maxiter": MAX_RESTARTS, "ncv": LANCZOS_VECTORS}
            return float(abs(linalg.eigsh(operator, 1, v0=start, return_eigenvectors=False, **options)[0]))
        except (FloatingPointError, linalg.ArpackError):
            return math.nan


def _square_norms(rows: Tensor) -> Tensor:
    """Without a copy of `rows`, which may hold every client's gradient."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square()


def _client_range(squares: Reals, shares: Reals) -> ClientRange:
    least, typical, most = np.sqrt(np.maximum([squares.min(), shares @ squares, squares.max()], 0))
    return ClientRange(least=least, typical=typical, most=most)
