"""The thesis' six models on IID and skewed MNIST, and what it claims of them."""

from collections.abc import Iterator

from widefed.io.result import Result, read_result
from widefed.research.reproduce import thesis_page
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import SMALL_DATA, Job, packaged, taken_apart
from widefed.research.reproduce.thesis_page import ACCURACY, GOOD, LOSS, NEAR, SPEED, Cell
from widefed.research.reproduce.verdicts import Claim, Findings, first_round

# At round 100, by the kind of model. The thesis does not say for which split.
PUBLISHED_ACCURACY = {"mlp": 0.94, "cnn": 0.98, "resnet": 0.98}
PUBLISHED_LOSS = {"mlp": 0.5, "cnn": 0.033, "resnet": 0.033}
PUBLISHED_ROUNDS = {"iid": 15, "shards": 60}
JUDGED_ROUND = 100
QUICK = SMALL_DATA | {"rounds": 10}


def jobs(quick: bool) -> Iterator[Job]:
    """The cheap ones come first."""
    changes, main = QUICK if quick else {}, packaged("thesis")
    if quick:
        main["vary"]["model"] = ["mlp1", "cnn1"]
    for each in taken_apart(packaged("thesis-clients") | changes, "partition"):
        yield Job(f"clients-{each['model']}-sgd-{each['partition']}", each, follows_clients=True)
    for each in taken_apart(main | changes, "model", "optimizer", "partition"):
        yield Job(f"{each['model']}-{each['optimizer']}-{each['partition']}", each)


def claims_about(cell: Cell, result: Result | None, judged_round: int) -> Iterator[Claim]:
    kind, name = cell.model.rstrip("12"), f"{cell.model}, {cell.optimizer}, {cell.partition}"
    accuracy, loss, rounds = PUBLISHED_ACCURACY[kind], PUBLISHED_LOSS[kind], PUBLISHED_ROUNDS[cell.partition]
    claims = (
        Claim(ACCURACY, name, f"{accuracy:.0%}"),
        Claim(LOSS, name, f"{loss:g}"),
        Claim(SPEED, name, f"about {rounds}"),
    )
    if result is None:
        yield from claims
        return
    metrics, most = result.metrics, result.settings["rounds"]
    if len(metrics) < judged_round:
        yield from (claim.judged("diverged", False) for claim in claims)
        return
    then, first = metrics.iloc[judged_round - 1], first_round(metrics, accuracy)
    near = metrics.loc[(metrics["round"] - judged_round).abs() <= NEAR, "test_accuracy"].median()
    arrival = f"first there in round {first}" if first else f"not there in {len(metrics)} rounds"
    note = f"{near:.1%} nearby; {arrival}"
    yield claims[0].judged(f"{then['test_accuracy']:.2%}", then["test_accuracy"] >= accuracy, note)
    yield claims[1].judged(f"{then['test_loss']:.3g}", then["test_loss"] <= loss)
    yield claims[2].judged_by_rounds(first_round(metrics, GOOD), rounds, most)


def findings(shelf: ReproductionFolder) -> Findings:
    quick = shelf.record.quick
    judged_round = QUICK["rounds"] if quick else JUDGED_ROUND
    cells = {Cell(*job.name.split("-")): job.name for job in shelf.jobs if not job.follows_clients}
    runs = {cell: read_result(shelf.folder_of(job)) for cell, job in cells.items() if shelf.has(job)}

    ordered = sorted(cells, key=lambda cell: (cell.optimizer != "sgd", cell.partition))
    claims = [
        claim.unjudged() if quick else claim
        for topic in (ACCURACY, LOSS, SPEED)
        for cell in ordered
        for claim in claims_about(cell, runs.get(cell), judged_round)
        if claim.topic == topic
    ]
    return Findings(claims, lambda: thesis_page.sections(shelf, runs, claims, judged_round))
