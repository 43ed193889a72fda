"""The built-in names that settings take. This loads without PyTorch.

`make keywords` writes this file. Do not edit it.
"""

from typing import Literal

DataName = Literal[
    "digits",
    "mnist",
    "fashion-mnist",
    "cifar10",
    "cifar100",
    "femnist",
    "shakespeare",
    "quadratic",
    "logistic",
]
PartitionName = Literal[
    "iid", "shards", "labels", "dominant", "dirichlet", "unbalanced", "power-law", "features", "natural"
]
AugmentName = Literal["flip", "crop", "cutout"]
ModelName = Literal[
    "linear",
    "mlp1",
    "mlp2",
    "cnn1",
    "cnn2",
    "resnet1",
    "resnet2",
    "lenet",
    "resnet18",
    "resnet20",
    "lstm",
    "wide",
    "wide-mlp",
    "wide-cnn",
    "residual",
    "neural-ode",
]
InitName = Literal[
    "default",
    "normal",
    "truncated-normal",
    "uniform",
    "xavier-uniform",
    "xavier-normal",
    "kaiming-uniform",
    "kaiming-normal",
    "orthogonal",
]
FreezeName = Literal["backbone"]
LossName = Literal["cross-entropy", "binary-cross-entropy", "mse"]
AlgorithmName = Literal[
    "best-client",
    "ditto",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedbn",
    "fedbuff",
    "feddyn",
    "fedlc",
    "fednova",
    "fedper",
    "fedprox",
    "fedrep",
    "fedsgd",
    "fedyogi",
    "gossip",
    "moon",
    "newton",
    "newton-offsets",
    "power-of-choice",
    "scaffold",
]
AggregateName = Literal["mean", "median", "trimmed-mean", "krum", "geometric-median", "mixture", "barycentre"]
MetricsName = Literal["f1", "auroc", "top5", "perplexity", "balanced_accuracy", "r2"]
LogName = Literal["tensorboard", "mlflow", "wandb"]
OptimizerName = Literal["sgd", "adam", "adamw"]
LrScheduleName = Literal["constant", "exponential", "step", "inverse-sqrt", "cosine"]
CompressName = Literal["none", "topk", "randk", "quantize"]
PrivacyName = Literal["none", "gaussian", "dp-sgd"]
FaultsName = Literal["none", "label-flip", "sign-flip", "noise"]
SpeedName = Literal["uniform", "lognormal"]
BandwidthName = Literal["uniform", "lognormal"]
WorkFactorName = Literal["uniform", "lognormal"]
BUILT_IN_NAMES = {
    "data": DataName,
    "partition": PartitionName,
    "augment": AugmentName,
    "model": ModelName,
    "init": InitName,
    "freeze": FreezeName,
    "loss": LossName,
    "algorithm": AlgorithmName,
    "aggregate": AggregateName,
    "metrics": MetricsName,
    "log": LogName,
    "optimizer": OptimizerName,
    "lr_schedule": LrScheduleName,
    "compress": CompressName,
    "privacy": PrivacyName,
    "faults": FaultsName,
    "speed": SpeedName,
    "bandwidth": BandwidthName,
    "work_factor": WorkFactorName,
}
FlowExperiment = Literal[
    "trajectories",
    "teacher-student",
    "spurious-minima",
    "limit",
    "jko",
    "polar",
    "neural-ode",
    "lazy",
    "approximation",
    "federated",
    "activations",
    "rate-transfer",
    "deep-width",
]
PublishedExperiment = Literal["thesis", "lecture", "mcmahan", "wide", "rates", "gossip"]
