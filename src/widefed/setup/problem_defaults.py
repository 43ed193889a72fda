"""A generated problem has its own model and loss, and defaults that meet the theorems' assumptions."""

from widefed.config.settings import Settings
from widefed.data.problems import PROBLEMS, names_a_problem, read_problem
from widefed.errors import InputError
from widefed.federated.resolved_config import ResolvedConfig
from widefed.setup.partitioning import DEFAULT_CLIENTS

LOCAL_STEPS = 10


def with_problem_defaults(settings: Settings, config: ResolvedConfig) -> Settings:
    if not names_a_problem(settings.data):
        if settings.model in PROBLEMS or settings.loss == "gap":
            models = " and ".join(PROBLEMS)
            raise InputError(f"The models {models}, and the loss gap, apply only to the data of those names.")
        return settings
    problem = read_problem(settings.data)
    default_model = Settings.model_fields["model"].default
    if settings.model not in (problem.name, default_model) or settings.loss not in (None, "gap"):
        raise InputError(f"The data {problem.name} have their own model and loss. Leave those settings out.")
    for name in ("partition", "test", "test_share", "validation"):
        if getattr(settings, name):
            raise InputError(f"{name} does not apply to a generated problem, which has its own split.")
    defaults = {"clients": DEFAULT_CLIENTS, "per_round": "all", "dtype": "float64", "sampling": "replacement"}
    defaults |= {"lr": 1 / (4 * problem.L), "batch_size": 1}
    if not (config.algorithm.single_gradient or settings.local_epochs):
        defaults["local_steps"] = LOCAL_STEPS
    missing = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.changed(data=str(problem), model=problem.name, loss="gap", **missing)
