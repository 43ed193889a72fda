"""The manual's examples run and do what they say, and the manual names every setting and choice.

`pytest tests/test_manual.py -k sweeps.md` checks one page. Its blocks run in order, in an empty folder that
has a copy of examples/ and no data set. A block's language says what is done with it:

- `sh`: each `widefed` or `torchrun` command runs. A `make` command must name a target, and does not run.
- `python`: it runs. The blocks of a page share their variables.
- `toml`: it runs as a settings file.
- `text`, or indented lines, after an example under the same heading: each line must have been printed or
  written to a file. Numbers may differ, and … stands for anything.
- Any other, such as `bash` and `py`, is only shown.

A page opens with a sentence on its purpose and a block that runs, before any table or further heading.
"""

import itertools
import re
import shlex
import shutil
import socket
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import replace_page_writer
from markdown_it import MarkdownIt
from processes import ENVIRONMENT, TIMEOUT_SECONDS, torchrun

import widefed
from widefed.algorithms.compression import COMPRESSORS
from widefed.algorithms.faults import FAULTS
from widefed.algorithms.optimizers import OPTIMIZERS
from widefed.algorithms.registry import AGGREGATORS, ALGORITHMS
from widefed.algorithms.schedules import SCHEDULES
from widefed.callbacks.progress_bar import ProgressBar
from widefed.cli.app import execute
from widefed.config.settings import Settings
from widefed.data.named import NAMED_SETS
from widefed.data.partitions import PARTITIONS
from widefed.models.builtin import MODELS
from widefed.models.initialisation import INITIALISATIONS
from widefed.report.digits import share

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
MAKE_TARGETS = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
TUTORIALS = ("your-table.md", "your-model.md")
# The only warning that a command may print: examples/new-visits.csv has this unseen category on purpose.
EXPECTED_WARNING = "'abroad'"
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
    "init": INITIALISATIONS,
}
NUMBER = r"[-+−]?\d+(?:,\d{3}\b)*(?:\.\d+)?(?:e[-+]?\d+)?"


def blocks_of(page):
    """The kind and the text of each block. A kind is "heading", "prose", "table" or a language."""
    tokens = MarkdownIt().enable("table").parse(PAGES[page])
    kinds = {"heading_open": "heading", "paragraph_open": "prose", "table_open": "table"}
    for position, token in enumerate(tokens):
        if token.type in kinds:
            yield kinds[token.type], tokens[position + 1].content
        elif token.type == "fence":
            yield token.info, token.content
        elif token.type == "code_block":
            yield "text", token.content


def commands_of(block):
    lines = block.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def flags_of(arguments):
    """Each flag's name and value. A flag without a value has "true"."""
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            yield name.replace("-", "_"), value or ("true" if following.startswith("--") else following)


def terms_of(value):
    """The names and numbers in a setting, however it is spelled. Of a path, the file's name counts."""
    terms = set()
    for term in re.split(r"[:,=+\s\[\]'\"]+", str(value).lower()):
        terms.add(float(term) if re.fullmatch(NUMBER, term) else Path(term).name)
    return terms - {""}


def assert_has_settings(settings, flags):
    for name, value in flags:
        is_resolved = value in ("auto", "all") or value.endswith("%")
        if name in settings and not is_resolved:
            assert terms_of(value) <= terms_of(settings[name]), f"{name} is {settings[name]}, not {value}"
        elif name in Settings.model_fields:
            assert name in settings, f"{name} was not recorded"


def assert_finished(run):
    assert run.summary["status"] == "finished"
    assert len(run.metrics) == run.summary["rounds"] == run.settings["rounds"]
    losses = run.metrics["train_loss"][run.metrics["accepted"] > 0]
    assert (losses.isna() if run.settings["privacy"].startswith("dp-sgd") else np.isfinite(losses)).all()
    assert run.metrics["accepted"].any()
    for score in ("test_loss", "validation_loss"):
        assert run.metrics[score].isna().all() or np.isfinite(run.summary[score])


