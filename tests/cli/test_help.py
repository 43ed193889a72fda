"""Every command's --help."""

import inspect
import re
import subprocess
import sys

import pytest

from widefed.cli.app import execute
from widefed.cli.commands import app, flow_app

COMMANDS = {
    **{name: app[name] for name in app if not name.startswith("-") and name != "flow"},
    **{f"flow {name}": flow_app[name] for name in flow_app if not name.startswith("-")},
}


def help_of(command, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert execute([*command.split(), "--help"]) == 0
    return capsys.readouterr().out


def entries_in(text):
    """By option or argument, its help. A wrapped line is indented further than any name."""
    entries = {}
    for line in re.findall(r"^│ (.*?) *│$", text, re.MULTILINE):
        if start := re.match(r"[* ]{0,3}(--[a-z-]+|[A-Z]+)(?: \S+)?(?:  +(.*))?$", line):
            name = start[1]
            entries[name] = start[2] or ""
        else:
            entries[name] += f" {line.strip()}"
    return entries


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("command", COMMANDS)
def test_each_parameter_has_help_of_its_own(command, columns, monkeypatch, capsys):
    text = help_of(command, columns, monkeypatch, capsys)
    entries = entries_in(text)
    parameters = inspect.signature(COMMANDS[command].default_command).parameters
    assert {name.removeprefix("--").replace("-", "_").lower() for name in entries} == set(parameters)
    for name, description in entries.items():
        assert re.sub(r" ?\[(default: .*|required)\]", "", description).endswith("."), name
    assert "…" not in text
    assert max(map(len, text.splitlines())) <= columns


def test_sweep_keeps_vary_and_target_accuracy_apart(monkeypatch, capsys):
    entries = entries_in(help_of("sweep", 80, monkeypatch, capsys))
    assert entries["--vary"].endswith("Repeat it for a grid.")
    assert entries["--target-accuracy"].startswith("The test accuracy to count rounds to")


@pytest.mark.parametrize("command", COMMANDS)
def test_no_paragraph_or_entry_has_a_line_break(command):
    """They would be kept, and leave stray words on lines of their own in a narrow terminal."""
    description, _, arguments = inspect.getdoc(COMMANDS[command].default_command).partition("\n\nArgs:\n")
    assert all(re.match(r" *\w+: ", line) for line in arguments.splitlines())
    assert not any("\n" in paragraph for paragraph in description.split("\n\n"))


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "widefed", "run", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--local-epochs" in finished.stdout
    assert " torch" not in finished.stderr


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("--learning-rate=1", "The nearest names are: --lr, --server-lr, --lr-schedule."),
        ("--epochs", "The nearest names are: --local-epochs, --finetune, --local-steps."),
        ("--momentum", "The nearest names are: --lr, --optimizer."),
        ("--round", "Did you mean '--rounds'?"),
    ],
)
def test_an_unknown_option_gets_the_nearest_names(option, hint, capsys):
    assert execute(["run", option]) == 2
    assert capsys.readouterr().err.strip().endswith(hint)
