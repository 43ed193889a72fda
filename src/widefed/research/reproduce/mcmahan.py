"""McMahan et al.'s rounds to a target accuracy, at the best learning rate of a grid."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.reproduce.choices import OTHER_INITS, OTHER_SCALES, OTHER_SEEDS, Choice, Reading
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import QUICK_DATA, Job, packaged_settings, split_sweep
from widefed.research.reproduce.ranges import with_ranges
from widefed.research.reproduce.verdicts import MET, ROUNDS_FACTOR, Claim, Findings, claims_table
from widefed.studies.sweep.folder import read_sweep
from widefed.text import count

# By model and epochs, then by batch size: rounds on IID data and on shards.
PUBLISHED: dict[tuple[str, int], dict[int | str, tuple[int, int]]] = {
    ("mlp2", 1): {"full": (1468, 1817), 50: (144, 1183), 10: (92, 831)},
    ("mlp2", 10): {"full": (156, 1100), 50: (45, 881), 10: (34, 497)},
    ("mlp2", 20): {"full": (92, 957), 50: (39, 835), 10: (32, 738)},
    ("cnn2", 1): {"full": (626, 483), 50: (65, 600), 10: (34, 350)},
    ("cnn2", 5): {"full": (179, 1000), 50: (29, 334), 10: (20, 229)},
    ("cnn2", 20): {"full": (234, 672), 50: (32, 426), 10: (18, 173)},
}
# About what share of the published rounds widefed needs, for the estimate of a job's time.
EXPECTED_SHARE = {"mlp2": 0.25, "cnn2": 1.0}
PARTITIONS = ("iid", "shards")
COLUMNS = ["model", "local_epochs", "batch_size", "partition", "published", "rounds", "lr"]
CHOICES = (
    Choice("Pixels", "Not given", "Standardised", OTHER_SCALES, crossed=True),
    Choice("First weights", "Not given", "PyTorch's default", OTHER_INITS, crossed=True),
    Choice("Seed", "Not given", "0", OTHER_SEEDS),
)
NOT_VARIED = (
    "Not varied is the grid of learning rates: as in the paper, each alternative counts its best rate."
)


def _published(settings: dict[str, Any]) -> int:
    by_batch = PUBLISHED[settings["model"], settings["local_epochs"]]
    return by_batch[settings["batch_size"]][PARTITIONS.index(settings["partition"])]


def _topic(settings: dict[str, Any]) -> str:
    return f"rounds to {settings['target_accuracy']:.0%} for {settings['model']}"


def jobs(quick: bool) -> Iterator[Job]:
    sweeps = [packaged_settings("mcmahan-mlp2"), packaged_settings("mcmahan-cnn2")]
    if quick:
        vary = {
            "local_epochs": [1],
            "batch_size": ["full", 10],
            "partition": PARTITIONS,
            "lr": [0.02, 0.1, 0.5],
        }
        sweeps = [sweeps[0] | QUICK_DATA | {"rounds": 200, "target_accuracy": 0.85, "vary": vary}]
    for sweep in sweeps:
        for each in split_sweep(sweep, "local_epochs", "batch_size", "partition"):
            name = f"{each['model']}-e{each['local_epochs']}-b{each['batch_size']}-{each['partition']}"
            expected = round(EXPECTED_SHARE[each["model"]] * _published(each))
            yield Job(name, each, stop_when="one", expected_rounds=min(expected, each["rounds"]))


def choices(job: Job) -> tuple[Choice, ...]:
    return CHOICES


def _claim(settings: dict[str, Any]) -> Claim:
    name = f"E = {settings['local_epochs']}, B = {settings['batch_size']}, {settings['partition']}"
    return Claim(_topic(settings), name, f"{_published(settings):,}")


def _reading(settings: dict[str, Any], rounds: int | None, lr: float | None) -> Reading:
    claim = _claim(settings).judged_by_rounds(rounds, _published(settings), settings["rounds"])
    if rounds:
        grid = settings["vary"]["lr"]
        remark = ", the grid's end" if lr in (min(grid), max(grid)) else ""
        claim = replace(claim, ours=f"{claim.ours} at learning rate {lr:g}{remark}")
    return Reading(claim, _published(settings), rounds or math.inf)


def readings(folder: ReproductionFolder, published: Job, job: Job) -> list[Reading]:
    return [_reading(published.settings, *_fastest_run(read_sweep(folder.job_folder(job.name)).runs))]


def findings(folder: ReproductionFolder) -> Findings:
    claims, rows = [], []
    for job in folder.jobs:
        settings, claim = job.settings, _claim(job.settings)
        if job.name in folder.done:
            rounds, lr = _fastest_run(read_sweep(folder.job_folder(job.name)).runs)
            rows.append([*(settings[key] for key in COLUMNS[:4]), _published(settings), rounds, lr])
            claim = _reading(settings, rounds, lr).claim
        claims.append(claim.not_judged() if folder.record.quick else claim)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"rounds": "Int64"})

    def sections() -> Iterator[Section]:
        yield Section(
            "Method",
            [
                "A cell trains a grid of learning rates together, with one seed, and stops when the first "
                "reaches the target. As in the paper, the learning rate and the round are thus chosen on "
                "the test set, which flatters both. Nothing else in widefed selects on test data.",
                f"A count is met within a factor of {ROUNDS_FACTOR}, either way, because the paper's own "
                "tables differ by that much on identical settings. widefed standardises the pixels, which "
                "the paper does not say that it did.",
            ],
            {"rounds": ("Ours against the paper's", partial(_rounds_figure, table))},
        )
        for topic in dict.fromkeys(claim.topic for claim in claims):
            yield Section(topic.capitalize(), "", table=claims_table(claims, topic))

    finding = "" if folder.record.quick else _finding(claims, table)
    return with_ranges(folder, Findings(claims, sections, {"rounds.csv": table}, finding), NOT_VARIED)


def _finding(claims: list[Claim], table: pd.DataFrame) -> str:
    if table.empty:
        return ""
    met, fewer = sum(each.verdict == MET for each in claims), (table["rounds"] < table["published"]).sum()
    return (
        f"widefed needs fewer rounds than the paper in {fewer} of the {count(len(table), 'cell')} run, and "
        f"is within a factor of {ROUNDS_FACTOR} of it in {met}."
    )


def _fastest_run(runs: pd.DataFrame) -> tuple[int | None, float | None]:
    """The fewest rounds to the target, and the lowest learning rate that needed so few."""
    reaching = runs.dropna(subset="rounds_to_target").sort_values(["rounds_to_target", "lr"])
    if reaching.empty:
        return None, None
    return int(reaching["rounds_to_target"].iloc[0]), float(reaching["lr"].iloc[0])


def _rounds_figure(table: pd.DataFrame) -> Figure | None:
    table = table.dropna(subset="rounds")
    if table.empty:
        return None
    figure, axes = new_axes("Published rounds", "Our rounds", height=3.9)
    counts = table[["published", "rounds"]].to_numpy(float)
    ends = pd.Series([counts.min() / 1.5, counts.max() * 1.5])
    axes.fill_between(ends, ends / ROUNDS_FACTOR, ends * ROUNDS_FACTOR, fc=GREY, alpha=0.15, label="met")
    for partition, colour, marker in zip(PARTITIONS, COLOURS, "oD", strict=False):
        own = table[table["partition"] == partition]
        axes.plot(own["published"], own["rounds"].astype(float), marker, color=colour, label=partition)
    axes.set(xlim=tuple(ends), ylim=tuple(ends))
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure
