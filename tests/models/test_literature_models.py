"""LeNet, the ResNets and the LSTM, against published sizes, torchvision and plain PyTorch."""

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn

import widefed
from widefed.errors import InputError
from widefed.models.builtin import architecture, spelled_out

pytestmark = pytest.mark.usefixtures("without_reports")
CIFAR = (3, 32, 32)
SMALL_LSTM = "lstm:hidden=5,layers=1"


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "parameters"),
    [
        ("lenet", CIFAR, 10, 62_006),
        ("lenet", (1, 28, 28), 10, 61_706),
        ("lenet:projection=256", CIFAR, 10, 62_006 - 850 + 85 * 84 + 85 * 256 + 257 * 10),
        ("resnet18", CIFAR, 10, 11_173_962),
        ("resnet18:norm=group", CIFAR, 100, 11_220_132),
        ("resnet18", (3, 224, 224), 1000, 11_689_512),
        ("resnet20", CIFAR, 10, 272_474),
        ("lstm:vocabulary=80", (80,), 80, 819_920),
    ],
)
def test_parameter_counts(name, shape, outputs, parameters):
    with torch.device("meta"):
        assert sum(each.numel() for each in architecture(name)(shape, outputs).parameters()) == parameters


def test_resnet18_computes_what_torchvisions_does_with_its_weights():
    theirs = pytest.importorskip("torchvision").models.resnet18(
        num_classes=7, norm_layer=lambda channels: nn.GroupNorm(4, channels)
    )
    with torch.device("meta"):
        ours = architecture("resnet18:norm=group,groups=4,stem=imagenet")(CIFAR, 7)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    images = seeded(lambda: torch.randn(2, 3, 40, 40))
    torch.testing.assert_close(ours(images), theirs(images))


def test_lenet_takes_every_size_of_image():
    with torch.device("meta"):
        for side in range(4, 36):
            assert architecture("lenet")((2, side, 33), 3)(torch.zeros(1, 2, side, 33)).shape == (1, 3)


def test_a_spelled_name_reads_back():
    for name in ("lenet", "resnet20", "resnet20:norm=group"):
        assert architecture(spelled_out(name)) == architecture(name)
    assert spelled_out("resnet20:norm=group") == "resnet20:norm=group,groups=2"


def test_the_lstm_reads_each_rows_last_real_token():
    model = seeded(lambda: architecture("lstm:vocabulary=9,hidden=5")((6,), 3))
    tokens, lengths = seeded(lambda: torch.randint(9, (4, 6))), torch.tensor([1, 6, 3, 4])
    alone = torch.cat([model(row[None, :length]) for row, length in zip(tokens, lengths, strict=True)])
    torch.testing.assert_close(model(tokens, (torch.arange(6) < lengths[:, None]).long()), alone)


def token_clients(every_step=False):
    tokens = torch.arange(48).view(2, 6, 4) % 7
    return [(each, (each + 1) % 7 if every_step else each[:, -1] % 3) for each in tokens]


@pytest.mark.parametrize(
    ("data", "spelled"),
    [
        (token_clients(), "lstm:vocabulary=7,embedding=8,hidden=5,layers=1,readout=last"),
        (token_clients(True), "lstm:vocabulary=7,embedding=8,hidden=5,layers=1,readout=every"),
        (random_clients([5, 4], (4, 2)), "lstm:hidden=5,layers=1,readout=last"),
    ],
)
def test_the_lstm_is_sized_from_the_data_and_is_rebuilt_from_its_name(data, spelled, tmp_path):
    result = run(model=SMALL_LSTM, data=data, out=tmp_path / "run", executor="reference")
    assert result.settings["model"] == spelled
    assert_same_model(widefed.load(tmp_path / "run").model, result.model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet20:groups=2"}, "groups applies only to norm=group"),
        ({"model": "resnet20:norm=group,groups=3"}, "groups must divide 16"),
        ({"model": "resnet18", "data": random_clients([4])}, "needs images"),
        ({"model": "lenet", "data": random_clients([4])}, "needs images"),
        ({"model": "lstm", "data": random_clients([4])}, "lstm needs texts"),
        ({"model": "mlp1", "data": [({"x": x}, y) for x, y in token_clients()]}, "takes one tensor"),
        ({"model": "lstm:embedding=3", "data": random_clients([4], (3, 2))}, "apply to tokens"),
        ({"model": "lstm:vocabulary=6", "data": token_clients()}, "the data need 7"),
        ({"model": "lstm", "data": [(x - 1, y) for x, y in token_clients()]}, "count from 0"),
    ],
)
def test_what_does_not_suit_a_model_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)
