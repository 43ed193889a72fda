"""Parts of a model that the user left in evaluation mode, against a loop in plain PyTorch."""

import copy

import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

((X, Y),) = random_clients([16])


def network():
    norms = nn.BatchNorm1d(5), nn.Sequential(nn.Dropout(), nn.Softplus(), nn.BatchNorm1d(5, affine=False))
    backbone = nn.Sequential(nn.Linear(6, 5), *norms)
    return nn.Sequential(backbone, nn.Linear(5, 4), nn.BatchNorm1d(4)).double()


def frozen_backbone(net):
    net[0].requires_grad_(False).eval()
    return net, [net[0]]


def wholly_in_eval(net):
    net[0].requires_grad_(False)
    return net.eval(), [net[0]]


def flat_with_a_new_head(net):
    del net[0][2][0]
    net[0].requires_grad_(False).eval()
    return nn.Sequential(*net[0][:2], *net[0][2], *net[1:]).eval(), [net[0][1], net[0][2][1]]


def single_layers_in_eval(net):
    return net, [net[0][1].eval(), net[0][2][0].eval()]


def frozen_in_train_mode(net):
    del net[0][2][0]
    net[0].requires_grad_(False)
    return net, []


def pretrained_and_fine_tuned(net):
    del net[0][2][0]
    return nn.Sequential(*net.eval(), nn.Linear(4, 3).double()), []


class KeepsItsBackboneInEval(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()


def overrides_train(net):
    return KeepsItsBackboneInEval(*net), [net[0]]


@pytest.mark.parametrize(
    "arrange",
    [
        *(frozen_backbone, wholly_in_eval, flat_with_a_new_head, single_layers_in_eval),
        *(frozen_in_train_mode, pretrained_and_fine_tuned, overrides_train),
    ],
)
def test_training_uses_the_modes_that_the_user_meant(arrange, executor):
    net, in_eval = arrange(seeded(network))
    result = run(model=net, data=[(X, Y)], batch_size=16, local_steps=3, lr=0.1, executor=executor)
    plain, in_eval = copy.deepcopy((net, in_eval))
    plain.train()
    for part in in_eval:
        part.eval()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(plain(X), Y).backward()
        optimizer.step()
    assert_same_model(result.model, plain, 1e-10)
    assert [each.training for each in result.model.modules()] == [each.training for each in net.modules()]


def test_a_frozen_backbones_statistics_keep_their_bits_over_several_clients():
    net, _ = frozen_backbone(seeded(network))
    net[0][1].running_mean += 0.1
    result = run(model=net, data=random_clients([7, 12, 30]), rounds=3, watch=True)
    assert_same_model(result.model[0], net[0])


class LinearProbe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).eval()
        self.head = nn.Linear(6, 3)

    def forward(self, inputs):
        with torch.no_grad():
            features = self.backbone(inputs)
        return self.head(features)


def test_a_backbone_under_no_grad_keeps_its_mode():
    result = assert_agrees_with_reference(model=seeded(LinearProbe), data=random_clients([20, 12]))
    assert not result.model.backbone[1].running_mean.any()