def assert_learned(run):
    losses = run.metrics["train_loss"].dropna().tolist() or run.metrics["test_loss"].dropna().tolist()
    assert losses[-1] < losses[0]


def assert_holds_results(folder, flags, printed):
    """The folder of a command that computes opens, and agrees with the command and with what it printed."""
    result = widefed.load(folder)
    assert str(folder / "report.html") in printed
    assert (folder / "report.html").is_file()
    if isinstance(result, widefed.Result):
        assert_finished(result)
        assert_has_settings(result.settings, flags)
        if (accuracy := result.summary["test_accuracy"]) is not None:
            assert share(accuracy, percent=True) in printed
    elif isinstance(result, widefed.SweepResult | widefed.CompareResult):
        for run in result.results:
            assert_finished(run)
        assert_has_settings(result.results[0].settings, flags)
        for name, value in flags:
            if name == "seeds":
                assert len(result.results) == int(value)
            elif name == "vary":
                assert result.runs[value.partition("=")[0].replace("-", "_")].nunique() > 1
    elif isinstance(result, widefed.AdviceResult):
        assert np.isfinite(result.recommended.get("lr", 0))
        assert result.summary["reasons"][0] in printed
        assert str(folder / "recommended.toml") in printed
    elif isinstance(result, widefed.AuditResult):
        assert_has_settings(result.summary["settings"], flags)
        assert result.summary["verdict"][0] in printed
    elif isinstance(result, widefed.FlowResult):
        assert len(result.results)
        assert result.summary["findings"][0] in printed
    else:
        assert result.counts or result.check_counts
        assert "missed" not in result.counts | result.check_counts


def assert_did_its_job(arguments, printed, new_folders):
    command, flags = arguments[0], list(flags_of(arguments))
    out = Path(dict(flags).get("out", ""))
    only_prints = dict(flags).keys() & {"help", "version", "estimate"} or arguments == ["reproduce"]
    assert printed.strip()
    assert "Traceback" not in printed
    if only_prints:
        assert not new_folders
    elif command == "predict":
        predictions = pd.read_csv(out).filter(like="prediction")
        assert predictions.size
        assert predictions.notna().all(axis=None)
        assert f"{len(predictions):,} prediction" in printed
    elif command == "report":
        assert Path(re.search(r"\S+\.html", printed)[0]).is_file()
    elif command == "deploy":
        assert (out / "pyproject.toml").is_file()
        assert f"flwr run {out}" in printed
    elif command == "resume":
        assert_holds_results(Path(arguments[1]), flags, printed)
    else:
        (folder,) = [out] if out.name else new_folders
        assert_holds_results(folder, flags, printed)


