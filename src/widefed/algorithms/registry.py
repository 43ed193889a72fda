"""The built-in algorithms and aggregators by name, and algorithms joined, as in fedprox+fedadam."""

import dataclasses
import functools
import importlib
import itertools
import pkgutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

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
    "loss": "the clients' loss",
    "select": "who takes part",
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
    if len(members) > 1 and any(issubclass(each, algorithms.Newton) for each in members):
        raise InputError("newton cannot be joined with another algorithm: it decides the whole round.")
    if algorithms.Gossip in members and algorithms.FedBuff in members:
        raise InputError("gossip and fedbuff cannot be joined: both decide who sends to whom, and when.")
    if algorithms.FedNova in members and algorithms.FedProx in members:
        raise InputError(
            "fednova and fedprox cannot be joined: fednova's step counts leave out the proximal term."
        )
    if algorithms.FedRep in members:
        for other in members:
            if other().has_own("correction"):
                raise InputError(
                    f"fedrep and {other.name} cannot be joined: its correction would move the part that "
                    f"fedrep freezes. Use {other.name}+fedper."
                )
        if algorithms.FedNova in members:
            raise InputError(
                "fedrep and fednova cannot be joined: fednova's step counts include the steps of the head."
            )


def shared_parameters(members: Sequence[type[FedAvg]]) -> list[str]:
    """The names of the parameters that several of them have."""
    counts = Counter(field.name for member in members for field in dataclasses.fields(member))
    return [name for name, count in counts.items() if count > 1]


def _joined(members: Sequence[type[FedAvg]]) -> type[FedAvg]:
    """A class that inherits from each. A parameter that several have takes a prefix, as in fedprox_mu."""
    require_joinable(members)
    shared = shared_parameters(members)
    namespace: dict[str, Any] = {"name": "+".join(member.name for member in members)}
    fields: list[Any] = [(name, ClassVar) for name in shared]
    for member in members:
        own = dataclasses.fields(member)
        names = {
            each.name: f"{member.name}_{each.name}" if each.name in shared else each.name for each in own
        }
        if renamed := [(names[each.name], each.type, each.default) for each in own if each.name in shared]:
            fields += renamed
            namespace |= {
                name: _delegated(member, name, names) for name in filter(member().has_own, FUNCTIONS)
            }
    return dataclasses.make_dataclass(
        "Joined", fields, bases=tuple(members), namespace=namespace, frozen=True
    )


def _delegated(member: type[FedAvg], function: str, names: Mapping[str, str]) -> Callable[..., Any]:
    """A function of the joined class that calls `member`'s, with the parameters under their own names."""

    def call(joined: FedAvg, *arguments: Any) -> Any:
        alone = member(**{own: getattr(joined, name) for own, name in names.items()})
        return getattr(alone, function)(*arguments)

    return call
