"""Time the reading of tables, and score the defaults on ordinary tables beside scikit-learn.

python benchmarks/tables.py [reading defaults]
"""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, linear_model, metrics, neural_network

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider

ROWS = 1_000_000


def large_table():
    """A client, a target, 38 numbers (a quarter with gaps), 8 categories, a boolean and a date."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 20, (ROWS, 38)).round(4)).add_prefix("x")
    frame.iloc[::10, ::4] = np.nan
    for number in range(8):
        frame[f"kind{number}"] = rng.choice(["red", "green", "blue", "other"], ROWS)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 2000, ROWS), "D")
    return frame.assign(flag=frame["x1"] > 50, day=days, site=rng.integers(0, 20, ROWS), y=frame["x2"] > 55)


def table_of_categories():
    """A client, a target, an identifier, 20 categories of 3 to 60 values, and 8 whole numbers."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 1000, (ROWS, 8))).add_prefix("n")
    for size in range(3, 61, 3):
        frame[f"kind{size}"] = rng.choice([f"level {level}" for level in range(size)], ROWS)
    visits = [f"v{row}" for row in range(ROWS)]
    return frame.assign(visit=visits, site=rng.integers(0, 20, ROWS), y=rng.normal(size=ROWS).round(4))


def wide_table():
    rng, rows = np.random.default_rng(0), ROWS // 100
    frame = pd.DataFrame(rng.normal(size=(rows, 2000)).round(3)).add_prefix("gene")
    return frame.assign(site=rng.integers(0, 20, rows), y=rng.integers(0, 2, rows))


def tables_to_read():
    """Each one's name, rows, format and pandas' options for it."""
    frame = large_table()
    yield "CSV", frame, "csv", {}
    yield "CSV with semicolons and decimal commas", frame, "csv", {"sep": ";", "decimal": ","}
    yield "Parquet", frame, "parquet", {}
    yield "Small CSV", frame[:1000], "csv", {}
    yield "CSV of categories", table_of_categories(), "csv", {}
    yield "Wide CSV", wide_table(), "csv", {}


def read_and_encode(path):
    settings = read_settings({"data": str(path), "target": "y", "client_column": "site"})
    return DataProvider({}, Reporter()).federate(settings, torch.device("cpu"), torch.float32)


def reading():
    """pandas only reads, with its default engine and with Arrow. Each time is the median of three."""
    print("| File | Rows × columns | widefed (s) | pandas (s) | Ratio | pandas with Arrow (s) | Ratio |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, frame, suffix, options in tables_to_read():
            path = Path(folder) / f"table.{suffix}"
            getattr(frame, f"to_{suffix}")(path, index=False, **options)
            by_pandas = partial(getattr(pd, f"read_{suffix}"), path, **options)
            sides = partial(read_and_encode, path), by_pandas, partial(by_pandas, engine="pyarrow")
            times = [[timeit.timeit(side, number=1) for side in sides] for _ in range(3)]
            ours, *theirs = np.median(times, 0)
            cells = [name, "{:,} × {:,}".format(*frame.shape), f"{ours:.3g}"]
            cells += [f"{each:.3g} | {ours / each:.1f}×" for each in theirs]
            print("|", " | ".join(cells), "|", flush=True)


def ordinary_tables():
    rng = np.random.default_rng(0)
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        yield name.replace("_", " "), *getattr(datasets, f"load_{name}")(return_X_y=True)
    yield "two moons", *datasets.make_moons(2000, noise=0.2, random_state=0)
    yield "Friedman 1", *datasets.make_friedman1(5000, noise=1, random_state=0)
    yield (
        "five classes",
        *datasets.make_classification(50_000, 30, n_informative=12, n_classes=5, random_state=0),
    )
    skewed = rng.lognormal(0, 1, (3000, 1)) * rng.lognormal(0, 0.3, (3000, 40))
    yield "skewed, correlated", skewed, 1e4 * (np.log(skewed[:, 0]) + rng.normal(0, 0.2, 3000))


def defaults():
    print("| Table | Rows × columns | Score | widefed | Linear | MLP |\n" + "| --- " * 6 + "|")
    for name, inputs, targets in ordinary_tables():
        frame, scores = pd.DataFrame(inputs).assign(y=targets), []
        for seed in range(3):
            test = frame.sample(frac=0.2, random_state=seed)
            train = frame.drop(index=test.index)
            result = widefed.run(data=train, test=test, target="y", clients=5, seed=seed, progress=False)
            scaled = ((frame - train.mean()) / train.std().replace(0, 1)).clip(-10, 10)
            if classifies := result.settings["task"] == "classification":
                baselines = linear_model.LogisticRegression(max_iter=1000), neural_network.MLPClassifier
                ours, score, truth = result.summary["test_accuracy"], metrics.accuracy_score, frame["y"]
            else:
                baselines = linear_model.Ridge(), neural_network.MLPRegressor
                ours = 1 - result.summary["test_loss"] / test["y"].var(ddof=0)
                score, truth = metrics.r2_score, scaled["y"]
            x = scaled.drop(columns="y")
            network = baselines[1](
                hidden_layer_sizes=(200,),
                early_stopping=len(train) > 1000,
                n_iter_no_change=30,
                max_iter=500,
                random_state=seed,
            )
            fitted = [each.fit(x.loc[train.index], truth[train.index]) for each in (baselines[0], network)]
            scores.append(
                [ours, *(score(truth[test.index], each.predict(x.loc[test.index])) for each in fitted)]
            )
        cells = [name, "{:,} × {}".format(*inputs.shape), "accuracy" if classifies else "R²"]
        print("|", " | ".join([*cells, *(f"{each:.3f}" for each in np.mean(scores, 0))]), "|", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["reading", "defaults"]:
        {"reading": reading, "defaults": defaults}[part]()
        print()
