"""Generated problems whose constants and optimum are known exactly, for trying the theory on.

An example's loss is f(w) + t·w. Its tilt t is the sum of three: one that puts the optimum at w*, its
client's, of length ζ, and its own, of length σ. An example holds all of f, so the last is a gradient's only
noise.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from widefed import memory
from widefed.data.federation import Examples, Source
from widefed.errors import InputError
from widefed.parts import Count, NonNegative, Part, Positive, Whole, by_name, parse_part

Reals = NDArray[np.float64]
TwoOrMore = Annotated[Count, Field(ge=2)]


@dataclass(frozen=True)
class Problem(Part):
    """Training starts from 0, and the optimum lies at `distance` from there.

    The least curvature is L/condition.
    """

    L: Positive = 1.0
    sigma: NonNegative = 1.0
    zeta: NonNegative = 1.0
    distance: NonNegative = 3.0
    condition: Annotated[Positive, Field(gt=1)] = 10.0
    dim: TwoOrMore = 10
    rows: TwoOrMore = 20
    seed: Whole = 0

    def designs(self, clients: int, rng: np.random.Generator) -> Reals:
        """The matrix that defines f on each client: [clients, any, dim]."""
        raise NotImplementedError

    def value_and_gradient(self, designs: Reals, point: Reals) -> tuple[Reals, Reals]:
        """Of each client's f."""
        raise NotImplementedError

    @property
    def clients_differ_by_tilt_alone(self) -> bool:
        return True


@dataclass(frozen=True)
class Quadratic(Problem):
    """f(w) = ½‖Aw‖². With `mismatch`, that share of a client's Hessian is turned in directions of its own."""

    name = "quadratic"
    mismatch: Annotated[NonNegative, Field(le=1)] = 0.0

    def designs(self, clients: int, rng: np.random.Generator) -> Reals:
        spectrum = np.geomspace(1 / self.condition, 1, self.dim)
        turned = np.stack(
            [(axes := _rotation(self.dim, rng)) * spectrum @ axes.T for _ in range(clients + 1)]
        )
        hessians = (1 - self.mismatch) * turned[0] + self.mismatch * turned[1:]
        return np.linalg.cholesky(hessians * self.L / np.linalg.eigvalsh(hessians).max()).mT.astype(
            np.float64
        )

    def value_and_gradient(self, designs: Reals, point: Reals) -> tuple[Reals, Reals]:
        images = designs @ point
        return np.square(images).sum(1) / 2, np.einsum("kij,ki->kj", designs, images)

    @property
    def clients_differ_by_tilt_alone(self) -> bool:
        return not self.mismatch


@dataclass(frozen=True)
class Logistic(Problem):
    """f(w) = mean_j log(1 + exp(−a_j·w)) + (λ/2)‖w‖², with λ = L/condition. Its curvature is L at 0."""

    name = "logistic"

    def designs(self, clients: int, rng: np.random.Generator) -> Reals:
        """The a_j, and then a row of λ."""
        points, decay = rng.normal(size=(2 * self.dim, self.dim)), self.L / self.condition
        points *= math.sqrt(4 * len(points) * (self.L - decay)) / np.linalg.norm(points, 2)
        return np.tile(np.vstack([points, np.full(self.dim, decay)]), (clients, 1, 1))

    def value_and_gradient(self, designs: Reals, point: Reals) -> tuple[Reals, Reals]:
        points, decay = designs[:, :-1], designs[:, -1]
        margins = points @ point
        doubts = np.exp(-np.logaddexp(0, margins))
        value = np.logaddexp(0, -margins).mean(1) + decay @ np.square(point) / 2
        return value, decay * point - (doubts[..., None] * points).mean(1)


PROBLEMS: dict[str, type[Problem]] = by_name(Quadratic, Logistic)


def names_a_problem(data: object) -> bool:
    return isinstance(data, str) and data.partition(":")[0] in PROBLEMS


def read_problem(data: str) -> Problem:
    return parse_part("data", data, PROBLEMS)


