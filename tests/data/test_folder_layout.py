"""Which files of a folder are clients, parts of one table, or the test set."""

import numpy as np
import pytest
from helpers import run
from tables import BY_SITE, CLEAN, COLUMNS, FRAME, assert_same_federation, federation_of, kinds_of

import widefed
from widefed import InputError

EXPECTED = federation_of(BY_SITE, **COLUMNS)


def test_a_folder_has_a_file_for_each_client_in_any_format_and_column_order(clean, tmp_path):
    north, south, zurich = (rows.drop(columns="site") for _, rows in FRAME.groupby("site"))
    north.to_csv(tmp_path / "North.csv", index=False)
    south.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "South.csv", index=False, sep=";", decimal=","
    )
    zurich.to_excel(tmp_path / "Zürich.xlsx", index=False)
    for stray in ("README.txt", "._North.csv", "~$Zürich.xlsx"):
        (tmp_path / stray).write_text("not a client")
    assert_same_federation(federation_of(tmp_path, target="ill"), clean)
    north.drop(columns="age").to_csv(tmp_path / "East.csv", index=False)
    with pytest.raises(InputError, match=r"East\.csv lacks 'age'"):
        federation_of(tmp_path, target="ill")
    assert len(federation_of(tmp_path, target="ill", drop="age").names) == 4


@pytest.mark.parametrize(
    ("train", "test", "chosen"),
    [
        ("{}_train.csv", "{}_test.csv", {}),
        ("{}/train.csv", "{}/Test.csv", {}),
        ("Training/{}.csv", "Testing/{}.csv", {}),
        ("{}.csv", "held.csv", {"test": "held.csv", "client_column": "site"}),
    ],
)
def test_a_test_set_within_the_folder_is_not_trained_on(train, test, chosen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pattern, rows in ((train, FRAME[:90]), (test, FRAME[90:])):
        for name, own in rows.groupby("site") if "{}" in pattern else [("", rows)]:
            path = tmp_path / pattern.format(name)
            path.parent.mkdir(exist_ok=True)
            own.drop(columns=["site"] if name else []).to_csv(path, index=False)
    federation = federation_of(tmp_path, target="ill", **chosen)
    assert federation.names == ["North", "South", "Zürich"]
    assert federation.train.sizes.tolist() == FRAME[:90].groupby("site").size().tolist()
    assert federation.own_test.sizes.tolist() == FRAME[90:].groupby("site").size().tolist()


def test_nothing_in_a_folder_is_passed_over_in_silence(tmp_path):
    for name in ("a.csv", "b.csv", "c.xls"):
        (tmp_path / name).write_text(CLEAN, encoding="utf-8")
    assert "Not read: 'c.xls'." in federation_of(tmp_path, target="ill").source.notes
    with pytest.raises(InputError, match="part of the training data"):
        federation_of(tmp_path / "a.csv", test=tmp_path / "a.csv", target="ill")
    for name, message in (("test.csv", "give it as test"), ("train.csv", "'a.csv', 'b.csv' beside")):
        (tmp_path / name).write_text(CLEAN, encoding="utf-8")
        with pytest.raises(InputError, match=message):
            federation_of(tmp_path, target="ill")


@pytest.mark.parametrize("chosen", [COLUMNS, {"target": "ill"}])
def test_a_hive_folder_with_several_parts_for_a_site(chosen, tmp_path):
    for number, rows in enumerate((BY_SITE[:20], BY_SITE[20:100], BY_SITE[100:])):
        rows.to_parquet(
            tmp_path / "t", partition_cols=["site"], basename_template=f"part-{number}-{{i}}.parquet"
        )
    (tmp_path / "t" / "_SUCCESS").touch()
    assert_same_federation(federation_of(tmp_path / "t", **chosen), EXPECTED)


@pytest.mark.usefixtures("without_reports")
def test_nested_hive_folders_give_inputs_targets_and_splits(tmp_path):
    frame = BY_SITE.assign(
        split=np.where(BY_SITE.index % 4, "train", "test"), blood=BY_SITE["blood"].replace("B", None)
    )
    frame.to_parquet(tmp_path / "t", partition_cols=["split", "site", "ill", "blood"])
    federation = federation_of(tmp_path / "t", **COLUMNS)
    assert (len(federation.train), len(federation.own_test)) == (90, 30)
    assert federation.train.labels().sum() == (frame[frame["split"] == "train"]["ill"] == "yes").sum()
    assert kinds_of(tmp_path / "t")["blood"].categories == ("", "A", "Ö neg")
    assert len(widefed.predict(run(data=tmp_path / "t", **COLUMNS), tmp_path / "t")) == 30


def test_a_hive_folder_whose_only_key_is_the_split_may_hold_several_parts(tmp_path):
    frame = BY_SITE.assign(split=np.where(BY_SITE.index % 4, "train", "test"))
    for number, rows in enumerate((frame[::3], frame.drop(index=frame.index[::3]))):
        name = f"part-{number}-{{i}}.parquet"
        rows.to_parquet(tmp_path, partition_cols=["split"], basename_template=name)
    federation = federation_of(tmp_path, **COLUMNS)
    assert federation.names == ["North", "South", "Zürich"]
    assert (len(federation.train), len(federation.own_test)) == (90, 30)


def test_a_clients_folder_may_hold_several_parts(tmp_path):
    for site, rows in BY_SITE.groupby("site"):
        (tmp_path / site).mkdir()
        for number, part in enumerate((rows[:9], rows[9:])):
            part.drop(columns="site").to_csv(tmp_path / site / f"part-{number}.csv", index=False)
    assert_same_federation(federation_of(tmp_path, target="ill"), EXPECTED)


def test_a_hive_folder_with_a_codebook_or_with_a_copy(tmp_path):
    BY_SITE.to_parquet(tmp_path, partition_cols=["site"])
    (tmp_path / "codebook.csv").write_text("name,meaning\nage,years")
    assert_same_federation(federation_of(tmp_path, **COLUMNS), EXPECTED)
    BY_SITE[:5].to_csv(tmp_path / "site=North" / "part-0.csv")
    with pytest.raises(InputError, match="may be copies"):
        federation_of(tmp_path, **COLUMNS)
