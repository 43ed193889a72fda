"""freeze and lora on ordinary modules, against the same training written out in plain PyTorch."""

import copy
import sys
from collections import OrderedDict

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

from widefed.errors import InputError
from widefed.models.head import head_names
from widefed.setup.adaptation import adapted

DATA = random_clients([8])
STEPS = {"data": DATA, "batch_size": "full", "local_steps": 3, "lr": 0.3, "executor": "reference"}


def network():
    def layers():
        return nn.Linear(6, 5), nn.Dropout(0.5), nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    return nn.Sequential(*seeded(layers)).double()


def descend(outputs_of, parameters):
    ((inputs, labels),) = DATA
    optimizer = torch.optim.SGD(parameters, STEPS["lr"])
    for _ in range(STEPS["local_steps"]):
        optimizer.zero_grad()
        F.cross_entropy(outputs_of(inputs), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("freeze", ["backbone", ["0", "1", "2", "3"]])
def test_a_frozen_backbone_trains_in_evaluation_mode(freeze, training):
    given, expected = network().train(training), network().eval()
    descend(expected, expected[4].parameters())
    assert_same_model(run(model=given, freeze=freeze, **STEPS).model, expected, 1e-12)
    assert all(each.requires_grad for each in given.parameters())


def test_the_dropout_before_the_head_still_trains():
    model = adapted(nn.Sequential(nn.Linear(6, 5), nn.Dropout(), nn.Linear(5, 3)), None, "backbone")
    assert [layer.training for layer in model] == [False, True, True]


def test_lora_works_beside_a_torchao_that_peft_finds_too_old(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    (tmp_path / "torchao.py").touch()
    (tmp_path / "torchao-0.10.0.dist-info").mkdir()
    (tmp_path / "torchao-0.10.0.dist-info" / "METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    peft.import_utils.is_torchao_available.cache_clear()
    imported = sys.modules.get("torchao", "not yet")
    model = run(model=network(), lora="rank=2,targets=2", **STEPS).model
    assert model.get_base_model()[2].lora_B["default"].weight.any()
    assert sys.modules.get("torchao", "not yet") is imported


def test_lora_trains_low_rank_terms_and_the_head():
    pytest.importorskip("peft")
    given = network()
    given[1].p = 0
    settings = {"model": given, "lora": "rank=2,alpha=6,targets=2", **STEPS}
    first = run(**settings | {"lr": 0}).model.get_base_model()[2]
    down, up = (
        each["default"].weight.detach().clone().requires_grad_() for each in (first.lora_A, first.lora_B)
    )
    expected = copy.deepcopy(given).eval()

    def outputs_of(inputs):
        hidden = expected[0](inputs)
        return expected[3:](expected[2](hidden) + 6 / 2 * hidden @ down.T @ up.T)

    descend(outputs_of, [down, up, *expected[4].parameters()])
    result = run(**settings)
    assert result.settings["lora"] == "rank=2,alpha=6.0,dropout=0.0,targets=2"
    assert up.any()
    torch.testing.assert_close(result.model.eval()(DATA[0][0]), outputs_of(DATA[0][0]), rtol=0, atol=1e-12)


def test_pytorchs_fused_encoder_does_not_skip_the_adapters():
    pytest.importorskip("peft")
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = adapted(nn.Sequential(encoder, nn.Flatten(), nn.Linear(12, 2)), "rank=2", None).eval()
    nn.init.normal_(encoder.linear1.lora_B["default"].weight)
    inputs = torch.randn(2, 3, 4)
    with torch.no_grad():
        evaluated = model(inputs)
    torch.testing.assert_close(evaluated, model(inputs))


def test_a_head_whose_name_ends_another_layers_is_the_only_one_that_trains():
    pytest.importorskip("peft")
    model = nn.Sequential(nn.Sequential(nn.ReLU(), nn.Linear(6, 5)), nn.Linear(5, 3))
    names = [name for name, each in adapted(model, "rank=1", None).named_parameters() if each.requires_grad]
    assert [name for name in names if "lora_" not in name] == [
        "base_model.model.1.weight",
        "base_model.model.1.bias",
    ]


def test_a_head_that_is_tied_to_the_embedding_stays_frozen():
    pytest.importorskip("peft")
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    trained = run(
        model=model, data=[(torch.arange(7), torch.arange(7))], lora="rank=1", executor="reference"
    ).model
    assert all(each.requires_grad == ("lora_" in name) for name, each in trained.named_parameters())


def test_the_head_is_the_named_child_or_the_last_layer():
    layers = OrderedDict(head=nn.Linear(2, 2), body=nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    assert head_names(nn.Sequential(layers)) == ["head"]
    assert head_names(nn.Sequential(*layers.values())) == ["1.0"]


class OutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.first = nn.Linear(4, 3), nn.Linear(6, 4)

    def forward(self, inputs):
        return self.out(self.first(inputs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "backbon"}, "Did you mean 'backbone'"),
        ({"freeze": "1,3"}, "nothing to train"),
        ({"freeze": ""}, "names nothing"),
        ({"freeze": "backbone", "model": "linear"}, "only a head"),
        ({"freeze": "backbone", "model": OutOfOrder()}, "last layer to run is out"),
        ({"lora": "8"}, "Write it as rank=8"),
        ({"lora": "r=8"}, "lora parameter 'r'"),
        ({"lora": "rank=0"}, "rank should be greater"),
        ({"lora": "targets=query"}, "layer for lora to adapt 'query'"),
        ({"lora": "rank=2", "model": "linear"}, "this model has none"),
        ({"lora": "rank=2", "freeze": "backbone"}, "Leave freeze out"),
        ({"lora": "rank=2", "start": "independent"}, "Leave start out"),
    ],
)
def test_refusals(settings, message):
    if "lora" in settings:
        pytest.importorskip("peft")
    with pytest.raises(InputError, match=message):
        run(data=DATA, **settings)
