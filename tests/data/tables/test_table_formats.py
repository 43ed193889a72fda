"""A table as people save it gives the clean file's result, or a message that names the problem."""

import datetime
import gzip
import zipfile

import openpyxl
import pandas as pd
import pytest
import torch
from tables import (
    BY_SITE,
    CLEAN,
    COLUMNS,
    FRAME,
    assert_same_federation,
    federation_of,
    from_text,
    kinds_of,
)

from widefed import InputError
from widefed.data import reading
from widefed.data.tables import delimited, table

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
EXPECTED = federation_of(BY_SITE, **COLUMNS)


def with_stored_values(path, value):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            stored = b"</f><v>%b</v>" % value
            archive.writestr(name, content.replace(b"</f><v />", stored).replace(b"</f><v></v>", stored))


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


def test_other_encodings_are_named_not_guessed(clean, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "t.csv").write_text(CLEAN, encoding=encoding)
        with pytest.raises(InputError, match=r"not UTF-8 text.*set encoding"):
            federation_of(tmp_path / "t.csv", **COLUMNS)
        assert_same_federation(federation_of(tmp_path / "t.csv", **COLUMNS, encoding=encoding), clean)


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
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(InputError, match="more than 4 GB"):
        federation_of(tmp_path / "huge.csv", target="y")
    monkeypatch.setattr(table, "MAX_CELLS", 100)
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 1000)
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
        with pytest.raises(InputError, match=f"Cannot read .*{name} as (a workbook|Parquet)"):
            federation_of(tmp_path / name, **job)


def test_merged_cells_give_their_value_to_every_row(tmp_path):
    # pandas merges the cells of an index's repeated values.
    BY_SITE.set_index(["site", "smoker", "age"]).to_excel(tmp_path / "t.xlsx", startrow=2)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    assert len(book.active.merged_cells.ranges) > 3
    book.active["A1"] = "Patients by site"
    book.active.merge_cells("A1:G2")
    book.save(tmp_path / "t.xlsx")
    plain = BY_SITE.set_index(["site", "smoker", "age"]).reset_index()
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS), federation_of(plain, **COLUMNS))


@pytest.mark.parametrize(("column", "first"), [("age", 0), ("age", 100), ("ill", 0), ("site", 0)])
@pytest.mark.parametrize("stored", [b"", b"0"])
def test_a_formula_that_was_never_calculated_is_named(column, first, stored, tmp_path):
    frame = BY_SITE.astype({column: object})
    frame.loc[first:, column] = "=1+2"
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    with_stored_values(tmp_path / "t.xlsx", stored)
    with pytest.raises(
        InputError, match=rf"row {first + 2} of .*'{column}' is a formula with no stored value"
    ):
        federation_of(tmp_path / "t.xlsx", **COLUMNS)


def test_a_formula_is_no_obstacle_if_it_has_a_value_or_is_dropped(tmp_path):
    BY_SITE.assign(sum="=1+2").to_excel(tmp_path / "t.xlsx", index=False)
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS, drop="sum"), EXPECTED)
    with_stored_values(tmp_path / "t.xlsx", b"3")
    assert kinds_of(tmp_path / "t.xlsx")["sum"].mean == 3


def test_a_row_of_totals_may_hold_formulas_without_values(tmp_path):
    total = pd.DataFrame({"site": ["Total"], "age": ["=SUM(B2:B121)"]})
    pd.concat([BY_SITE.astype(object), total]).to_excel(tmp_path / "t.xlsx", index=False)
    assert_same_federation(federation_of(tmp_path / "t.xlsx", **COLUMNS), EXPECTED)
