"""Reading tables: a file as people save it gives the clean file's result, or a message that settles it."""

import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from tables import COLUMNS, assert_same_federation, column_values, federation_of, from_text, patients

from widefed import InputError
from widefed.data import reading
from widefed.data.tables import delimited, table

FRAME = patients()
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)

SAVED_AS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": FRAME.to_csv(index=False, float_format="{:,.2f}".format),
    "currency": FRAME.to_csv(index=False, float_format="${:,.2f}".format),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR alone": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n", 30),
    "title": "Who is ill, by site\nTarget,ill\n\n" + CLEAN,
    "padded title": "ill,,,,,,\n,,,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0 "),
    "spaces before quotes": FRAME.to_csv(index=False, quoting=1).replace('","', '", "'),
    "letter case of names": HEADER.upper() + "\n" + BODY,
    "trailing separators": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("\nNorth", f"\n{HEADER}\nNorth", 1),
    "row without a target": CLEAN + "Total,5000,,,,,\n",
    "total": CLEAN + "Total,5000,,,,,61\n",
    "separator after the header": HEADER + ",\n" + BODY,
    "pandas' index": FRAME.to_csv(),
    "missing markers": FRAME.to_csv(index=False, na_rep="?").replace("?", "N/A", 3),
    "day first": FRAME.to_csv(index=False, date_format="%d.%m.%Y"),
    "month first": FRAME.to_csv(index=False, date_format="%m/%d/%y"),
    "month spelled": FRAME.to_csv(index=False, date_format="%d-%b-%Y"),
    "yes and no": CLEAN.replace("True", "Yes").replace("False", "NO"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 5).replace("Ö", "O\u0308", 5),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "clean.csv"
    path.write_text(CLEAN, encoding="utf-8")
    return federation_of(path, **COLUMNS)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(form, clean, tmp_path):
    (tmp_path / "saved.csv").write_bytes(SAVED_AS[form].encode())
    assert_same_federation(federation_of(tmp_path / "saved.csv", **COLUMNS), clean)


def test_every_format_gives_the_same_result(clean, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["made up"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)
    for data in (FRAME, FRAME.astype({"blood": "category"}), *tmp_path.iterdir()):
        assert_same_federation(federation_of(data, **COLUMNS), clean)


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


def test_other_encodings_are_named_not_guessed(clean, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "t.csv").write_text(CLEAN, encoding=encoding)
        with pytest.raises(InputError, match=r"not UTF-8 text.*set encoding"):
            federation_of(tmp_path / "t.csv", **COLUMNS)
        assert_same_federation(federation_of(tmp_path / "t.csv", **COLUMNS, encoding=encoding), clean)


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


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1,234", "2.5"], ",", [1234, 2.5]),
        (["1,234", "2,5"], ",", [1.234, 2.5]),
        (["1.234", "2,5"], ";", [1234, 2.5]),
        (["1.234", "7"], ",", [1.234, 7]),
        (["1.234.567", "1.234"], ";", [1234567, 1234]),
        (["1 234,5", "−3", "1e3"], ";", [1234.5, -3, 1000]),
        (["(12.5)", "12.5%", "+.5", "1'000"], ",", [-12.5, 0.125, 0.5, 1000]),
        (["3,50 €", "-1,25 €"], ";", [3.5, -1.25]),
        (["1", "-", "3", "NULL"], ",", [1, 2, 3, 2]),
        (
            ["1970-01-03", "1970-01-01T12:00:00+06:00", "Jan 5, 1970", "2/1/1970 6:00 PM", "13/1/70"],
            ",",
            [2, 0.25, 4, 1.75, 12],
        ),
    ],
)
def test_cells(cells, separator, expected, tmp_path):
    assert column_values(tmp_path, cells, separator) == pytest.approx(expected)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=6), st.booleans(), st.booleans())
def test_numbers_survive_either_convention(tmp_path, cents, commas, grouped):
    spell = str.maketrans(",.", ".," if commas else ",.")
    cells = [format(each / 100, "," * grouped + ".2f").translate(spell) for each in cents]
    assert column_values(tmp_path, cells, ";") == [each / 100 for each in cents]


