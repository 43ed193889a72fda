"""Check what `compare` finds on public tables with real sites, and time the command.

python benchmarks/comparisons.py quality FOLDER [NAME ...]   # beside tuned linear models of scikit-learn
python benchmarks/comparisons.py null [--tables 20]          # verdicts where there is no true difference
python benchmarks/comparisons.py speed FOLDER                # as multiples of `import torch`

FOLDER is the folder csv of https://github.com/vincentarelbundock/Rdatasets. The heart data are read from
heart/heart.csv under WIDEFED_DATA. The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import linear_model, metrics
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import SilentReporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare

FEDERATED_WITHIN, ALONE_WITHIN, FALSE_VERDICTS, IMPORTS = 0.02, 0.03, 0.05, 15


class Table(NamedTuple):
    path: str
    target: str
    site: str
    drop: str | None = None  # Other outcomes, and columns that only number the rows.


# The candidates and the rules of tuning were settled on these.
SEEN = {
    "heart": Table("", "disease", "hospital"),
    "exam": Table("mlmRev/Exam", "normexam", "school", "student"),
    "contraception": Table("mlmRev/Contraception", "use", "district", "woman"),
    "hsb82": Table("mlmRev/Hsb82", "mAch", "school"),
    "gasoline": Table("plm/Gasoline", "lgaspcar", "country"),
    "guns": Table("AER/Guns", "violent", "state"),
    "churn": Table("modeldata/mlc_churn", "churn", "state"),
    "sacramento": Table("modeldata/Sacramento", "price", "city"),
}
# These were chosen beforehand, and first run once the defaults were settled.
UNSEEN = {
    "star": Table("mlmRev/star", "math", "sch", "read,tch"),
    "scotssec": Table("mlmRev/ScotsSec", "attain", "second", "primary"),
    "chile": Table("carData/Chile", "vote", "region"),
    "indomethacin": Table("medicaldata/indo_rct", "outcome", "site", "bleed"),
    "produc": Table("plm/Produc", "unemp", "state"),
    "ames": Table("modeldata/ames", "Sale_Price", "Neighborhood"),
}
TASKS = {"scotssec": "regression"}  # Its target is a score from 1 to 10.


def job_of(name, folder):
    table = (SEEN | UNSEEN)[name]
    heart = Path(os.environ.get("WIDEFED_DATA", ""), "heart/heart.csv")
    path = folder / f"{table.path}.csv" if table.path else heart
    job = {"data": str(path), "target": table.target, "client_column": table.site}
    return job | {"drop": table.drop, "task": TASKS.get(name)}


def tuned_linear(inputs, targets, classes, standardise=False):
    """A function from inputs to predictions. The penalty is chosen by cross-validation."""
    if not classes:
        model = linear_model.RidgeCV(np.logspace(-3, 5, 17)) if len(inputs) > 1 else linear_model.Ridge()
    else:
        counts = np.bincount(targets, minlength=classes)
        if np.count_nonzero(counts) < 2:
            return lambda rows: np.tile((counts + 0.5) / (counts + 0.5).sum(), (len(rows), 1))
        model = linear_model.LogisticRegression()
        if (folds := min(5, counts[counts > 0].min())) > 1:
            model = linear_model.LogisticRegressionCV(
                Cs=np.logspace(-4, 2, 7), cv=folds, scoring="neg_log_loss"
            )
    fitted = make_pipeline(*[StandardScaler()] * standardise, model).fit(inputs, targets)
    if not classes:
        return fitted.predict
    return lambda rows: fitted.predict_proba(rows) @ np.eye(classes)[fitted.classes_]


def own_score(predictions, targets, sites, classes):
    """The mean squared error, or as `compare` takes it on own rows, the AUROC or the accuracy."""
    if classes != 2:
        return np.mean(predictions.argmax(1) == targets if classes else (predictions - targets) ** 2)
    mixed = [rows for site in np.unique(sites) if len(set(targets[rows := sites == site])) == 2]
    areas = [metrics.roc_auc_score(targets[rows], predictions[rows, 1]) for rows in mixed]
    return np.average(areas, weights=[rows.sum() for rows in mixed])


def linear_baselines(job, seed, names):
    """On that seed's split and inputs, the scores of two pooled models and of two ways to train alone."""
    provider = DataProvider({}, SilentReporter(), wants_own_test=True)
    federation = prepare(read_settings(job | {"seed": seed}), {}, provider).federation
    train, test = federation.train, federation.own_test
    scored = np.flatnonzero(np.isin(federation.names, names) & (test.sizes > 0))
    test = test.without_holders(np.setdiff1d(np.arange(len(test.sizes)), scored))
    classes, unit = federation.source.outputs * train.has_labels, federation.target_units[0]
    (x, y), (test_x, test_y) = (
        (a.double().numpy(), b.numpy()) for a, b in (s.take(s.rows) for s in (train, test))
    )
    found = []
    for size in (1, 10):  # Larger indicators leave the offsets almost without a penalty.
        offsets = size * np.eye(len(train.sizes))
        model = tuned_linear(np.hstack([x, offsets[train.holders]]), y, classes)
        found.append(model(np.hstack([test_x, offsets[test.holders]])))
    for standardise in (False, True):  # The federation's scaling, and the site's own.
        models = {
            k: tuned_linear(x[train.holders == k], y[train.holders == k], classes, standardise)
            for k in scored
        }
        found.append(np.concatenate([model(test_x[test.holders == k]) for k, model in models.items()]))
    return [own_score(each, test_y, test.holders, classes) * (1 if classes else unit**2) for each in found]


