"""The same job in widefed, from its own data files to a written folder and report."""

import json
import os
import tempfile
import time
from pathlib import Path

import widefed
from widefed.reporter import Reporter

job = json.loads(os.environ["BENCHMARK_JOB"])
names = ("data", "model", "clients", "per_round", "rounds", "local_epochs", "batch_size", "device")
settings = {name: job[name] for name in names}


class FirstRound(Reporter):
    """It is called after the round's evaluation, which only lengthens widefed's start-up."""

    ended = None

    def progress(self, metrics):
        self.ended = self.ended or time.time()


first_round = FirstRound()
with tempfile.TemporaryDirectory() as folder:
    if len(job["lrs"]) * len(job["seeds"]) == 1:
        results = [widefed.run(**settings, lr=job["lrs"][0], out=folder, progress=first_round)]
    else:
        vary = {"lr": job["lrs"], "seed": job["seeds"]}
        results = widefed.sweep(**settings, vary=vary, out=folder, progress=first_round).results
seconds = [value for result in results for value in result.metrics["train_seconds"]]
figures = {
    "seconds": seconds,
    "accuracies": [result.summary["test_accuracy"] for result in results if result.settings["lr"] == 0.01],
    "first_round_end": first_round.ended,
}
Path(job["figures"]).write_text(json.dumps(figures))
