"""Every setting, once. The flags, TOML keys, keywords, help and validation all come from this model.

It loads without PyTorch, so parts stay as they were written until `recipe` builds them.
"""

import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from widefed.errors import InputError, unknown
from widefed.parts import BelowOne, Count, NonNegative, Whole, invalid_value

# Stands in a run's settings for an object that a file cannot hold.
FROM_PYTHON = "<python>"
OBJECT_SETTINGS = ("model", "data", "test", "loss")
PART_SETTINGS = ("partition", "algorithm", "optimizer", "lr_schedule")
# What may differ between a run and its continuation.
ADJUSTABLE = ("rounds", "device")
DEFAULT_PARTITION = "iid"


def _as_count(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    return None


def _batch_size(value: object) -> int | str:
    size = "full" if isinstance(value, str) and value == "full" else _as_count(value)
    if size is None:
        raise ValueError("should be a count of at least 1, or 'full'")
    return size


def _per_round(value: object) -> int | str:
    if isinstance(value, str):
        share = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*%\s*", value)
        if share and 0 < Fraction(share[1]) <= 100:
            return f"{share[1]}%"
        if value == "all":
            return value
    count = _as_count(value)
    if count is None:
        raise ValueError("should be a count of at least 1, a share up to 100% such as '10%', or 'all'")
    return count


def cohort_size(per_round: int | str, clients: int) -> int:
    """A share C of K clients is max(⌊CK⌋, 1)."""
    if per_round == "all":
        return clients
    if isinstance(per_round, str):
        return max(1, math.floor(Fraction(per_round.removesuffix("%")) * clients / 100))
    if per_round > clients:
        raise InputError(f"per_round is {per_round:,}, but there are only {clients:,} clients.")
    return per_round


def _setting(group: str, default: Any, description: str) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group})


class Settings(BaseModel):
    """None means that the default depends on other settings or on the data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = _setting("Data", "digits", "digits, mnist or fashion-mnist.")
    test: Literal["<python>"] | None = None
    partition: Any = _setting(
        "Data",
        None,
        "How rows are dealt to clients: iid (default), shards:per_client=2, dirichlet:alpha=0.5 "
        "or unbalanced:ratio=100.",
    )
    clients: Count | None = _setting("Data", None, "How many clients to make (default 10).")
    validation: BelowOne = _setting(
        "Data", 0.0, "Share of each client's rows held out for choosing settings."
    )

    model: str = _setting("Model", "mlp1", "linear, mlp1, mlp2, cnn1, cnn2, resnet1 or resnet2.")
    loss: str | None = None

    rounds: Count = _setting("Server", 50, "Rounds of communication.")
    per_round: Annotated[int | str, PlainValidator(_per_round)] | None = _setting(
        "Server", None, "Clients a round: a count, a share such as 10%, or all (default: all, up to 10)."
    )
    algorithm: Any = _setting("Server", "fedavg", "fedavg or fedsgd.")
    server_lr: NonNegative = _setting("Server", 1.0, "What the averaged update is multiplied by.")
    weighting: Literal["examples", "uniform"] = _setting(
        "Server", "examples", "Weight updates by each client's examples, or make them uniform."
    )
    eval_every: Count = _setting("Server", 1, "Rounds between evaluations. The last is always evaluated.")

    local_epochs: Count | None = _setting("Clients", None, "Passes over its data in a round (default 1).")
    local_steps: Count | None = _setting("Clients", None, "Steps in a round, in place of epochs.")
    batch_size: Annotated[int | str, PlainValidator(_batch_size)] | None = _setting(
        "Clients", None, "A count, or full (default 10; full for fedsgd)."
    )
    optimizer: Any = _setting("Clients", "sgd", "sgd, sgd:momentum=0.9 or adam.")
    lr: NonNegative | None = _setting(
        "Clients", None, "Learning rate (default 0.05 × (1 − momentum); 0.001 for adam)."
    )
    lr_schedule: Any = _setting(
        "Clients",
        "constant",
        "By round: constant, exponential:decay=0.99, step:every=30,decay=0.1, inverse-sqrt or cosine.",
    )
    weight_decay: NonNegative = _setting("Clients", 0.0, "L2 penalty, as torch.optim applies it.")

    seed: Whole = _setting("Engine", 0, "Decides the partition, first weights, cohorts and batches.")
    device: Literal["auto", "cpu", "cuda"] = _setting("Engine", "auto", "auto, cpu or cuda.")
    dtype: Literal["float32", "float64"] | None = _setting("Engine", None, "float32 (default) or float64.")
    executor: Literal["auto", "reference"] = _setting(
        "Engine",
        "auto",
        "auto steps the cohort as one stack; reference is plain PyTorch, a client at a time.",
    )
    chunk_size: Count | None = _setting("Engine", None, "Clients stacked at once (default: from shapes).")

    def changed(self, **changes: Any) -> "Settings":
        return read_settings(dict(self) | changes)


def read_settings(values: Mapping[str, Any]) -> Settings:
    """Validate settings from any source. A value of None counts as not given."""
    for key in values:
        if key not in Settings.model_fields:
            raise unknown("setting", key, Settings.model_fields)
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise invalid_value(error) from None
    if settings.local_epochs and settings.local_steps:
        raise InputError("Give local_epochs or local_steps, not both.")
    return settings
