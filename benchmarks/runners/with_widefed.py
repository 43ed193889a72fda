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
    """It hears of a round after the evaluation, which only lengthens widefed's start-up."""

    ended = None

    def progress(self, metrics):
        self.ended = self.ended or time.time()


watch = FirstRound()
with tempfile.TemporaryDirectory() as folder:
    if len(job["rates"]) * len(job["seeds"]) == 1:
        results = [widefed.run(**settings, lr=job["rates"][0], out=folder, progress=watch)]
    else:
        vary = {"lr": job["rates"], "seed": job["seeds"]}
        results = widefed.sweep(**settings, vary=vary, out=folder, progress=watch).results
seconds = [value for result in results for value in result.metrics["train_seconds"]]
figures = {
    "seconds": seconds,
    "accuracies": [result.summary["test_accuracy"] for result in results if result.settings["lr"] == 0.01],
    "first_round_end": watch.ended,
}
Path(job["figures"]).write_text(json.dumps(figures))
