"""Time the reading of tables, and score the defaults on ordinary tables beside scikit-learn.

python benchmarks/tables.py [reading defaults overfitting]
"""

import itertools
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, linear_model, metrics, model_selection, neural_network

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider

ROWS = 1_000_000
# The signal, and the numbers of training rows, columns and clients.
GENERATED = [
    ("none", 100, 5, 2),
    ("none", 100, 200, 5),
    ("none", 100, 20, 40),
    ("none", 500, 50, 10),
    ("none", 3000, 200, 4),
    ("weak", 300, 20, 5),
    ("weak", 2000, 40, 10),
    ("linear", 200, 10, 4),
    ("linear", 2000, 30, 10),
    ("nonlinear", 400, 5, 4),
    ("nonlinear", 3000, 8, 40),
]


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


def generated_table(signal, rows, columns, classifies, seed):
    """The training rows, and 2,000 to test on."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(rows + 2000, columns)), rng.normal(size=rows + 2000)
    linear = x.sum(1) / np.sqrt(columns)
    y = {
        "none": noise,
        "weak": 0.4 * linear + noise,
        "linear": linear + 0.1 * noise,
        "nonlinear": x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + 0.2 * noise,
    }[signal]
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y > 0 if classifies else y)
    return frame[:rows], frame[rows:]


def linear_loss(train, test, classifies):
    """The test loss of scikit-learn's ridge or logistic model, tuned by cross-validation."""
    x, new = train.drop(columns="y"), test.drop(columns="y")
    if not classifies:
        ridge = linear_model.RidgeCV(np.logspace(-3, 6, 19)).fit(x, train["y"])
        return metrics.mean_squared_error(test["y"], ridge.predict(new))
    logistic = linear_model.LogisticRegression(max_iter=1000)
    search = model_selection.GridSearchCV(logistic, {"C": np.logspace(-4, 2, 7)}, scoring="neg_log_loss")
    return -search.fit(x, train["y"]).score(new, test["y"])


def overfitting():
    """Each figure is a test loss over the constant prediction's, as a mean of three tables."""
    print(
        "| Signal | Task | Rows × columns | Clients | Defaults | Lowest of any round | rounds=50 | Linear |"
    )
    print("| --- " * 8 + "|")
    for (signal, rows, columns, clients), classifies in itertools.product(GENERATED, (False, True)):
        ratios = []
        for seed in range(3):
            train, test = generated_table(signal, rows, columns, classifies, seed)
            job = {"data": train, "test": test, "target": "y", "clients": clients, "seed": seed}
            default, last = (widefed.run(**job, rounds=rounds, progress=False) for rounds in (None, 50))
            losses = (
                default.summary["test_loss"],
                default.metrics["test_loss"].min(),
                last.summary["test_loss"],
            )
            losses += (linear_loss(train, test, classifies),)
            ratios.append(np.divide(losses, default.summary["constant_test_loss"]))
        cells = [signal, "classes" if classifies else "regression", f"{rows:,} × {columns}", str(clients)]
        print("|", " | ".join([*cells, *(f"{each:.3f}" for each in np.mean(ratios, 0))]), "|", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["reading", "defaults", "overfitting"]:
        {"reading": reading, "defaults": defaults, "overfitting": overfitting}[part]()
        print()
