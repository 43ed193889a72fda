"""The jobs of docs/experiments.md, in widefed and in a plain PyTorch loop, with each side's scores and time.

    python benchmarks/experiments.py moon
    python benchmarks/experiments.py cifar10 --rounds 50 --only loop

Each side runs the page's own command, with the same rows at the same clients, and draws its own weights,
cohorts and batches. Further flags, such as --local-steps 2, change both. The figures go to OUT/JOB.json as
they arrive, and a side that is run again replaces its own. Run it on an idle Linux machine, from a folder
that has banking77/, or with that in WIDEFED_DATA.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "experiments.md"
# Each job's model in experiments_models.py. Its command on the page ends with --out runs/JOB.
JOBS = {
    "cifar10": "resnet20",
    "shakespeare": "character_lstm",
    "banking77": "AdaptedMiniLM",
    "head": "HeadOnResNet",
    "moon": "MoonNet",
    "stragglers": "logistic_regression",
}
SCORES = ("test_accuracy", "test_f1", "unseen_accuracy")


def read_job(job, further):
    """The settings of the page's command with the `further` flags, and the values of those that it varies."""
    lines = PAGE.read_text(encoding="utf-8").replace("\\\n", "").splitlines()
    (command,) = (line for line in lines if line.endswith(f"--out runs/{job}"))
    settings, vary = {}, {}
    words = [*shlex.split(command)[2:-2], *further]
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if flag == "--vary":
            name, _, values = value.partition("=")
            vary[name] = values.split(",")
        else:
            name = flag.removeprefix("--").replace("-", "_")
            beside_named_sets = Path(os.environ.get("WIDEFED_DATA", ""), value)
            settings[name] = str(beside_named_sets) if beside_named_sets.is_file() else value
            vary.pop(name, None)
    if "local_steps" in settings:
        settings.pop("local_epochs", None)
    return settings | {"device": "cpu"}, vary


def runs_of(vary):
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def record(file, side, figures):
    known = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(known | {side: figures}, indent=1))


def outcome(varied, rows):
    curve = [{key: row[key] for key in ("round", *SCORES) if row.get(key, -1) >= 0} for row in rows]
    return {
        "varied": varied,
        "rounds": len(rows),
        "train_seconds": sum(row["train_seconds"] for row in rows),
        "curve": [point for point in curve if len(point) > 1],
    }


def in_widefed(job, settings, vary, cores, file):
    import torch

    import widefed

    torch.set_num_threads(cores)
    rows = []

    def after_round(row):
        rows.append(row)
        record(file, "widefed", {"runs": [outcome({}, rows)]})

    train = widefed.sweep if vary else widefed.run  # It is imported here, before the clock starts.
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = train(**settings, out=folder, **({"vary": vary} if vary else {"progress": after_round}))
        seconds, results = time.perf_counter() - began, result.results if vary else [result]
        figures = {
            "whole_seconds": seconds,
            "executor": results[0].summary["executor"],
            "checkpoint_bytes": max(each.stat().st_size for each in Path(folder).rglob("checkpoint*")),
            "runs": [
                outcome(varied, each.metrics.to_dict("records"))
                for varied, each in zip(runs_of(vary), results, strict=True)
            ],
        }
    record(file, "widefed", figures)


def loop_data(federation):
    """The rows as widefed read, partitioned and held them out."""
    import torch
    from loop_client import Data

    sets = {"test": federation.test, "unseen": federation.unseen}
    fitted, black, white = federation.source.preprocessing.inputs, None, None
    if getattr(fitted, "pixels", False):
        mean, deviation = (torch.tensor(each).view(-1, 1, 1) for each in (fitted.mean, fitted.deviation))
        black, white = -mean / deviation, (255 - mean) / deviation
    train = federation.train
    scored = {name: rows.take(rows.rows) for name, rows in sets.items() if rows}
    return Data(train.take(train.rows), train.offsets, scored, federation.source.outputs, black, white)


