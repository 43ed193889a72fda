"""What pyright says about the manual's examples, about examples/, and about right and wrong calls."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import widefed

ROOT = Path(__file__).parents[2]
PREAMBLE = """
from functools import partial
from pathlib import Path
from typing import assert_type
import numpy as np, pandas as pd, torch, widefed
from torch.utils.data import TensorDataset
net, x = torch.nn.Linear(2, 1), torch.zeros(4, 2)
"""
RIGHT = [
    "assert_type(widefed.run(model=net, data=[(x, x), TensorDataset(x, x)], lr=1), widefed.Result)",
    "widefed.run(Path('a.toml'), data=Path('a.csv'), drop=['a', 3], missing=-999, rounds=None, lr=None)",
    "widefed.run(data=pd.DataFrame(), test=pd.DataFrame(), public=pd.DataFrame(), per_round='10%')",
    "widefed.run(data={'north': (x.numpy(), x.numpy())}, loss=torch.nn.MSELoss(), batch_size='full')",
    "widefed.run(metrics=['f1', {'gap': lambda outputs, targets: 0.0}], augment=lambda batch: batch)",
    "widefed.run(optimizer=torch.optim.RMSprop, algorithm=widefed.algorithms.FedProx(mu=0.1))",
    "widefed.run(optimizer=partial(torch.optim.SGD, momentum=0.9), speed=np.ones(10), lora={'rank': 4})",
    "widefed.run(optimizer={'name': 'sgd', 'momentum': 0.9}, partition='dirichlet:alpha=0.1')",
    "widefed.run().model.state_dict(); widefed.run().clients['loss']; widefed.load('a').model",
    "widefed.sweep(vary={}).results[0].metrics; widefed.compare().results[0].model.eval()",
    "job: widefed.RunSettings = {'dtype': 'float64'}; widefed.run(**job); widefed.compare(**job)",
    "assert_type(widefed.sweep(vary={'seed': range(3)}, rounds=2), widefed.SweepResult)",
    "assert_type(widefed.flow('limit', widths=[16, 64], cells=64), widefed.FlowResult)",
    "widefed.resume('a', rounds=3, model=net, algorithm=[widefed.algorithms.FedAvg], device='cpu')",
    "assert_type(widefed.load('a'), widefed.Result); assert_type(widefed.resume('a'), widefed.Result)",
    "grid: widefed.SweepResult = widefed.resume('a'); audit: widefed.AuditResult = widefed.load('a')",
    "widefed.predict('a', 'b.csv', decimal='comma'); widefed.deploy(out='a', model='net.py:Net')",
]
# Each call, with what the complaint must name.
WRONG = {
    "widefed.run(round=5)": '"round"',
    "widefed.run(rounds='many')": '"rounds"',
    "widefed.run(dtype='float16')": '"dtype"',
    "widefed.run(batch_size='all')": '"batch_size"',
    "widefed.run(model=torch.nn.Linear)": '"model"',
    "widefed.run(data=3)": '"data"',
    "widefed.run().model.state_dict(3, 4, 5, colour=1)": "overloads",
    "widefed.sweep(lrr=0.1)": '"lrr"',
    "widefed.compare(lr='high')": '"lr"',
    "widefed.compare(patience=3)": '"patience"',
    "widefed.advise(callbacks=[])": '"callbacks"',
    "widefed.audit(device='gpu')": '"device"',
    "widefed.deploy(out='a', model=net)": '"model"',
    "widefed.deploy(out='a', compress='topk')": '"compress"',
    "widefed.load('a').metrcs": '"metrcs"',
    "advice: widefed.AdviceResult = widefed.resume('a')": '"AdviceResult"',
    "widefed.resume('a', lr=0.1)": '"lr"',
    "widefed.predict('a', 'b.csv', rounds=3)": '"rounds"',
    "widefed.flow('limit', escape=1)": '"experiment"',
    "widefed.flow('limits')": '"experiment"',
    "widefed.reproduce('theses', out='a')": '"experiment"',
}
CALLS = [*RIGHT, *WRONG]


def examples_of(page):
    """A page's `python` blocks, each on the lines that it has there."""
    lines = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "fence" and token.info == "python":
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The file, line and message of each error that concerns widefed, from one process."""
    pytest.importorskip("pyright")
    if not shutil.which("node"):
        pytest.skip("pyright needs node, which is not installed.")
    folder = tmp_path_factory.mktemp("pyright")
    shutil.copytree(ROOT / "examples", folder / "examples")
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        (folder / f"{page.name}.py").write_text(examples_of(page), encoding="utf-8")
    (folder / "calls.py").write_text("\n".join([PREAMBLE, *CALLS]), encoding="utf-8")
    config = {"extraPaths": [str(Path(widefed.__file__).parents[1])], "typeCheckingMode": "standard"}
    (folder / "pyrightconfig.json").write_text(json.dumps(config))
    # With --outputjson and none of its variables, the wrapper runs its own copy and looks for no update.
    finished = subprocess.run(
        [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable],
        cwd=folder,
        env={key: value for key, value in os.environ.items() if not key.startswith("PYRIGHT_PYTHON")},
        capture_output=True,
        encoding="utf-8",
    )
    assert finished.returncode == 1, finished.stderr
    found = [
        (Path(each["file"]), each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(finished.stdout)["generalDiagnostics"]
        if each["severity"] == "error"
    ]
    return [(path.name, line, message) for path, line, message in found if is_ours(path, line, message)]


def is_ours(path, line, message):
    """Whether an error is in a call of widefed or about its results, and not about pandas or PyTorch."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    calls = [
        each for each in nodes if isinstance(each, ast.Call) and ast.unparse(each).startswith("widefed.")
    ]
    is_in_call = any(each.lineno <= line <= each.end_lineno for each in calls)
    return is_in_call or re.search(r'widefed|Result"|"None"', message.partition("\n")[0])


def complaints_about(call, errors):
    line = PREAMBLE.count("\n") + 2 + CALLS.index(call)
    return "\n".join(message for *place, message in errors if place == ["calls.py", line])


@pytest.mark.parametrize("call", RIGHT)
def test_a_right_call_passes(call, errors):
    assert complaints_about(call, errors) == ""


@pytest.mark.parametrize("call", WRONG)
def test_a_wrong_call_is_an_error(call, errors):
    assert WRONG[call] in complaints_about(call, errors)


def test_the_manual_and_the_examples_pass(errors):
    found = [f"{file}:{line}: {message}" for file, line, message in errors if file != "calls.py"]
    assert not found, "\n".join(found)
