"""Every setting, once. The flags, TOML keys, keywords, help and validation all come from this model.

It loads without PyTorch, so parts stay as they were written until `setup/resolve.py` builds them.
After a change, `make keywords` writes the types that editors read.
"""

import csv
import io
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from widefed.errors import InputError, unknown
from widefed.parts import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    UpToOne,
    Whole,
    invalid_value,
    name_and_parameters,
)

# Stands in a run's settings for an object that a file cannot hold.
FROM_PYTHON = "<python>"
# Stands for the data of a deployed run.
AT_SITES = "<sites>"
OBJECT_SETTINGS = ("model", "data", "test", "public", "loss", "augment", "optimizer")
# A number for each client. Their order keys the draws, so it never changes.
PER_CLIENT_SETTINGS = ("speed", "bandwidth", "work_factor")
PART_SETTINGS = (
    *("data", "model", "partition", "augment", "algorithm", "optimizer", "lr_schedule"),
    *("init", "aggregate", "compress", "privacy", "faults", *PER_CLIENT_SETTINGS),
)
# The settings that can name a user's code, and all that can name a file.
CODE_KEYS = ("model", "loss", "augment", "algorithm")
PATH_SETTINGS = ("data", "test", "public", "partition", *CODE_KEYS)
# These say how to read a file, and may differ for the file that a model predicts from.
FILE_SETTINGS = ("encoding", "sheet", "decimal", "dates", "missing")
# A sweep or a flag needs a way to write that these are not in use.
OFF_WITH_NONE = ("lora", "freeze", "clip_grad", "patience")
# The settings that choose an update stage.
STAGE_SETTINGS = ("compress", "privacy", "faults")
NONE = "none"
# What may differ between a run and its continuation.
ADJUSTABLE = ("rounds", "device")
DEFAULT_PARTITION = "iid"
# Run folders of release 0.1.0 name this model by the module that it had then.
MOVED_MODELS = {
    "widefed.studies.reproduce.two_clients:one_weight": "widefed.research.reproduce.two_clients:one_weight"
}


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


def _parameters(value: object) -> str:
    """As key=value,key=value."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={each}" for key, each in value.items())
    if not isinstance(value, str):
        raise ValueError("should be written as key=value,key=value")
    return value


def _per_client(value: Any) -> Any:
    """A list as the command line writes it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Accepts:
    """The type that a setting takes from Python, where that is not the type that is stored."""

    type: Any


Spelling = Annotated[Any, Accepts(str | Mapping[str, Any])]
PerClient = Annotated[
    Any, PlainValidator(_per_client), Accepts(str | float | Iterable[float] | Mapping[str, Any])
]
Name = Annotated[str, PlainValidator(_name), Accepts(str | int)]
Names = Annotated[str, PlainValidator(_names), Accepts(str | float | Sequence[str | float])]
Words = Annotated[str, PlainValidator(_names), Accepts(str | Sequence[str])]
Parameters = Annotated[str, PlainValidator(_parameters), Accepts(str | Mapping[str, Any])]
PerRound = Annotated[int | str, PlainValidator(_per_round), Accepts(int | Literal["all"] | str)]
BatchSize = Annotated[int | str, PlainValidator(_batch_size), Accepts(int | Literal["full"])]
Device = Literal["auto", "cpu", "cuda"]