def quality(folder, names, seeds):
    print("| Table | Rows | Sites | Score | Federated | Pooled linear | Gap | Alone | Linear alone | Gap |")
    passed = True
    for name in names or SEEN | UNSEEN:
        job = job_of(name, folder)
        found = widefed.compare(**job, seeds=seeds, progress=False)
        metric, sites = found.shown_metrics[0], [each["client"] for each in found.summary["clients"]]
        scores = np.mean([linear_baselines(job, seed, sites) for seed in range(seeds)], 0)
        sign, scores = (1, np.sqrt(scores)) if metric == "rmse" else (-1, scores)
        run, cells = found.results[0], []
        for way, pair, within in (
            ("federated", scores[:2], FEDERATED_WITHIN),
            ("local", scores[2:], ALONE_WITHIN),
        ):
            ours, theirs = found.summary[way][f"own_{metric}"], sign * min(sign * pair)
            passed &= (gap := sign * (ours / theirs - 1)) <= within
            cells += [f"{ours:.4g}", f"{theirs:.4g}", f"{gap:+.1%}"]
        rows = run.clients[["examples", "test_examples"]].sum().sum()
        print("", name, f"{rows:,}", len(run.clients), metric, *cells, "", sep=" | ", flush=True)
    return passed


def null(tables):
    """The target is independent of the inputs, so every model has an AUROC of one half."""
    verdicts = []
    for number in range(tables):
        rng = np.random.default_rng(number)
        sites, rows = ((4, 800), (10, 1000), (40, 2500))[number % 3]
        frame = pd.DataFrame(rng.normal(size=(rows, 8))).add_prefix("x")
        frame = frame.assign(
            site=rng.choice(sites, rows, p=rng.dirichlet([4] * sites)),
            y=rng.random(rows) < (0.5, 0.04)[number % 2],
        )
        scores = widefed.compare(data=frame, target="y", client_column="site", progress=False).scores
        verdicts.append(
            scores.query("way == 'federated_minus_local' and metric == 'auroc'").assign(table=number)
        )
    found = pd.concat(verdicts).assign(better=lambda table: table["verdict"] == "better")
    shares = []
    for rows, own in found.groupby("rows"):
        by_site = own[own["client"].notna()]
        claims = {"over all sites": own[own["client"].isna()]["better"], "for one site": by_site["better"]}
        for name, each in (
            claims | {"for any site of a table": by_site.groupby("table")["better"].any()}
        ).items():
            print(f"Rows {rows}, verdicts {name}: {each.sum():,} of {len(each):,} say better.")
            shares.append(each.mean())
    return max(shares) <= FALSE_VERDICTS


def seconds(*command):
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - began


def speed(folder, repeats):
    """The whole command, with its report and ten seeds. The large tables repeat the rows with noise."""
    passed, rng = True, np.random.default_rng(0)
    for name in ("exam", "churn"):
        job = job_of(name, folder)
        frame, site = pd.read_csv(job["data"]).drop(columns="rownames"), job["client_column"]
        frame = frame[frame[site].isin(frame[site].unique()[:40])]
        large = pd.concat([frame.assign(copy=copy) for copy in range(10)], ignore_index=True)
        reals = large.select_dtypes("float").columns
        large[reals] += rng.normal(size=large[reals].shape) * large[reals].std().to_numpy() / 5
        more_sites = large.assign(**{site: large[site].astype(str) + "-" + large.pop("copy").astype(str)})
        for table in (frame, large, more_sites.drop(columns="copy", errors="ignore")):
            ratios = []
            with tempfile.TemporaryDirectory() as work:
                table.to_csv(path := Path(work, "rows.csv"), index=False)
                flags = [f"--{key}={value}" for key, value in (job | {"data": path}).items() if value]
                flags = [each.replace("client_column", "client-column") for each in flags]
                for repeat in range(repeats if table is frame else 1):
                    base = statistics.median(seconds("-c", "import torch") for _ in range(3))
                    took = seconds("-m", "widefed", "compare", *flags, "--seeds=10", f"--out={work}/{repeat}")
                    ratios.append((took / base, took))
            ratio, took = statistics.median_low(ratios)
            passed &= table is not frame or ratio <= IMPORTS
            size = f"{len(table):,} rows at {table[site].nunique()} sites"
            print(f"{name}, {size}: {took:.1f} s, {ratio:.1f} times import torch", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["quality", "null", "speed"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tables", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    parts = {
        "quality": lambda: quality(given.folder, given.names, given.seeds),
        "null": lambda: null(given.tables),
        "speed": lambda: speed(given.folder, given.repeats),
    }
    sys.exit(not parts[given.part]())