def _rotation(dim: int, rng: np.random.Generator) -> Reals:
    return np.linalg.qr(rng.normal(size=(dim, dim))).Q.astype(np.float64)


def _balanced(count: int, dim: int, rng: np.random.Generator) -> Reals:
    """Unit vectors that sum to 0: evenly round a circle in each of several planes, at a pace for each."""
    planes = min(dim // 2, count - 1)
    angles = 2 * np.pi / count * np.outer(np.arange(count), np.arange(1, planes + 1))
    circles: Reals = np.hstack([np.cos(angles), np.sin(angles)]) / math.sqrt(planes)
    return circles @ _rotation(dim, rng)[: 2 * planes]


class Instance:
    """A problem for so many clients."""

    def __init__(self, problem: Problem, clients: int) -> None:
        if clients == 1 and problem.zeta:
            raise InputError("One client cannot differ from the mean, so it needs zeta=0.")
        needed = 32 * clients * problem.rows * (2 * problem.dim + 2) * problem.dim
        memory.require(
            needed, torch.device("cpu"), "holding the problem", "Use a smaller dim, or fewer rows or clients."
        )
        self.problem, self._clients, rng = problem, clients, np.random.default_rng(problem.seed)
        self.optimum = problem.distance * _rotation(problem.dim, rng)[0]
        self._designs = problem.designs(clients, rng)
        self._noise = problem.sigma * _balanced(problem.rows, problem.dim, rng)
        # Each client's gradient at the optimum.
        self._pulls = (
            problem.zeta * _balanced(clients, problem.dim, rng)
            if problem.zeta
            else np.zeros((clients, problem.dim))
        )
        values, gradients = problem.value_and_gradient(self._designs, self.optimum)
        self._tilts = self._pulls - gradients
        self._least = float((values + self._tilts @ self.optimum).mean())

    def source(self) -> Source:
        """An input is f's matrix and then the tilt, and every target is F*.

        The test loss is F − F* exactly.
        """

        def examples(tilts: Reals, sizes: list[int] | None) -> Examples:
            designs = np.repeat(self._designs, tilts.shape[1], 0)
            inputs = torch.from_numpy(np.concatenate([designs, tilts.reshape(len(designs), 1, -1)], 1))
            return Examples.in_order(inputs, inputs.new_full((len(inputs),), self._least), sizes)

        train = examples(self._tilts[:, None] + self._noise, [self.problem.rows] * self._clients)
        return Source(train, examples(self._tilts[:, None], None), [str(k) for k in range(self._clients)])

    @property
    def first_gap(self) -> float:
        return max(
            0.0,
            float(self.problem.value_and_gradient(self._designs, 0 * self.optimum)[0].mean()) - self._least,
        )

    @property
    def zeta(self) -> float:
        """The gradients of unequal quadratics part without bound."""
        return (
            self.problem.zeta if self.problem.clients_differ_by_tilt_alone or self._clients == 1 else math.inf
        )

    def kappa(self, beta: float) -> float:
        """√ of the supremum of mean‖∇F_k‖² − β²‖∇F‖². With ∇F_k = H_k·u + g_k, that is ζ² + 2b·u − uᵀMu."""
        if math.isfinite(self.zeta):
            return self.zeta
        mean = self.hessians.mean(0)
        falling = beta**2 * mean @ mean - (self.hessians @ self.hessians).mean(0)
        if np.linalg.eigvalsh(falling)[0] <= 0:
            return math.inf
        rising = np.einsum("kij,kj->i", self.hessians, self._pulls) / self._clients
        return math.sqrt(self.problem.zeta**2 + rising @ np.linalg.solve(falling, rising))

    @cached_property
    def hessians(self) -> Reals:
        """Of a quadratic problem."""
        return self._designs.mT @ self._designs

    @property
    def centres(self) -> Reals:
        """Of a quadratic problem: each client's own optimum."""
        return -np.linalg.solve(self.hessians, self._tilts[..., None])[..., 0].astype(np.float64)
