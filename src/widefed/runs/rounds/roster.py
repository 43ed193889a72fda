"""Who takes part in a round, and when it ends. None of this depends on what training finds."""

import heapq
from dataclasses import dataclass

import numpy as np

from widefed.algorithms.participation import FedBuff
from widefed.data.federation import Indices
from widefed.randomness import Purpose, secret_seed, stream
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.standing import Flight, Standing


@dataclass(frozen=True)
class Roster:
    contacted: int  # How many were sent the model.
    members: Indices  # Those whose replies arrive, in client order.
    sent_in: Indices  # For each member, the round whose model it trains from.
    dropped: int
    late: int
    clock: float
    flights: tuple[Flight, ...] = ()


def draw_cohort(seed: int, round_number: int, clients: int, size: int) -> Indices:
    """Without replacement, in client order."""
    return np.sort(stream(seed, Purpose.COHORT, round_number).choice(clients, size, replace=False))


def draw_poisson_cohort(secret: bytes, round_number: int, clients: int, expected: int) -> Indices:
    """Each client joins independently. A binomial count and a uniform choice of so many is the same thing."""
    rng = np.random.default_rng(secret_seed(secret, Purpose.COHORT, round_number))
    return np.sort(rng.choice(clients, rng.binomial(clients, expected / clients), replace=False))


def draw_roster(experiment: Experiment, standing: Standing, round_number: int) -> Roster:
    if isinstance(experiment.recipe.algorithm, FedBuff):
        return _fill_buffer(experiment, standing, round_number)
    settings, fleet = experiment.settings, experiment.fleet
    choice = round_number, len(fleet.steps), experiment.cohort_size
    private = experiment.recipe.privacy is not None
    drawn = draw_poisson_cohort(standing.secret, *choice) if private else draw_cohort(settings.seed, *choice)
    working = drawn[fleet.steps[drawn] > 0]
    dropped = np.zeros(len(working), bool)
    if settings.client_dropout:
        seed = experiment.seed_of_round(standing.secret, round_number)
        dropped = stream(seed, Purpose.DROPOUTS, round_number).random(len(working)) < settings.client_dropout
    late = fleet.late[working] & ~dropped
    members = working[~dropped & ~late]
    # A dropout is noticed when its reply is due.
    clock = standing.clock + float(fleet.seconds[drawn].max(initial=0 * fleet.seconds[0]))
    return Roster(
        len(drawn), members, np.full(len(members), round_number), int(dropped.sum()), int(late.sum()), clock
    )


def _fill_buffer(experiment: Experiment, standing: Standing, round_number: int) -> Roster:
    """Keep `per_round` clients at work until enough have replied. One that has replied waits for the step."""
    settings, fleet = experiment.settings, experiment.fleet
    rng, now, flights = (
        stream(settings.seed, Purpose.COHORT, round_number),
        standing.clock,
        list(standing.flights),
    )
    resting = fleet.steps > 0
    resting[[flight.client for flight in flights]] = False
    idle: list[int] = np.flatnonzero(resting).tolist()
    arrived: dict[int, int] = {}
    contacted = dropped = late = 0
    while len(arrived) < experiment.updates_per_round:
        while idle and len(flights) < experiment.cohort_size:
            client = idle.pop(rng.integers(len(idle)))
            drops_out = rng.random() < settings.client_dropout
            heapq.heappush(
                flights, Flight(now + float(fleet.seconds[client]), round_number, client, drops_out)
            )
            contacted += 1
        now, sent_in, client, drops_out = heapq.heappop(flights)
        if drops_out or fleet.late[client]:
            dropped, late = dropped + drops_out, late + (not drops_out)
            idle.append(client)
        else:
            arrived[client] = sent_in
    members, rounds = np.array(sorted(arrived.items())).T.copy()
    return Roster(contacted, members, rounds, dropped, late, now, tuple(flights))


def draw_faulty(experiment: Experiment, members: Indices, round_number: int) -> Indices:
    faults = experiment.recipe.faults
    if faults is None or faults.per_round is None:
        return np.intersect1d(members, experiment.always_faulty) if faults else members[:0]
    rng = stream(experiment.settings.seed, Purpose.FAULTY_CLIENTS, round_number)
    return rng.permutation(members)[: faults.per_round]
