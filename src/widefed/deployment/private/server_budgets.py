"""The server's record of what the sites have spent. A site that did not answer is taken to have complied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.deployment.messages import Message
from widefed.deployment.private.report import Allowance, BudgetReport, count_in
from widefed.federated.budgets import Budgets
from widefed.federated.experiment import Experiment
from widefed.federated.state import NEVER_EXHAUSTED, Spending, TrainState
from widefed.federated.strategies import Cohort, RoundStrategy


@dataclass(frozen=True)
class SiteBudgets(Budgets):
    """Each site has its own noise, and may have its own limit."""

    allowances: Sequence[Allowance]
    fewest_sites: int  # That a round needs.

    def at_start(self) -> Spending:
        return self.as_reported(None, 0)

    def as_reported(self, saved: Spending | None, round_number: int) -> Spending:
        """The sites also count rounds that a crash lost, and other runs of the app."""
        return self._spending(np.array([each.spent for each in self.allowances]), saved, round_number)

    def charged(self, spending: Spending, cohort: Cohort, round_number: int) -> tuple[Cohort, Spending]:
        steps = spending.steps.copy()
        for site in cohort.members.tolist():
            steps[site] = self.allowances[site].after(int(steps[site]), int(self.population.steps[site]))
        return cohort, self._spending(steps, spending, round_number)

    def charged_for_lost(
        self, state: TrainState, strategy: RoundStrategy | None, done: int, lost: int
    ) -> TrainState:
        return state  # The sites have counted them.

    def corrected(
        self, spending: Spending, replies: Mapping[int, Message | None], round_number: int
    ) -> Spending:
        """With the sites' own counts, where their replies have them."""
        steps = spending.steps.copy()
        for site, reply in replies.items():
            if (count := count_in(reply)) is not None:
                steps[site] = count
        return self._spending(steps, spending, round_number)

    def are_spent(self, spending: Spending) -> bool:
        return int(spending.has_budget.sum()) < self.fewest_sites

    def columns(self, spending: Spending) -> dict[str, NDArray[Any]]:
        noises, epsilons = np.array([each.noise for each in self.allowances]), self._epsilons(spending.steps)
        return {"sampling_rate": self.rates, "steps": spending.steps, "epsilon": epsilons, "noise": noises}

    def _epsilons(self, steps: Indices) -> NDArray[np.float64]:
        sites = zip(self.allowances, self.rates.tolist(), steps.tolist(), strict=True)
        return np.array([replace(self.privacy, noise=own.noise).epsilon_after(q, n) for own, q, n in sites])

    def _spending(self, steps: Indices, before: Spending | None, round_number: int) -> Spending:
        has_budget = [own.after(n, 1) > n for own, n in zip(self.allowances, steps.tolist(), strict=True)]
        since = np.minimum(before.exhausted_in, round_number) if before else round_number
        return Spending(
            steps, np.where(has_budget, NEVER_EXHAUSTED, since), float(self._epsilons(steps).max())
        )


@dataclass(frozen=True, kw_only=True)
class PrivateExperiment(Experiment):
    reports: Sequence[BudgetReport]
    fewest_sites: int

    @classmethod
    def of(cls, experiment: Experiment, reports: Sequence[BudgetReport], fewest_sites: int) -> Self:
        parts = {each.name: getattr(experiment, each.name) for each in fields(Experiment)}
        return cls(**parts, reports=reports, fewest_sites=fewest_sites)

    @cached_property
    def budgets(self) -> SiteBudgets:
        assert self.config.dp_sgd is not None
        rates = self.config.work.sampling_rates(self.federation.train.sizes)
        allowances = [each.steps for each in self.reports]
        return SiteBudgets(self.config.dp_sgd, self.population, rates, allowances, self.fewest_sites)