@pytest.mark.parametrize(
    ("cells", "separator", "message", "remedy", "expected"),
    [
        (["1,234", "950"], ",", "Set decimal", {"decimal": "point"}, [1234, 950]),
        (["1.234", "950"], ";", "Set decimal", {"decimal": "comma"}, [1234, 950]),
        (["01/02/1970", "03/01/1970"], ",", "Set dates", {"dates": "day-first"}, [31, 2]),
        (["1", "3", "n.d."], ",", r"row 4 of .* has 'n\.d\.'.*missing", {"missing": "N.D."}, [1, 3, 2]),
        (["1", "3", "x", "x", "x"], ",", "holds numbers", {"missing": ["x"]}, [1, 3, 2, 2, 2]),
        (["1", "inf"], ",", "holds numbers", {"missing": "inf"}, [1, 1]),
        (["1970-01-02", "1970-02-30"], ",", "holds dates", {"missing": "1970-02-30"}, [1, 1]),
        (["1", "2", "3+"], ",", "categorical", {"categorical": "X"}, [2 / 3, -1 / 3, -1 / 3]),
        (["Red", "red", "tan", "tan"], ",", "letter_case", {"letter_case": "ignore"}, [0.5, 0.5, -0.5, -0.5]),
    ],
)
def test_what_is_ambiguous_names_the_setting_that_settles_it(
    cells, separator, message, remedy, expected, tmp_path
):
    with pytest.raises(InputError, match=message):
        column_values(tmp_path, cells, separator)
    assert column_values(tmp_path, cells, separator, **remedy) == pytest.approx(expected)


def test_a_number_can_mean_no_value(tmp_path):
    assert column_values(tmp_path, ["1", "-999.0", "3", "-999"], missing="-999") == [1, 2, 3, 2]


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
        (["1", "2", "3+"], "classification", ["1", "2", "3+"]),
    ],
)
def test_the_task_is_inferred_shown_and_can_be_overridden(labels, task, classes, tmp_path):
    federation = from_text(
        tmp_path, "x,y\n" + "".join(f"{row}.5,{y}\n" for row, y in enumerate(labels)), task=task
    )
    assert federation.source.class_names == classes
    assert ("classification" if classes else "regression") in federation.source.notes[1]


def test_row_identifiers_are_left_out_and_named():
    rng = np.random.default_rng(0)
    extra = {
        "count": range(1, 121),
        "PatientID": rng.permutation(120) + 5000,
        "code": [f"P-{n}" for n in rng.permutation(120)],
        "income": rng.permutation(120) * 317,
        "ward_id": rng.integers(0, 4, 120),
        "Platelet number": rng.permutation(120) * 7,
        "patient": rng.permutation(120) + 1001,
        "blank": None,
    }
    source = federation_of(FRAME.assign(**extra), **COLUMNS).source
    assert source.preprocessing.inputs.identifiers == ("count", "PatientID", "code", "patient")
    assert "Left out as row identifiers: 'count', 'PatientID', 'code', 'patient'." in source.notes
    assert "Left out as empty: 'blank'." in source.notes
    kept = federation_of(FRAME.assign(**extra), **COLUMNS, numeric="count").source
    assert kept.preprocessing.inputs.identifiers == ("PatientID", "code", "patient")


def test_one_wild_value_is_capped():
    frame = pd.DataFrame({"x": [1e9, *np.linspace(0, 1, 999)], "y": [0, 1] * 500})
    assert federation_of(frame, target="y", test_share=0).train.inputs.max() == 10


