"""An experiment's constants, and what the theorems say with them."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel

from widefed import theory
from widefed.config.settings import Settings
from widefed.convergence.assumptions import Assumption, Theorem, assumptions_of
from widefed.convergence.measurement import Point
from widefed.data.problems import Instance, names_a_problem, read_problem
from widefed.federated.experiment import Experiment

# Unless another is asked for, κ is the smallest that goes with β² = 2.
USUAL_BETA = math.sqrt(2)
NAMES: dict[Theorem, str] = {"convex": "The convex bound", "nonconvex": "The non-convex bound"}
VACUOUS = "vacuous"


def generated_problem(settings: Settings) -> Instance | None:
    """The generated problem, if a run with these resolved settings minimises exactly that."""
    if not names_a_problem(settings.data) or settings.weight_decay or not settings.clients:
        return None
    return _instance(settings.data, settings.clients)


@functools.lru_cache(maxsize=4)
def _instance(data: str, clients: int) -> Instance:
    return Instance(read_problem(data), clients)


def is_vacuous(bound: float, start: float) -> bool:
    """Whether it allows more than the quantity's value at the start, as a run that learns nothing has."""
    return not bound <= start


def says_nothing(theorem: Theorem, bound: float, start: float) -> str:
    quantity = "gap" if theorem == "convex" else "‖∇F‖²"
    allowed = f"a mean {quantity} of {bound:.3g}" if math.isfinite(bound) else f"any {quantity}"
    return f"{NAMES[theorem]} says nothing here: it allows {allowed}, and training starts at {start:.3g}."


class Record(BaseModel):
    """JSON has no infinity, so it is written as a string."""

    def as_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self.model_dump()), parse_constant=str))


class Constants(Record):
    L: float
    sigma: float
    zeta: float
    beta: float
    kappa: float
    distance: float  # From the start to the optimum.
    gap: float  # F(w₀) − F*
    least_loss: float  # F*
    exact: bool  # Whether they are known to hold everywhere.

    @classmethod
    def measured(cls, points: Sequence[Point], beta: float, moved: float) -> Self:
        """The largest at any point.

        D is how far training moved, and F* is 0, which no usual loss is below.
        """
        least = min(0.0, *(point.loss for point in points))
        return cls(
            L=max(point.L for point in points if point.L is not None),
            sigma=max(point.sigma.most for point in points),
            zeta=max(point.zeta.most for point in points),
            beta=beta,
            kappa=max(point.kappa for point in points),
            distance=moved,
            gap=points[0].loss - least,
            least_loss=least,
            exact=False,
        )

    @classmethod
    def known(cls, experiment: Experiment, beta: float) -> Self | None:
        if (instance := generated_problem(experiment.settings)) is None:
            return None
        problem, work = instance.problem, experiment.config.work
        batch = work.largest_batch(problem.rows)
        share = 1 if work.replacement and work.batch_size else (problem.rows - batch) / (problem.rows - 1)
        return cls(
            L=problem.L,
            sigma=problem.sigma * math.sqrt(share / batch),
            zeta=instance.zeta,
            beta=beta,
            kappa=instance.kappa(beta),
            distance=problem.distance,
            gap=instance.first_gap,
            least_loss=0,
            exact=True,
        )


class Verdict(Record):
    """All that the bounds need, and whether they apply."""

    constants: Constants
    clients: float  # 1/Σp², over a cohort.
    local_steps: float
    lr: float
    assumptions: list[Assumption]

    @classmethod
    def on(cls, experiment: Experiment, constants: Constants) -> Self:
        shares = experiment.population.weights / experiment.population.total_weight
        clients = max(1.0, experiment.updates_per_round / len(shares) / float(shares @ shares))
        steps = max(1.0, round(experiment.population.mean_steps, 9))
        assumptions = assumptions_of(experiment, constants.exact)
        verdict = cls(
            constants=constants,
            clients=clients,
            local_steps=steps,
            lr=experiment.config.lr,
            assumptions=assumptions,
        )
        limits: dict[Theorem, float] = {
            "convex": theory.bound.over(1, 4 * constants.L),
            "nonconvex": theory.nonconvex_limit(L=constants.L, beta=constants.beta, local_steps=steps),
        }
        for (theorem, limit), bound in zip(
            limits.items(), (verdict.convex(1), verdict.nonconvex(1)), strict=True
        ):
            why = f"lr is {verdict.lr:.3g}, and the limit is {limit:.3g}."
            verdict.assumptions += [
                Assumption(name=name, holds=holds, why=why, needed_by=[theorem])
                for name, holds in bound.conditions.items()
            ]
        if math.isinf(constants.zeta):
            why = "The gradients of unequal quadratics part without bound."
            verdict.assumptions.append(
                Assumption(name="ζ is finite", holds=False, why=why, needed_by=["convex"])
            )
        return verdict

    def status_of(self, theorem: Theorem) -> Literal["guarantee", "estimate"]:
        return "estimate" if self.unmet(theorem) else "guarantee"

    def unmet(self, theorem: Theorem, at_own_rate: bool = False) -> list[Assumption]:
        """Those that fail, or cannot be checked. A result `at_own_rate` does not depend on the run's."""
        waived = (self.convex(1).conditions | self.nonconvex(1).conditions) if at_own_rate else {}
        return [
            each
            for each in self.assumptions
            if theorem in each.needed_by and not each.holds and each.name not in waived
        ]

    def starts(self, first_gradient: float) -> dict[str, float]:
        """What each bound must stay within to say anything. For drift, it is the way to the optimum."""
        known, square = self.constants, theory.bound.square
        return {"convex": known.gap, "drift": square(known.distance), "nonconvex": square(first_gradient)}

    def for_convex(self) -> dict[str, float]:
        known = self.constants.model_dump(include={"L", "sigma", "zeta", "distance"})
        return known | {"clients": self.clients, "local_steps": self.local_steps}

    def for_nonconvex(self) -> dict[str, float]:
        known = self.constants.model_dump(include={"L", "sigma", "beta", "kappa", "gap"})
        return known | {"clients": self.clients, "local_steps": self.local_steps}

    def convex(self, rounds: float) -> theory.Bound:
        return theory.convex_bound(**self.for_convex(), rounds=rounds, lr=self.lr)

    def nonconvex(self, rounds: float) -> theory.Bound:
        return theory.nonconvex_bound(**self.for_nonconvex(), rounds=rounds, lr=self.lr)

    def drift(self) -> theory.Bound:
        known = self.constants.model_dump(include={"L", "sigma", "zeta"})
        return theory.drift_bound(**known, local_steps=self.local_steps, lr=self.lr)
