"""A container that each pass refills is not state, but state that is kept in a container is refused."""

import functools
from collections import OrderedDict

import pytest
import torch
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from torch import nn

import widefed

CLIENTS = random_clients([20, 12])


class Net(nn.Module):
    def __init__(self, use, held):
        super().__init__()
        self.first, self.last, self.use, self.held = nn.Linear(6, 8), nn.Linear(8, 3), use, held

    def forward(self, inputs):
        return self.last(self.use(self, self.first(inputs)))


def by_layer(net, features):
    net.held[net.first] = features
    return net.held[net.first]


def by_name(net, features):
    net.held["a"], net.held["b"] = features, features.relu()
    return sum(net.held.values())


def refilled(net, features):
    del net.held[:]
    net.held.extend([features, features.relu()])
    return sum(net.held)


def appended(net, features):
    net.held.append(features)
    return net.held[-1]


@pytest.mark.parametrize(
    ("use", "held"), [(by_layer, dict), (by_name, dict), (refilled, list), (appended, list)]
)
def test_features_that_are_collected_in_a_container(use, held):
    assert_agrees_with_reference(model=seeded(lambda: Net(use, held())), data=CLIENTS)


def running_maximum(net, features):
    net.held[0] = torch.maximum(net.held[0], features.detach().max())
    return features / net.held[0]


def previous_batch(net, features):
    before, net.held[0] = net.held[0], features.detach().mean()
    return features - before


@functools.lru_cache
def shared_mean(size):
    return torch.zeros(size)


def in_a_cache(net, features):
    return features - shared_mean(8).lerp_(features.detach().float().mean(0), 0.5)


@pytest.mark.parametrize("use", [running_maximum, previous_batch, in_a_cache])
def test_state_in_a_container_or_a_cache_is_refused(use):
    with pytest.raises(widefed.InputError, match=r"(held|shared_mean).*register_buffer"):
        run(model=seeded(lambda: Net(use, [torch.tensor(0.1)])), data=CLIENTS)


class OnDemand(OrderedDict):
    def keys(self):
        return ["missing"]

    def __iter__(self):
        return iter(self.keys())

    def __getitem__(self, key):
        raise ImportError(key)


REGISTRY = OnDemand()


def test_a_dict_that_loads_its_entries_on_demand_is_left_alone():
    model = seeded(lambda: Net(lambda net, features: features * (REGISTRY is not None), None))
    assert_agrees_with_reference(model=model, data=CLIENTS)
