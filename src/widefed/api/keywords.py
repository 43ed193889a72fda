"""The settings as typed keywords.

`make keywords` writes this file. Do not edit it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from widefed.api.setting_types import (
    Algorithm,
    Augment,
    Data,
    Examples,
    Loss,
    Metrics,
    Model,
    Optimizer,
    PathLike,
    Table,
)
from widefed.config import choices


class FileSettings(TypedDict, total=False):
    """The settings of `predict`."""

    encoding: str | None
    """The encoding of a CSV or TSV file, such as cp1252 (default utf-8)."""
    sheet: str | int | None
    """The sheet of a workbook (default: the one that has the target)."""
    decimal: Literal["point", "comma"] | None
    """The decimal mark, point or comma, if a file is ambiguous."""
    dates: Literal["day-first", "month-first"] | None
    """The order of dates, day-first or month-first, if a file is ambiguous."""
    missing: str | float | Sequence[str | float] | None
    """Further values that mean missing, beside an empty cell, NA and ?, as in -999,n.d."""


class _SharedSettings(FileSettings, total=False):
    """What `run` and `deploy` take alike."""

    test_share: float | None
    """The share of each client's rows that is held out for testing (default 0.2 for files without a test
    set)."""
    validation: float | None
    """The share of each client's remaining rows that is held out for choosing settings or a round. For a
    table, it is 0.15 unless rounds is set. Default: 0.0."""
    clients: int | None
    """The number of clients (default 10)."""
    target: str | int | None
    """The column to predict."""
    client_column: str | int | None
    """The column that names each row's client."""
    group: str | int | None
    """The column whose rows are held out together and which dp-sgd protects together, such as a patient's
    visits, or none (default: a column that is named like an identifier and whose values repeat)."""
    task: Literal["classification", "regression"] | None
    """The task: classification or regression (default: inferred from the target)."""
    drop: str | float | Sequence[str | float] | None
    """Columns to leave out, as in a,b."""
    categorical: str | float | Sequence[str | float] | None
    """Columns to read as categories, even if their values are numbers."""
    numeric: str | float | Sequence[str | float] | None
    """Columns to read as numbers, even if they look like identifiers."""
    letter_case: Literal["ignore", "keep"] | None
    """Whether to ignore or keep differences of case, as between Yes and yes."""
    scale: Literal["standard", "none"] | None
    """With standard (default), numbers are standardised on the training rows. With none, they are left as
    they are, and pixels run from 0 to 1, also in a built-in set."""
    image_size: int | None
    """The side that a folder's images are resized to (default: their own up to 64, else 64), and the side
    that a pretrained model gets any images at."""
    init: choices.InitName | str | Mapping[str, Any] | None
    """How a built-in model's first weights are drawn: default (its own way), normal:std=0.1,
    truncated-normal:std=0.1, uniform:bound=0.05, xavier-uniform, xavier-normal, kaiming-uniform,
    kaiming-normal or orthogonal."""
    rounds: int | None
    """The number of communication rounds. Default: 50."""
    per_round: int | Literal["all"] | str | None
    """The cohort size, or clients in a round: a count, a share such as 10%, or all (default: all, but at
    most 10, or 100 for a table; always all under gossip)."""
    server_lr: float | None
    """The server's learning rate (default 1, or 0.01 for fedadam, fedyogi and fedadagrad)."""
    weighting: Literal["examples", "uniform"] | None
    """How updates are weighted: by examples (default), or uniform (the default for gaussian privacy,
    robust aggregation, fedbuff, power-of-choice and gossip)."""
    aggregate: choices.AggregateName | str | Mapping[str, Any] | None
    """The aggregation rule: mean; a robust one, median, trimmed-mean:fraction=0.2, krum or
    geometric-median; or for two-layer networks, mixture or barycentre. Default: 'mean'."""
    start: Literal["shared", "independent"] | None
    """With shared, every client gets the server's initial weights. With independent, each draws its own.
    Default: 'shared'."""
    eval_every: int | None
    """The number of rounds between evaluations. The last round is always evaluated. Default: 1."""
    local_epochs: int | None
    """The epochs that a client trains for in a round (default 1, except for a table)."""
    local_steps: int | None
    """The steps that a client takes in a round, in place of epochs (for a table, the default depends on
    its rows)."""
    batch_size: int | Literal["full"] | None
    """The batch size: a count, or full (default 10; 32 for a table; 256 for dp-sgd; full for fedsgd)."""
    sampling: Literal["shuffle", "replacement"] | None
    """With shuffle (default), a client takes its rows in turn. With replacement, it draws each
    independently. dp-sgd draws Poisson batches instead."""
    lr: float | None
    """The clients' learning rate (default 0.05 × (1 − momentum), or 0.001 for adam and adamw; for a table
    or dp-sgd, it depends on the task)."""
    lr_schedule: choices.LrScheduleName | str | Mapping[str, Any] | None
    """How the learning rate changes by round: constant, exponential:decay=0.99, step:every=30,decay=0.1,
    inverse-sqrt or cosine. Each takes warmup=ROUNDS. Default: 'constant'."""
    weight_decay: float | None
    """The weight decay, as torch.optim applies it (default: the optimiser's own, which is 0.01 for adamw,
    and 0 for sgd and adam)."""
    clip_grad: float | Literal["none"] | None
    """The largest norm of a step's gradient, as in `clip_grad_norm_`."""
    privacy: choices.PrivacyName | str | Mapping[str, Any] | None
    """Differential privacy: dp-sgd:epsilon=3 protects each row or group, and gaussian:epsilon=8 each whole
    client. Both also take noise=1.1,clip=1,delta=1e-5,accountant=rdp. Default: 'none'."""
    seed: int | None
    """The seed for the partition, the held-out rows, the initial weights, the cohorts and the batches.
    Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """The device: auto, cpu or cuda. Default: 'auto'."""
    dtype: Literal["float32", "float64"] | None
    """The type of the weights: float32 (default) or float64."""
    precision: Literal["full", "bf16"] | None
    """The precision of the products in training: full, or bf16 for bfloat16. Default: 'full'."""
    executor: Literal["auto", "reference"] | None
    """With auto, the cohort trains together, on widefed's kernels. With reference, clients train one at a
    time in plain PyTorch. Default: 'auto'."""
    chunk_size: int | None
    """The number of clients that train at once (default: chosen from the shapes)."""


class DeploySettings(_SharedSettings, total=False):
    """The settings of `deploy`."""

    data: choices.DataName | PathLike | None
    """The data: digits, mnist, fashion-mnist, cifar10, cifar100, femnist, shakespeare; a generated
    problem, quadratic:L=1,sigma=1,zeta=1 or logistic; or the path of a table (CSV, TSV, Parquet, xlsx), a
    folder with a table for each client, an .npz file, IDX files, a folder of images, or LEAF's JSON.
    Default: 'digits'."""
    augment: choices.AugmentName | PathLike | Mapping[str, Any] | None
    """Random changes to training images: flip, crop:pad=4 or cutout:size=8; several joined, as in
    crop+flip:pad=4; or your own function as file.py:name."""
    model: choices.ModelName | PathLike | None
    """The model: linear, mlp1, mlp2, cnn1, cnn2, lenet, resnet1, resnet2, resnet18:norm=group, resnet20,
    lstm, wide:width=1000, wide-mlp:width=256,depth=3, wide-cnn, residual:depth=8, neural-ode; a pretrained
    one as hf:NAME or timm:NAME; or your own as file.py:name or package.module:name. Default: 'mlp1'."""
    loss: choices.LossName | PathLike | None
    """The loss: cross-entropy, binary-cross-entropy, mse, or your own as file.py:name (default: chosen
    from the task)."""
    algorithm: choices.AlgorithmName | PathLike | Mapping[str, Any] | Algorithm | None
    """The algorithm, or strategy: fedavg, fedsgd, fedprox:mu=0.01, scaffold, fednova, feddyn:alpha=0.1,
    fedavgm, fedadam, fedyogi, fedadagrad, best-client, fedper, fedrep, fedbn, ditto:lam=0.1, moon, fedlc,
    power-of-choice, fedbuff, newton:l2=0.0001, newton-offsets or gossip:topology=ring,tracking=false;
    several joined, as in fedprox+fedadam; or your own as file.py:name. Default: 'fedavg'."""
    optimizer: choices.OptimizerName | str | Mapping[str, Any] | None
    """The clients' optimiser: sgd, sgd:momentum=0.9, adam, adamw, or another class of torch.optim in lower
    case, as in rmsprop:alpha=0.9. Default: 'sgd'."""
    public: PathLike | None
    """Rows that are not secret, in the format of data, to take scaling, categories and classes from."""


class CompareSettings(_SharedSettings, total=False):
    """The settings of `compare`."""

    data: choices.DataName | PathLike | Data | None
    """The data: digits, mnist, fashion-mnist, cifar10, cifar100, femnist, shakespeare; a generated
    problem, quadratic:L=1,sigma=1,zeta=1 or logistic; or the path of a table (CSV, TSV, Parquet, xlsx), a
    folder with a table for each client, an .npz file, IDX files, a folder of images, or LEAF's JSON. It
    can also be a DataFrame; a list or dict with an (inputs, targets) pair or a Dataset for each client;
    one such entry, to be partitioned; or Flower's partitions. Default: 'digits'."""
    test: PathLike | Examples | None
    """A test set, in the format of data. It can also be a DataFrame, an (inputs, targets) pair or a
    Dataset."""
    test_clients: float | None
    """The share of whole clients that never train, and are scored apart. Default: 0.0."""
    partition: choices.PartitionName | PathLike | Mapping[str, Any] | None
    """How rows are partitioned among clients: iid (default), shards:per_client=2, labels:per_client=2,
    dominant:share=0.8, dirichlet:alpha=0.5, unbalanced:ratio=100, power-law:per_client=2,
    features:strength=1, natural (the data's own writers or roles), or a run's partition.csv."""
    partition_seed: int | None
    """A seed that keeps the partition fixed while seed varies (default: seed)."""
    augment: choices.AugmentName | PathLike | Mapping[str, Any] | Augment | None
    """Random changes to training images: flip, crop:pad=4 or cutout:size=8; several joined, as in
    crop+flip:pad=4; or your own function as file.py:name. It can also be a function of one client's batch
    of inputs."""
    text: str | float | Sequence[str | float] | None
    """The column, or pair of columns, that a text model reads (default: inferred)."""
    max_length: int | None
    """The number of tokens that texts are cut to (default: the model's limit)."""
    model: choices.ModelName | PathLike | Model | None
    """The model: linear, mlp1, mlp2, cnn1, cnn2, lenet, resnet1, resnet2, resnet18:norm=group, resnet20,
    lstm, wide:width=1000, wide-mlp:width=256,depth=3, wide-cnn, residual:depth=8, neural-ode; a pretrained
    one as hf:NAME or timm:NAME; or your own as file.py:name or package.module:name. It can also be an
    nn.Module, which is left untouched. Default: 'mlp1'."""
    lora: str | Mapping[str, Any] | None
    """Freeze the model, and train low-rank adapters and the head: rank=8,alpha=16."""
    freeze: choices.FreezeName | str | Sequence[str] | None
    """The parts that do not train: backbone (all but the head), or submodules, as in a,b."""
    loss: choices.LossName | PathLike | Loss | None
    """The loss: cross-entropy, binary-cross-entropy, mse, or your own as file.py:name (default: chosen
    from the task). It can also be a function from (output, target) to the mean loss."""
    algorithm: choices.AlgorithmName | PathLike | Mapping[str, Any] | Algorithm | None
    """The algorithm, or strategy: fedavg, fedsgd, fedprox:mu=0.01, scaffold, fednova, feddyn:alpha=0.1,
    fedavgm, fedadam, fedyogi, fedadagrad, best-client, fedper, fedrep, fedbn, ditto:lam=0.1, moon, fedlc,
    power-of-choice, fedbuff, newton:l2=0.0001, newton-offsets or gossip:topology=ring,tracking=false;
    several joined, as in fedprox+fedadam; or your own as file.py:name. It can also be a class or an object
    that extends `widefed.algorithms.FedAvg`. Default: 'fedavg'."""
    metrics: choices.MetricsName | str | Sequence[str] | Metrics | None
    """Further scores on held-out rows: f1, auroc, top5, perplexity, balanced_accuracy or r2, as in a,b. It
    can also be a dict of named functions of a whole set's outputs and targets."""
    log: choices.LogName | str | Sequence[str] | None
    """Where else to record the metrics: tensorboard, mlflow or wandb, as in a,b."""
    watch: bool | None
    """Record client drift, the shadow sequence's loss and the gradient's norm, beside their bounds.
    Default: False."""
    optimizer: choices.OptimizerName | str | Mapping[str, Any] | Optimizer | None
    """The clients' optimiser: sgd, sgd:momentum=0.9, adam, adamw, or another class of torch.optim in lower
    case, as in rmsprop:alpha=0.9. It can also be a class of torch.optim, or a function from parameters to
    an optimiser. Default: 'sgd'."""
    compress: choices.CompressName | str | Mapping[str, Any] | None
    """The compression of updates: none, topk:fraction=0.01, randk:fraction=0.01 or quantize:bits=8.
    Default: 'none'."""
    finetune: int | None
    """The epochs for which each client fine-tunes the final model. Default: 0."""
    public: PathLike | Table | None
    """Rows that are not secret, in the format of data, to take scaling, categories and classes from. It
    can also be a DataFrame or a Hugging Face Dataset."""
    faults: choices.FaultsName | str | Mapping[str, Any] | None
    """What faulty clients do: label-flip, sign-flip:scale=1 or noise:deviation=1. Add share=0.2 of all
    clients, or per_round=2 of each cohort. Default: 'none'."""
    client_dropout: float | None
    """The probability that a sampled client never replies. Default: 0.0."""
    speed: choices.SpeedName | str | float | Iterable[float] | Mapping[str, Any] | None
    """A client's examples per second, on a simulated clock: a number, a list with one for each client,
    lognormal:median=1000,sigma=1 or uniform:low=100,high=1000."""
    bandwidth: choices.BandwidthName | str | float | Iterable[float] | Mapping[str, Any] | None
    """A client's bytes per second in each direction, written like speed."""
    work_factor: choices.WorkFactorName | str | float | Iterable[float] | Mapping[str, Any] | None
    """A factor for a client's number of steps, written like speed."""
    deadline: float | None
    """The simulated seconds that the server waits for a client."""
    straggler_share: float | None
    """The share of each cohort, drawn anew in each round, that has time for only a random part of its
    local work."""
    stragglers: Literal["drop", "partial"] | None
    """With drop (default), a client that misses the deadline or is among straggler_share is ignored. With
    partial, it takes fewer steps."""


class RunSettings(CompareSettings, total=False):
    """The settings of `run`, `sweep`, `compare`, `advise` and `audit`, as the type of a dict."""

    keep: Literal["last", "best", "lowest-loss"] | None
    """The model that a run ends with: the last, the best on the validation rows, or the one with the
    lowest-loss there, which is the default for a table unless rounds is set. Default: 'last'."""
    patience: int | Literal["none"] | None
    """The evaluations without a gain on the validation rows after which a run stops."""
