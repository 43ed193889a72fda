"""Shell completion, through the script in a real bash."""

import shlex
import shutil
import subprocess
import sys

import pytest

from widefed.algorithms.registry import ALGORITHMS
from widefed.cli.app import execute
from widefed.cli.completion import values_of
from widefed.cli.flags import OPEN_CHOICES
from widefed.config.choices import BUILT_IN_NAMES

OFFERED = {
    "swe": ["sweep"],
    "flow teach": ["teacher-student"],
    "run --local-": ["--local-epochs", "--local-steps"],
    "run job": ["job.toml"],
    "run --data fa": ["fashion-mnist", "farms.csv"],
    "sweep --rounds 3 --dtype ''": ["float32", "float64"],
    "flow federated --data f": ["fashion-mnist"],
    "reproduce mc": ["mcmahan"],
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("job.toml", "farms.csv", "my sites/north.csv", ".hidden"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "net.py").write_text("raise SystemExit\nclass Net: ...\ndef build(): ...\ndef _helper(): ...")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed.")
def test_bash_offers_commands_flags_choices_and_paths_without_loading_torch(project, capsys):
    assert execute(["completion", "bash"]) == 0
    command = f"{shlex.quote(sys.executable)} -X importtime -m widefed"
    script = [capsys.readouterr().out, f'widefed() {{ {command} "$@" 2>>imports.log; }}']
    for line in OFFERED:
        script.append(f"COMP_WORDS=(widefed {line}); COMP_CWORD={len(shlex.split(line))}")
        script.append('COMPREPLY=(); _widefed; echo "${COMPREPLY[@]}"')
    finished = subprocess.run(["bash"], input="\n".join(script), capture_output=True, text=True, check=True)
    assert dict(zip(OFFERED, map(str.split, finished.stdout.splitlines()), strict=True)) == OFFERED
    imports = (project / "imports.log").read_text()
    assert "widefed.cli.completion" in imports
    assert " torch" not in imports


@pytest.mark.parametrize(
    ("setting", "typed", "values"),
    [
        ("algorithm", "", list(ALGORITHMS)),
        ("algorithm", "fedprox+fedy", ["fedprox+fedyogi"]),
        ("metrics", "f1,au", ["f1,auroc"]),
        ("partition", "na", ["natural"]),
        ("model", "ne", ["neural-ode", "net.py:Net", "net.py:build"]),
        ("model", "net.py:b", ["net.py:build"]),
        ("model", "job", []),
        ("test", "", ["farms.csv", "job.toml", "my sites/", "net.py"]),
        ("test", "my", ["my sites/", "my sites/north.csv"]),
        ("test", r"my\ sites/n", ["my sites/north.csv"]),
        ("test", "~/fa", ["~/farms.csv"]),
        ("test", "nowhere/", []),
    ],
)
def test_a_value_is_completed_by_name_or_by_path(setting, typed, values, project):
    assert values_of(setting, typed) == values


def test_every_setting_with_built_in_names_offers_them():
    assert BUILT_IN_NAMES.keys() <= OPEN_CHOICES


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_home_folder_is_written_to_only_with_install(shell, project, monkeypatch, capsys):
    for name in ("ZSH", "ZSH_CUSTOM"):
        monkeypatch.delenv(name, raising=False)
    before = set(project.rglob("*"))
    assert execute(["completion", shell]) == 0
    script = capsys.readouterr().out
    assert "local-epochs" in script
    assert set(project.rglob("*")) == before
    assert execute(["completion", shell, "--install"]) == 0
    (saved,) = project.rglob("*widefed*")
    assert saved.read_text(encoding="utf-8").strip() == script.strip()
    assert str(saved) in capsys.readouterr().out
