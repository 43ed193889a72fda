"""Workbooks, partitioned folders, codes and durations give the result of the plain table."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import run
from tables import COLUMNS, assert_same_federation, column_values, federation_of, patients

import widefed
from widefed import InputError

FRAME = patients().sort_values("site", ignore_index=True)
CLEAN = federation_of(FRAME, **COLUMNS)


def kinds_of(data, **settings):
    fitted = federation_of(data, **COLUMNS, **settings).source.preprocessing.inputs
    return {column.name: column for column in fitted.columns}


def test_merged_cells_give_their_value_to_every_row(tmp_path):
    # pandas merges the cells of an index's repeated values.
    FRAME.set_index(["site", "smoker", "age"]).to_excel(tmp_path / "t.xlsx", startrow=2)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    assert len(book.active.merged_cells.ranges) > 3
    book.active["A1"] = "Patients by site"
    book.active.merge_cells("A1:G2")
    book.save(tmp_path / "t.xlsx")
    plain = FRAME.set_index(["site", "smoker", "age"]).reset_index()
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS), federation_of(plain, **COLUMNS))


def with_stored_values(path, value):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            stored = b"</f><v>%b</v>" % value
            archive.writestr(name, content.replace(b"</f><v />", stored).replace(b"</f><v></v>", stored))


@pytest.mark.parametrize(("column", "first"), [("age", 0), ("age", 100), ("ill", 0), ("site", 0)])
@pytest.mark.parametrize("stored", [b"", b"0"])
def test_a_formula_that_was_never_calculated_is_named(column, first, stored, tmp_path):
    frame = FRAME.astype({column: object})
    frame.loc[first:, column] = "=1+2"
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    with_stored_values(tmp_path / "t.xlsx", stored)
    with pytest.raises(
        InputError, match=rf"row {first + 2} of .*'{column}' is a formula with no stored value"
    ):
        federation_of(tmp_path / "t.xlsx", **COLUMNS)


def test_a_formula_is_no_obstacle_if_it_has_a_value_or_is_dropped(tmp_path):
    FRAME.assign(sum="=1+2").to_excel(tmp_path / "t.xlsx", index=False)
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS, drop="sum"), CLEAN)
    with_stored_values(tmp_path / "t.xlsx", b"3")
    assert kinds_of(tmp_path / "t.xlsx")["sum"].mean == 3


@pytest.mark.parametrize("chosen", [COLUMNS, {"target": "ill"}])
def test_a_hive_folder_with_several_parts_for_a_site(chosen, tmp_path):
    for number, rows in enumerate((FRAME[:20], FRAME[20:100], FRAME[100:])):
        rows.to_parquet(
            tmp_path / "t", partition_cols=["site"], basename_template=f"part-{number}-{{i}}.parquet"
        )
    (tmp_path / "t" / "_SUCCESS").touch()
    assert_same_federation(federation_of(tmp_path / "t", **chosen), CLEAN)


@pytest.mark.usefixtures("without_reports")
def test_nested_hive_folders_give_inputs_targets_and_splits(tmp_path):
    frame = FRAME.assign(
        split=np.where(FRAME.index % 4, "train", "test"), blood=FRAME["blood"].replace("B", None)
    )
    frame.to_parquet(tmp_path / "t", partition_cols=["split", "site", "ill", "blood"])
    federation = federation_of(tmp_path / "t", **COLUMNS)
    assert (len(federation.train), len(federation.own_test)) == (90, 30)
    assert federation.train.labels().sum() == (frame[frame["split"] == "train"]["ill"] == "yes").sum()
    assert kinds_of(tmp_path / "t")["blood"].categories == ("", "A", "Ö neg")
    assert len(widefed.predict(run(data=tmp_path / "t", **COLUMNS), tmp_path / "t")) == 30


def test_a_clients_folder_may_hold_several_parts(tmp_path):
    for site, rows in FRAME.groupby("site"):
        (tmp_path / site).mkdir()
        for number, part in enumerate((rows[:9], rows[9:])):
            part.drop(columns="site").to_csv(tmp_path / site / f"part-{number}.csv", index=False)
    assert_same_federation(federation_of(tmp_path, target="ill"), CLEAN)


ZIPS = np.random.default_rng(0).choice(["02139", "10001", "94305"], 120)


@pytest.mark.parametrize("spell", ["{}", "'{}", '="{}"', " {} "])
def test_zero_padded_codes_are_categories(spell, tmp_path):
    FRAME.assign(zip=[spell.format(each) for each in ZIPS]).to_csv(tmp_path / "t.csv", index=False)
    assert kinds_of(tmp_path / "t.csv")["zip"].categories == ("02139", "10001", "94305")
    assert kinds_of(tmp_path / "t.csv", numeric="zip")["zip"].kind == "number"


@pytest.mark.usefixtures("without_reports")
def test_a_code_that_has_lost_its_zero_is_the_same_code(tmp_path):
    frame = FRAME.assign(zip=ZIPS)
    numbers = frame.astype({"zip": int})
    result = run(data=frame, **COLUMNS)
    assert widefed.predict(result, numbers).equals(widefed.predict(result, frame))
    numbers.to_excel(tmp_path / "t.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    for cell in book.active["H"]:
        cell.number_format = "00000"
    book.save(tmp_path / "t.xlsx")
    half = frame.assign(zip=[*ZIPS[:60], *(each.lstrip("0") for each in ZIPS[60:])])
    for data in (tmp_path / "t.xlsx", half):
        assert_same_federation(federation_of(data, **COLUMNS), federation_of(frame, **COLUMNS))


@pytest.mark.parametrize("cells", [["0", "10", "5"], ["07", "5", "140"], ["00.5", "10.5", "-01"]])
def test_other_leading_zeros_make_no_codes(cells, tmp_path):
    assert column_values(tmp_path, cells) == list(map(float, cells))


def test_a_pandas_category_of_integers_is_a_category(tmp_path):
    frame = FRAME.assign(ward=pd.Categorical([30, 7, None, 200] * 30))
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        assert kinds_of(data)["ward"].categories == ("", "7", "30", "200")


@pytest.mark.parametrize(
    "labels", [pd.Categorical(np.arange(120) % 30), [f"{n % 30:03}" for n in range(120)]]
)
def test_a_target_of_codes_names_classes(labels):
    assert len(federation_of(FRAME.assign(ill=labels), **COLUMNS).source.class_names) == 30


def test_durations_are_seconds_in_every_format(tmp_path):
    seconds = np.random.default_rng(0).integers(-90_000, 400_000, 120).astype(float)
    seconds[3] = np.nan
    frame = FRAME.assign(stay=pd.to_timedelta(seconds, "s"))
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    as_python = [None if np.isnan(each) else str(datetime.timedelta(seconds=each)) for each in seconds]
    as_iso = [None if pd.isna(each) else each.isoformat() for each in frame["stay"]]
    expected = federation_of(FRAME.assign(stay=seconds), **COLUMNS, scale="none")
    for data in (frame, *tmp_path.iterdir(), FRAME.assign(stay=as_python), FRAME.assign(stay=as_iso)):
        assert_same_federation(federation_of(data, **COLUMNS, scale="none"), expected)


def test_spellings_of_durations(tmp_path):
    cells = [
        "1 days 02:03:04",
        "3 days",
        "26:00:01.5",
        "1h 30m",
        "90 mins",
        "2 hours 5 minutes",
        "PT1M",
        "1d 2h",
    ]
    assert column_values(tmp_path, cells) == [93784, 259200, 93601.5, 5400, 5400, 7500, 60, 93600]
    clock = [f"{minutes // 60}:{minutes % 60:02}" for minutes in range(0, 900, 31)]
    assert column_values(tmp_path, clock) == list(range(0, 900 * 60, 31 * 60))


@pytest.mark.parametrize(
    "cells", [["1:10", "1:20", "1:40"], ["1 day", "2 days", "longer"], ["5m", "10m", "15m"]]
)
def test_a_few_values_that_resemble_durations_are_categories(cells):
    assert kinds_of(FRAME.assign(kind=cells * 40))["kind"].kind == "category"


PRIVATE = {"target": "y", "privacy": "gaussian:noise=1", "scale": "none", "test_share": 0}


def private_inputs(rows, public, tmp_path, one_file, **settings):
    """Client a's first input."""
    frame = pd.DataFrame(rows, columns=["site", "x"]).assign(y=lambda each: each.index % 2)
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    folder.mkdir()
    for name, own in [("all", frame)] if one_file else frame.groupby("site"):
        own.to_csv(folder / f"{name}.csv", index=False)
    data = folder / "all.csv" if one_file else folder
    shown = pd.DataFrame({"x": public, "y": [0, 1]})
    train = federation_of(data, public=shown, client_column="site", **PRIVATE, **settings).train
    return train.take(train.rows)[0][:, 0].tolist()


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize(
    ("own", "other", "public", "expected"),
    [
        ("01/02/1970", "01/13/1970", ["13/01/1970", "14/01/1970"], [31, 12]),
        ("01/02/1970", "13/01/1970", ["01/13/1970", "01/14/1970"], [1, 12]),
        ("1,234", "2,5", ["0.5", "1.5"], [1234, 2.5]),
        ("1.234", "2,5", ["0.5", "1.5"], [1.234, 2.5]),
        ("1.234", "2.5", ["0,5", "1,5"], [1234, 2.5]),
    ],
)
def test_under_privacy_a_client_does_not_change_how_another_is_read(
    own, other, public, expected, one_file, tmp_path
):
    assert private_inputs([("a", own)], public, tmp_path, one_file) == expected[:1]
    assert private_inputs([("a", own), ("b", other)], public, tmp_path, one_file) == expected


def test_under_privacy_what_public_leaves_open_needs_the_setting(tmp_path):
    rows, public = [("a", "01/02/1970"), ("b", "13/01/1970")], ["1970-01-05", "1970-01-06"]
    with pytest.raises(InputError, match="Set dates"):
        private_inputs(rows, public, tmp_path, True)
    assert private_inputs(rows, public, tmp_path, True, dates="day-first") == [31, 12]


def test_a_row_of_totals_may_hold_formulas_without_values(tmp_path):
    total = pd.DataFrame({"site": ["Total"], "age": ["=SUM(B2:B121)"]})
    pd.concat([FRAME.astype(object), total]).to_excel(tmp_path / "t.xlsx", index=False)
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS), CLEAN)


def test_a_hive_folder_with_a_codebook_or_with_a_copy(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["site"])
    (tmp_path / "codebook.csv").write_text("name,meaning\nage,years")
    assert_same_federation(federation_of(tmp_path, **COLUMNS), CLEAN)
    FRAME[:5].to_csv(tmp_path / "site=North" / "part-0.csv")
    with pytest.raises(InputError, match="may be copies"):
        federation_of(tmp_path, **COLUMNS)


def test_minutes_and_seconds_are_never_taken_for_hours_and_minutes(tmp_path):
    races = [f"{minutes}:00" if minutes < 60 else f"1:{minutes - 60:02}:00" for minutes in range(50, 80)]
    with pytest.raises(InputError, match=r"holds durations, but row 2 .* '50:00'"):
        column_values(tmp_path, races)
    assert column_values(tmp_path, ["1h 30m", "45m", "2 weeks"]) == [5400, 2700, 14 * 86400]


def test_a_duration_as_the_target_is_regressed_in_seconds():
    stays = pd.to_timedelta(np.arange(120) * 4000, "s").astype(str)
    train = federation_of(FRAME.assign(ill=stays), **COLUMNS, scale="none").train
    assert train.targets.tolist() == list(range(0, 480_000, 4000))
