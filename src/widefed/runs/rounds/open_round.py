"""A round from its roster to the server's step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from widefed.algorithms.aggregation import finite_rows
from widefed.algorithms.participation import FedBuff
from widefed.algorithms.robust import Robust
from widefed.algorithms.views import Server
from widefed.data.federation import Examples, Indices
from widefed.engine.choice import Engine
from widefed.engine.evaluation import Evaluator
from widefed.engine.learner import ModelState
from widefed.engine.work import Trained, Watch
from widefed.errors import Diverged
from widefed.randomness import Purpose, secret_seed, seed_globals
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.client_states import Change
from widefed.runs.rounds.errands import Errand
from widefed.runs.rounds.inbox import Inbox
from widefed.runs.rounds.roster import draw_faulty, draw_roster
from widefed.runs.rounds.sharing import personal_rows
from widefed.runs.rounds.standing import Dispatch, Standing
from widefed.runs.rounds.uplink import Replies, reply

ROWS_CHECKED_AT_ONCE = 1024


@dataclass(frozen=True)
class Round:
    standing: Standing
    rejected: list[int]
    metrics: dict[str, float]


def play(rounds: Sequence["OpenRound"], engine: Engine) -> list[Round | Diverged]:
    """Train the clients of all these rounds together, and close each."""
    errands = [(each, errand) for each in rounds for errand in each.errands(engine.evaluator)]
    for trained in engine.executor.train([errand.assignment for _, errand in errands]):
        owner, errand = errands[trained.assignment]
        owner.add(errand, trained)
    outcomes: list[Round | Diverged] = []
    for each in rounds:
        try:
            outcomes.append(each.close())
        except Diverged as error:
            outcomes.append(error)
    return outcomes


class OpenRound:
    """`standing` is left as it is, so a round cut short changes nothing."""

    def __init__(
        self, experiment: Experiment, standing: Standing, round_number: int, watch: Watch | None = None
    ) -> None:
        standing.clients.settle()
        self._watch = watch
        self._experiment, self._standing, self._number = experiment, standing, round_number
        self._algorithm = algorithm = experiment.recipe.algorithm
        self._seed = experiment.seed_of_round(standing.secret, round_number)
        self._roster = draw_roster(experiment, standing, round_number)
        self._faulty = draw_faulty(experiment, self._roster.members, round_number)
        self._key_chance(0)
        sent = Dispatch(standing.model, algorithm.broadcast(standing.server))
        self._dispatches = {**standing.dispatches, round_number: sent}
        self._inbox = Inbox(experiment, standing.model, self._roster.members, round_number)
        self._changes: list[Change] = []
        self._best: tuple[tuple[float, int], Replies] | None = None
        self._loss_sum, self._seen = 0.0, 0
        self._rejected: list[int] = []

    @property
    def examples_due(self) -> int:
        """How many examples' gradients the round takes."""
        seen = self._experiment.examples_seen(self._roster.members)
        return int(seen.sum()) * (1 + self._algorithm.has_own("personal_correction"))

    def errands(self, evaluator: Evaluator) -> list[Errand]:
        experiment, errands = self._experiment, []
        here = experiment.trained_here(self._roster.members)
        members, sent_in = self._roster.members[here], self._roster.sent_in[here]
        train, flipped = experiment.federation.train, experiment.flipped_labels
        flips = np.isin(members, self._faulty) if flipped else np.zeros(len(members), bool)
        for number, flipping in sorted(set(zip(sent_in.tolist(), flips.tolist(), strict=True))):
            cohort = members[(sent_in == number) & (flips == flipping)]
            data = flipped if flipped and flipping else train
            origin = self._standing.clients, self._dispatches[number], number, self._seed
            errands.append(Errand(experiment, evaluator, *origin, data, cohort, self._watch))
        if self._algorithm.has_own("personal_correction"):
            errands += [replace(errand, personal=True, watch=None) for errand in errands]
        return errands

    def add(self, errand: Errand, trained: Trained) -> None:
        if errand.personal:
            self._changes.append((trained.clients, personal_rows(trained.weights, trained.buffers)))
            return
        self.receive(reply(errand, trained, self._faulty), self._number - errand.round_number)

    def receive(self, replies: Replies, staleness: int) -> None:
        sound = self._inbox.sound(replies).cpu().numpy()
        self._rejected += replies.clients[~sound].tolist()
        if not sound.any():
            return
        # A zero share would not remove a NaN, so rejected rows are left out.
        replies = replies if sound.all() else replies.only(sound)
        clients, experiment = replies.clients, self._experiment
        self._loss_sum += float(replies.numbers["loss_sums"].sum(dtype=torch.float64))
        self._seen += int(experiment.examples_seen(clients).sum())
        if experiment.learner.labels.has_ignored_rows:
            self._seen -= sum(self._rows_without_loss(k, self._number - staleness) for k in clients.tolist())
        self._changes.append((clients, replies.kept))
        if "bid" not in replies.numbers:
            self._accept(replies, staleness)
            return
        # Of equal bids, the first client's wins.
        ranks = list(zip(replies.numbers["bid"].tolist(), (-clients).tolist(), strict=True))
        if self._best is None or max(ranks) > self._best[0]:
            self._best = max(ranks), replies.only(np.array([ranks.index(max(ranks))]))

    def _rows_without_loss(self, client: int, round_number: int) -> int:
        """Those of its batches in which every label was ignored."""
        experiment, train = self._experiment, self._experiment.federation.train
        plan = train.held_by(client), int(experiment.fleet.steps[client]), self._seed, round_number, client
        batches = (rows for block in experiment.recipe.work.batches(*plan) for rows in block)
        counted = experiment.learner.labels.counted
        return sum(len(rows) for rows in batches if not counted(train.targets[rows]).any())

    def _accept(self, replies: Replies, staleness: int) -> None:
        algorithm = self._algorithm
        self._inbox.add(replies, algorithm.discount(staleness) if isinstance(algorithm, FedBuff) else 1.0)
        self._changes.append((replies.clients, replies.remembered))

    def close(self) -> Round:
        """Take the server's step, or raise `Diverged`."""
        experiment, roster, messages = self._experiment, self._roster, self._experiment.messages
        if experiment.ranks.size > 1:
            self._pool()
        bytes_up, clock = len(roster.members) * messages.bytes_up, roster.clock
        if self._best:
            self._accept(self._best[1], 0)
            bytes_up += messages.bytes_of_winner
            clock += experiment.fleet.seconds_to_send(int(self._best[1].clients[0]), messages.bytes_of_winner)
        standing = replace(
            self._stepped(),
            clients=self._standing.clients.after(self._changes),
            clock=clock,
            flights=roster.flights,
            dispatches={
                flight.round_number: self._dispatches[flight.round_number] for flight in roster.flights
            },
        )
        units = float(np.square(experiment.target_units).mean())
        metrics = {
            "train_loss": units * self._loss_sum / self._seen if self._seen else math.nan,
            "bytes_up": bytes_up,
            "bytes_down": 0
            if experiment.starts_apart(self._number)
            else roster.contacted * messages.bytes_down,
            "accepted": self._inbox.accepted,
            "rejected": len(self._rejected),
            "dropped": roster.dropped,
            "late": roster.late,
            "simulated_seconds": clock,
        }
        if isinstance(self._algorithm, FedBuff):
            metrics["staleness"] = self._number - float(roster.sent_in.mean())
        return Round(standing, sorted(self._rejected), metrics)

    def _pool(self) -> None:
        """Afterwards all ranks hold the same round, and take the same step."""
        best = self._best and (self._best[0], self._best[1].as_sent("cpu"))
        own = self._loss_sum, self._seen, self._rejected, best, self._inbox.holdings()
        loss_sums, seen, rejected, bests, holdings = zip(*self._experiment.ranks.gather(own), strict=True)
        self._inbox.pool(holdings)
        self._loss_sum, self._seen = sum(loss_sums), sum(seen)
        self._rejected = [client for clients in rejected for client in clients]
        winner = max(filter(None, bests), key=lambda bid: bid[0], default=None)
        if winner and not (best and best[0] == winner[0]):
            self._best = winner[0], winner[1].as_sent(self._standing.model.weights.device)

    def _stepped(self) -> Standing:
        experiment, standing, inbox = self._experiment, self._standing, self._inbox
        if experiment.recipe.privacy:
            # Neither whether the server steps nor its share may depend on who replied.
            noise = np.random.default_rng(secret_seed(standing.secret, Purpose.NOISE, self._number))
            aggregate, share = inbox.noisy_aggregate(noise), experiment.sampling_rate
        elif inbox.accepted:
            aggregate, share = inbox.aggregate(), inbox.weight / experiment.total_importance
        elif self._rejected:
            raise self._diverged("no client's update was finite")
        else:
            return standing
        before, rate, local = standing.model.weights, experiment.settings.server_lr, experiment.sharing.local
        assert rate is not None
        self._key_chance(1)
        server = Server(before, standing.server, rate, self._number, experiment.learner.layers, share)
        weights, state = self._algorithm.server_update(server, aggregate)
        if local is not None:
            weights = weights.index_copy(0, local, before[local])
        if not finite_rows(weights[None]):
            raise self._diverged("the updated model was not finite")
        return replace(standing, model=ModelState(weights, inbox.buffers()), server=state)

    def _key_chance(self, stage: int) -> None:
        if self._experiment.recipe.is_users:
            seed_globals(self._experiment.learner.device, self._seed, Purpose.ALGORITHM, self._number, stage)

    def _diverged(self, symptom: str) -> Diverged:
        number = self._number
        cause = likely_cause(self._experiment, number, self._roster.members)
        return Diverged(divergence_message(number, symptom, cause, kept=number - 1))


