"""The same job in widefed, to a written folder and report. It reads a named data set from its own files."""

import tempfile
import time

from workload import JOB, PLAN, Stopwatch

import widefed

settings = JOB.inputs_of_widefed() | JOB.settings() | {"rounds": PLAN.rounds, "device": PLAN.device}
stopwatch = Stopwatch()


def after_round(run):
    """It is called after the round's evaluation, which only lengthens widefed's start-up."""
    stopwatch.first_round_end = stopwatch.first_round_end or time.time()


with tempfile.TemporaryDirectory() as folder:
    settings |= {"out": folder, "progress": False, "callbacks": [after_round]}
    if len(PLAN.lrs) * len(PLAN.seeds) == 1:
        results = [widefed.run(**settings)]
    else:
        del settings["lr"]
        results = widefed.sweep(**settings, vary={"lr": PLAN.lrs, "seed": PLAN.seeds}).results
stopwatch.seconds = [value for result in results for value in result.metrics["train_seconds"]]
if JOB.test_rows:
    stopwatch.accuracies = [
        result.summary["test_accuracy"] for result in results if result.settings["lr"] == JOB.config.lr
    ]
stopwatch.save()
