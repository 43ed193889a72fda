"""The thesis' six models on IID and skewed MNIST, and what it claims of them."""

from collections.abc import Iterator

from widefed.io.result import Result, read_result
from widefed.research.reproduce import thesis_page
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import QUICK_DATA, Job, packaged_settings, split_sweep
from widefed.research.reproduce.thesis_page import (
    ACCURACY,
    GOOD_ACCURACY,
    LOSS,
    NEARBY_ROUNDS,
    SPEED,
    Variant,
)
from widefed.research.reproduce.verdicts import Claim, Findings, first_round_reaching

# At round 100, by the kind of model. The thesis does not say for which split.
PUBLISHED_ACCURACY = {"mlp": 0.94, "cnn": 0.98, "resnet": 0.98}
PUBLISHED_LOSS = {"mlp": 0.5, "cnn": 0.033, "resnet": 0.033}
PUBLISHED_ROUNDS = {"iid": 15, "shards": 60}
JUDGED_ROUND = 100
QUICK = QUICK_DATA | {"rounds": 10}


def jobs(quick: bool) -> Iterator[Job]:
    """The short jobs come first."""
    changes = QUICK if quick else {}
    main = packaged_settings("thesis")
    if quick:
        main["vary"]["model"] = ["mlp1", "cnn1"]
    for each in split_sweep(packaged_settings("thesis-clients") | changes, "partition"):
        yield Job(f"clients-{each['model']}-sgd-{each['partition']}", each, scores_clients=True)
    for each in split_sweep(main | changes, "model", "optimizer", "partition"):
        yield Job(f"{each['model']}-{each['optimizer']}-{each['partition']}", each)


def claims_about(variant: Variant, result: Result | None, judged_round: int) -> list[Claim]:
    """The claims about its accuracy, its loss and its rounds to a good accuracy."""
    kind, name = variant.model.rstrip("12"), ", ".join(variant)
    accuracy, loss, rounds = (
        PUBLISHED_ACCURACY[kind],
        PUBLISHED_LOSS[kind],
        PUBLISHED_ROUNDS[variant.partition],
    )
    claims = [
        Claim(ACCURACY, name, f"{accuracy:.0%}"),
        Claim(LOSS, name, f"{loss:g}"),
        Claim(SPEED, name, f"about {rounds}"),
    ]
    if result is None:
        return claims
    metrics = result.metrics
    if len(metrics) < judged_round:
        return [claim.judged("diverged", False) for claim in claims]
    our_accuracy, our_loss = metrics[["test_accuracy", "test_loss"]].iloc[judged_round - 1]
    nearby = metrics.loc[(metrics["round"] - judged_round).abs() <= NEARBY_ROUNDS, "test_accuracy"].median()
    first = first_round_reaching(metrics, accuracy)
    reached = f"first there in round {first}" if first else f"not there in {len(metrics)} rounds"
    return [
        claims[0].judged(f"{our_accuracy:.2%}", our_accuracy >= accuracy, f"{nearby:.1%} nearby; {reached}"),
        claims[1].judged(f"{our_loss:.3g}", our_loss <= loss),
        claims[2].judged_by_rounds(
            first_round_reaching(metrics, GOOD_ACCURACY), rounds, result.settings["rounds"]
        ),
    ]


def findings(folder: ReproductionFolder) -> Findings:
    quick = folder.record.quick
    judged_round = QUICK["rounds"] if quick else JUDGED_ROUND
    variants = {Variant(*job.name.split("-")): job.name for job in folder.jobs if not job.scores_clients}
    runs = {each: read_result(folder.job_folder(job)) for each, job in variants.items() if job in folder.done}
    ordered = sorted(variants, key=lambda variant: (variant.optimizer != "sgd", variant.partition))
    by_topic = zip(*(claims_about(each, runs.get(each), judged_round) for each in ordered), strict=True)
    claims = [claim.not_judged() if quick else claim for topic in by_topic for claim in topic]
    return Findings(claims, lambda: thesis_page.sections(folder, runs, claims, judged_round))
