"""Metrics beyond the loss and the accuracy, against scikit-learn on the final model's own outputs."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_metrics, random_clients, run, seeded
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.engine import evaluation
from widefed.engine.learner import Learner
from widefed.engine.losses.labels import Labels
from widefed.engine.metrics import F1, Classifier, Tally

pytestmark = [
    pytest.mark.usefixtures("without_reports"),
    pytest.mark.filterwarnings("ignore:y_pred contains"),
]
FOR_CLASSES = "f1,auroc,top5,perplexity,balanced_accuracy"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that every score is merged from several blocks."""
    monkeypatch.setattr(evaluation, "BLOCK_BYTES", 700)


def linear(outputs):
    return seeded(lambda: nn.Linear(6, outputs).double())


def train(model, inputs, targets, **settings):
    """The result, and its model's outputs for the test rows, which are also the training rows."""
    rows = inputs, targets
    result = run(model=model, data=[rows], test=rows, **{"executor": "reference", **settings})
    with torch.no_grad():
        return result, result.model(inputs)


def class_scores(logits, labels):
    labels, chances = labels.numpy(), logits.softmax(1).numpy()
    predicted, classes = chances.argmax(1), range(chances.shape[1])
    scores = {
        "f1": sk.f1_score(labels, predicted, average="macro"),
        "auroc": np.mean([sk.roc_auc_score(labels == each, chances[:, each]) for each in set(labels)]),
        "perplexity": math.exp(sk.log_loss(labels, chances, labels=classes)),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
    }
    if len(classes) > 5:
        scores["top5"] = sk.top_k_accuracy_score(labels, chances, k=5, labels=classes)
    return scores


def assert_scores(result, expected, rows="test"):
    ours = {name: result.summary[f"{rows}_{name}"] for name in expected}
    assert ours == pytest.approx(expected, abs=1e-9)
    assert ours == {name: result.metrics[f"{rows}_{name}"].iloc[-1] for name in expected}


@pytest.mark.parametrize(("seed", "executor"), [(0, "auto"), (1, "reference"), (2, "reference")])
def test_classes_with_absent_and_ignored_labels(seed, executor):
    ((inputs, labels),) = random_clients([90], classes=7 + seed, seed=seed)
    labels[::7], labels[labels == 2] = -100, 3
    loss = nn.CrossEntropyLoss(label_smoothing=0.2)
    result, logits = train(linear(10), inputs, labels, loss=loss, metrics=FOR_CLASSES, executor=executor)
    assert_scores(result, class_scores(logits[labels >= 0], labels[labels >= 0]))
    assert result.metrics["validation_f1"].isna().all()


@pytest.mark.parametrize("form", ["logit", "probability", "two logits"])
def test_two_classes(form):
    ((inputs, labels),) = random_clients([80], classes=2)
    model = nn.Sequential(linear(2 if form == "two logits" else 1))
    settings = {"metrics": FOR_CLASSES.replace("top5,", "")}
    if form == "logit":
        settings["loss"] = "binary-cross-entropy"
    if form == "probability":
        model, settings["loss"] = model.append(nn.Sigmoid()), nn.BCELoss()
    result, outputs = train(model, inputs, labels, **settings)
    logits = outputs.logit() if form == "probability" else outputs
    assert_scores(result, class_scores(F.pad(logits, (2 - logits.shape[1], 0)), labels))


def test_several_labels_for_each_row():
    ((inputs, _),) = random_clients([80])
    targets = (inputs[:, :3] + inputs[:, 3:] > 0.5).double()
    result, logits = train(linear(3), inputs, targets, loss=nn.BCEWithLogitsLoss(), metrics="f1,auroc")
    f1 = sk.f1_score(targets, logits > 0, average="macro")
    assert_scores(result, {"f1": f1, "auroc": sk.roc_auc_score(targets, logits)})


@pytest.mark.parametrize("shift", [0, 1])
def test_padded_sequences(shift):
    def loss(logits, labels):
        return F.cross_entropy(logits[:, : 5 - shift].flatten(0, 1), labels[:, shift:].flatten())

    tokens = seeded(lambda: torch.randint(8, (30, 5)))
    labels = tokens.clone()
    labels[::2, 3:] = -100
    model = seeded(lambda: nn.Embedding(8, 8).double())
    result, logits = train(model, tokens, labels, loss=loss, metrics=FOR_CLASSES)
    logits, labels = logits[:, : 5 - shift].flatten(0, 1), labels[:, shift:].flatten()
    assert_scores(result, class_scores(logits[labels >= 0], labels[labels >= 0]))


def test_r2_of_several_targets_far_from_zero():
    ((inputs, _),) = random_clients([70])
    model = linear(2)
    nn.init.constant_(model.bias, 1e7)
    result, outputs = train(model, inputs, 1e7 + inputs[:, :2].square(), loss="mse", metrics="r2")
    assert result.summary["test_r2"] == pytest.approx(sk.r2_score(1e7 + inputs[:, :2].square(), outputs))


