"""Every setting, once. The flags, TOML keys, keywords, help and validation all come from this model.

It loads without PyTorch, so parts stay as they were written until `setup/resolve.py` builds them.
"""

import csv
import io
import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from widefed.errors import InputError, unknown
from widefed.parts import BelowOne, Count, NonNegative, Positive, Whole, invalid_value

# Stands in a run's settings for an object that a file cannot hold.
FROM_PYTHON = "<python>"
# Stands for the data of a deployed run.
AT_SITES = "<sites>"
OBJECT_SETTINGS = ("model", "data", "test", "public", "loss")
# A number for each client. Their order keys the draws, so it never changes.
PER_CLIENT_SETTINGS = ("speed", "bandwidth", "work_factor")
PART_SETTINGS = (
    *("data", "model", "partition", "algorithm", "optimizer", "lr_schedule"),
    *("aggregate", "compress", "privacy", "faults", *PER_CLIENT_SETTINGS),
)
NONE = "none"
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


def _name(value: object) -> str:
    """A column may be named by a number."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("should be a name")
    return str(value)


def _names(value: object) -> str:
    """As one line of CSV, so that a name may hold a comma."""
    if isinstance(value, str):
        return value
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(value if isinstance(value, list | tuple) else [value])
    return line.getvalue()


def _per_client(value: Any) -> Any:
    """A list as the command line writes it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


PerClient = Annotated[Any, PlainValidator(_per_client)]
Name = Annotated[str, PlainValidator(_name)]
Names = Annotated[str, PlainValidator(_names)]


