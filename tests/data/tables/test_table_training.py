"""A table's target, clients, test rows and fitted scaling."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler
from tables import BY_SITE, COLUMNS, FRAME, assert_same_federation, federation_of, from_text, patients

from widefed import InputError


def test_scaling_and_categories_come_from_the_training_rows_alone():
    frame = FRAME.assign(blood=[*FRAME["blood"][:-1], "rare"])
    federation = federation_of(
        frame,
        **COLUMNS,
        validation=0.3,
        seed=next(
            seed
            for seed in range(99)
            if 119 not in federation_of(frame, **COLUMNS, validation=0.3, seed=seed).train.rows
        ),
    )
    rows = federation.train.rows
    expected = StandardScaler().fit(frame.loc[rows, ["age", "dose"]]).transform(frame[["age", "dose"]])
    np.testing.assert_allclose(federation.train.inputs[:, :2], np.nan_to_num(expected), atol=1e-12)
    assert federation.source.preprocessing.inputs.columns[2].categories == ("A", "B", "Ö neg")
    assert federation.train.inputs[119, 3:6].tolist() == [0, 0, 0]
    assert federation.train.inputs[rows].mean(0).abs().max() < 1e-9


def test_each_client_holds_out_its_share_of_each_label(clean):
    assert sorted([*clean.train.rows, *clean.own_test.rows]) == list(range(120))
    for client, (_, rows) in enumerate(FRAME.groupby("site")):
        tested = FRAME.loc[clean.own_test.held_by(client)]
        assert set(tested.index) <= set(rows.index)
        assert len(tested) == round(0.2 * len(rows))
        assert abs((tested["ill"] == "yes").sum() - len(tested) * (rows["ill"] == "yes").mean()) <= 1


def test_clients_and_classes_are_the_same_in_train_and_test():
    train = pd.DataFrame({"c": ["b", "a", "z", "a"], "x": [1, 5, 2, 7], "y": ["dog", "emu", "emu", "dog"]})
    test = pd.DataFrame({"y": ["emu", "cat", "emu"], "x": [3, 4, 6], "c": ["z", "new", "b"]})
    federation = federation_of(train, test=test, target="y", client_column="c", scale="none")
    assert (federation.names, federation.source.class_names) == (["a", "b", "z"], ["cat", "dog", "emu"])
    assert federation.own_test.sizes.tolist() == [0, 1, 1]
    inputs, labels = federation.own_test.take(federation.own_test.rows)
    assert (inputs.flatten().tolist(), labels.tolist()) == ([6, 3], [2, 2])
    assert federation.test.labels().tolist() == [2, 0, 2]
    assert len(federation.train) == 4


def test_client_names_are_text(tmp_path):
    federation = from_text(
        tmp_path, "c,x,y\n007,1,a\n7,5,b\nNA,2,a\n10,9,b\n7.0,3,a", client_column="c", clients=None
    )
    assert federation.names == ["007", "7", "10", "NA"]


def test_labels_that_differ_in_letter_case_are_ambiguous(tmp_path):
    text = "x,y\n1,Yes\n5,yes\n2,yes\n9,no"
    with pytest.raises(InputError, match=r"both 'yes' and 'Yes'.*letter_case"):
        from_text(tmp_path, text)
    assert from_text(tmp_path, text, letter_case="ignore").source.class_names == ["no", "yes"]
    assert from_text(tmp_path, text, letter_case="keep").source.class_names == ["no", "Yes", "yes"]


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (["1.0", "0", "1"], None, ["0", "1"]),
        (["-1", "10", "2"], None, ["-1", "2", "10"]),
        (['"1,000"', "2.5", '"1,000"'], None, ["2.5", "1,000"]),
        (["01", "1", "001"], None, ["001", "01", "1"]),
        (["+", "-", "0"], "classification", ["0", "+", "-"]),
        (["1", "-", "0"], None, ["0", "1"]),
        (["None", "Mild", "None"], None, ["Mild", "None"]),
        (["0.5", "1.5", "2.5"], None, None),
        (["0.5", "1.5", "2.5"], "classification", ["0.5", "1.5", "2.5"]),
        (["1", "2", "3"], "regression", None),
        ([str(3 * n) for n in range(21)], None, None),
        (["1", "2", "3+"], None, ["1", "2", "3+"]),
        (["K", "1", "2"] * 3, None, ["1", "2", "K"]),
        (["1", "2", "unknown"] * 3, "classification", ["1", "2", "unknown"]),
    ],
)
def test_the_task_is_inferred_shown_and_can_be_overridden(labels, task, classes, tmp_path):
    federation = from_text(
        tmp_path, "x,y\n" + "".join(f"{row}.5,{y}\n" for row, y in enumerate(labels)), task=task
    )
    assert federation.source.class_names == classes
    assert ("classification" if classes else "regression") in federation.source.notes[1]


@pytest.mark.parametrize(("word", "rows"), [("unknown", 30), ("n.d.", 30), (".", 30), ("2l", 1)])
def test_a_word_that_may_be_no_class_is_asked_about(word, rows):
    labels = [*["3+", "1", "2"] * 40][: 120 - rows] + [word] * rows
    with pytest.raises(InputError, match=f"has '{word}'.*missing"):
        federation_of(BY_SITE.assign(ill=labels), **COLUMNS)
    source = federation_of(BY_SITE.assign(ill=labels), **COLUMNS, missing=word).source
    assert source.class_names == ["1", "2", "3+"]


def test_classes_that_may_be_counts_get_a_note():
    def has_note(classes, **chosen):
        source = federation_of(BY_SITE.assign(ill=np.arange(120) % classes), **COLUMNS, **chosen).source
        return "set task to regression" in source.notes[-1]

    assert [has_note(5), has_note(2), has_note(5, task="classification")] == [True, False, False]


def test_rows_without_a_client_are_left_out_and_counted():
    gaps = BY_SITE.assign(site=BY_SITE["site"].mask(np.arange(120) % 10 == 3))
    federation = federation_of(gaps, **COLUMNS)
    assert_same_federation(federation, federation_of(gaps.dropna(subset="site"), **COLUMNS))
    assert "Rows left out for having no 'site': 12, first row 4 of the table." in federation.source.notes
    named_once = BY_SITE.assign(site=BY_SITE["site"].mask(BY_SITE["site"].duplicated()))
    private = {"privacy": "dp-sgd:noise=1", "public": patients(40, 1)}
    for frame, chosen in ((named_once, {}), (gaps, private)):
        with pytest.raises(InputError, match="Every training row needs a client"):
            federation_of(frame, **COLUMNS, **chosen)


def test_one_wild_value_is_capped():
    frame = pd.DataFrame({"x": [1e9, *np.linspace(0, 1, 999)], "y": [0, 1] * 500})
    assert federation_of(frame, target="y", test_share=0).train.inputs.max() == 10


def test_na_can_be_a_label_and_intervals_are_categories():
    frame = pd.DataFrame({"x": pd.cut([1, 5, 9, 2], 2), "y": ["NA", "EU", "AS", "NA"]})
    federation = federation_of(frame, target="y", categorical="y", clients=1, test_share=0)
    assert (federation.source.class_names, federation.train.inputs.shape) == (["AS", "EU", "NA"], (4, 2))


@pytest.mark.parametrize(
    "labels", [pd.Categorical(np.arange(120) % 30), [f"{n % 30:03}" for n in range(120)]]
)
def test_a_target_of_codes_names_classes(labels):
    assert len(federation_of(BY_SITE.assign(ill=labels), **COLUMNS).source.class_names) == 30


def test_a_duration_as_the_target_is_regressed_in_seconds():
    stays = pd.to_timedelta(np.arange(120) * 4000, "s").astype(str)
    train = federation_of(BY_SITE.assign(ill=stays), **COLUMNS, scale="none").train
    assert train.targets.tolist() == list(range(0, 480_000, 4000))
