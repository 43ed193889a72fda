"""What a plain install can do, and what it says when a job needs an extra."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import run

import widefed
from widefed import wide
from widefed.errors import EXTRAS

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OPTIONAL_MODULES = ["dp_accounting", "h5py", "ot", "torchdiffeq", "transformers", "peft", "timm", "flwr"]
PLAIN_JOBS = f"""
import sys

sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
import widefed
from widefed import wide

result = widefed.run(model="linear", rounds=1, privacy="dp-sgd:epsilon=2", device="cpu")
assert 1.9 < result.summary["epsilon"] <= 2
assert len(widefed.flow("teacher-student", widths=[4], repeats=1, steps=2, device="cpu").results) == 1
"""


def test_privacy_and_wide_networks_need_no_extra(tmp_path):
    subprocess.run([sys.executable, "-c", PLAIN_JOBS], cwd=tmp_path, check=True)


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_message_names_the_packages_of_its_extra(extra):
    declared = [re.match(r"[\w-]+", each)[0] for each in PROJECT["optional-dependencies"][extra]]
    assert EXTRAS[extra].split() == declared


def a_flow():
    return wide.Flow(0.1)._solve(torch.neg, torch.ones(2))


@pytest.mark.parametrize(
    ("module", "packages", "job"),
    [
        ("h5py", "h5py", lambda out: run(data="femnist", out=out)),
        ("h5py", "h5py", lambda out: run(data="shakespeare", out=out)),
        ("dp_accounting", "dp-accounting", lambda out: run(privacy="dp-sgd:noise=1,accountant=pld", out=out)),
        ("torchdiffeq", "pot torchdiffeq", lambda out: run(model="neural-ode", out=out)),
        ("torchdiffeq", "pot torchdiffeq", lambda out: widefed.flow("polar", out=out)),
        ("torchdiffeq", "pot torchdiffeq", lambda _: a_flow()),
        ("ot", "pot torchdiffeq", lambda out: widefed.flow("jko", out=out)),
        ("ot", "pot torchdiffeq", lambda _: wide.wasserstein([[0.0]], [[1.0]])),
    ],
)
def test_a_missing_extra_is_named_before_any_work(module, packages, job, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("widefed.data.download.Published.located", lambda *_: pytest.fail("It downloads."))
    with pytest.raises(widefed.InputError, match=f"needs {module}, which is not .* pip install {packages}$"):
        job(tmp_path / "out")
    assert not (tmp_path / "out").exists()
