"""The ordinary round and its scoring, with the clients' part done at the sites."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import Examples
from widefed.deployment.messages import SPLITS, Link, Message, grouped
from widefed.engine.evaluation import Evaluator, Scores
from widefed.engine.learner import ModelState
from widefed.errors import RunError
from widefed.federated.clients import ClientRound
from widefed.federated.experiment import Experiment
from widefed.federated.replies import Replies
from widefed.federated.server import RoundResult, ServerRound
from widefed.federated.state import TrainState
from widefed.reporter import Reporter

# The table of the last round in which each site's update was accepted.
ACCEPTED = "accepted"


@dataclass(frozen=True)
class Sites:
    """By their position among the run's clients."""

    link: Link
    nodes: list[int]
    wait: float
    common: Mapping[str, Any]  # The fields of every letter.
    reporter: Reporter
    failing: set[int] = field(default_factory=set)  # Those whose latest update could not be used.

    def ask(
        self, fields: Mapping[int, Mapping[str, Any]], model: ModelState, **more: Mapping[str, Tensor]
    ) -> dict[int, Message | None]:
        """As `Link.ask`. A site that is known to be offline fails at once."""
        online, tensors = (
            self.link.nodes(),
            {"weights": model.weights, **grouped(buffers=model.buffers, **more)},
        )
        letters = {
            self.nodes[site]: Message({**self.common, **own}, tensors)
            for site, own in fields.items()
            if self.nodes[site] in online
        }
        answers = dict.fromkeys(set(self.nodes) - online) | self.link.ask(letters, self.wait)
        return {site: answers[self.nodes[site]] for site in fields if self.nodes[site] in answers}


def _has_form(letter: Message, expected: Mapping[str, tuple[tuple[int, ...], torch.dtype]]) -> bool:
    return {name: (tuple(each.shape), each.dtype) for name, each in letter.tensors.items()} == expected


class RemoteRound(ServerRound):
    def __init__(self, experiment: Experiment, state: TrainState, round_number: int, sites: Sites) -> None:
        super().__init__(experiment, state, round_number)
        self._sites = sites
        self._misshapen: list[int] = []

    def broadcast(self, evaluator: Evaluator) -> list[ClientRound]:
        """The sites train meanwhile, which leaves none for the executor."""
        asked, (model, broadcast) = self.cohort.members, self._sent[self.number]
        accepted = self._state.clients.read(ACCEPTED, asked, torch.zeros(1, dtype=torch.int64)).tolist()
        fields = {
            site: {"task": "train", "round": self.number, "accepted": last}
            for site, last in zip(asked.tolist(), accepted, strict=True)
        }
        answers = self._sites.ask(fields, model, broadcast=broadcast)
        for site in fields:
            self._sites.failing.discard(site)
            if problem := self._take(site, answers):
                self._sites.failing.add(site)
                name = self._experiment.federation.names[site]
                self._sites.reporter.info(f"Round {self.number}: the site {name!r} {problem}.")
        replied = np.array([site for site, answer in answers.items() if answer], np.int64)
        self.cohort = replace(
            self.cohort, members=replied, dropped=len(answers) - len(replied), late=len(asked) - len(answers)
        )
        return []

    def _take(self, site: int, answers: Mapping[int, Message | None]) -> str | None:
        if site not in answers:
            return f"did not answer within {self._sites.wait:g} s"
        if (answer := answers[site]) is None:
            return "is offline, or failed for a reason that is in its own log"
        if not _has_form(answer, self._expected()):
            self._misshapen.append(site)
            return "sent an update of the wrong shape, which was rejected"
        remembered, numbers = (
            {ACCEPTED: torch.tensor([self.number])},
            {"loss_sums": answer.tensors["loss_sum"]},
        )
        replies = Replies(
            np.array([site]), answer.under("message"), answer.under("buffers"), remembered, {}, numbers
        )
        self.receive(replies, staleness=0)
        return "sent an update that was not finite, which was rejected" if site in self._rejected else None

    def _expected(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        experiment, model = self._experiment, self._state.model
        buffers = {name: model.buffers[name] for name in experiment.messages.merged_buffers}
        return {
            **{
                f"message/{key}": ((1, *shape), model.weights.dtype)
                for key, shape in experiment.messages.shapes_sent.items()
            },
            **{f"buffers/{name}": ((1, *each.shape), each.dtype) for name, each in buffers.items()},
            "loss_sum": ((1,), torch.float64),
        }

    def step(self) -> RoundResult:
        """Updates that are not finite show that the run has diverged only if they are every site's."""
        everyone, rejected = len(self._sites.nodes), len(self._rejected) + len(self._misshapen)
        if len(self._rejected) < everyone:
            self._rejected = []
            if len(self._sites.failing) == everyone:
                raise RunError(
                    f"By round {self.number}, every site has failed. Once they are back, run the app again "
                    "to go on."
                )
        result = super().step()
        return replace(result, metrics=result.metrics | {"rejected": rejected})


class RemoteEvaluator(Evaluator):
    """The server's sets have no rows. All of a set's row numbers are its position in SPLITS."""

    def __init__(self, sites: Sites, sizes: np.ndarray) -> None:
        self._sites, self._sizes = sites, sizes
        self._scored: ModelState | None = None
        self._sums: dict[int, np.ndarray] = {}

    @property
    def unheard(self) -> list[int]:
        """The sites that are missing from the latest scores."""
        return [site for site in range(len(self._sizes)) if site not in self._sums]

    def ask_about(self, model: ModelState) -> None:
        if model is not self._scored:
            answers = self._sites.ask({site: {"task": "score"} for site in range(len(self._sizes))}, model)
            expected = {"scores": ((len(SPLITS), 4), torch.float64)}
            sums = {
                site: answer.tensors["scores"].numpy()
                for site, answer in answers.items()
                if answer and _has_form(answer, expected)
            }
            finite = {site: each for site, each in sums.items() if np.isfinite(each).all()}
            # A few sites cannot stop the run, but if most have no finite score, it has diverged.
            diverged = 2 * (len(sums) - len(finite)) > len(self._sizes)
            self._scored, self._sums = model, sums if diverged else finite

    def score(self, model: ModelState, data: Examples, units: tuple[float, ...] = (1.0,)) -> Scores:
        self.ask_about(model)
        split, table = int(data.rows[0]), np.zeros((4, len(self._sizes)))
        for site, sums in self._sums.items():
            table[:, site] = sums[split]
        return Scores(*(table if len(data.sizes) == len(self._sizes) else table.sum(1, keepdims=True)))
