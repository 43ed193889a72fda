"""The mathematics of a round, on tensors. Nothing here reads files or prints.

An algorithm of your own extends `FedAvg`, or any of the others.
"""

from widefed.algorithms.drift import FedDyn, FedNova, FedProx, Scaffold
from widefed.algorithms.fedavg import FedAvg, FedSGD
from widefed.algorithms.participation import BestClient, FedBuff
from widefed.algorithms.personal import Ditto, FedBN, FedPer
from widefed.algorithms.server_optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from widefed.algorithms.views import Client, Server

__all__ = [
    "BestClient",
    "Client",
    "Ditto",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedBuff",
    "FedDyn",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedSGD",
    "FedYogi",
    "Scaffold",
    "Server",
]
