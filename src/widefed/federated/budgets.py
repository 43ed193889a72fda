"""DP-SGD's count of each client's steps, the ε that they spend, and the budget that stops a client."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.algorithms.accounting import rounded_up
from widefed.algorithms.distributions import Reals
from widefed.algorithms.dp_sgd import DPSGD
from widefed.data.federation import Indices
from widefed.errors import InputError
from widefed.federated.population import Population
from widefed.federated.state import NEVER_EXHAUSTED, Spending, TrainState
from widefed.federated.strategies import Cohort, RoundStrategy


@dataclass(frozen=True)
class Budgets:
    """The server knows who takes part, so a client earns no credit for being sampled."""

    privacy: DPSGD
    population: Population
    rates: Reals  # Each client's q.

    def calibrated(self, rounds: int, updates_per_round: int, is_asynchronous: bool) -> DPSGD:
        """With the noise at which no client exceeds `epsilon` in its expected rounds, or in a single one."""
        population, able = self.population, self.population.can_reply
        if is_asynchronous:  # The buffer is filled whoever drops out.
            expected = rounds * updates_per_round / int(able.sum())
        else:
            expected = rounds * updates_per_round / len(population) * (1 - population.dropout)
        steps = np.ceil(np.round(max(1, expected) * population.steps[able], 6)).astype(np.int64)
        privacy = self.privacy.with_noise_for(self.rates[able], steps)
        if not privacy.within_budget(self.rates[able], np.ones_like(steps)).any():
            least = rounded_up(privacy.epsilon_after(float(self.rates[able].min()), 1))
            raise InputError(
                f"With noise {privacy.noise:g}, a single step spends at least ε = {least:g}, which is over "
                f"the budget of {privacy.epsilon:g}. Leave noise out, and widefed chooses it."
            )
        return privacy

    def at_start(self) -> Spending:
        nothing = Spending(0 * self.population.steps, np.full(len(self.rates), NEVER_EXHAUSTED), 0.0)
        return self._marking_exhausted(nothing, np.flatnonzero(self.rates), 0)

    def charged(self, spending: Spending, cohort: Cohort, round_number: int) -> tuple[Cohort, Spending]:
        """The cohort with no more steps than its budgets allow, and what has been spent once it takes them.

        A late update counts, as does one that is rejected, because the server can read both.
        """
        planned = self.population.steps if cohort.steps is None else cohort.steps
        clients, times = np.unique(np.concatenate([cohort.members, cohort.late_clients]), return_counts=True)
        rates, before, steps = self.rates[clients], spending.steps[clients], times * planned[clients]
        if len(over := np.flatnonzero(~self.privacy.within_budget(rates, before + steps))):
            for k in over:
                steps[k] = self.privacy.steps_allowed(float(rates[k]), int(before[k]), int(steps[k]))
            planned = planned.copy()
            planned[clients[over]] = steps[over]
            cohort = replace(cohort, steps=planned)
        totals = spending.steps.copy()
        totals[clients] += steps
        epsilon = self.privacy.largest_epsilon(rates, totals[clients], at_least=spending.epsilon)
        spending = replace(spending, steps=totals, epsilon=epsilon)
        return cohort, self._marking_exhausted(spending, clients[steps > 0], round_number)

    def charged_for_lost(
        self, state: TrainState, strategy: RoundStrategy | None, done: int, lost: int
    ) -> TrainState:
        """The state after `done` rounds, charged for the `lost` ones that were published after it.

        They are trained again with new noise, so both tries count. Without a `strategy` that gives their
        cohorts again, every client counts as a member.
        """
        spending, replayed = state.spending, state
        if self.privacy.seeded or not spending:  # The seed gives the same noise again.
            return state
        able = np.flatnonzero(self.population.steps)
        cohort = Cohort(len(able), able, np.full(len(able), done), 0, 0, state.clock)
        for number in range(done + 1, done + lost + 1):
            if self.are_spent(spending):
                break
            cohort = strategy.next_cohort(self.population, replayed, number) if strategy else cohort
            spending = self.charged(spending, cohort, done)[1]
            replayed = replace(replayed, spending=spending, clock=cohort.clock, pending=cohort.pending)
        has_budget = spending.has_budget
        pending = sorted(reply for reply in state.pending if has_budget[reply.client])  # It is still a heap.
        return replace(state, spending=spending, pending=tuple(pending))

    def _marking_exhausted(self, spending: Spending, clients: Indices, round_number: int) -> Spending:
        may_go_on = self.privacy.within_budget(self.rates[clients], spending.steps[clients] + 1)
        if may_go_on.all():
            return spending
        rounds = spending.exhausted_in.copy()
        rounds[clients[~may_go_on]] = round_number
        return replace(spending, exhausted_in=rounds)

    def are_spent(self, spending: Spending) -> bool:
        """Whether no client is left whose update the server would take."""
        return not (self.population.can_reply & spending.has_budget).any()

    def columns(self, spending: Spending) -> dict[str, NDArray[Any]]:
        """For clients.csv."""
        epsilons = self.privacy.epsilons(self.rates, spending.steps, spending.epsilon)
        return {"sampling_rate": self.rates, "steps": spending.steps, "epsilon": epsilons}

    def summary(
        self, spending: Spending, rounds: int, units: int, group: str | None, caveats: str
    ) -> dict[str, Any]:
        """For summary.json, after this many rounds. The other arguments are as for `DPSGD.stated`."""
        return {
            **self.privacy.stated(spending.epsilon, units, group, caveats),
            "noise": self.privacy.noise,
            "exhausted_clients": int(np.count_nonzero(spending.exhausted_in < rounds)),
        }
