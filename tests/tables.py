"""A small made-up table, and ways to read tables as a run would."""

import numpy as np
import pandas as pd
import torch

from widefed.api.arguments import split_objects
from widefed.config.settings import read_settings
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider

COLUMNS = {"target": "ill", "client_column": "site"}


def patients(rows=120, seed=0):
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 80, rows), rng.lognormal(7, 0.5, rows).round(2)
    blood = rng.choice(["A", "B", "Ö neg"], rows)
    risk = (age - 50) / 10 + 2 * (blood == "A") - 0.7 + 0.5 * rng.normal(size=rows)
    return pd.DataFrame(
        {
            "site": rng.choice(["North", "South", "Zürich"], rows),
            "age": age,
            "dose": np.where(rng.random(rows) < 0.1, np.nan, dose),
            "blood": blood,
            "smoker": rng.random(rows) < 0.3,
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "ill": np.where(risk > 0, "yes", "no"),
        }
    )


FRAME = patients()
CLEAN = FRAME.to_csv(index=False)
BY_SITE = FRAME.sort_values("site", ignore_index=True)


def federation_of(data, **settings):
    given, objects = split_objects({"data": data, **settings})
    provider = DataProvider(objects, Reporter())
    return provider.federate(read_settings(given), torch.device("cpu"), torch.float64)[0]


def from_text(folder, text, **settings):
    path = folder / "table.csv"
    path.write_text(text, encoding="utf-8", newline="")
    return federation_of(path, **{"target": "y", "clients": 1, "test_share": 0} | settings)


def column_values(folder, cells, separator=",", **settings):
    """What a column's cells are read as, unscaled."""
    lines = [f'"{cell}"{separator}{row % 2}' for row, cell in enumerate(cells)]
    federation = from_text(folder, "\n".join([f"x{separator}y", *lines]), scale="none", **settings)
    return federation.train.inputs[:, 0].tolist()


def assert_same_federation(first, second):
    assert first.names == second.names
    assert first.source.class_names == second.source.class_names
    for ours, theirs in ((first.train, second.train), (first.own_test, second.own_test)):
        assert ours.sizes.tolist() == theirs.sizes.tolist()
        torch.testing.assert_close(ours.take(ours.rows), theirs.take(theirs.rows), rtol=0, atol=1e-9)


def inputs_of(federation):
    return [column.name for column in federation.source.preprocessing.inputs.columns]


def kinds_of(data, **settings):
    fitted = federation_of(data, **COLUMNS, **settings).source.preprocessing.inputs
    return {column.name: column for column in fitted.columns}
