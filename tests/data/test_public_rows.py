"""When rows are secret, no client affects how another's cells are read."""

import pandas as pd
import pytest
from tables import federation_of

from widefed import InputError

WITH_PRIVACY = {"target": "y", "privacy": "gaussian:noise=1", "scale": "none", "test_share": 0}


def secret_inputs(rows, public, tmp_path, one_file, **settings):
    """The first input of each training row."""
    frame = pd.DataFrame(rows, columns=["site", "x"]).assign(y=lambda each: each.index % 2)
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    folder.mkdir()
    for name, own in [("all", frame)] if one_file else frame.groupby("site"):
        own.to_csv(folder / f"{name}.csv", index=False)
    data = folder / "all.csv" if one_file else folder
    shown = pd.DataFrame({"x": public, "y": [0, 1]})
    train = federation_of(data, public=shown, client_column="site", **WITH_PRIVACY, **settings).train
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
    assert secret_inputs([("a", own)], public, tmp_path, one_file) == expected[:1]
    assert secret_inputs([("a", own), ("b", other)], public, tmp_path, one_file) == expected


def test_under_privacy_what_public_leaves_open_needs_the_setting(tmp_path):
    rows, public = [("a", "01/02/1970"), ("b", "13/01/1970")], ["1970-01-05", "1970-01-06"]
    with pytest.raises(InputError, match="Set dates"):
        secret_inputs(rows, public, tmp_path, True)
    assert secret_inputs(rows, public, tmp_path, True, dates="day-first") == [31, 12]
