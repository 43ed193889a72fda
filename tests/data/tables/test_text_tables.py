"""Tables of text, read for lstm, whose tokens can be turned back into the texts."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from tables import federation_of
from texts import LSTM, decoded, reviews

from widefed import InputError
from widefed.data import tokens
from widefed.data.tokens import BYTES, ByteTokeniser, Tokens

AWKWARD = [
    *(
        "NA",
        "007",
        "?",
        "null",
        "",
        "  spaced  out ",
        "1.0",
        "Yes",
        "yes",
        "e\u0301\u200b 日本 🙂",
        '"quoted"',
    ),
    *("Dear all,\nwell, yes, no\nbye, 1", "tab\tand;semicolon", "text", "Total"),
]


def read(data, **settings):
    return federation_of(data, **{"target": "mood", "model": LSTM, "clients": 1, "test_share": 0} | settings)


def notes_of(federation):
    return "\n".join(federation.source.notes)


@pytest.mark.parametrize("form", ["frame", "csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_texts_stay_as_written_in_every_format(tmp_path, form):
    data = frame = pd.DataFrame({"text": AWKWARD, "mood": np.arange(len(AWKWARD)) % 2})
    if form != "frame":
        data = tmp_path / f"table.{form}"
        if form in ("parquet", "xlsx"):
            (frame.to_parquet if form == "parquet" else frame.to_excel)(data, index=False)
        else:
            frame.to_csv(data, index=False, sep="\t" if form == "tsv" else ",")
    federation = read(data)
    assert decoded(federation.train) == AWKWARD
    assert "Rows whose 'text' is an empty text: 1" in notes_of(federation)
    assert federation.train.tensors[0]["attention_mask"][:, 0].all()


def test_random_texts_survive_a_csv_file(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "table.csv"
    for _ in range(20):
        texts = ["".join(rng.choice(list("ab 1,,;\"'\n\r\t#é"), rng.integers(12))) for _ in range(12)]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "mood"), *zip(texts, "xy" * 6, strict=True)])
        assert decoded(read(path).train) == texts


def test_a_quote_that_is_never_closed_is_still_refused(tmp_path):
    (path := tmp_path / "table.csv").write_text('mood,text\nx,one\ny,"two\nx,three\ny,four\nx,"five"\n')
    with pytest.raises(InputError, match=r"row 3 .* opens a quote"):
        read(path)


def test_other_columns_are_named_and_a_text_is_never_taken_for_the_group():
    frame = pd.concat([reviews(12)] * 3).rename(columns={"review": "subject"})
    frame = frame.assign(id=np.arange(36), stars=3, city="New York", day="13 Feb 2024")
    federation = read(frame)
    fitted = federation.source.preprocessing.inputs
    assert (fitted.columns, fitted.identifiers, federation.source.groups) == (("subject",), ("id",), None)
    assert "reads only the text: 'stars', 'city', 'day'" in notes_of(federation)
    assert "repeat an earlier row's text: 24. To hold copies out together" in notes_of(federation)


@pytest.mark.parametrize("texts", [["anna", "ben"], ["这部电影非常好看", "情节实在太无聊了"]])
def test_single_words_and_scripts_without_spaces_are_texts(texts):
    frame = pd.DataFrame({"row_id": [1, 2], "x": texts, "mood": ["a", "b"]})
    assert decoded(read(frame if texts[0].isascii() else frame.assign(stars=[4, 5])).train) == texts


@pytest.mark.parametrize("group", ["review", None])
def test_groups_are_held_out_whole(group):
    frame = pd.concat([reviews(20).assign(user_id=np.arange(20))] * 3)
    federation = read(frame, group=group, test_share=0.3)
    assert federation.source.groups.column == (group or "user_id")
    assert len(federation.own_test) == 18
    assert not set(decoded(federation.train)) & set(decoded(federation.own_test))


def test_a_folder_of_clients_with_a_test_set_and_a_real_target(tmp_path):
    frame = reviews().assign(mood=np.linspace(0, 1, 24))
    (tmp_path / "sites").mkdir()
    frame[:10].to_csv(tmp_path / "sites/north.csv", index=False)
    frame[10:20][["mood", "review"]].to_parquet(tmp_path / "sites/south.parquet")
    frame[18:].to_csv(tmp_path / "held.csv", index=False)
    federation = read(tmp_path / "sites", test=tmp_path / "held.csv", clients=None)
    assert federation.names == ["north", "south"]
    assert decoded(federation.train) == frame["review"][:20].tolist()
    assert decoded(federation.test) == frame["review"][18:].tolist()
    assert federation.source.preprocessing.target.mean == pytest.approx((frame["mood"][:20].mean(),))
    assert "also in a training row: 2." in notes_of(federation)


def test_the_longer_text_of_a_pair_is_cut_first():
    frame = pd.DataFrame({"a": ["ab", "abcdefgh", "a", "abcdefgh"], "b": ["x", "x", "stuvwxyz", "stuvwxyz"]})
    federation = read(frame.assign(mood=list("mnmn")), text="a,b", max_length=7)
    assert decoded(federation.train) == [r"ab\xffx", r"abcde\xffx", r"a\xffstuvw", r"abc\xffstu"]
    assert "Cut to max_length, 7: 3 of 4 texts." in notes_of(federation)


def test_one_long_text_costs_only_its_own_tokens(monkeypatch):
    texts = ["short"] * 300 + ["x" * 5000]
    stored = Tokens.of([texts], ByteTokeniser(BYTES, 4000))
    assert len(stored.ids) == 300 * 5 + 4000
    whole = stored.inputs(4000)
    monkeypatch.setattr(tokens, "LARGEST_DECODED_BYTES", 0)
    compact, rows = stored.inputs(4000), torch.tensor([300, 0, 299])
    assert compact.nbytes < whole.nbytes / 1000
    torch.testing.assert_close(compact.index_select(0, rows), whole.index_select(0, rows))


def test_under_privacy_no_text_affects_the_record_or_another_rows_inputs():
    frame, public = reviews(), reviews(4, seed=1)
    longer = frame.copy()
    longer.loc[0, "review"] = "secret " * 8
    private = {"privacy": "gaussian:noise=1,clip=1", "public": public, "max_length": 64}
    first, second = (read(each, **private) for each in (frame, longer))
    assert first.source.preprocessing == second.source.preprocessing
    torch.testing.assert_close(first.train.inputs[1:], second.train.inputs[1:])
    with pytest.raises(InputError, match="in public are clients' rows"):
        read(frame, **private | {"public": frame[:4]})


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"title": "one two three"}, {}, "'review', 'title' each hold text. Set text"),
        ({"review": 1.5}, {}, "no column of the table clearly holds any"),
        ({"review": "north"}, {}, "no column of the table clearly holds any"),
        ({"review": ""}, {"text": "review"}, "empty in every training row"),
        ({}, {"text": "reveiw"}, "Did you mean 'review'"),
        ({}, {"text": "mood"}, "cannot also be the target"),
        ({}, {"text": "review", "drop": "review"}, "cannot also be"),
        ({"a": "x", "b": "y"}, {"text": "review,a,b"}, "one column, or two different ones"),
        ({"a": "x"}, {"text": "review,a", "max_length": 2}, "max_length must be at least 3"),
        ({"stars": 3}, {"numeric": "stars"}, "only input is its text"),
        ({}, {"partition": "features"}, "a text has none"),
        ({}, {"model": "mlp1"}, "cannot read the free text in 'review'.* hf:.* lstm"),
        ({}, {"model": "mlp1", "text": "review"}, "text applies to a model that reads text"),
        ({}, {"model": "mlp1", "max_length": 8}, "max_length applies to a model that reads text"),
    ],
)
def test_refusals(columns, settings, message):
    with pytest.raises(InputError, match=message):
        read(reviews().assign(**columns), **settings)


def test_a_table_without_rows_is_refused_for_that():
    with pytest.raises(InputError, match="has no rows"):
        read(reviews()[:0])


def test_free_text_with_copies_gets_the_same_remedies():
    frame = pd.concat([reviews(1200)] * 2)
    with pytest.raises(InputError, match=r"cannot read the free text in 'review'.* hf:.* lstm"):
        read(frame, model="mlp1")


def test_max_length_is_refused_for_data_without_text(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", x=np.ones((4, 3), int), y=np.arange(4) % 2)
    for data in (path, "digits"):
        with pytest.raises(InputError, match="max_length applies to"):
            federation_of(data, model=LSTM, max_length=8)
