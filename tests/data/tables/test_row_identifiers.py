"""Row numbers and identifiers are never inputs, and measurements always are."""

import numpy as np
import pandas as pd
import pytest
from tables import COLUMNS, FRAME, federation_of, inputs_of

from widefed import InputError


def noise_sorted_by_label(numbers, name):
    rng = np.random.default_rng(0)
    return pd.DataFrame({name: numbers, "x": rng.normal(size=400), "y": np.repeat([0, 1], 200)})


def with_gaps(among):
    return 1 + np.sort(np.random.default_rng(1).choice(among, 400, replace=False))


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


@pytest.mark.parametrize(
    "name", ["rownames", "row.names", "Row Name", "X", "...1", "V1", "Unnamed: 0", "S.No"]
)
@pytest.mark.parametrize("among", [500, 1_000_000])
def test_row_names_with_gaps_are_not_inputs(name, among):
    assert inputs_of(federation_of(noise_sorted_by_label(with_gaps(among), name), target="y")) == ["x"]


def test_row_numbers_under_any_name():
    frame = noise_sorted_by_label(with_gaps(900), "Zeile")
    assert inputs_of(federation_of(frame, target="y")) == ["x"]
    for shuffled in (frame, noise_sorted_by_label(with_gaps(1_000_000), "X")):
        with pytest.raises(InputError, match="if it is a measurement"):
            federation_of(shuffled.sample(frac=1, random_state=0), target="y")
    joined = noise_sorted_by_label([*range(300), *range(100)], "index")
    assert inputs_of(federation_of(joined, target="y")) == ["x"]
    sparse = noise_sorted_by_label(with_gaps(1_000_000), "Zeile")
    with pytest.raises(InputError, match=r"'Zeile' holds whole numbers.*predict 'y'.*drop.*numeric"):
        federation_of(sparse, target="y")
    assert inputs_of(federation_of(sparse, target="y", numeric="Zeile")) == ["Zeile", "x"]


@pytest.mark.parametrize("rows", [20, 60, 400, 5000])
def test_whole_measurements_stay_inputs_even_if_the_table_is_sorted_by_them(rows):
    rng = np.random.default_rng(rows)
    spreads = {
        f"m{spread}": np.sort(rng.integers(spread, size=rows))
        for spread in np.geomspace(5, 1e9, 60).astype(int)
    }
    frame = pd.DataFrame(spreads).assign(y=np.arange(rows) % 2)
    assert inputs_of(federation_of(frame, target="y", clients=1)) == list(spreads)


def test_a_panels_periods_are_an_input():
    periods = np.arange(120) % 40
    frame = FRAME.assign(site=np.arange(120) // 40, week=periods, line=periods)
    assert inputs_of(federation_of(frame, **COLUMNS))[-2:] == ["seen", "week"]