def loop_config(experiment):
    from loop_client import Config

    settings, config = experiment.settings, experiment.config
    return Config(
        seed=settings.seed,
        per_round=experiment.cohort_size,
        batch_size=settings.batch_size,
        epochs=settings.local_epochs,
        steps=settings.local_steps,
        optimizer=config.work.optimizer.name,
        lr=settings.lr,
        momentum=getattr(config.work.optimizer, "momentum", 0.0),
        weight_decay=settings.weight_decay,
        cosine_rounds={"constant": None, "cosine": settings.rounds}[config.schedule.name],
        augment={None: False, "crop+flip:pad=4": True}[settings.augment],
        algorithm=config.algorithm.name,
        mu=getattr(config.algorithm, "mu", 0.0),
        straggler_share=settings.straggler_share or 0.0,
        drops_stragglers=settings.stragglers != "partial",
    )


def loop_scores(loop):
    from sklearn.metrics import f1_score

    scores = {}
    for name, (_, labels) in loop.data.scored.items():
        predicted = loop.predict(name)
        scores[f"{name}_accuracy"] = (predicted == labels).double().mean().item()
        scores[f"{name}_f1"] = float(f1_score(labels, predicted, average="macro", zero_division=0))
    return scores


def in_the_loop(job, settings, vary, cores, file):
    """widefed supplies the rows and resolves the settings, and the clock does not run while it does."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    import experiments_models
    import torch
    from loop import Loop

    from widefed.config.settings import read_settings
    from widefed.reporter import SilentReporter
    from widefed.setup.data_provider import DataProvider
    from widefed.setup.prepare import prepare

    provider, runs, seconds = DataProvider({}, SilentReporter()), [], 0.0
    for varied in runs_of(vary):
        experiment = prepare(read_settings(settings | varied), {}, provider)
        data, config, rows = loop_data(experiment.federation), loop_config(experiment), []
        began = time.perf_counter()
        torch.manual_seed(config.seed)
        model = getattr(experiments_models, JOBS[job])(data)
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        assert trained == sum(experiment.learner.layers), "The two sides' models differ."
        with Loop(model, data, config, cores, cores) as loop:
            for number in range(1, experiment.settings.rounds + 1):
                rows.append({"round": number, "train_seconds": loop.round()})
                if number % experiment.settings.eval_every == 0 or number == experiment.settings.rounds:
                    rows[-1] |= loop_scores(loop)
                    record(file, "loop", {"runs": [*runs, outcome(varied, rows)]})
        seconds += time.perf_counter() - began
        runs.append(outcome(varied, rows))
    record(file, "loop", {"whole_seconds": seconds, "runs": runs})


def show(side, figures):
    runs, groups = figures["runs"], {}
    whole = f"{figures['whole_seconds']:.1f} s in all" if "whole_seconds" in figures else "unfinished"
    print(
        f"{side}: {runs[0]['rounds']} rounds, {sum(run['train_seconds'] for run in runs):.1f} s of "
        f"training, {whole}"
    )
    if "executor" in figures:
        print(f"  {figures['executor']} executor, checkpoint of {figures['checkpoint_bytes'] / 1e6:.2f} MB")
    for run in runs:
        name = ", ".join(value for key, value in run["varied"].items() if key != "seed")
        groups.setdefault(name, []).extend(run["curve"][-1:])
    for name, last in groups.items():
        scores = {score: [each[score] for each in last if score in each] for score in SCORES}
        described = [
            f"{score} {statistics.mean(values):.2%}"
            + (f" (sd {statistics.stdev(values):.2%})" if values[1:] else "")
            for score, values in scores.items()
            if values
        ]
        print(f"  {name + ': ' if name else ''}{', '.join(described)}")


def main():
    sides = {"widefed": in_widefed, "loop": in_the_loop}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--rounds", help="in place of the job's own number")
    parser.add_argument("--only", choices=sides)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    given, further = parser.parse_known_args()
    settings, vary = read_job(given.job, further + (["--rounds", given.rounds] if given.rounds else []))
    given.out.mkdir(parents=True, exist_ok=True)
    file = given.out / f"{given.job}.json"
    for side in [given.only] if given.only else sides:
        # A new process for each, because the loop forks, which is unsafe once PyTorch has started threads.
        arguments = given.job, settings, vary, given.cores, file
        process = multiprocessing.get_context("spawn").Process(target=sides[side], args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            return 1
    for side, figures in json.loads(file.read_text()).items():
        show(side, figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
