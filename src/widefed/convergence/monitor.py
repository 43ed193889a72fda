"""What `watch` records of a round: client drift, the shadow sequence's loss, and the gradient's norm."""

import math

import numpy as np
import torch
from torch import Tensor

from widefed.convergence.measurement import ConstantEstimator
from widefed.convergence.verdict import DEFAULT_BETA, Constants, Verdict, generated_problem
from widefed.data.federation import Indices
from widefed.engine.work import StepHook
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.federated.server import ServerRound
from widefed.federated.state import TrainState
from widefed.randomness import Purpose, seed_global_rngs, stream
from widefed.ranks import Ranks

# A round is observed at as many steps as make up POINTS_WORK steps × rows × weights, within these limits.
MIN_POINTS, MAX_POINTS, POINTS_WORK = 8, 256, 100_000_000
BATCH_ROWS = 512


class ShadowSequence:
    """The weighted mean w̄ of one round's clients, and the mean of ‖w_k − w̄‖², at each of some points."""

    def __init__(self, start: Tensor, client_weights: Indices, points: int) -> None:
        self.start, self._client_weights = start, client_weights
        self._totals = np.zeros(points)
        self._sums = start.new_zeros((points, len(start)), dtype=torch.float64)
        self._squares = self._sums.new_zeros(points)
        self.step_hook = StepHook(points, self._add)

    def _add(self, point: int, clients: Indices, weights: Tensor) -> None:
        moves = weights.double() - self.start
        shares = torch.from_numpy(self._client_weights[clients]).to(moves)
        self._totals[point] += self._client_weights[clients].sum()
        self._sums[point] += shares @ moves
        self._squares[point] += shares @ moves.square().sum(1)

    def all_reduce(self, ranks: Ranks) -> None:
        self._totals = np.sum(ranks.gather(self._totals), 0)
        ranks.all_reduce([self._sums, self._squares])

    def means_and_drifts(self) -> tuple[Tensor, list[float]]:
        totals = torch.from_numpy(self._totals).to(self._sums)
        moves = self._sums / totals[:, None]
        drifts = (self._squares / totals - moves.square().sum(1)).clamp(min=0)
        return (self.start + moves).to(self.start), drifts.tolist()


class ConvergenceMonitor(Callback):
    """F is taken on all the training rows if they are few, and otherwise on one sample for the whole run."""

    def __init__(self, experiment: Experiment) -> None:
        self._estimator = ConstantEstimator(experiment, DEFAULT_BETA)
        train, population = experiment.federation.train, experiment.population
        budget = sum(map(len, self._estimator.for_gradients.rows))
        shares = population.weights / population.total_weight
        self._sampled = len(train) > budget
        if self._sampled:
            chances = np.repeat(shares / np.maximum(train.sizes, 1), train.sizes)
            rng = stream(experiment.settings.seed, Purpose.MEASURING)
            self._batches = list(
                rng.choice(train.rows, (max(2, budget // BATCH_ROWS), BATCH_ROWS), p=chances)
            )
            shares = np.full(len(self._batches), 1 / len(self._batches))
        else:
            self._batches = [train.held_by(client) for client in np.flatnonzero(train.sizes).tolist()]
        self._shares = torch.from_numpy(shares[shares > 0]).to(experiment.start.weights)
        affordable = max(MIN_POINTS, POINTS_WORK // (budget * len(experiment.start.weights)))
        self._points = min(affordable, MAX_POINTS, int(population.steps.max()))

    def on_round_begin(self, run: Run, server: ServerRound) -> None:
        self._shadow = ShadowSequence(
            run.state.model.weights, run.experiment.population.weights, self._points
        )
        server.step_hook = self._shadow.step_hook

    def on_evaluate(self, run: Run, state: TrainState, metrics: dict[str, float]) -> None:
        shadow, end = self._shadow, state.model.weights
        seed_global_rngs(end.device, run.experiment.settings.seed, Purpose.MEASURING)
        shadow.all_reduce(run.experiment.ranks)
        means, drifts = shadow.means_and_drifts()
        instance = generated_problem(run.experiment.settings)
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
            # As in Lemma 4.2.3, over the points at which gradients are taken. The first has no drift.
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
        """Unless the constants are known, measure them at the first and the last model."""
        experiment = run.experiment
        constants = Constants.known(experiment.settings, experiment.config.work, DEFAULT_BETA)
        if constants is None:
            start, end = experiment.start.weights, run.state.model.weights
            points = [
                self._estimator.measure(*each, curvature=True) for each in ((0, start), (run.round, end))
            ]
            if not points[0].is_finite:
                return
            moved = float((end - start).double().norm())
            constants = Constants.measured([each for each in points if each.is_finite], DEFAULT_BETA, moved)
        if experiment.config.lr:
            run.summary_entries["theory"] = Verdict.on(experiment, constants).as_json()