def short_name(setting: str) -> str:
    """A path without its folders, or the class of an object."""
    if setting == AT_SITES:
        return "the sites' data"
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
        "The data: digits, mnist, fashion-mnist, cifar10, cifar100, femnist, shakespeare; a generated "
        "problem, quadratic:L=1,sigma=1,zeta=1 or logistic; or the path of a table (CSV, TSV, Parquet, "
        "xlsx), a folder with a table for each client, an .npz file, IDX files, a folder of images, or "
        "LEAF's JSON.",
    )
    test: str | None = _setting("Data", None, "A test set, in the format of data.")
    test_share: BelowOne | None = _setting(
        "Data",
        None,
        "The share of each client's rows that is held out for testing (default 0.2 for files without a test "
        "set).",
    )
    validation: BelowOne = _setting(
        "Data",
        0.0,
        "The share of each client's remaining rows that is held out for choosing settings or a round. For a "
        "table, it is 0.15 unless rounds is set.",
    )
    test_clients: BelowOne = _setting(
        "Data", 0.0, "The share of whole clients that never train, and are scored apart."
    )
    partition: Spelling = _setting(
        "Data",
        None,
        "How rows are partitioned among clients: iid (default), shards:per_client=2, labels:per_client=2, "
        "dominant:share=0.8, dirichlet:alpha=0.5, unbalanced:ratio=100, power-law:per_client=2, "
        "features:strength=1, natural (the data's own writers or roles), or a run's partition.csv.",
    )
    clients: Count | None = _setting("Data", None, "The number of clients (default 10).")
    partition_seed: Whole | None = _setting(
        "Data", None, "A seed that keeps the partition fixed while seed varies (default: seed)."
    )
    augment: Spelling = _setting(
        "Data",
        None,
        "Random changes to training images: flip, crop:pad=4 or cutout:size=8; several joined, as in "
        "crop+flip:pad=4; or your own function as file.py:name.",
    )

    target: Name | None = _setting("Files", None, "The column to predict.")
    client_column: Name | None = _setting("Files", None, "The column that names each row's client.")
    group: Name | None = _setting(
        "Files",
        None,
        "The column whose rows are held out together and which dp-sgd protects together, such as a patient's "
        "visits, or none (default: a column that is named like an identifier and whose values repeat).",
    )
    task: Literal["classification", "regression"] | None = _setting(
        "Files", None, "The task: classification or regression (default: inferred from the target)."
    )
    drop: Names | None = _setting("Files", None, "Columns to leave out, as in a,b.")
    categorical: Names | None = _setting(
        "Files", None, "Columns to read as categories, even if their values are numbers."
    )
    numeric: Names | None = _setting(
        "Files", None, "Columns to read as numbers, even if they look like identifiers."
    )
    text: Names | None = _setting(
        "Files", None, "The column, or pair of columns, that a text model reads (default: inferred)."
    )
    max_length: Count | None = _setting(
        "Files", None, "The number of tokens that texts are cut to (default: the model's limit)."
    )
    missing: Names | None = _setting(
        "Files", None, "Further values that mean missing, beside an empty cell, NA and ?, as in -999,n.d."
    )
    decimal: Literal["point", "comma"] | None = _setting(
        "Files", None, "The decimal mark, point or comma, if a file is ambiguous."
    )
    dates: Literal["day-first", "month-first"] | None = _setting(
        "Files", None, "The order of dates, day-first or month-first, if a file is ambiguous."
    )
    letter_case: Literal["ignore", "keep"] | None = _setting(
        "Files", None, "Whether to ignore or keep differences of case, as between Yes and yes."
    )
    encoding: str | None = _setting(
        "Files", None, "The encoding of a CSV or TSV file, such as cp1252 (default utf-8)."
    )
    sheet: Name | None = _setting(
        "Files", None, "The sheet of a workbook (default: the one that has the target)."
    )
    scale: Literal["standard", "none"] | None = _setting(
        "Files",
        None,
        "With standard (default), numbers are standardised on the training rows. With none, they are left "
        "as they are, and pixels run from 0 to 1, also in a built-in set.",
    )
    image_size: Annotated[Count, Field(le=4096)] | None = _setting(
        "Files",
        None,
        "The side that a folder's images are resized to (default: their own up to 64, else 64), and the "
        "side that a pretrained model gets any images at.",
    )

    model: Annotated[str, AfterValidator(lambda name: MOVED_MODELS.get(name, name))] = _setting(
        "Model",
        "mlp1",
        "The model: linear, mlp1, mlp2, cnn1, cnn2, lenet, resnet1, resnet2, resnet18:norm=group, resnet20, "
        "lstm, wide:width=1000, wide-mlp:width=256,depth=3, wide-cnn, residual:depth=8, neural-ode; a "
        "pretrained one as hf:NAME or timm:NAME; or your own as file.py:name or package.module:name.",
    )
    init: Spelling = _setting(
        "Model",
        None,
        "How a built-in model's first weights are drawn: default (its own way), normal:std=0.1, "
        "truncated-normal:std=0.1, uniform:bound=0.05, xavier-uniform, xavier-normal, kaiming-uniform, "
        "kaiming-normal or orthogonal.",
    )
    lora: Parameters | None = _setting(
        "Model", None, "Freeze the model, and train low-rank adapters and the head: rank=8,alpha=16."
    )
    freeze: Words | None = _setting(
        "Model", None, "The parts that do not train: backbone (all but the head), or submodules, as in a,b."
    )
    loss: str | None = _setting(
        "Model",
        None,
        "The loss: cross-entropy, binary-cross-entropy, mse, or your own as file.py:name (default: chosen "
        "from the task).",
    )

    rounds: Count = _setting("Server", 50, "The number of communication rounds.")
    per_round: PerRound | None = _setting(
        "Server",
        None,
        "The cohort size, or clients in a round: a count, a share such as 10%, or all (default: all, but at "
        "most 10, or 100 for a table; always all under gossip).",
    )
    algorithm: Spelling = _setting(
        "Server",
        "fedavg",
        "The algorithm, or strategy: fedavg, fedsgd, fedprox:mu=0.01, scaffold, fednova, feddyn:alpha=0.1, "
        "fedavgm, fedadam, fedyogi, fedadagrad, best-client, fedper, fedrep, fedbn, ditto:lam=0.1, "
        "moon, fedlc, power-of-choice, fedbuff, newton:l2=0.0001, newton-offsets or "
        "gossip:topology=ring,tracking=false; several joined, as in fedprox+fedadam; or your own as "
        "file.py:name.",
    )
    server_lr: NonNegative | None = _setting(
        "Server", None, "The server's learning rate (default 1, or 0.01 for fedadam, fedyogi and fedadagrad)."
    )
    weighting: Literal["examples", "uniform"] | None = _setting(
        "Server",
        None,
        "How updates are weighted: by examples (default), or uniform (the default for gaussian privacy, "
        "robust aggregation, fedbuff, power-of-choice and gossip).",
    )
    aggregate: Spelling = _setting(
        "Server",
        "mean",
        "The aggregation rule: mean; a robust one, median, trimmed-mean:fraction=0.2, krum or "
        "geometric-median; or for two-layer networks, mixture or barycentre.",
    )
    start: Literal["shared", "independent"] = _setting(
        "Server",
        "shared",
        "With shared, every client gets the server's initial weights. With independent, each draws its own.",
    )
    eval_every: Count = _setting(
        "Server", 1, "The number of rounds between evaluations. The last round is always evaluated."
    )

    metrics: Words | None = _setting(
        "Monitoring",
        None,
        "Further scores on held-out rows: f1, auroc, top5, perplexity, balanced_accuracy or r2, as in a,b.",
    )
    keep: Literal["last", "best", "lowest-loss"] = _setting(
        "Monitoring",
        "last",
        "The model that a run ends with: the last, the best on the validation rows, or the one with the "
        "lowest-loss there, which is the default for a table unless rounds is set.",
    )
    patience: Count | None = _setting(
        "Monitoring", None, "The evaluations without a gain on the validation rows after which a run stops."
    )
    log: Words | None = _setting(
        "Monitoring", None, "Where else to record the metrics: tensorboard, mlflow or wandb, as in a,b."
    )
    watch: bool = _setting(
        "Monitoring",
        False,
        "Record client drift, the shadow sequence's loss and the gradient's norm, beside their bounds.",
    )

    local_epochs: Count | None = _setting(
        "Clients", None, "The epochs that a client trains for in a round (default 1, except for a table)."
    )
    local_steps: Count | None = _setting(
        "Clients",
        None,
        "The steps that a client takes in a round, in place of epochs (for a table, the default depends on "
        "its rows).",
    )
    batch_size: BatchSize | None = _setting(
        "Clients",
        None,
        "The batch size: a count, or full (default 10; 32 for a table; 256 for dp-sgd; full for fedsgd).",
    )
    sampling: Literal["shuffle", "replacement"] | None = _setting(
        "Clients",
        None,
        "With shuffle (default), a client takes its rows in turn. With replacement, it draws each "
        "independently. dp-sgd draws Poisson batches instead.",
    )
    optimizer: Spelling = _setting(
        "Clients",
        "sgd",
        "The clients' optimiser: sgd, sgd:momentum=0.9, adam, adamw, or another class of torch.optim in "
        "lower case, as in rmsprop:alpha=0.9.",
    )
    lr: NonNegative | None = _setting(
        "Clients",
        None,
        "The clients' learning rate (default 0.05 × (1 − momentum), or 0.001 for adam and adamw; for a "
        "table or dp-sgd, it depends on the task).",
    )
    lr_schedule: Spelling = _setting(
        "Clients",
        "constant",
        "How the learning rate changes by round: constant, exponential:decay=0.99, step:every=30,decay=0.1, "
        "inverse-sqrt or cosine. Each takes warmup=ROUNDS.",
    )
    weight_decay: NonNegative | None = _setting(
        "Clients",
        None,
        "The weight decay, as torch.optim applies it (default: the optimiser's own, which is 0.01 for "
        "adamw, and 0 for sgd and adam).",
    )
    clip_grad: Positive | None = _setting(
        "Clients", None, "The largest norm of a step's gradient, as in clip_grad_norm_."
    )
    compress: Spelling = _setting(
        "Clients",
        NONE,
        "The compression of updates: none, topk:fraction=0.01, randk:fraction=0.01 or quantize:bits=8.",
    )
    finetune: Whole = _setting("Clients", 0, "The epochs for which each client fine-tunes the final model.")

    privacy: Spelling = _setting(
        "Privacy",
        NONE,
        "Differential privacy: dp-sgd:epsilon=3 protects each row or group, and gaussian:epsilon=8 each "
        "whole client. Both also take noise=1.1,clip=1,delta=1e-5,accountant=rdp.",
    )
    public: str | None = _setting(
        "Privacy",
        None,
        "Rows that are not secret, in the format of data, to take scaling, categories and classes from.",
    )

    faults: Spelling = _setting(
        "Unreliable clients",
        NONE,
        "What faulty clients do: label-flip, sign-flip:scale=1 or noise:deviation=1. Add share=0.2 of all "
        "clients, or per_round=2 of each cohort.",
    )
    client_dropout: BelowOne = _setting(
        "Unreliable clients", 0.0, "The probability that a sampled client never replies."
    )
    speed: PerClient = _setting(
        "Unreliable clients",
        None,
        "A client's examples per second, on a simulated clock: a number, a list with one for each client, "
        "lognormal:median=1000,sigma=1 or uniform:low=100,high=1000.",
    )
    bandwidth: PerClient = _setting(
        "Unreliable clients", None, "A client's bytes per second in each direction, written like speed."
    )
    work_factor: PerClient = _setting(
        "Unreliable clients", None, "A factor for a client's number of steps, written like speed."
    )
    deadline: Positive | None = _setting(
        "Unreliable clients", None, "The simulated seconds that the server waits for a client."
    )
    straggler_share: UpToOne | None = _setting(
        "Unreliable clients",
        None,
        "The share of each cohort, drawn anew in each round, that has time for only a random part of its "
        "local work.",
    )
    stragglers: Literal["drop", "partial"] | None = _setting(
        "Unreliable clients",
        None,
        "With drop (default), a client that misses the deadline or is among straggler_share is ignored. With "
        "partial, it takes fewer steps.",
    )

    seed: Whole = _setting(
        "Engine",
        0,
        "The seed for the partition, the held-out rows, the initial weights, the cohorts and the batches.",
    )
    device: Device = _setting("Engine", "auto", "The device: auto, cpu or cuda.")
    dtype: Literal["float32", "float64"] | None = _setting(
        "Engine", None, "The type of the weights: float32 (default) or float64."
    )
    precision: Literal["full", "bf16"] = _setting(
        "Engine", "full", "The precision of the products in training: full, or bf16 for bfloat16."
    )
    executor: Literal["auto", "reference"] = _setting(
        "Engine",
        "auto",
        "With auto, the cohort trains together, on widefed's kernels. With reference, clients train one at a "
        "time in plain PyTorch.",
    )
    chunk_size: Count | None = _setting(
        "Engine", None, "The number of clients that train at once (default: chosen from the shapes)."
    )

    @property
    def rows_are_secret(self) -> bool:
        """Whether a client's rows must have no effect on the published model except through its updates."""
        return bool(self.privacy != NONE)

    @property
    def protects_examples(self) -> bool:
        """Whether that holds for each row or group, even within its client, and for all that is published."""
        return name_and_parameters("privacy", self.privacy)[0] == "dp-sgd"

    @property
    def stages_in_use(self) -> list[str]:
        return [name for name in STAGE_SETTINGS if getattr(self, name) != NONE]

    def changed(self, **changes: Any) -> "Settings":
        """A setting that was not given stays so, because the data or the model may choose its default."""
        return read_settings({key: getattr(self, key) for key in self.model_fields_set} | changes)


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


def is_off(key: str, value: object) -> bool:
    return key in OFF_WITH_NONE and isinstance(value, str) and value == NONE


def read_settings(values: Mapping[str, Any]) -> Settings:
    """Validate settings from any source. A value of None counts as not given."""
    values = {key: None if is_off(key, value) else value for key, value in values.items()}
    for key in values:
        if key not in Settings.model_fields:
            descriptions = {name: str(field.description) for name, field in Settings.model_fields.items()}
            raise unknown("setting", key, descriptions, descriptions)
    for key in PART_SETTINGS:
        _require_spelled(key, values.get(key))
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise invalid_value(error) from None
    if settings.local_epochs and settings.local_steps:
        raise InputError("Give local_epochs or local_steps, not both.")
    return settings
