"""The thesis' six models on IID and skewed MNIST, and what it claims of them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from widefed.io.result import RunRecord, read_result
from widefed.report.digits import significant
from widefed.research.reproduce import thesis_page
from widefed.research.reproduce.choices import OTHER_INITS, OTHER_SCALES, OTHER_SEEDS, Choice, Reading
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import QUICK_DATA, Job, packaged_settings, split_sweep
from widefed.research.reproduce.ranges import with_ranges
from widefed.research.reproduce.thesis_page import (
    ACCURACY,
    GOOD_ACCURACY,
    LOSS,
    NEARBY_ROUNDS,
    OTHER_GOOD_ACCURACIES,
    SPEED,
    Variant,
)
from widefed.research.reproduce.verdicts import (
    MET,
    MISSED,
    ROUNDS_FACTOR,
    Claim,
    Findings,
    first_round_reaching,
)
from widefed.text import count

# At round 100, by the kind of model. The thesis does not say for which split.
PUBLISHED_ACCURACY = {"mlp": 0.94, "cnn": 0.98, "resnet": 0.98}
PUBLISHED_LOSS = {"mlp": 0.5, "cnn": 0.033, "resnet": 0.033}
PUBLISHED_ROUNDS = {"iid": 15, "shards": 60}
JUDGED_ROUND = 100
QUICK = QUICK_DATA | {"rounds": 10}
LAST_ROUND_JUDGED = max(JUDGED_ROUND + NEARBY_ROUNDS, ROUNDS_FACTOR * max(PUBLISHED_ROUNDS.values()))

# From sections 4.3.2 to 4.4, and algorithm 2.
SKEW = Choice(
    "Skew",
    "Equal clients with mostly one class",
    "Two single-label shards",
    {"dominant": {"partition": "dominant:share=0.8"}},
    crossed=True,
)
CHOICES = (
    Choice(
        "Local work",
        "E = 5 is epochs in 4.3.4, and steps in 4.4",
        "Epochs",
        {"steps": {"local_steps": 5}},
        crossed=True,
    ),
    Choice(
        "Batch size",
        "Not given",
        "10",
        {f"b{size}": {"batch_size": size} for size in (50, 200)},
        crossed=True,
    ),
    Choice("First weights", "Not given", "PyTorch's default", OTHER_INITS),
    Choice("Pixels", "Normalised", "Standardised", OTHER_SCALES),
    Choice("Seed", "Not given", "0", OTHER_SEEDS),
)
NOT_VARIED = (
    "Not varied are the convolutions' padding, the inside of a residual block, and whether a client keeps "
    "Adam's state between rounds."
)


def jobs(quick: bool) -> Iterator[Job]:
    changes = QUICK if quick else {}
    main = packaged_settings("thesis")
    if quick:
        main["vary"]["model"] = ["mlp1", "cnn1"]
    for each in split_sweep(packaged_settings("thesis-clients") | changes, "partition"):
        yield Job(f"clients-{each['model']}-sgd-{each['partition']}", each, scores_clients=True)
    for each in split_sweep(main | changes, "model", "optimizer", "partition"):
        yield Job(
            f"{each['model']}-{each['optimizer']}-{each['partition']}", each, judged_by=LAST_ROUND_JUDGED
        )


def choices(job: Job) -> tuple[Choice, ...]:
    if job.scores_clients:
        return ()
    return CHOICES if job.settings["partition"] == "iid" else (SKEW, *CHOICES)


def _published(variant: Variant) -> list[tuple[Claim, float]]:
    """The claims about its accuracy, its loss and its rounds to a good accuracy."""
    kind, name = variant.model.rstrip("12"), ", ".join(variant)
    accuracy, loss, rounds = (
        PUBLISHED_ACCURACY[kind],
        PUBLISHED_LOSS[kind],
        PUBLISHED_ROUNDS[variant.partition],
    )
    return [
        (Claim(ACCURACY, name, f"{accuracy:.0%}"), accuracy),
        (Claim(LOSS, name, f"{loss:g}"), loss),
        (Claim(SPEED, name, f"about {rounds}"), rounds),
    ]


def _read(variant: Variant, result: RunRecord, judged_round: int) -> list[Reading]:
    published, metrics = _published(variant), result.metrics
    if len(metrics) < judged_round:
        return [Reading(claim.judged("diverged", False), value, math.nan) for claim, value in published]
    (accuracy_claim, accuracy), (loss_claim, loss), (speed_claim, rounds) = published
    our_accuracy, our_loss = metrics[["test_accuracy", "test_loss"]].iloc[judged_round - 1]
    nearby = metrics.loc[(metrics["round"] - judged_round).abs() <= NEARBY_ROUNDS, "test_accuracy"].median()
    first = first_round_reaching(metrics, accuracy)
    reached = f"first there in round {first}" if first else f"not there in {len(metrics)} rounds"
    note = f"{nearby:.1%} nearby; {reached}"
    # A miss would look like a tie if it rounded to the published figure.
    loss_digits = 4 if significant(our_loss) == significant(loss) else 2

    def speed(good: float) -> Reading:
        ours = first_round_reaching(metrics, good)
        claim = speed_claim.judged_by_rounds(ours, int(rounds), result.settings["rounds"])
        return Reading(claim, rounds, ours or math.inf)

    return [
        Reading(
            accuracy_claim.judged(f"{our_accuracy:.2%}", our_accuracy >= accuracy, note),
            accuracy,
            our_accuracy,
        ),
        Reading(loss_claim.judged(significant(our_loss, loss_digits), our_loss <= loss), loss, our_loss),
        replace(
            speed(GOOD_ACCURACY), others={f"good={each:.0%}": speed(each) for each in OTHER_GOOD_ACCURACIES}
        ),
    ]


def claims_about(variant: Variant, result: RunRecord | None, judged_round: int) -> list[Claim]:
    if result is None:
        return [claim for claim, _ in _published(variant)]
    return [each.claim for each in _read(variant, result, judged_round)]


def _judged_round(folder: ReproductionFolder) -> int:
    return int(QUICK["rounds"]) if folder.record.quick else JUDGED_ROUND


def readings(folder: ReproductionFolder, published: Job, job: Job) -> list[Reading]:
    variant = Variant(*published.name.split("-"))
    return _read(variant, read_result(folder.job_folder(job.name)), _judged_round(folder))


def _finding(claims: list[Claim]) -> str:
    tallies = []
    for partition, label in thesis_page.PARTITIONS.items():
        own = [each.verdict for each in claims if each.topic == ACCURACY and each.claim.endswith(partition)]
        if judged := own.count(MET) + own.count(MISSED):
            tallies.append(f"{own.count(MET)} of {count(judged, 'run')} on {label} data")
    return (
        f"At round {JUDGED_ROUND}, the thesis' accuracy is met by {' and '.join(tallies)}." if tallies else ""
    )


def findings(folder: ReproductionFolder) -> Findings:
    quick, judged_round = folder.record.quick, _judged_round(folder)
    variants = {Variant(*job.name.split("-")): job.name for job in folder.jobs if not job.scores_clients}
    runs = {each: read_result(folder.job_folder(job)) for each, job in variants.items() if job in folder.done}
    ordered = sorted(variants, key=lambda variant: (variant.optimizer != "sgd", variant.partition))
    by_topic = zip(*(claims_about(each, runs.get(each), judged_round) for each in ordered), strict=True)
    claims = [claim.not_judged() if quick else claim for topic in by_topic for claim in topic]
    found = Findings(
        claims, lambda: thesis_page.sections(folder, runs, claims, judged_round), finding=_finding(claims)
    )
    return with_ranges(folder, found, NOT_VARIED)
