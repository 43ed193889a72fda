"""The mathematics of a round, on tensors. Nothing here reads files or prints.

An algorithm of your own extends `FedAvg`, or any of the others.
"""

from widefed.algorithms.candidates import Candidates
from widefed.algorithms.drift import FedDyn, FedNova, FedProx, Scaffold
from widefed.algorithms.fedavg import FedAvg, FedSGD
from widefed.algorithms.gossip import Gossip
from widefed.algorithms.layers import last_layer, outputs_and_features
from widefed.algorithms.local_client import LocalClient
from widefed.algorithms.newton import Newton, NewtonWithOffsets
from widefed.algorithms.objectives import MOON, FedLC
from widefed.algorithms.participation import BestClient, FedBuff
from widefed.algorithms.personal import Ditto, FedBN, FedPer, FedRep
from widefed.algorithms.selection import PowerOfChoice
from widefed.algorithms.server_optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from widefed.algorithms.views import Client, Server

__all__ = [
    "MOON",
    "BestClient",
    "Candidates",
    "Client",
    "Ditto",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedBuff",
    "FedDyn",
    "FedLC",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedRep",
    "FedSGD",
    "FedYogi",
    "Gossip",
    "LocalClient",
    "Newton",
    "NewtonWithOffsets",
    "PowerOfChoice",
    "Scaffold",
    "Server",
    "last_layer",
    "outputs_and_features",
]