def divergence_message(seen: int, symptom: str, cause: str, kept: int) -> str:
    """`seen` is the round that showed the symptom, and `kept` the round whose model the run keeps."""
    when = "in" if kept == seen - 1 else "by"
    model = f"the model from round {kept}" if kept else "the starting model"
    return f"The run diverged {when} round {seen}: {symptom}. Most likely {cause}. It keeps {model}."


def holds_non_finite(data: Examples, rows: Indices) -> bool:
    batches = (
        rows[first : first + ROWS_CHECKED_AT_ONCE] for first in range(0, len(rows), ROWS_CHECKED_AT_ONCE)
    )
    return not all(tensor.isfinite().all() for batch in batches for tensor in data.take(batch))


def likely_cause(experiment: Experiment, round_number: int, clients: Indices | list[int]) -> str:
    """Why training diverged. `clients` are those whose updates were not finite."""
    train, recipe = experiment.federation.train, experiment.recipe
    for client in clients:
        if holds_non_finite(train, train.held_by(client)):
            return f"the data of client {experiment.federation.names[client]!r} hold NaN or infinite values"
    if recipe.faults and recipe.faults.alters_updates and not isinstance(recipe.aggregator, Robust):
        return "the faulty clients' updates carried the mean away, which a robust aggregate would resist"
    rate = f"lr ({recipe.lr_at(round_number):g})"
    if (server_lr := experiment.settings.server_lr or 0) > recipe.algorithm.default_server_lr:
        rate += f" or server_lr ({server_lr:g})"
    if recipe.privacy:
        rate += ", or the privacy noise,"
    own = f", or {recipe.algorithm_name} divides by zero" * recipe.is_users
    return f"{rate} is too high for this model and the scale of its data{own}"
