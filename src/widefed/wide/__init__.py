"""Wide two-layer networks as particles: risks, dynamics, the infinite-width limit and a certificate.

A risk, a dynamics and what is recorded are independent of each other. Leading axes are repeats, which run as
one batch.
"""

from widefed.models.depth import NeuralODE, ResidualNetwork
from widefed.models.two_layers import WideNetwork
from widefed.wide.certificate import Certificate, certify
from widefed.wide.circle import CircleDensities
from widefed.wide.distances import bounded_lipschitz, wasserstein
from widefed.wide.dynamics import JKO, Descent, Dynamics, Flow, PolarFlow
from widefed.wide.federated import (
    LazyLimit,
    LinearLimit,
    average,
    barycentre,
    lazy_limit,
    linear_limit,
    mixture,
    resample,
    wide_kernel,
)
from widefed.wide.kernels import population_risk, relu_kernel, tangent_kernel
from widefed.wide.network import Network
from widefed.wide.risks import DataRisk, Risk, SampledRisk, TeacherRisk
from widefed.wide.simulation import History, simulate

__all__ = [
    "JKO",
    "Certificate",
    "CircleDensities",
    "DataRisk",
    "Descent",
    "Dynamics",
    "Flow",
    "History",
    "LazyLimit",
    "LinearLimit",
    "Network",
    "NeuralODE",
    "PolarFlow",
    "ResidualNetwork",
    "Risk",
    "SampledRisk",
    "TeacherRisk",
    "WideNetwork",
    "average",
    "barycentre",
    "bounded_lipschitz",
    "certify",
    "lazy_limit",
    "linear_limit",
    "mixture",
    "population_risk",
    "relu_kernel",
    "resample",
    "simulate",
    "tangent_kernel",
    "wasserstein",
    "wide_kernel",
]
