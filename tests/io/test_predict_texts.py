"""Predicting from texts, and from inputs that are dicts or tuples."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import run, seeded
from texts import LSTM, reviews
from torch import nn

import widefed
from widefed import InputError
from widefed.io import outputs

NEW = ["NA", "a much longer text, with a comma", "007"]


@pytest.fixture(scope="module")
def trained():
    return run(data=reviews(), target="mood", model=LSTM, clients=2, executor="reference")


def glad(result, data):
    return widefed.predict(result, data, progress=False)["probability_glad"]


def test_every_form_of_texts_gets_the_models_answer_on_their_bytes(trained, tmp_path):
    alone = [trained.model(torch.tensor([list(text.encode())]) + 1).softmax(1)[0, 0].item() for text in NEW]
    frame = pd.DataFrame({"review": NEW}, index=[7, 8, 9])
    frame.to_csv(path := tmp_path / "new.csv", index=False)
    for data in (NEW, tuple(NEW), np.array(NEW), frame, frame["review"], {"review": NEW}, path):
        assert glad(trained, data).tolist() == pytest.approx(alone, abs=1e-6)
    assert glad(trained, frame["review"]).index.tolist() == [7, 8, 9]


def test_batches_are_cut_to_their_longest_text(trained, monkeypatch):
    shapes, forward = [], type(trained.model).forward

    def recording(self, input_ids, attention_mask):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, attention_mask)

    monkeypatch.setattr(type(trained.model), "forward", recording)
    monkeypatch.setattr(outputs, "TOKENS_IN_A_BATCH", 400)
    glad(trained, ["ab"] * 50 + ["x" * 200] + ["abc"] * 50)
    assert shapes[-2:] == [(2, 200), (99, 3)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a text " * 100, "give a single text in a list"),
        ([], "no texts"),
        ([1, 2], "a list of strings"),
        ([("a", "b")], "a list of strings"),
        (3, "a list of strings"),
        (["\ud800"], "not valid Unicode"),
        (pd.DataFrame({"text": NEW}), "lacks columns that the model needs: 'review'"),
    ],
)
def test_refusals(trained, data, message):
    with pytest.raises(InputError, match=message):
        glad(trained, data)


def test_a_model_of_characters_reads_the_end_of_each_string(tmp_path):
    np.savez(path := tmp_path / "windows.npz", x=np.array(["ab a", " bab", "bb a", "a ab"]), y=[0, 1, 0, 1])
    result = run(data=path, model=LSTM, clients=1, test_share=0, executor="reference")
    answers = widefed.predict(result, ["bbbab a", "ab"], progress=False)
    expected = result.model(torch.tensor([[2, 3, 1, 2], [1, 1, 2, 3]])).softmax(1)[:, 1]
    assert answers["probability_1"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 2), nn.Linear(3, 2)

    def forward(self, code, size):
        return SimpleNamespace(logits=self.embedding(code) + self.head(size))


@pytest.mark.parametrize("pack", [lambda code, size: {"code": code, "size": size}, lambda *both: both])
def test_inputs_that_are_dicts_or_tuples_and_outputs_with_logits(pack, tmp_path):
    code, size = seeded(lambda: (torch.randint(5, (8,)), torch.randn(8, 3)))
    data = [(pack(code, size), code % 2)]
    result = run(data=data, model=seeded(TwoInputs), executor="reference", out=tmp_path)
    new = pack(code.numpy(), size.double().numpy())
    answers = widefed.predict(tmp_path, new, model=TwoInputs(), progress=False)
    expected = result.model(code, size).logits.softmax(1)[:, 1]
    assert answers["probability_1"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
