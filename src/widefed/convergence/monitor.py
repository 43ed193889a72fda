"""What `watch` records of a round: client drift, the shadow sequence's loss, and the gradient's norm."""

import math

import numpy as np
import torch
from torch import Tensor

from widefed.convergence.measurement import ConstantEstimator
from widefed.convergence.verdict import USUAL_BETA, Constants, Verdict, generated_problem
from widefed.data.federation import Indices
from widefed.engine.work import StepHook
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.federated.server import ServerRound
from widefed.federated.state import TrainState
from widefed.randomness import Purpose, seed_globals, stream
from widefed.ranks import Ranks

# A round is seen after this many of its steps, or after as many more as make up this many steps × rows ×
# weights.
FEWEST_POINTS, MOST_POINTS, POINTS_WORK = 8, 256, 100_000_000
ROWS_IN_A_BATCH = 512


class Shadow:
    """The weighted mean w̄ of one round's clients, and the mean of ‖w_k − w̄‖², at each of some points."""

    def __init__(self, start: Tensor, importance: Indices, points: int) -> None:
        self.start, self._importance = start, importance
        self._weights = np.zeros(points)
        self._sums = start.new_zeros((points, len(start)), dtype=torch.float64)
        self._squares = self._sums.new_zeros(points)
        self.hook = StepHook(points, self._see)

    def _see(self, point: int, clients: Indices, weights: Tensor) -> None:
        moves, importance = weights.double() - self.start, self._importance[clients]
        shares = torch.from_numpy(importance).to(moves)
        self._weights[point] += importance.sum()
        self._sums[point] += shares @ moves
        self._squares[point] += shares @ moves.square().sum(1)

    def pool(self, ranks: Ranks) -> None:
        self._weights = np.sum(ranks.gather(self._weights), 0)
        ranks.add_up([self._sums, self._squares])

    def means_and_drifts(self) -> tuple[Tensor, list[float]]:
        totals = torch.from_numpy(self._weights).to(self._sums)
        moves = self._sums / totals[:, None]
        drifts = (self._squares / totals - moves.square().sum(1)).clamp(min=0)
        return (self.start + moves).to(self.start), drifts.tolist()


class ConvergenceMonitor(Callback):
    """F is taken on all the training rows if they are few, and otherwise on one sample for the whole run."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._estimator = experiment, ConstantEstimator(experiment, USUAL_BETA)
        train, budget = experiment.federation.train, sum(map(len, self._estimator.for_gradients.rows))
        shares = experiment.population.weights / experiment.population.total_weight
        self._sampled = len(train) > budget
        if self._sampled:
            chances, rng = (
                np.repeat(shares / np.maximum(train.sizes, 1), train.sizes),
                stream(experiment.settings.seed, Purpose.MEASURING),
            )
            self._batches = list(
                rng.choice(train.rows, (max(2, budget // ROWS_IN_A_BATCH), ROWS_IN_A_BATCH), p=chances)
            )
            shares = np.full(len(self._batches), 1 / len(self._batches))
        else:
            self._batches = [train.held_by(client) for client in np.flatnonzero(train.sizes).tolist()]
        self._shares = torch.from_numpy(shares[shares > 0]).to(experiment.start.weights)
        affordable = min(
            MOST_POINTS, max(FEWEST_POINTS, POINTS_WORK // (budget * len(experiment.start.weights)))
        )
        self._points = min(affordable, int(experiment.population.steps.max()))

    def on_round_begin(self, run: Run, server: ServerRound) -> None:
        self._shadow = Shadow(run.state.model.weights, self._experiment.population.weights, self._points)
        server.hook = self._shadow.hook

    def on_evaluate(self, run: Run, state: TrainState, metrics: dict[str, float]) -> None:
        shadow, end = self._shadow, state.model.weights
        seed_globals(end.device, self._experiment.settings.seed, Purpose.MEASURING)
        shadow.pool(self._experiment.ranks)
        (means, drifts), instance = shadow.means_and_drifts(), generated_problem(self._experiment.settings)
        # Pairs of a point and a batch are taken together as long as their copies of the weights are small.
        groups = means.split(max(1, POINTS_WORK // (100 * len(self._batches) * means.shape[1])))
        losses = [
            self._estimator.objective.losses(
                each.repeat_interleave(len(self._batches), 0) if len(each) > 1 else each[0],
                self._batches * len(each),
            )
            for each in groups
        ]
        metrics |= {
            # As in Lemma 4.2.3, over the points at which gradients are taken. At the first there is none.
            "drift": sum(drifts[:-1]) / len(drifts),
            "largest_drift": float(np.max(drifts)),
            "shadow_loss": float((torch.cat(losses).view(len(means), -1) @ self._shares).mean()),
            "gradient_norm": self._gradient_norm(shadow.start),
            "distance": math.dist(end.tolist(), instance.optimum) if instance else math.nan,
        }

    def _gradient_norm(self, weights: Tensor) -> float:
        """From J independent batches, ‖∇F‖² is the mean of ⟨g_i, g_j⟩ over i ≠ j, which is unbiased."""
        total, squares = torch.zeros_like(weights), 0.0
        for positions, _, gradients in self._estimator.objective.gradients(weights, self._batches):
            total += self._shares[positions] @ gradients
            squares += float(gradients.double().square().sum())
        square, count = float(total.double().square().sum()), len(self._batches)
        if self._sampled:
            square = (square * count**2 - squares) / (count * (count - 1))
        return math.sqrt(max(square, 0))

    def on_train_end(self, run: Run) -> None:
        if verdict := self._verdict(run.round, run.state.model.weights):
            run.summary_entries["theory"] = verdict.as_json()

    def _verdict(self, rounds: int, end: Tensor) -> Verdict | None:
        """Unless they are known, the constants are measured at the start and at `end`. None if that fails."""
        experiment = self._experiment
        constants = Constants.known(experiment, USUAL_BETA)
        if constants is None:
            start = experiment.start.weights
            points = [self._estimator.measure(*each, curvature=True) for each in ((0, start), (rounds, end))]
            if not points[0].is_finite:
                return None
            moved = float((end - start).double().norm())
            constants = Constants.measured([each for each in points if each.is_finite], USUAL_BETA, moved)
        return Verdict.on(experiment, constants) if experiment.config.lr else None