def short_name(setting: str) -> str:
    """A path without its folders, or the class of an object."""
    if setting == AT_SITES:
        return "the sites' tables"
    return PurePath(setting.removeprefix(FROM_PYTHON) or setting).name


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

    data: str = _setting(
        "Data",
        "digits",
        "digits, mnist, fashion-mnist; a generated quadratic:L=1,sigma=1,zeta=1 or logistic; or a path: a "
        "table (CSV, TSV, Parquet, xlsx), a folder with one for each client, .npz, IDX files, a folder of "
        "images, or LEAF's JSON.",
    )
    test: str | None = _setting("Data", None, "A test set, in the format of data.")
    test_share: BelowOne | None = _setting(
        "Data",
        None,
        "Share of each client's rows held out to test on (default 0.2 for files without a test set).",
    )
    validation: BelowOne = _setting(
        "Data", 0.0, "Share of each client's other rows held out for choosing settings."
    )
    partition: Any = _setting(
        "Data",
        None,
        "How rows are dealt to clients: iid (default), shards:per_client=2, labels:per_client=2, "
        "dirichlet:alpha=0.5, unbalanced:ratio=100, features:strength=1, or a run's partition.csv.",
    )
    clients: Count | None = _setting("Data", None, "How many clients to make (default 10).")
    partition_seed: Whole | None = _setting(
        "Data", None, "Fixes the partition while seed varies (default: seed)."
    )

    target: Name | None = _setting("Files", None, "The column to predict.")
    client_column: Name | None = _setting("Files", None, "The column that names each row's client.")
    group: Name | None = _setting(
        "Files",
        None,
        "The column whose rows are held out together, such as a patient's visits, or none (default: a "
        "column that is named like an identifier and whose values repeat).",
    )
    task: Literal["classification", "regression"] | None = _setting(
        "Files", None, "classification or regression (default: inferred from the target)."
    )
    drop: Names | None = _setting("Files", None, "Columns to leave out, as in a,b.")
    categorical: Names | None = _setting(
        "Files", None, "Columns whose values are categories, even if numbers."
    )
    numeric: Names | None = _setting(
        "Files", None, "Columns to keep as numbers, even if they look like identifiers."
    )
    missing: Names | None = _setting(
        "Files", None, "What else means no value, beside empty, NA and ?, as in -999,n.d."
    )
    decimal: Literal["point", "comma"] | None = _setting(
        "Files", None, "point or comma, where a file leaves it open."
    )
    dates: Literal["day-first", "month-first"] | None = _setting(
        "Files", None, "day-first or month-first, where a file leaves it open."
    )
    letter_case: Literal["ignore", "keep"] | None = _setting(
        "Files", None, "ignore or keep, where values differ only as Yes and yes do."
    )
    encoding: str | None = _setting("Files", None, "Of a CSV or TSV file, such as cp1252 (default utf-8).")
    sheet: Name | None = _setting("Files", None, "Of a workbook (default: the one that has the target).")
    scale: Literal["standard", "none"] | None = _setting(
        "Files", None, "standard (default) scales numbers by the training rows; none leaves them as they are."
    )
    image_size: Annotated[Count, Field(le=4096)] | None = _setting(
        "Files", None, "The side that images are resized to (default: their own up to 64, else 64)."
    )

    model: str = _setting(
        "Model",
        "mlp1",
        "linear, mlp1, mlp2, cnn1, cnn2, resnet1, resnet2, wide:width=1000, residual:depth=8, neural-ode, "
        "or your own: file.py:name or package.module:name.",
    )
    loss: str | None = _setting(
        "Model",
        None,
        "cross-entropy, binary-cross-entropy, mse, or your own, named as a model is (default: by task).",
    )

    rounds: Count = _setting("Server", 50, "Rounds of communication.")
    per_round: Annotated[int | str, PlainValidator(_per_round)] | None = _setting(
        "Server",
        None,
        "Clients a round: a count, a share such as 10%, or all (default: all, up to 10; 100 for a table).",
    )
    algorithm: Any = _setting(
        "Server",
        "fedavg",
        "fedavg, fedsgd, fedprox:mu=0.01, scaffold, fednova, feddyn:alpha=0.1, fedavgm, fedadam, fedyogi, "
        "fedadagrad, best-client, fedper, fedbn, ditto:lam=0.1, fedbuff; several joined, as in "
        "fedprox+fedadam; or your own: file.py:name.",
    )
    server_lr: NonNegative | None = _setting(
        "Server", None, "The server's rate (default 1; 0.01 for fedadam, fedyogi and fedadagrad)."
    )
    weighting: Literal["examples", "uniform"] | None = _setting(
        "Server",
        None,
        "Weight updates by examples (default), or uniform (default for privacy, robust rules and fedbuff).",
    )
    aggregate: Any = _setting(
        "Server",
        "mean",
        "mean, or a robust rule: median, trimmed-mean:fraction=0.2, krum, geometric-median; or for two "
        "layers, mixture or barycentre.",
    )
    start: Literal["shared", "independent"] = _setting(
        "Server",
        "shared",
        "shared sends every client the first weights; with independent, each draws its own.",
    )
    eval_every: Count = _setting("Server", 1, "Rounds between evaluations. The last is always evaluated.")

    watch: bool = _setting(
        "Server",
        False,
        "Record client drift, the shadow sequence's loss and the gradient's norm, beside their bounds.",
    )

    local_epochs: Count | None = _setting(
        "Clients", None, "Passes over its data in a round (default 1, except for a table)."
    )
    local_steps: Count | None = _setting(
        "Clients", None, "Steps in a round, in place of epochs (default for a table: by its rows)."
    )
    batch_size: Annotated[int | str, PlainValidator(_batch_size)] | None = _setting(
        "Clients", None, "A count, or full (default 10; 32 for a table; full for fedsgd)."
    )
    sampling: Literal["shuffle", "replacement"] | None = _setting(
        "Clients",
        None,
        "shuffle (default) takes a client's rows in turn; replacement draws each independently.",
    )
    optimizer: Any = _setting("Clients", "sgd", "sgd, sgd:momentum=0.9 or adam.")
    lr: NonNegative | None = _setting(
        "Clients",
        None,
        "Learning rate (default 0.05 × (1 − momentum); 0.001 for adam; for a table, by its task).",
    )
    lr_schedule: Any = _setting(
        "Clients",
        "constant",
        "By round: constant, exponential:decay=0.99, step:every=30,decay=0.1, inverse-sqrt or cosine.",
    )
    weight_decay: NonNegative = _setting("Clients", 0.0, "L2 penalty, as torch.optim applies it.")
    compress: Any = _setting("Clients", NONE, "Of the updates: none, topk:fraction=0.01 or quantize:bits=8.")
    finetune: Whole = _setting("Clients", 0, "Epochs in which each client makes the final model its own.")

    privacy: Any = _setting(
        "Privacy",
        NONE,
        "Client-level differential privacy: gaussian:noise=1.1,clip=1,delta=1e-5, or gaussian:epsilon=8.",
    )
    public: str | None = _setting(
        "Privacy",
        None,
        "Rows that are not secret, in the format of data, to take scaling, categories and classes from.",
    )

    faults: Any = _setting(
        "Unreliable clients",
        NONE,
        "label-flip, sign-flip:scale=1 or noise:deviation=1, for share=0.2 of all clients or per_round=2 "
        "of a cohort.",
    )
    client_dropout: BelowOne = _setting(
        "Unreliable clients", 0.0, "The chance that a drawn client never replies."
    )
    speed: PerClient = _setting(
        "Unreliable clients",
        None,
        "Examples a second, on a simulated clock: a number, a list with one for each client, "
        "lognormal:median=1000,sigma=1 or uniform:low=100,high=1000.",
    )
    bandwidth: PerClient = _setting(
        "Unreliable clients", None, "Bytes a second, each way. Written as speed is."
    )
    work_factor: PerClient = _setting(
        "Unreliable clients", None, "What a client's number of steps is multiplied by. Written as speed is."
    )
    deadline: Positive | None = _setting(
        "Unreliable clients", None, "Simulated seconds that the server waits for a client."
    )
    stragglers: Literal["drop", "partial"] | None = _setting(
        "Unreliable clients",
        None,
        "drop (default) ignores a client too slow for the deadline; partial takes fewer steps from it.",
    )

    seed: Whole = _setting(
        "Engine", 0, "Decides the partition, held-out rows, first weights, cohorts and batches."
    )
    device: Literal["auto", "cpu", "cuda"] = _setting("Engine", "auto", "auto, cpu or cuda.")
    dtype: Literal["float32", "float64"] | None = _setting("Engine", None, "float32 (default) or float64.")
    executor: Literal["auto", "reference"] = _setting(
        "Engine",
        "auto",
        "auto steps the cohort as one stack; reference is plain PyTorch, a client at a time.",
    )
    chunk_size: Count | None = _setting("Engine", None, "Clients stacked at once (default: from shapes).")

    @property
    def rows_are_secret(self) -> bool:
        """Whether a client's rows must have no effect on the published model except through its updates."""
        return bool(self.privacy != NONE)

    def changed(self, **changes: Any) -> "Settings":
        return read_settings(dict(self) | changes)


def _require_spelled(key: str, value: object) -> None:
    """A part is named. Its setting takes no array, unless it is a number for each client."""
    is_table = isinstance(value, Mapping) and (key != "partition" or "name" in value)
    if hasattr(value, "__len__") and not (key in PER_CLIENT_SETTINGS or is_table or isinstance(value, str)):
        remedy = (
            " To choose each row's client, give data as a list with an entry for each client, or give "
            "partition as a CSV file with the columns row and client."
        )
        raise InputError(
            f"{key} must be written as 'name:key=value', and it is a {type(value).__name__}."
            + (remedy if key == "partition" else "")
        )


def read_settings(values: Mapping[str, Any]) -> Settings:
    """Validate settings from any source. A value of None counts as not given."""
    for key in values:
        if key not in Settings.model_fields:
            raise unknown("setting", key, Settings.model_fields)
    for key in PART_SETTINGS:
        _require_spelled(key, values.get(key))
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise invalid_value(error) from None
    if settings.local_epochs and settings.local_steps:
        raise InputError("Give local_epochs or local_steps, not both.")
    return settings
