"""The manual's examples run, and it names every setting and choice."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import widefed
from widefed.algorithms.compression import COMPRESSORS
from widefed.algorithms.faults import FAULTS
from widefed.algorithms.optimizers import OPTIMIZERS
from widefed.algorithms.registry import AGGREGATORS, ALGORITHMS
from widefed.algorithms.schedules import SCHEDULES
from widefed.cli.app import execute
from widefed.config.settings import Settings
from widefed.data.named import NAMED_SETS
from widefed.data.partitions import PARTITIONS
from widefed.models.builtin import MODELS

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
EXAMPLES = [
    pytest.param(language, code, id=name)
    for name, text in PAGES.items()
    for language, code in re.findall(r"```(python|toml)\n(.*?)```", text, re.DOTALL)
]
CHOICES = {
    "algorithm": ALGORITHMS,
    "aggregate": AGGREGATORS,
    "compress": COMPRESSORS,
    "faults": FAULTS,
    "optimizer": OPTIMIZERS,
    "lr_schedule": SCHEDULES,
    "data": NAMED_SETS,
    "partition": PARTITIONS,
    "model": MODELS,
}


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_examples_run_and_learn(language, code, tmp_path, monkeypatch, without_reports):
    monkeypatch.chdir(tmp_path)
    names = {}
    if language == "toml":
        Path("job.toml").write_text(code)
        names["result"] = widefed.run("job.toml")
    else:
        exec(code, names)
    losses = names["history"]["risk"].mean(1) if "history" in names else names["result"].metrics["train_loss"]
    assert losses.tolist()[-1] < losses.tolist()[0]


def run_commands(page):
    shutil.copytree(ROOT / "examples", "examples")
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL)
    commands = "".join(blocks).replace("\\\n", "").splitlines()
    commands = [line for line in commands if not line.startswith("make ")]
    for program, *arguments in (shlex.split(line, comments=True) for line in commands):
        assert (program, execute(arguments)) == ("widefed", 0)
    return len(commands)


@pytest.mark.parametrize("page", ["your-table.md", "your-model.md"])
def test_the_tutorials_commands_run(page, tmp_path, monkeypatch, without_reports):
    monkeypatch.chdir(tmp_path)
    assert run_commands(page) >= 4
    for summary in Path("runs").glob("*/summary.json"):
        result = widefed.load(summary.parent)
        assert result.summary["executor"] == "batched"
        assert result.summary["test_accuracy"] > 0.75


@pytest.mark.parametrize(
    "page",
    [
        "algorithms.md",
        "your-algorithm.md",
        "personal.md",
        "unreliable-clients.md",
        "privacy.md",
        "advise.md",
        "theory.md",
        "flow.md",
        "deploy.md",
        "infinite-width.md",
        "README.md",
        "reproduce.md",
        "diverging.md",
        "sweeps.md",
    ],
)
def test_the_commands_of_a_topic_run(page, tmp_path, monkeypatch, without_reports):
    monkeypatch.chdir(tmp_path)
    assert run_commands(page) >= 1


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading_in_it(page):
    home = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = home / (target or page)
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"]


@pytest.mark.parametrize("setting", Settings.model_fields)
def test_the_manual_and_the_help_name_every_setting_and_choice(setting):
    assert f"`{setting}`" in PAGES["settings.md"]
    for choice in CHOICES.get(setting, ()):
        assert f"`{choice}" in PAGES["settings.md"]
        assert choice in Settings.model_fields[setting].description