@pytest.mark.parametrize(
    ("text", "chosen", "message"),
    [
        ("", {}, "is empty"),
        ("x,y\n", {}, "no rows"),
        ("x,y\n1,a\n2,b", {"target": None}, "Set target.*'x', 'y'"),
        ("x,label\n1,a\n2,b", {"target": "lable"}, "Did you mean 'label'"),
        ("x,y\n1,a\n2,b", {"drop": "z"}, "drop names a column"),
        ("x,y\n1,a\n2,b", {"drop": "x"}, "no column to predict from"),
        ("x,y\n1,a\n2,b", {"drop": "y"}, "is the target"),
        ("x,x,y\n1,1,a\n2,2,b", {}, "two columns named 'x'"),
        ("x,z,y\n1,1,a\n\n2,b\n3,3,a", {}, "Row 4 of .* has 2 cells"),
        ("x,y\n1,a\n2,5,b", {}, "Row 3 of .* has 3 cells"),
        ('y,x,z\na,1,"p\nb,2,q\na,3,r\n', {}, "opens a quote"),
        ("x,y\n1,a\n2,a", {}, "same value in every row"),
        ("x,y\n1,1.5\n2,oops\n3,2.5", {}, "'oops'.*task"),
        ("c,x,y\nk,1,a\n,2,b", {"client_column": "c"}, "empty in row 3"),
        ("c,x,y\nk,1,a\nm,2,b", {"client_column": "c", "clients": 5}, "already holds 2 clients"),
        ("x,y\n1,a\n2,b", {"encoding": "klingon"}, "Unknown encoding"),
        ("x,y\n" + "".join(f"c{n // 2},{n % 2}\n" for n in range(2002)), {}, "limit is 1,000 categories"),
        ("x,y\n" + "".join(f"1,c{n}\n" for n in range(1001)), {}, "limit is 1,000 classes"),
        ("y," + ",".join(f"x{n}" for n in range(5000)), {}, "limit is 5,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_gets_one_message(text, chosen, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text, **chosen)


def test_a_file_past_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(reading.MOST_BYTES + 1)
    with pytest.raises(InputError, match="more than 4 GB"):
        federation_of(tmp_path / "huge.csv", target="y")
    monkeypatch.setattr(table, "MOST_CELLS", 100)
    monkeypatch.setattr(delimited, "BLOCK", 1000)
    with pytest.raises(InputError, match="more than 100 cells"):
        from_text(tmp_path, "x,y\n" + "1,a\n" * 5000 + "a ragged row, that is, never reached")


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Later")):
        for row in (["x", "when", "y"], [1.5, datetime.datetime(1970, 1, 3), 1], ["2,5", "1970-01-05", 0]):
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    job = {"target": "y", "clients": 1, "test_share": 0, "scale": "none"}
    with pytest.raises(InputError, match=r"'Sheet', 'Later'.*Set sheet"):
        federation_of(tmp_path / "t.xlsx", **job)
    inputs = federation_of(tmp_path / "t.xlsx", **job, sheet="later").train.inputs
    assert torch.equal(inputs, torch.tensor([[1.5, 2], [2.5, 4]]).double())
    for name in ("broken.xlsx", "broken.parquet"):
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(InputError, match="Cannot read"):
            federation_of(tmp_path / name, **job)


def test_a_number_that_the_file_typed_is_never_read_by_a_decimal_mark(tmp_path):
    job = {"target": "y", "test_share": 0, "scale": "none"}
    pd.DataFrame({"x": [1.234, "n/a", "2,5"], "y": [0, 1, 0]}).to_excel(tmp_path / "a.xlsx", index=False)
    pd.DataFrame({"x": [2.345], "y": [1]}).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "c.csv").write_text("x;y\n1.234;0\n0,5;1")
    for decimal in (None, "comma"):
        inputs = federation_of(tmp_path, **job, decimal=decimal).train.inputs
        assert inputs[[0, 2, 3, 4, 5], 0].tolist() == [1.234, 2.5, 2.345, 1234, 0.5]


def test_a_dropped_column_does_not_decide_the_decimal_mark(tmp_path):
    with pytest.raises(InputError, match="Set decimal"):
        from_text(tmp_path, 'x,rooms,y\n"50,657","1,2",a\n900,3,b', drop="rooms")


def test_na_can_be_a_label_and_intervals_are_categories():
    frame = pd.DataFrame({"x": pd.cut([1, 5, 9, 2], 2), "y": ["NA", "EU", "AS", "NA"]})
    federation = federation_of(frame, target="y", categorical="y", clients=1, test_share=0)
    assert (federation.source.class_names, federation.train.inputs.shape) == (["AS", "EU", "NA"], (4, 2))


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
