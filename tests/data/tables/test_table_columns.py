"""Reading numbers, dates, durations, codes and categories from their cells."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from helpers import run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tables import (
    BY_SITE,
    COLUMNS,
    assert_same_federation,
    column_values,
    federation_of,
    from_text,
    kinds_of,
)

import widefed
from widefed import InputError
from widefed.data.tables.text_column import TextColumn

ZIPS = np.random.default_rng(0).choice(["02139", "10001", "94305"], 120)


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
        (["1970-01-01T12:00+06:00", "1970-01-02 12:00", "1970-01-03 6:00 PM UTC"], ",", [0.25, 1.5, 2.75]),
    ],
)
def test_cells(cells, separator, expected, tmp_path):
    assert column_values(tmp_path, cells, separator) == pytest.approx(expected)


def test_dates_of_any_century_are_read_beside_nanoseconds(tmp_path):
    cells = [
        "9999-12-31",
        "1600-02-29",
        "5 Jan 1500",
        "31/12/2400",
        "0001-01-01",
        "1970-01-01 00:00:00.000000000",
    ]
    dates = [(9999, 12, 31), (1600, 2, 29), (1500, 1, 5), (2400, 12, 31), (1, 1, 1), (1970, 1, 1)]
    expected = [(datetime.date(*each) - datetime.date(1970, 1, 1)).days for each in dates]
    assert column_values(tmp_path, cells, ",") == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("time", ["10:00 CST", "10:00 pm CST", "10 AM CST"])
def test_a_zone_that_has_only_a_name_is_not_taken_for_utc(time, tmp_path):
    with pytest.raises(InputError, match=time):
        column_values(tmp_path, [*(f"2020-01-{day} 10:00" for day in range(10, 30)), f"2020-02-01 {time}"])


def test_one_letter_for_the_half_of_the_day_is_not_a_zone(tmp_path):
    assert column_values(tmp_path, ["1970-01-02 6:00 A", "1970-01-02 6:00 P"]) == [1.25, 1.75]


def test_an_accented_letter_is_one_character_however_it_was_typed():
    cells = pa.array(["Zu\u0308rich", "Z\u00fcrich", "Bern"])
    assert TextColumn.of(cells).distinct.to_pylist() == ["Z\u00fcrich", "Bern"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=6), st.booleans(), st.booleans())
def test_numbers_survive_either_convention(tmp_path, cents, commas, grouped):
    spell = str.maketrans(",.", ".," if commas else ",.")
    cells = [format(each / 100, ",.2f" if grouped else ".2f").translate(spell) for each in cents]
    assert column_values(tmp_path, cells, ";") == [each / 100 for each in cents]


@pytest.mark.parametrize(
    ("cells", "separator", "message", "remedy", "expected"),
    [
        (["1,234", "950"], ",", "Set decimal", {"decimal": "point"}, [1234, 950]),
        (["1.234", "950"], ";", "Set decimal", {"decimal": "comma"}, [1234, 950]),
        (["01/02/1970", "03/01/1970"], ",", "Set dates", {"dates": "day-first"}, [31, 2]),
        (["٠١/٠٢/١٩٧٠", "٠٣/٠١/١٩٧٠"], ",", "Set dates", {"dates": "day-first"}, [31, 2]),
        (["1", "3", "n.d."], ",", r"row 4 of .* has 'n\.d\.'.*missing", {"missing": "N.D."}, [1, 3, 2]),
        (["1", "3", "x", "x", "x"], ",", "holds numbers", {"missing": ["x"]}, [1, 3, 2, 2, 2]),
        (["1", "inf"], ",", "holds numbers", {"missing": "inf"}, [1, 1]),
        (["1970-01-02", "1970-02-30"], ",", "holds dates", {"missing": "1970-02-30"}, [1, 1]),
        (["1", "2", "many"], ",", "categorical", {"categorical": "X"}, [2 / 3, -1 / 3, -1 / 3]),
        (["Red", "red", "tan", "tan"], ",", "letter_case", {"letter_case": "ignore"}, [0.5, 0.5, -0.5, -0.5]),
    ],
)
def test_what_is_ambiguous_names_the_setting_that_settles_it(
    cells, separator, message, remedy, expected, tmp_path
):
    with pytest.raises(InputError, match=message):
        column_values(tmp_path, cells, separator)
    assert column_values(tmp_path, cells, separator, **remedy) == pytest.approx(expected)


@pytest.mark.parametrize(
    "levels", ["1|2|3+", "K|1|2", "0|1-2|>2", "<5|5|6", "1|2|2a|2b|3", "0|0.5|2|some", "1|2|3|unknown"]
)
def test_a_few_numbers_beside_words_are_categories(levels):
    cells = np.resize(levels.split("|"), 120)
    assert set(kinds_of(BY_SITE.assign(kind=cells), test_share=0)["kind"].categories) == set(cells)


@pytest.mark.parametrize("rare", ["3+", ">= 3", "≥3", "3 or more", "3-5", "2b"])
def test_a_bound_or_a_range_is_a_category_however_rare(rare):
    assert kinds_of(BY_SITE.assign(kind=[rare, *["0", "1", "2"] * 40][:120]))["kind"].kind == "category"


@pytest.mark.parametrize(
    "cells",
    [
        [*map(str, range(60)), *["n.d."] * 60],
        [*map(str, range(21))] * 5 + ["21+"] * 15,
        [*(f"{n / 7:.2f}" for n in range(1, 16)), *["<0.1"] * 105],
        ["1O", *["1", "2", "3"] * 40][:120],
    ],
    ids=["frequent word", "many values", "no repeats", "typo"],
)
def test_measurements_beside_words_never_become_categories(cells):
    with pytest.raises(InputError, match=r"^The column 'level' holds numbers"):
        kinds_of(BY_SITE.assign(level=cells))


@pytest.mark.usefixtures("without_reports")
def test_new_rows_need_not_hold_the_word():
    frame = BY_SITE.assign(children=["1", "2", "3+"] * 40)
    result, kept = run(data=frame, **COLUMNS), (frame["children"] != "3+").to_numpy()
    expected = widefed.predict(result, frame)[kept]
    for kind in (str, int, float):
        pd.testing.assert_frame_equal(
            widefed.predict(result, frame[kept].astype({"children": kind})), expected
        )


def test_a_column_of_too_many_categories_is_left_out_unless_it_may_be_a_group():
    rng, who = np.random.default_rng(0), np.arange(3300) % 1100
    frame = pd.DataFrame({"job": [f"job {n}" for n in who], "x": rng.normal(size=3300)})
    unrelated = frame.assign(y=rng.normal(size=3300))
    notes = federation_of(unrelated, target="y").source.notes
    assert notes[2:] == ["Columns: number 'x'.", "Left out because the limit is 1,000 categories: 'job'."]
    with pytest.raises(InputError, match="1,100 different values"):
        federation_of(unrelated, target="y", categorical="job")
    with pytest.raises(InputError, match=r"related targets.*Set group"):
        federation_of(frame.assign(y=unrelated["y"] + rng.normal(size=1100)[who]), target="y")


def test_dates_in_the_other_order_than_the_setting_are_not_taken_for_identifiers():
    days = pd.date_range("2020-01-01", periods=120).strftime("%m/%d/%Y")
    with pytest.raises(InputError, match=r"holds dates.*'01/13/2020'"):
        kinds_of(BY_SITE.assign(seen=days), dates="day-first")


def test_a_number_can_mean_no_value(tmp_path):
    assert column_values(tmp_path, ["1", "-999.0", "3", "-999"], missing="-999") == [1, 2, 3, 2]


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


@pytest.mark.parametrize("spell", ["{}", "'{}", '="{}"', " {} "])
def test_zero_padded_codes_are_categories(spell, tmp_path):
    BY_SITE.assign(zip=[spell.format(each) for each in ZIPS]).to_csv(tmp_path / "t.csv", index=False)
    assert kinds_of(tmp_path / "t.csv")["zip"].categories == ("02139", "10001", "94305")
    assert kinds_of(tmp_path / "t.csv", numeric="zip")["zip"].kind == "number"


@pytest.mark.usefixtures("without_reports")
def test_a_code_that_has_lost_its_zero_is_the_same_code(tmp_path):
    frame = BY_SITE.assign(zip=ZIPS)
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
    frame = BY_SITE.assign(ward=pd.Categorical([30, 7, None, 200] * 30))
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        assert kinds_of(data)["ward"].categories == ("", "7", "30", "200")


def test_durations_are_seconds_in_every_format(tmp_path):
    seconds = np.random.default_rng(0).integers(-90_000, 400_000, 120).astype(float)
    seconds[3] = np.nan
    frame = BY_SITE.assign(stay=pd.to_timedelta(seconds, "s"))
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    as_python = [None if np.isnan(each) else str(datetime.timedelta(seconds=each)) for each in seconds]
    as_iso = [None if pd.isna(each) else each.isoformat() for each in frame["stay"]]
    expected = federation_of(BY_SITE.assign(stay=seconds), **COLUMNS, scale="none")
    for data in (frame, *tmp_path.iterdir(), BY_SITE.assign(stay=as_python), BY_SITE.assign(stay=as_iso)):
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
    assert kinds_of(BY_SITE.assign(kind=cells * 40))["kind"].kind == "category"


def test_minutes_and_seconds_are_never_taken_for_hours_and_minutes(tmp_path):
    races = [f"{minutes}:00" if minutes < 60 else f"1:{minutes - 60:02}:00" for minutes in range(50, 80)]
    with pytest.raises(InputError, match=r"holds durations, but row 2 .* '50:00'"):
        column_values(tmp_path, races)
    assert column_values(tmp_path, ["1h 30m", "45m", "2 weeks"]) == [5400, 2700, 14 * 86400]
