"""The defaults that depend on the data, for a table, a built-in data set, a generated problem and DP-SGD.

A table's depend only on its numbers of rows, columns and clients, so held-out values do not affect them. A
generated problem has its own model and loss, and defaults that meet the theorems' assumptions.
"""

import math
from collections.abc import Mapping

from widefed.algorithms.newton import Newton
from widefed.algorithms.optimizers import SGD
from widefed.config.settings import Settings
from widefed.data.federation import Federation
from widefed.data.preprocessing import ArrayInputs, FittedInputs, TableInputs
from widefed.data.problems import PROBLEMS, is_problem_name, read_problem
from widefed.errors import InputError
from widefed.federated.resolved_config import ResolvedConfig
from widefed.models.builtin import is_built_in
from widefed.setup.partitioning import DEFAULT_CLIENTS

MAX_COHORT = 100
TABLE_BATCH_SIZE = 32
# A table is wide from this many columns for each row.
WIDE_TABLE = 0.2
PROBLEM_LOCAL_STEPS = 10
DEFAULT_MODELS = {"cifar10": "lenet", "cifar100": "lenet", "shakespeare": "lstm"}
LSTM_LR = 0.8
# A large role's epoch is thousands of steps, and an evaluation costs about as much as two short rounds.
TEXT_LOCAL_STEPS, TEXT_EVAL_EVERY = 20, 10
# DP-SGD's noise is the same for a batch of any size, and its clipped gradients allow a high learning rate.
PRIVATE_BATCH_SIZE = 256
PRIVATE_LR, PRIVATE_TABLE_LR, PRIVATE_REGRESSION_LR = 0.5, 0.2, 0.1
# Below these, the learning rate is lowered.
AMPLE_BATCH_SIZE, AMPLE_EPSILON = 128, 3


def with_table_defaults(settings: Settings, config: ResolvedConfig, federation: Federation) -> Settings:
    fitted = federation.source.preprocessing
    if fitted is None or not (columns := table_columns(fitted.inputs)):
        return settings
    classifies = fitted.target.labels
    cohort = min(len(federation.names), MAX_COHORT)
    defaults: dict[str, float] = {"per_round": cohort}
    if config.dp_sgd:
        return _with_defaults(settings, defaults)
    rows = len(federation.source.train)
    if isinstance(config.work.optimizer, SGD):
        lr = _learning_rate(columns, classifies, settings.model)
        defaults["lr"] = round(lr * (1 - config.work.optimizer.momentum), 12)
        if settings.keep == "lowest-loss":
            defaults["weight_decay"] = _weight_decay(rows, columns)
    if not config.algorithm.single_gradient:
        defaults["batch_size"] = TABLE_BATCH_SIZE
        # The number of secret rows is secret too, so the model must not depend on it.
        if settings.local_epochs is None and not settings.rows_are_secret:
            defaults["local_steps"] = _local_steps(rows * cohort / len(federation.names), classifies)
    return _with_defaults(settings, defaults)


def dp_sgd_defaults(settings: Settings, config: ResolvedConfig, federation: Federation) -> dict[str, float]:
    """They depend on no client's rows, nor on their number, so that real sites agree on them.

    The noise that the weights gather grows as lr × steps/ε, so small batches and budgets get a lower rate.
    """
    if not config.dp_sgd:
        return {}
    defaults: dict[str, float] = {}
    if not config.algorithm.single_gradient:
        defaults["batch_size"] = PRIVATE_BATCH_SIZE
        if settings.local_steps is None:
            defaults["local_epochs"] = 1
    if isinstance(config.work.optimizer, SGD):
        fitted = federation.source.preprocessing
        lr = PRIVATE_TABLE_LR if fitted and table_columns(fitted.inputs) else PRIVATE_LR
        if federation.train.targets.is_floating_point():
            lr = PRIVATE_REGRESSION_LR
        if isinstance(settings.batch_size, int):
            lr *= min(1, settings.batch_size / AMPLE_BATCH_SIZE)
        lr *= math.sqrt(min(1, (config.dp_sgd.epsilon or math.inf) / AMPLE_EPSILON))
        defaults["lr"] = float(f"{lr * (1 - config.work.optimizer.momentum):.2g}")
    return defaults


def with_dp_sgd_defaults(settings: Settings, config: ResolvedConfig, federation: Federation) -> Settings:
    return _with_defaults(settings, dp_sgd_defaults(settings, config, federation))


