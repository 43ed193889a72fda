"""Frozen parameters are held once, and what the user gets or gave stays the user's own."""

import torch
import zoo
from helpers import assert_same_model, random_clients, seeded
from torch.nn import functional as F

import widefed
from widefed.engine.learner import Learner
from widefed.engine.stacked.slots import Slots

CLIENTS = random_clients([12, 9])


def address(module, layer="b"):
    return module.get_submodule(layer).weight.data_ptr()


def test_a_learners_copies_share_frozen_parameters_and_no_others():
    learner = Learner(seeded(zoo.frozen), F.cross_entropy)
    same, doubled = learner.converted(torch.float32), learner.converted(torch.float64)
    modules = [learner.template, learner.module, same.template, same.module]
    assert len({address(each) for each in modules}) == 1
    assert len({address(each, "a") for each in modules}) == 4
    assert address(doubled.template) == address(doubled.module)
    assert (doubled.module.b.weight.dtype, learner.module.b.weight.dtype) == (torch.float64, torch.float32)


def test_tied_frozen_parameters_stay_tied():
    net = seeded(zoo.tied)
    net.a.requires_grad_(False)
    module = Learner(net, F.cross_entropy).module
    assert module.a.weight is module.b.weight


def test_learners_share_only_the_frozen_parameters_that_are_equal():
    first, same, other = (Learner(seeded(zoo.frozen, seed), F.cross_entropy) for seed in (0, 0, 1))
    for each in (same, other):
        each.share_frozen_with(first)
    assert address(same.template) == address(same.module) == address(first.module)
    assert address(same.module, "a") != address(first.module, "a")
    assert_same_model(other.module, seeded(zoo.frozen, 1))


def test_a_sweep_holds_frozen_parameters_once_and_each_result_owns_its_model(monkeypatch, level):
    learners, stacks, export, create = [], [], Learner.export, Slots.__init__
    monkeypatch.setattr(
        Learner, "export", lambda *call, **kw: learners.append(call[0]) or export(*call, **kw)
    )
    monkeypatch.setattr(Slots, "__init__", lambda *call, **kw: stacks.append(call[0]) or create(*call, **kw))
    net = seeded(zoo.frozen)
    job = {"model": net, "data": CLIENTS, "rounds": 2, "device": "cpu", "progress": False}
    # Runs that differ only in their learning rate would share one learner.
    first, *others = (each.model for each in widefed.sweep(**job, vary={"seed": [0, 1, 2]}).results)
    assert len(set(learners)) == 3
    (shared,) = {address(module) for each in learners for module in (each.template, each.module)}
    assert shared not in {address(each) for each in (net, first, *others)}
    assert stacks[0].flat_weights(slice(1)).shape[1] == 42 + 21  # Only `a` and `head` are stacked.
    first.b.weight.zero_()
    for model in (net, *others, learners[0].module):
        assert torch.equal(model.b.weight, seeded(zoo.frozen).b.weight)
