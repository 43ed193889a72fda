"""Each command of the pages on baselines and experiments is accepted, and trains on stand-in data."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import random_clients, run

import widefed
from widefed.config.settings import read_settings
from widefed.data.named import NAMED_SETS

ROOT = Path(__file__).parents[2]
BASELINES, EXPERIMENTS = (
    (ROOT / "docs" / name).read_text("utf-8") for name in ("baselines.md", "experiments.md")
)
COMMANDS = dict(
    re.findall(r"^#+ (.+)\n[^#]*?```bash\nwidefed ([^`]+)```", BASELINES + EXPERIMENTS, re.MULTILINE)
)
SMALL = {"per_round": 2, "batch_size": 4, "eval_every": 1, "local_epochs": None, "test_clients": None}


def settings_of(command):
    """Those of each run. The last of a sweep's values stands for all but those of the algorithm."""
    words, settings, algorithms = shlex.split(command.replace("\\\n", ""))[1:], {}, None
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if flag == "--vary":
            flag, values = value.split("=", 1)
            value = values.split(",")[-1]
            algorithms = values.split(",") if flag == "algorithm" else algorithms
        settings[flag.removeprefix("--").replace("-", "_")] = value
    settings.pop("out", None)
    return [settings | {"algorithm": each} for each in algorithms] if algorithms else [settings]


def with_stand_ins(settings, folder):
    """Few rows and steps. A pretrained model gives way to a built-in one."""
    clients = 10 if "power-law" in settings.get("partition", "") else 5
    rows, steps = 12 * clients + 10, 1 if "DASHA" in settings.get("algorithm", "") else 2
    rng, labels, data = np.random.default_rng(0), np.arange(rows) % 10, settings["data"]
    small = settings | SMALL | {"clients": clients, "local_steps": steps}
    if small["model"].startswith(("hf:", "timm:")):
        small |= {"model": "lstm:hidden=8" if "lora" in small else "lenet", "image_size": None, "lora": None}
    if data == "shakespeare":
        return small | {"data": (torch.tensor(rng.integers(10, size=(rows, 8))), torch.tensor(labels))}
    if data not in NAMED_SETS:
        inputs = [f"why is card {n} late" for n in range(rows)] if "lora" in settings else rng.random(rows)
        table = pd.DataFrame({"text": inputs, settings["target"]: [f"class {n}" for n in labels]})
        return small | {"data": table, "test": None}
    side = 32 if "vgg" in small["model"] else 28 if "FedDebug" in small.get("algorithm", "") else 8
    images = rng.integers(256, size=(rows, 3 if "cifar" in data else 1, side, side), dtype=np.uint8)
    np.savez(
        folder / "images.npz",
        x_train=images[:-10],
        y_train=labels[:-10],
        x_test=images[-10:],
        y_test=labels[-10:],
    )
    return small | {"data": folder / "images.npz"}


def test_the_page_accounts_for_every_baseline():
    assert len(re.findall(r"^### ", BASELINES, re.MULTILINE)) == 25
    assert len(re.findall(r"^\| `", BASELINES, re.MULTILINE)) == 3
    assert len(COMMANDS) == 24 + 6


@pytest.mark.parametrize("heading", COMMANDS)
def test_a_command_is_accepted_and_trains(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for settings in settings_of(COMMANDS[heading]):
        read_settings(settings)
        settings["model"] = settings["model"].replace("resnet18", "resnet20")  # A fortieth of the weights.
        result = run(**with_stand_ins(settings, tmp_path) | {"rounds": 1, "executor": "reference"})
        assert result.summary["status"] == "finished"
        assert result.metrics["accepted"].all()


def test_the_script_for_fedstar_trains(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "experiments")
    whole_run = widefed.run
    small = {"rounds": 2, "clients": 5, "executor": "reference", "progress": False}
    monkeypatch.setattr(widefed, "run", lambda **settings: whole_run(**settings | small))
    (spectrograms, labels), test = random_clients([200, 10], (1, 4, 4))
    variables = {"spectrograms": spectrograms, "labels": labels, "test": test}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec(re.search(r"```py\n([^`]+)```", BASELINES)[1], variables)
    assert variables["result"].metrics["accepted"].all()
