"""Hugging Face's Datasets and Flower's partitions, against the same rows as tensors, tables or files."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_model, run, seeded
from PIL import Image
from torch import nn
from torch.nn import functional as F

import widefed

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("without_reports")
RNG = np.random.default_rng(0)
CLASSES = ["ship", "cat", "truck"]  # Not in alphabetical order.
PIXELS = RNG.integers(0, 256, (30, 6, 6, 3), np.uint8)
X = (torch.tensor(PIXELS).permute(0, 3, 1, 2).float() - 127.5) / 127.5
Y = torch.arange(30) % 3
TOKENS = [RNG.integers(1, 9, RNG.integers(1, 7)).tolist() for _ in range(30)]
PRIVACY = "gaussian:noise=1,clip=1"
JOB = {"model": "linear", "executor": "reference"}


def labelled(rows=range(30), labels=Y, **columns):
    dataset = datasets.Dataset.from_dict({**columns, "label": labels.tolist()})
    return dataset.cast_column("label", datasets.ClassLabel(names=CLASSES)).select(rows)


def pictures(rows=range(30), labels=Y, **columns):
    return labelled(rows, labels, img=[Image.fromarray(each) for each in PIXELS], **columns)


def as_tensors(batch):
    pixels = [torch.tensor(np.array(image)).permute(2, 0, 1) for image in batch["img"]]
    return {**batch, "img": [(each - 127.5) / 127.5 for each in pixels]}


def loss_on(result, rows):
    return pytest.approx(F.cross_entropy(result.model(X[rows]), Y[rows]).item(), rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pictures(index=range(30), file=["a"] * 30),
        lambda: pictures(range(29, -1, -1)).select(range(29, -1, -1)).with_format("torch"),
        lambda: pictures().with_transform(as_tensors),
        lambda: pictures().with_transform(lambda batch: batch),
        lambda: pictures().to_iterable_dataset(),
        lambda: labelled(x=X.tolist()),
        lambda: labelled(x=X.tolist()).cast_column("x", datasets.Array3D((3, 6, 6), "float32")),
    ],
)
def test_images_and_arrays_train_as_their_tensors_do(make):
    result = run(**JOB, data=make(), clients=3)
    assert_same_model(result.model, run(**JOB, data=(X, Y), clients=3).model)
    assert result.preprocessing.target.classes == tuple(CLASSES)


def test_images_are_resized_and_predicted_by_their_class_names():
    result = run(**JOB, data=pictures(), image_size=4, clients=2)
    small = np.stack([Image.fromarray(each).resize((4, 4), Image.Resampling.BILINEAR) for each in PIXELS])
    scores = result.model((torch.tensor(small).permute(0, 3, 1, 2) - 127.5) / 127.5)
    assert list(widefed.predict(result, pictures())["prediction"]) == [CLASSES[k] for k in scores.argmax(1)]


def test_under_privacy_a_clients_image_does_not_decide_the_size():
    odd = labelled(img=[Image.new("RGB", (9, 7))] * 30)
    result = run(**JOB, data=[pictures(), odd], test=pictures(), privacy=PRIVACY)
    assert result.preprocessing.inputs.shape == (3, 6, 6)


def test_labels_that_are_texts_are_numbered_alike_in_every_split():
    kinds = [["a", "b", "c"][label] for label in Y]
    data, test = pictures(kind=kinds), pictures([2, 5, 1], kind=kinds)
    result = run(**JOB, data=data, test=test, target="kind")
    assert result.metrics["test_loss"].iloc[-1] == loss_on(result, [2, 5, 1])


def test_three_splits_train_validate_and_test_and_resume(tmp_path):
    rows = {"train": range(18), "validation": range(18, 24), "test": range(24, 30)}
    data = datasets.DatasetDict({name: pictures(own) for name, own in rows.items()})
    job = {"model": "linear", "clients": 3, "partition": "labels:per_client=1"}
    result = run(**job, data=data, rounds=2)
    assert_same_model(result.model, run(**job, data=(X[:18], Y[:18]), rounds=2).model)
    for split in ("validation", "test"):
        assert result.metrics[f"{split}_loss"].iloc[-1] == loss_on(result, list(rows[split]))
    run(**job, data=data, out=tmp_path / "run")
    assert_same_model(
        widefed.resume(tmp_path / "run", rounds=2, data=data, progress=False).model, result.model
    )


def test_a_test_split_without_labels_gives_way_to_the_validation_split():
    hidden = pictures(range(24, 30), torch.full((30,), -1))
    data = datasets.DatasetDict(train=pictures(range(18)), validation=pictures(range(18, 24)), test=hidden)
    result = run(**JOB, data=data, clients=2)
    assert result.metrics["test_loss"].iloc[-1] == loss_on(result, slice(18, 24))


def test_a_column_names_the_clients_in_every_split():
    writers = ["w10", "w2"] * 15
    data = datasets.DatasetDict(
        train=pictures(range(20), writer=writers), test=pictures(range(20, 30), writer=writers)
    )
    result = run(**JOB, data=data, client_column="writer")
    expected = run(**JOB, data={"w2": (X[1:20:2], Y[1:20:2]), "w10": (X[:20:2], Y[:20:2])})
    assert_same_model(result.model, expected.model)
    assert list(result.clients["test_loss"]) == [
        loss_on(result, slice(21, 30, 2)),
        loss_on(result, slice(20, 30, 2)),
    ]


def test_tokenised_columns_are_padded_and_the_others_left_out():
    class Net(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids) * attention_mask[..., None]).sum(1)

    masks = [[1] * len(each) for each in TOKENS]
    data = labelled(
        input_ids=TOKENS, attention_mask=masks, token_type_ids=masks, idx=range(30), text=["a"] * 30
    )
    job = {"model": seeded(lambda: Net(9, 3)), "clients": 2, "executor": "reference"}
    result = run(**job, data=data)
    assert_same_model(result.model, run(**job, data=({"input_ids": TOKENS}, Y)).model)
    assert widefed.predict(result, data).equals(widefed.predict(result, {"input_ids": TOKENS}))


def test_plain_columns_are_a_table_whose_classes_keep_their_numbers(tmp_path):
    labels = torch.tensor([0, 2] * 15)  # No row is a cat.
    columns = {"size": (labels + X[:, 0, 0, 0]).tolist(), "colour": ["red", "red", "blue"] * 10}
    parts = {"train": range(18), "validation": range(18, 24), "test": range(24, 30)}
    extra = {"label_text": [CLASSES[k] for k in labels], "noise": X[:, 0, 0, 1].tolist()}
    data = datasets.DatasetDict(
        {name: labelled(rows, labels, **columns, **extra) for name, rows in parts.items()}
    )
    result = run(**JOB, data=data, drop="noise", clients=2, out=tmp_path / "run")
    assert [column.name for column in result.preprocessing.inputs.columns] == ["size", "colour"]
    for split in ("validation", "test"):
        predicted = widefed.predict(result, data[split])
        right = [predicted[f"probability_{CLASSES[k]}"][row] for row, k in enumerate(data[split]["label"])]
        assert result.metrics[f"{split}_loss"].iloc[-1] == pytest.approx(-np.log(right).mean(), rel=1e-5)
    assert list(predicted.columns[1:]) == [f"probability_{name}" for name in CLASSES]
    assert len(widefed.resume(tmp_path / "run", rounds=2, data=data, progress=False).metrics) > len(
        result.metrics
    )


def test_raw_texts_are_read_as_a_table_of_texts_is():
    texts = [" ".join(map(str, each)) + " is a short text" for each in TOKENS]
    job = {"model": "lstm", "executor": "reference", "max_length": 8, "local_steps": 1}
    frame = pd.DataFrame({"text": texts, "label": Y, "site": [0] * 12 + [1] * 18})
    expected = run(**job, data=frame, target="label", client_column="site")
    result = run(**job, data=[labelled(rows, text=texts) for rows in (range(12), range(12, 30))])
    assert_same_model(result.model, expected.model)


def test_flowers_partitions_are_the_clients(monkeypatch):
    flower = pytest.importorskip("flwr_datasets")
    from flwr_datasets.partitioner import DirichletPartitioner, NaturalIdPartitioner

    sites = ["b", "a", "a"] * 10
    splits = datasets.DatasetDict(
        train=pictures(range(24), row=range(30), site=sites),
        test=pictures(range(24, 30), row=range(30), site=sites),
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda **arguments: splits)
    monkeypatch.setattr("flwr_datasets.federated_dataset.event", lambda *arguments: None)
    partitioner = DirichletPartitioner(3, "label", alpha=1, min_partition_size=2)
    federated = flower.FederatedDataset(dataset="pictures", partitioners={"train": partitioner})
    result = run(**JOB, data=federated)
    assert result.metrics["test_loss"].iloc[-1] == loss_on(result, slice(24, 30))
    partitions = [federated.load_partition(number) for number in range(3)]
    for data in (
        partitioner,
        partitions,
        [(X[list(each["row"])], Y[list(each["row"])]) for each in partitions],
    ):
        assert_same_model(run(**JOB, data=data).model, result.model)

    by_site = {split: NaturalIdPartitioner("site") for split in splits}
    result = run(**JOB, data=flower.FederatedDataset(dataset="pictures", partitioners=by_site))
    assert result.clients.set_index("client")["test_loss"]["b"] == loss_on(result, [24, 27])
    with pytest.raises(widefed.InputError, match="has no data"):
        run(data=NaturalIdPartitioner("site"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"data": pictures().rename_column("label", "a").remove_columns("a")}, "Set target to"),
        (lambda: {"data": pictures(), "privacy": PRIVACY}, "size and channels cannot be taken"),
        (
            lambda: {"data": pictures(kind=["a", "b"] * 15), "target": "kind", "privacy": PRIVACY},
            "classes cannot be taken",
        ),
        (lambda: {"data": pictures(), "drop": "imag"}, "drop names 'imag'"),
        (lambda: {"data": pictures(), "numeric": "img"}, "numeric applies to a table"),
        (lambda: {"data": [pictures(site=Y)], "client_column": "site"}, "client_column does not apply"),
        (lambda: {"data": pictures(site=[None, "a"] * 15), "client_column": "site"}, "Each needs a client"),
        (lambda: {"data": pictures(), "test": pictures(labels=Y * 0 - 1)}, "test has no row with a value"),
        (lambda: {"data": pictures(), "test": labelled(x=X.tolist())}, "test has no image column 'img'"),
        (lambda: {"data": labelled(x=[[1.0, None]] * 30)}, "'x' has missing values"),
        (lambda: {"data": labelled(x=X.tolist()), "image_size": 4}, "image_size applies to images"),
        (lambda: {"data": datasets.DatasetDict(train_a=pictures(), test=pictures())}, "is named train"),
        (
            lambda: {
                "data": pictures(),
                "test": pictures().cast_column("label", datasets.ClassLabel(names=sorted(CLASSES))),
            },
            "not numbered as",
        ),
        (
            lambda: {
                "data": labelled(img=[{"bytes": b"no", "path": None}] * 30).cast_column(
                    "img", datasets.Image()
                )
            },
            "Cannot read row 0 of 'img' in data as an image",
        ),
    ],
)
def test_what_cannot_be_used_is_refused(make, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, **make())