def table_columns(inputs: FittedInputs) -> int:
    """Flat rows that were standardised are a table, whatever file they came from. Other arrays get 0."""
    if isinstance(inputs, TableInputs):
        return len(inputs.columns)
    return (
        inputs.shape[0] if isinstance(inputs, ArrayInputs) and len(inputs.shape) == 1 and inputs.mean else 0
    )


def _learning_rate(columns: int, classifies: bool, model: str) -> float:
    """A column's variance is at most 1, so the curvature that d columns bring is at most of order d."""
    # A hidden layer adds curvature of its own, which a squared error does not damp.
    highest = 0.1 if classifies or model == "linear" else 0.01
    return float(f"{min(highest, (10 if classifies else 0.5) / columns):.1g}")


def _local_steps(rows: float, classifies: bool) -> int:
    """A network soon overfits a cohort of few rows. Regression's lower learning rate needs more steps."""
    return min(300, max(5, math.ceil(rows / (150 if classifies else 25))))


def _weight_decay(rows: int, columns: int) -> float:
    """min(0.2, 0.1·d/n). A network memorises a wide table before its few validation rows can show that."""
    return float(f"{min(0.2, 0.1 * columns / rows):.1g}") if columns >= WIDE_TABLE * rows else 0.0


def with_data_defaults(settings: Settings, config: ResolvedConfig) -> Settings:
    """The defaults that follow from the name of the data, before they are read."""
    if isinstance(config.algorithm, Newton):
        # It takes no gradient steps. From random weights, large inputs would saturate the classes' chances.
        settings = _with_defaults(settings, {"lr": 0, "weight_decay": 0, "init": "normal:std=0"})
    if config.strategy.is_decentralised:
        settings = _with_defaults(settings, {"per_round": "all"})
    return _with_named_defaults(with_problem_defaults(settings, config), config)


def _with_named_defaults(settings: Settings, config: ResolvedConfig) -> Settings:
    model, given = DEFAULT_MODELS.get(settings.data), settings.model_fields_set
    if model and "model" not in given:
        settings = settings.changed(model=model)
    if settings.data != "shakespeare":
        return settings
    name = settings.model.partition(":")[0]
    if name != model and (is_built_in(settings.model) or name in ("hf", "timm")):
        raise InputError(
            f"The inputs of shakespeare are characters, which {name} cannot read. Use lstm, or your own "
            "model with an embedding."
        )
    defaults: dict[str, float] = {}
    if name == model and isinstance(config.work.optimizer, SGD):
        defaults["lr"] = round(LSTM_LR * (1 - config.work.optimizer.momentum), 12)
    if not (config.algorithm.single_gradient or settings.local_epochs):
        defaults["local_steps"] = TEXT_LOCAL_STEPS
    # patience counts evaluations, so it must not grow tenfold unasked.
    if "eval_every" not in given and not settings.patience:
        settings = settings.changed(eval_every=TEXT_EVAL_EVERY)
    return _with_defaults(settings, defaults)


def with_problem_defaults(settings: Settings, config: ResolvedConfig) -> Settings:
    if not is_problem_name(settings.data):
        if settings.model in PROBLEMS or settings.loss == "gap":
            models = " and ".join(PROBLEMS)
            raise InputError(f"The models {models}, and the loss gap, apply only to the data of those names.")
        return settings
    problem = read_problem(settings.data)
    default_model = Settings.model_fields["model"].default
    if settings.model not in (problem.name, default_model) or settings.loss not in (None, "gap"):
        raise InputError(f"The data {problem.name} have their own model and loss. Leave those settings out.")
    for name in ("partition", "test", "test_share", "validation", "test_clients"):
        if getattr(settings, name):
            raise InputError(f"{name} does not apply to a generated problem, which has its own split.")
    defaults = {"clients": DEFAULT_CLIENTS, "per_round": "all", "dtype": "float64"}
    if not config.dp_sgd:
        defaults["sampling"] = "replacement"
    defaults |= {"lr": 1 / (4 * problem.L), "batch_size": 1}
    if not (config.algorithm.single_gradient or settings.local_epochs):
        defaults["local_steps"] = PROBLEM_LOCAL_STEPS
    return _with_defaults(settings, defaults, data=str(problem), model=problem.name, loss="gap")


def _with_defaults(settings: Settings, defaults: Mapping[str, object], **changes: object) -> Settings:
    missing = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.changed(**missing, **changes)