def test_functions_get_a_whole_set_in_the_targets_own_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=150)})
    frame["price"] = 5000 + 300 * frame["x"] + rng.normal(0, 50, 150)
    test = frame.tail(50)
    own = {"mae": lambda outputs, targets: (outputs.flatten() - targets.flatten()).abs().mean()}
    own["median"] = lambda _, targets: np.median(targets)
    job = {"target": "price", "model": "linear", "clients": 2, "dtype": "float64", "executor": "reference"}
    result = run(data=frame.head(100), test=test, metrics=["r2", own], **job)
    predicted = widefed.predict(result, test)["prediction"]
    expected = {"r2": sk.r2_score(test["price"], predicted), "median": test["price"].median()}
    assert_scores(result, expected | {"mae": sk.mean_absolute_error(test["price"], predicted)})


def test_personal_models_are_scored_together():
    seen = []

    def f1(outputs, targets):
        seen.append(len(targets))
        return sk.f1_score(targets, outputs.argmax(1), average="macro")

    data, metrics = random_clients([40, 60, 20]), ["f1", {"own": f1}]
    result = run(data=data, model=linear(3), algorithm="ditto", validation=0.5, metrics=metrics)
    summary = result.summary
    assert summary["personal_validation_f1"] == pytest.approx(summary["personal_validation_own"])
    assert summary["personal_validation_f1"] != summary["validation_f1"]
    assert set(seen) == {60}


def test_counts_do_not_grow_with_the_rows():
    tally = Tally({"f1": F1(Classifier(Labels(class_axis=1), False, False))})
    for _ in range(5):
        tally.add(torch.eye(4), torch.arange(4))
    assert [part.tolist() for part in tally.parts["f1"]] == [[[5.0] * 4] * 3]


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 3).double()

    def forward(self, input_ids, attention_mask):
        return {"logits": (self.embedding(input_ids) * attention_mask[..., None]).sum(1)}


def test_texts_are_scored_in_order_of_length_and_returned_in_their_own(monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(evaluation, "BATCH_BYTES", {"cpu": 500})
    ids, lengths, labels = seeded(
        lambda: [torch.randint(*each) for each in ((9, (60, 6)), (6, (60, 1)), (3, (60,)))]
    )
    inputs, seen = {"input_ids": ids, "attention_mask": (torch.arange(6) <= lengths).long()}, []
    widths, outputs_of = [], Learner.forward
    loaded, load = [], evaluation.Evaluator._load

    def recording(self, batch):
        # After the function's trial and the evaluator's own, and until the test set is scored.
        if len(seen) == 1 and loaded:
            widths.append(int(batch["attention_mask"].sum(1).max()))
        return outputs_of(self, batch)

    monkeypatch.setattr(Learner, "forward", recording)
    monkeypatch.setattr(evaluation.Evaluator, "_load", lambda *given: loaded.append(1) or load(*given))
    metrics = {"kept": lambda outputs, targets: seen.append((outputs, targets)) or 0}
    result = run(model=seeded(Texts), data=[(inputs, labels)], test=(inputs, labels), metrics=metrics)
    torch.testing.assert_close(seen[-1], (result.model(**inputs)["logits"], labels))
    # Unordered, nearly every batch would hold a text of the full length.
    assert widths == sorted(widths, reverse=True)
    assert widths[-1] < 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": "f2"}, "Unknown metric 'f2'"),
        ({"metrics": "f1,f1"}, "twice"),
        ({"metrics": "accuracy"}, "Every run records"),
        ({"metrics": "r2"}, "r2 does not suit .* one of 3 classes"),
        ({"metrics": "top5"}, "top5 does not suit"),
        ({"metrics": "f1", "validation": 0}, "held-out rows, and this run has none"),
        ({"metrics": [len]}, "functions with their names"),
        ({"metrics": {"f1": "macro"}}, "a function of outputs"),
        ({"metrics": {"loss": F.cross_entropy}}, "cannot be named"),
        ({"metrics": {"mine": lambda outputs: 0}}, "'mine' failed .*TypeError"),
        ({"metrics": {"mine": lambda outputs, targets: outputs}}, "return one number"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(
            data=random_clients([20]),
            model=linear(3),
            out=tmp_path / "run",
            **{"validation": 0.5, **settings},
        )
    assert not (tmp_path / "run").exists()


def test_a_resume_needs_the_function_again(tmp_path):
    objects = {"data": random_clients([30, 30]), "model": linear(3)}
    metrics = ["f1", {"nll": F.cross_entropy}]
    job = {**objects, "validation": 0.3, "metrics": metrics, "executor": "reference"}
    run(**job, out=tmp_path)
    with pytest.raises(widefed.InputError, match=r"metrics=\{'nll'"):
        widefed.resume(tmp_path, rounds=3, **objects)
    resumed = widefed.resume(tmp_path, rounds=3, metrics=metrics, progress=False, **objects)
    assert_same_metrics(resumed.metrics, run(**job, rounds=3).metrics)
    assert_same_metrics(widefed.load(tmp_path).metrics, resumed.metrics)
    np.testing.assert_allclose(resumed.metrics["validation_nll"], resumed.metrics["validation_loss"])


def test_a_function_that_refuses_a_diverged_model_does_not_hide_the_divergence():
    ((inputs, _),) = random_clients([20])
    metrics = {"mae": lambda outputs, targets: sk.mean_absolute_error(targets, outputs)}
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    with pytest.raises(widefed.Diverged):
        train(model, inputs.float(), inputs.float(), loss="mse", lr=1e25, batch_size="full", metrics=metrics)
