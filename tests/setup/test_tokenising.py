"""Training on texts and predicting from them, against the tokenisers and models of transformers."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, run
from tables import federation_of
from texts import LSTM, WORDS, reviews, save_text_model

import widefed
from widefed import InputError
from widefed.data import tokens

transformers = pytest.importorskip("transformers")
JOB = {"target": "mood", "clients": 2, "batch_size": 4, "optimizer": "sgd"}
NEW = ["good film", "the plot was very very bad , not a good film", "unknown words", "a"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: save_text_model(tmp_path_factory.mktemp(kind), kind) for kind in ("bert", "gpt2", "fnet")}


def tokeniser_of(model):
    return transformers.AutoTokenizer.from_pretrained(model.removeprefix("hf:"))


def probabilities(table):
    return torch.tensor(table.filter(like="probability").to_numpy()).float()


@pytest.mark.parametrize(("text", "max_length"), [("review", None), ("review", 7), ("review,reply", 13)])
def test_inputs_are_those_of_the_models_own_tokeniser(models, text, max_length):
    frame = reviews().assign(reply=reviews(seed=1)["review"])
    frame.loc[3, "review"] = "good " * 5000
    settings = {"model": models["bert"], "text": text, "max_length": max_length}
    federation = federation_of(frame, **JOB, **settings)
    tokeniser, columns = tokeniser_of(models["bert"]), [frame[name].tolist() for name in text.split(",")]
    limit = max_length or 16
    expected = dict(tokeniser(*columns, truncation=True, max_length=limit, padding=True, return_tensors="pt"))
    if len(columns) == 1:
        del expected["token_type_ids"]
    torch.testing.assert_close(federation.train.inputs[:], expected)
    cut = sum(len(ids) > limit for ids in tokeniser(*columns)["input_ids"])
    assert f"Cut to max_length, {limit}: {cut} of 24 texts." in federation.source.notes


@pytest.mark.parametrize("kind", ["bert", "gpt2", "fnet"])
def test_predictions_are_the_models_own_on_each_text_alone(models, kind):
    result = run(data=reviews(), model=models[kind], executor="reference", **JOB)
    # A model that does not ignore padding must get as much as it trained with.
    length, tokeniser = result.preprocessing.inputs.length, tokeniser_of(models[kind])
    padding = {"padding": "max_length", "max_length": length} if kind == "fnet" else {}
    with torch.no_grad():
        alone = [
            result.model.eval()(tokeniser(text, return_tensors="pt", **padding)["input_ids"]) for text in NEW
        ]
    answers = widefed.predict(result, NEW, progress=False)
    torch.testing.assert_close(probabilities(answers), torch.cat([each.logits for each in alone]).softmax(1))
    with pytest.warns(widefed.RunWarning, match="empty text"):
        assert probabilities(widefed.predict(result, ["", None, "a"], progress=False)).isfinite().all()


def test_two_files_predict_and_a_changed_tokeniser_is_noticed(models, tmp_path):
    frame = reviews().assign(id=np.arange(24))
    result = run(
        data=frame, model=models["bert"], lora="rank=2", executor="reference", out=tmp_path / "run", **JOB
    )
    assert (result.settings["text"], result.settings["max_length"]) == ("review", 16)
    (alone := tmp_path / "alone").mkdir()
    for name in ("model.safetensors", "preprocessing.json"):
        shutil.copy(result.folder / name, alone)
    pd.DataFrame({"Review": NEW, "id": ["007", "8", "9", "10"]}).to_csv(
        path := tmp_path / "new.csv", index=False
    )
    answers = widefed.predict(alone, path, progress=False)
    assert answers["id"].tolist() == ["007", "8", "9", "10"]
    torch.testing.assert_close(
        probabilities(answers), probabilities(widefed.predict(result, NEW, progress=False))
    )
    other = save_text_model(tmp_path / "other", "bert", WORDS[::-1])
    with pytest.raises(InputError, match="another vocabulary"):
        widefed.predict(alone, path, model=other, progress=False)


def test_a_model_object_from_transformers_brings_its_tokeniser(models):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        models["bert"].removeprefix("hf:")
    )
    result = run(data=reviews(), model=model, executor="reference", **JOB)
    assert result.preprocessing.inputs.tokeniser == models["bert"]


def test_refusals_that_depend_on_the_model(models, tmp_path):
    shutil.copy(models["bert"].removeprefix("hf:") + "/config.json", tmp_path)
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    for settings, message in [
        ({"max_length": 17}, "reads at most 16 tokens"),
        ({"max_length": 2}, "must be at least 3"),
        ({"model": f"hf:{tmp_path}"}, "has no tokeniser"),
        ({"model": f"hf:{tmp_path}/vit"}, "is not a text model"),
    ]:
        with pytest.raises(InputError, match=message):
            federation_of(reviews(), **JOB | {"model": models["bert"]} | settings)


def test_texts_padded_a_batch_at_a_time_train_alike_on_both_executors_and_resume(
    tmp_path, monkeypatch, level
):
    job = {"data": reviews(), "model": LSTM, "max_length": 6, **JOB}
    resident = run(**job, rounds=3, dtype="float64", executor="reference")
    monkeypatch.setattr(tokens, "LARGEST_DECODED_BYTES", 0)
    straight = assert_agrees_with_reference(**job)
    assert_same_model(straight.model, resident.model, 1e-9)
    run(**job, dtype="float64", out=tmp_path)
    resumed = widefed.resume(tmp_path, rounds=3, data=job["data"], progress=False)
    assert_same_model(resumed.model, straight.model)
