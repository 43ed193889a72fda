"""From settings to a `ResolvedConfig`, and back to settings with every default spelled out."""

from dataclasses import replace
from functools import partial

from widefed.algorithms.compression import COMPRESSORS
from widefed.algorithms.distributions import read_distribution
from widefed.algorithms.dp_sgd import DPSGD
from widefed.algorithms.faults import FAULTS
from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.mechanism import Mechanism
from widefed.algorithms.optimizers import SGD, Optimizer
from widefed.algorithms.privacy import MECHANISMS
from widefed.algorithms.registry import AGGREGATORS
from widefed.algorithms.requirements import Property
from widefed.algorithms.schedules import SCHEDULES, Cosine, Schedule
from widefed.algorithms.torch_optimizers import read_optimizer
from widefed.config.settings import FROM_PYTHON, NONE, PER_CLIENT_SETTINGS, Settings
from widefed.engine.work import LocalWork
from widefed.errors import InputError
from widefed.federated.resolved_config import ResolvedConfig
from widefed.models.initialisation import DEFAULT_INIT, INITIALISATIONS
from widefed.parts import parse_part
from widefed.setup.factory import Factory
from widefed.setup.validation import requirements_of

DEFAULT_BATCH_SIZE = 10
# An asynchronous run needs a clock.
DEFAULT_SPEED = 1000


def resolve_config(settings: Settings, factory: Factory) -> ResolvedConfig:
    algorithm, spelling = factory.algorithm(settings.algorithm)
    optimizer, lr, weight_decay = read_optimizer(settings.optimizer, factory.objects.get("optimizer"))
    if settings.weight_decay and weight_decay is None:
        raise InputError("This optimizer has no weight decay, so leave weight_decay out.")
    return ResolvedConfig(
        algorithm=algorithm,
        algorithm_spelling=spelling,
        work=_read_work(settings, algorithm, optimizer),
        lr=lr if settings.lr is None else settings.lr,
        schedule=_read_schedule(settings),
        weight_decay=(weight_decay or 0.0) if settings.weight_decay is None else settings.weight_decay,
        init=DEFAULT_INIT if settings.init is None else parse_part("init", settings.init, INITIALISATIONS),
        independent_start=settings.start == "independent",
        finetune=settings.finetune,
        aggregator=parse_part("aggregate", settings.aggregate, AGGREGATORS),
        compressor=parse_part("compress", settings.compress, COMPRESSORS),
        privacy=_read_privacy(settings),
        faults=None if settings.faults == NONE else parse_part("faults", settings.faults, FAULTS),
    )


def with_own_lr(settings: Settings, given: object) -> Settings:
    """If the optimiser is a function that sets a learning rate, no default of the data replaces that."""
    is_bare = isinstance(given, type) or (isinstance(given, partial) and "lr" not in given.keywords)
    if settings.optimizer != FROM_PYTHON or settings.lr is not None or is_bare:
        return settings
    return settings.changed(lr=read_optimizer(FROM_PYTHON, given)[1])


def calibrated(config: ResolvedConfig, sampling_rate: float, rounds: int) -> ResolvedConfig:
    return replace(config, privacy=config.privacy and config.privacy.calibrated(sampling_rate, rounds))


def resolved_settings(settings: Settings, config: ResolvedConfig) -> Settings:
    asynchronous = config.strategy.is_asynchronous
    uniform = asynchronous or any(each.property is Property.EQUAL_WEIGHTS for each in requirements_of(config))
    per_client = {
        name: str(read_distribution(name, value))
        for name in PER_CLIENT_SETTINGS
        if (value := getattr(settings, name)) is not None
    }
    if asynchronous and not per_client.keys() & {"speed", "bandwidth"}:
        per_client["speed"] = str(DEFAULT_SPEED)
    return settings.changed(
        init=settings.init and str(config.init),
        algorithm=config.algorithm_spelling,
        server_lr=config.algorithm.default_server_lr if settings.server_lr is None else settings.server_lr,
        weighting=settings.weighting or ("uniform" if uniform else config.algorithm.default_weighting),
        aggregate=str(config.aggregator),
        optimizer=FROM_PYTHON if settings.optimizer == FROM_PYTHON else str(config.work.optimizer),
        weight_decay=config.weight_decay,
        local_epochs=config.work.epochs,
        local_steps=config.work.steps,
        batch_size=config.work.batch_size or "full",
        sampling=settings.sampling or "shuffle",
        lr=config.lr,
        lr_schedule=str(config.schedule),
        compress=str(config.compressor),
        privacy=str(config.privacy or NONE),
        faults=str(config.faults or NONE),
        **per_client,
    )


def as_first_resolved(settings: Settings, saved: Settings) -> Settings:
    """`settings`, with the defaults that depend on `rounds` as they were when the run `saved` started."""
    ours, theirs = _read_privacy(settings), _read_privacy(saved)
    if ours and theirs and ours.epsilon is not None:
        settings = settings.changed(privacy=str(replace(ours, noise=theirs.noise)))
    return settings.changed(lr_schedule=saved.lr_schedule)


def _read_privacy(settings: Settings) -> Mechanism | None:
    return None if settings.privacy == NONE else parse_part("privacy", settings.privacy, MECHANISMS)


def _read_work(settings: Settings, algorithm: FedAvg, optimizer: Optimizer) -> LocalWork:
    batch_size = settings.batch_size or ("full" if algorithm.single_gradient else DEFAULT_BATCH_SIZE)
    epochs, steps = settings.local_epochs, settings.local_steps
    if algorithm.single_gradient:
        if (
            (steps or epochs or 1) > 1
            or (epochs and batch_size != "full")
            or settings.work_factor is not None
        ):
            raise InputError(
                f"{algorithm.name} takes one gradient from each client. Set local_steps to 1 or leave "
                "local work out, or use fedavg."
            )
        if optimizer != SGD():
            raise InputError(f"{algorithm.name} takes one plain gradient, so it cannot use {optimizer}.")
        epochs, steps = None, 1
    if settings.precision == "bf16" and settings.dtype == "float64":
        raise InputError(
            "precision=bf16 needs weights in float32. Set dtype to float32, or precision to full."
        )
    return LocalWork(
        optimizer=optimizer,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        epochs=None if steps else epochs or 1,
        steps=steps,
        replacement=settings.sampling == "replacement",
        clip_grad=settings.clip_grad,
        uses_bfloat16=settings.precision == "bf16",
        is_private=isinstance(_read_privacy(settings), DPSGD),
    )


def _read_schedule(settings: Settings) -> Schedule:
    schedule = parse_part("lr_schedule", settings.lr_schedule, SCHEDULES)
    if not isinstance(schedule, Cosine):
        return schedule
    horizon = schedule.rounds or settings.rounds
    if horizon < settings.rounds and not schedule.final:
        raise InputError(
            f"The cosine schedule reaches a learning rate of 0 after round {horizon:,}, so later rounds "
            f"would not train. Start a run with lr_schedule cosine:rounds={settings.rounds}, or with final "
            "above 0."
        )
    return replace(schedule, rounds=horizon)
