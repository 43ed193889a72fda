"""How a run trains: the objects that its settings name, with every default filled in."""

from dataclasses import dataclass
from functools import cached_property, reduce

from widefed.algorithms.aggregation import Aggregator
from widefed.algorithms.compression import Compressor
from widefed.algorithms.dp_sgd import DPSGD, refuse_reading
from widefed.algorithms.faults import Fault
from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.mechanism import Mechanism
from widefed.algorithms.sampling import Sampler
from widefed.algorithms.schedules import Schedule
from widefed.algorithms.stages import UpdateStage
from widefed.config.settings import short_name
from widefed.data.federation import Examples, Pair
from widefed.engine.work import LocalWork, StepKind
from widefed.federated.strategies import RoundStrategy, strategy_for
from widefed.models.initialisation import Initialisation
from widefed.parts import name_and_parameters

SCORES = "the clients' scores on their training rows"


@dataclass(frozen=True)
class ResolvedConfig:
    algorithm: FedAvg
    algorithm_spelling: str
    work: LocalWork
    lr: float
    schedule: Schedule
    weight_decay: float
    init: Initialisation
    independent_start: bool  # Whether each client draws its own initial weights.
    finetune: int
    aggregator: Aggregator
    faults: Fault | None
    compressor: Compressor
    privacy: Mechanism | None

    @cached_property
    def stages(self) -> list[UpdateStage]:
        """In order. Clipping is last, so that its bound holds for exactly what is summed."""
        return [stage for stage in (self.faults, self.compressor, self.privacy) if stage]

    @cached_property
    def strategy(self) -> RoundStrategy:
        return strategy_for(self.algorithm, self.sampler)

    @cached_property
    def sampler(self) -> Sampler:
        return reduce(lambda usual, stage: stage.sampler(usual), self.stages, Sampler())

    @cached_property
    def server_aggregator(self) -> Aggregator:
        """`aggregator`, unless a stage replaces it."""
        return reduce(lambda usual, stage: stage.aggregator(usual), self.stages, self.aggregator)

    @property
    def dp_sgd(self) -> DPSGD | None:
        return self.privacy if isinstance(self.privacy, DPSGD) else None

    def require_readable(self, what: str) -> None:
        """Call this before an algorithm is given anything that depends on the training rows."""
        if self.dp_sgd:
            refuse_reading(self.algorithm_name, what)

    def lr_at(self, round_number: int) -> float:
        return self.lr * self.schedule.factor(round_number)

    def starts_independently(self, round_number: int) -> bool:
        return self.independent_start and round_number == 1

    @property
    def algorithm_name(self) -> str:
        return short_name(name_and_parameters("algorithm", self.algorithm_spelling)[0])

    @cached_property
    def has_user_algorithm(self) -> bool:
        return name_and_parameters("algorithm", self.algorithm_spelling)[0] != self.algorithm.name

    @property
    def algorithm_may_draw(self) -> bool:
        return self.has_user_algorithm or self.algorithm.draws_random_numbers

    @property
    def step_kind(self) -> StepKind:
        if self.algorithm.has_own("gradient"):
            return StepKind.GENERAL
        is_corrected = self.algorithm.has_own("correction") or self.strategy.tracks_gradients
        return StepKind.CORRECTED if is_corrected else StepKind.PLAIN

    @property
    def step_kinds(self) -> set[StepKind]:
        """Those of all the run's local training, which includes personal models and fine-tuning."""
        kinds = {self.step_kind}
        if self.algorithm.has_own("personal_correction"):
            kinds.add(StepKind.CORRECTED)
        if self.finetune:
            kinds.add(StepKind.PLAIN)
        return kinds

    @property
    def clients_keep_models(self) -> bool:
        return any(map(self.algorithm.has_own, ("kept_local", "personal_correction", "personal_weights")))

    @property
    def personalises(self) -> bool:
        return bool(self.finetune) or self.clients_keep_models


def read_rows(config: ResolvedConfig, train: Examples, client: int) -> Pair:
    """For an algorithm that calls `client.rows`."""
    config.require_readable("the rows themselves")
    return train.take(train.held_by(client))