def run_command(words, capsys):
    """Run and check one command, and return what it printed."""
    program, *arguments = words
    if program == "make":
        assert arguments[0] in MAKE_TARGETS
        return ""
    assert program in ("widefed", "torchrun"), f"A block of {program} commands must be marked bash, not sh."
    before = set(Path("runs").glob("*"))
    if program == "torchrun":
        arguments.remove("--standalone")  # Its server would listen on every interface.
        job = subprocess.run(
            [*torchrun(), *arguments],
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        status, printed = job.returncode, job.stderr + job.stdout
        arguments = arguments[arguments.index("widefed") + 1 :]
    else:
        status = execute(arguments)
        printed = "".join(reversed(capsys.readouterr()))
    assert status == 0, f"{shlex.join(words)}\n{printed}"
    assert_did_its_job(arguments, printed, set(Path("runs").glob("*")) - before)
    return printed


def run_python(code, variables):
    """By convention, an example calls its run `result` and its simulation `history`. Both must learn."""
    if "from flwr_datasets" in code:
        pytest.importorskip("flwr_datasets")
    before = dict(variables)
    exec(code, variables)
    made = {name: value for name, value in variables.items() if value is not before.get(name)}
    if isinstance(made.get("result"), widefed.Result):
        assert_learned(made["result"])
    if "history" in made:
        risks = made["history"]["risk"].mean(1)
        assert risks[-1] < risks[0]


def form_of(text):
    return " ".join(re.sub(NUMBER, "0", text).split())


def assert_was_output(shown, printed):
    files = [path for path in Path().rglob("*") if path.suffix in (".csv", ".json", ".toml")]
    names = [str(path) for path in Path().rglob("*")]
    output = form_of("\n".join([printed, *names, *(path.read_text(encoding="utf-8") for path in files)]))
    for part in re.split(r"\n|…|\.\.\.", shown):
        if form_of(part) not in output:
            pytest.fail(f"The page shows {part!r}, but its examples printed:\n{printed}", pytrace=False)


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    """A folder with examples/, where nothing can be downloaded. Reports are left empty, to save time."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIDEFED_DATA", str(tmp_path / "no data"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("An example must not download."))
    replace_page_writer(monkeypatch, lambda path, *_, **__: path.touch())


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_give_what_the_page_shows(page, in_a_clone, monkeypatch, capsys):
    warned, warn = [], ProgressBar.warning
    monkeypatch.setattr(ProgressBar, "warning", lambda bar, text: (warned.append(text), warn(bar, text)))
    warnings.simplefilter("error", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    # Users do not see these, but those that pyparsing gives matplotlib 3.10 are also UserWarnings.
    warnings.filterwarnings("default", category=DeprecationWarning, module="matplotlib|pyparsing")
    printed, variables, follows_an_example = "", {"__name__": "__main__"}, False
    for kind, text in blocks_of(page):
        if kind == "sh":
            printed += "".join(run_command(words, capsys) for words in commands_of(text))
        elif kind == "python":
            run_python(text, variables)
            printed += capsys.readouterr().out
        elif kind == "toml":
            Path("job.toml").write_text(text, encoding="utf-8")
            assert_learned(widefed.run("job.toml"))
        elif kind == "text" and follows_an_example:
            assert_was_output(text, printed)
        if kind not in ("prose", "table", "text"):
            follows_an_example = kind in ("sh", "python")
    assert [text for text in warned if EXPECTED_WARNING not in text] == []
    if page in TUTORIALS:
        summaries = [widefed.load(path.parent).summary for path in Path("runs").glob("*/summary.json")]
        assert {summary["executor"] for summary in summaries} == {"batched"}
        assert min(summary["test_accuracy"] for summary in summaries) > 0.75


def is_run(kind, text):
    if kind == "sh":
        return any(words[0] != "make" for words in commands_of(text))
    return kind in ("python", "toml")


@pytest.mark.parametrize("page", [page for page in PAGES if page != "architecture.md"])
def test_a_page_opens_with_its_purpose_and_an_example_that_is_run(page):
    title, purpose, *rest = blocks_of(page)
    assert (title[0], purpose[0]) == ("heading", "prose"), "A sentence must follow the title."
    assert re.search(r"\.(\s|$)|:$", purpose[1]), "A whole sentence must follow the title."
    opening = itertools.takewhile(lambda block: block[0] not in ("heading", "table"), rest)
    assert any(is_run(*block) for block in opening), "An example must precede the first table and heading."


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading_in_it(page):
    home = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = home / (target or page)
        assert path.is_file(), f"{page} links to {target}, which does not exist."
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page} links to a heading that {path.name} lacks."
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"]


@pytest.mark.parametrize("setting", Settings.model_fields)
def test_the_manual_and_the_help_name_every_setting_and_choice(setting):
    assert f"`{setting}`" in PAGES["settings.md"]
    for choice in CHOICES.get(setting, ()):
        assert f"`{choice}" in PAGES["settings.md"]
        assert choice in Settings.model_fields[setting].description
