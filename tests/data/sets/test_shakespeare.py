"""Shakespeare's windows against slices of the text, and the rows that are held out of them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, run, seeded
from tables import federation_of
from torch import nn

import widefed
from widefed import InputError
from widefed.data.sets.base import data_folder
from widefed.data.windows import Windows, scored_rows

RNG = np.random.default_rng(0)
LENGTHS = {"Ghost": 80, "Hamlet": 3000, "Horatio": 1500, "Lord": 81, "Ophelia": 900, "Osric": 300}
# Random letters, so that a window is found in one place only.
TEXTS = {role: "".join(RNG.choice(list("abcXYZ,"), length)) for role, length in LENGTHS.items()}


class LastCharacter(nn.Embedding):
    def __init__(self):
        super().__init__(81, 80)

    def forward(self, window):
        return super().forward(window[:, -1])


@pytest.fixture
def speeches(monkeypatch, tmp_path):
    monkeypatch.setenv("WIDEFED_DATA", str(tmp_path))
    path = data_folder("shakespeare") / "speeches.csv.gz"
    path.parent.mkdir()
    pd.DataFrame(TEXTS.items(), columns=["role", "text"]).to_csv(path, index=False)
    return path


def pieces(federation, examples, rows=None):
    """Each row as text: its window, and then its target."""
    inputs, targets = examples.take(examples.rows if rows is None else rows)
    alphabet, classes = federation.source.preprocessing.inputs.alphabet, federation.source.class_names
    assert inputs.dtype == torch.int64
    windows = ("".join(alphabet[number - 1] for number in window) for window in inputs.tolist())
    return [window + classes[target] for window, target in zip(windows, targets.tolist(), strict=True)]


def shakespeare(**settings):
    return federation_of("shakespeare", model=LastCharacter(), **settings)


def test_a_role_trains_on_every_window_of_its_first_four_fifths(speeches):
    federation = shakespeare()
    assert federation.names == ["Hamlet", "Horatio", "Lord", "Ophelia", "Osric"]
    assert federation.own_test.sizes.tolist() == [7, 3, 0, 2, 0]
    for client, role in enumerate(federation.names):
        text = TEXTS[role][: LENGTHS[role] * 4 // 5] if LENGTHS[role] > 400 else TEXTS[role]
        expected = [text[first : first + 81] for first in range(len(text) - 80)]
        assert pieces(federation, federation.train, federation.train.held_by(client)) == expected


@pytest.mark.parametrize(
    "settings",
    [{"test_clients": 0.4}, {"partition": "iid", "test_share": 0.2}, {"partition": "dirichlet"}],
    ids=str,
)
def test_no_character_is_in_two_sets(speeches, settings):
    federation, whole = shakespeare(validation=0.2, **settings), "|".join(TEXTS.values())
    sets = [federation.train, federation.validation, federation.test, federation.unseen]
    uses = np.zeros(len(whole), int)
    for examples in filter(None, [*sets, "test_share" in settings and federation.own_test]):
        starts = np.array([whole.index(piece) for piece in pieces(federation, examples)])
        uses[np.unique(starts[:, None] + np.arange(81))] += 1
    assert federation.validation
    assert uses.max() == 1


def test_speeches_are_joined_and_strange_characters_become_a_space(speeches):
    pd.DataFrame({"role": ["A", "B", "A"], "text": ["x" * 90, "y", "é\n\tz" + "w" * 400]}).to_csv(speeches)
    federation = shakespeare()
    assert pieces(federation, federation.train)[15] == "x" * 75 + " zwwww"


def test_windows_are_not_stored_and_few_are_scored():
    windows = Windows.of(np.ones(10_000, np.uint8))
    moved = windows.to(torch.device("cpu"), torch.float32)
    assert [part.untyped_storage().nbytes() for part in moved.inputs.stored] == [10_000]
    assert windows.inputs.to(torch.device("meta")).stored[0].untyped_storage().nbytes() == 9_999
    scored = scored_rows(windows.regroup([np.arange(200), np.arange(500, 503)]))
    assert (scored.rows.tolist(), scored.sizes.tolist()) == ([0, 81, 162, 500], [3, 1])
    assert scored_rows(scored).rows.tolist() == scored.rows.tolist()


def test_it_trains_on_both_executors_resumes_and_predicts(speeches, tmp_path, level):
    job = {"data": "shakespeare", "model": seeded(LastCharacter), "local_steps": 2, "test_clients": 0.2}
    assert_agrees_with_reference(**job)
    run(**job, out=tmp_path / "run")
    resumed = widefed.resume(tmp_path / "run", model=job["model"], rounds=2, progress=False)
    assert_same_model(resumed.model, run(**job, rounds=2).model)
    alphabet = resumed.preprocessing.inputs.alphabet
    expected = [alphabet[resumed.model.weight[1 + alphabet.index(last)].argmax()] for last in "aX"]
    assert widefed.predict(resumed, ["b" * 79 + "a", "c" * 79 + "X"])["prediction"].tolist() == expected


def test_defaults(speeches):
    settings = run(data="shakespeare", clients=2, local_steps=1, executor="reference").settings
    assert settings["model"].startswith("lstm")
    assert (settings["partition"], settings["lr"], settings["eval_every"]) == ("natural", 0.8, 10)


@pytest.mark.parametrize(
    ("settings", "table", "message"),
    [
        ({"model": "mlp1"}, None, "characters, which mlp1 cannot read"),
        ({"partition": "iid", "test_clients": 0.2}, None, "Only the partition natural"),
        ({}, {"who": ["A"], "text": ["x"]}, "needs the columns role and text"),
        ({}, {"role": ["A"], "text": ["x" * 100]}, "No role in .* speaks enough"),
        ({}, {"role": ["A", ""], "text": ["x", "y"]}, "The role is empty"),
    ],
)
def test_refusals(speeches, settings, table, message):
    if table:
        pd.DataFrame(table).to_csv(speeches, index=False)
    with pytest.raises(InputError, match=message):
        run(data="shakespeare", **settings)
