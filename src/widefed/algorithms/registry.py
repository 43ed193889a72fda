"""The built-in algorithms and aggregators by name, and algorithms joined, as in fedprox+fedadam."""

import dataclasses
import functools
import importlib
import itertools
import pkgutil
from collections.abc import Collection, Iterator, Sequence

from widefed import algorithms
from widefed.algorithms.aggregation import Aggregator, Mean
from widefed.algorithms.fedavg import FUNCTIONS, FedAvg
from widefed.algorithms.neurons import Barycentre, Mixture
from widefed.algorithms.robust import GeometricMedian, Krum, Median, TrimmedMean
from widefed.errors import InputError, unknown
from widefed.parts import by_name


def algorithms_in_package() -> Iterator[type[FedAvg]]:
    """Every subclass of FedAvg in this package that sets `name`, so that a new one needs no list edited."""
    for module in pkgutil.iter_modules(algorithms.__path__, "widefed.algorithms."):
        for value in list(vars(importlib.import_module(module.name)).values()):
            if isinstance(value, type) and issubclass(value, FedAvg) and "name" in vars(value):
                yield value


ALGORITHMS = dict(sorted(by_name(*algorithms_in_package()).items()))
AGGREGATORS: dict[str, type[Aggregator]] = by_name(
    Mean, Median, TrimmedMean, Krum, GeometricMedian, Mixture, Barycentre
)
DECIDES = {
    "correction": "the clients' objective",
    "server_update": "the server's step",
    "kept_local": "what stays on a client",
}


@functools.cache
def built_in(name: str) -> type[FedAvg]:
    names = [each.strip() for each in name.split("+")]
    for each in names:
        if each not in ALGORITHMS:
            raise unknown("algorithm", each, ALGORITHMS)
    members = [ALGORITHMS[each] for each in dict.fromkeys(names) if each != FedAvg.name] or [FedAvg]
    return members[0] if len(members) == 1 else _joined(members)


def require_joinable(members: Sequence[type[FedAvg]], settled: Collection[str] = ()) -> None:
    """No two may replace the same function, unless a class that extends both has `settled` it."""
    for first, second in itertools.combinations(members, 2):
        for function in sorted(set(FUNCTIONS) - set(settled), key=lambda each: (each not in DECIDES, each)):
            if first().has_own(function) and second().has_own(function):
                what = DECIDES.get(function, function)
                raise InputError(f"{first.name} and {second.name} cannot be joined: both decide {what}.")
    if algorithms.FedNova in members and algorithms.FedProx in members:
        raise InputError(
            "fednova and fedprox cannot be joined: fednova's step counts leave out the proximal term."
        )


def _joined(members: Sequence[type[FedAvg]]) -> type[FedAvg]:
    """A class that inherits from each."""
    require_joinable(members)
    namespace = {"name": "+".join(member.name for member in members)}
    return dataclasses.make_dataclass("Joined", [], bases=tuple(members), namespace=namespace, frozen=True)
