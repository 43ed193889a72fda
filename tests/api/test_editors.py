"""Each setting as a keyword, in signatures, in help and in IPython. test_pyright.py has the static side."""

import ast
import inspect
import pydoc
import runpy
import typing
from pathlib import Path

import docstring_parser
import pytest
from torch import nn

import widefed
from widefed.config.settings import OBJECT_SETTINGS, Settings
from widefed.deployment.deployable import REFUSED
from widefed.research.flow.settings import EXPERIMENTS

ROOT = Path(__file__).parents[2]
SETTINGS = {
    **dict.fromkeys(("run", "sweep", "advise", "audit"), Settings.model_fields.keys()),
    "compare": Settings.model_fields.keys() - {"keep", "patience"},
    "deploy": Settings.model_fields.keys() - REFUSED.keys(),
    "predict": {"encoding", "sheet", "decimal", "dates", "missing"},
}
FUNCTIONS = [*SETTINGS, "flow", "resume", "load", "reproduce"]


def parameters_of(name):
    return inspect.signature(getattr(widefed, name)).parameters


def test_the_generated_files_are_up_to_date():
    for path, source in runpy.run_path(str(ROOT / "tools/generate_keywords.py"))["generated_files"]().items():
        stored, fresh = (
            [ast.dump(node) for node in ast.parse(text).body if not isinstance(node, ast.ImportFrom)]
            for text in (path.read_text(encoding="utf-8"), source)
        )
        assert stored == fresh, f"{path.name} is stale. Run make keywords."


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_is_a_keyword_with_its_default_and_description(name):
    parameters = parameters_of(name)
    own = {"data", "model"} if name == "predict" else set()
    assert (parameters.keys() & Settings.model_fields.keys()) - own == set(SETTINGS[name])
    text = " ".join(pydoc.render_doc(getattr(widefed, name), renderer=pydoc.plaintext).split())
    for setting in SETTINGS[name]:
        parameter, field = parameters[setting], Settings.model_fields[setting]
        assert (parameter.kind, parameter.default) == (parameter.KEYWORD_ONLY, field.default)
        assert type(None) in typing.get_args(parameter.annotation)
        assert f"{setting}: {field.description}" in text.replace("`", "")


def test_the_types_are_those_that_python_may_pass():
    hints = typing.get_type_hints(widefed.run)
    assert hints["rounds"] == int | None
    assert hints["dtype"] == typing.Literal["float32", "float64"] | None
    assert {str, nn.Module} < set(typing.get_args(hints["model"]))
    assert nn.Module not in typing.get_args(parameters_of("deploy")["model"].annotation)


def test_resume_shows_only_what_may_change_and_the_objects():
    shown = parameters_of("resume").keys() & Settings.model_fields.keys()
    assert shown == {"rounds", "device", "algorithm", "metrics", *OBJECT_SETTINGS}


def test_flow_shows_the_settings_of_its_experiments():
    settings = {name for model in EXPERIMENTS.values() for name in model.model_fields}
    assert parameters_of("flow").keys() == {"experiment", "config", "out", "progress", *settings}
    assert "cells: In limit: Cells of the grid on the circle. Default: 512." in widefed.flow.__doc__


def test_a_shown_default_is_not_given(tmp_path):
    (config := tmp_path / "job.toml").write_text("rounds = 1\nseed = 7")
    settings = widefed.run(config, seed=None, progress=False).settings
    assert (settings["rounds"], settings["seed"]) == (1, 7)


@pytest.mark.parametrize("name", ["run", "compare", "advise", "audit"])
def test_an_unknown_keyword_gets_the_nearest_name(name):
    with pytest.raises(widefed.InputError, match="Did you mean 'rounds'"):
        getattr(widefed, name)(round=3)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_describes_each_parameter_and_the_result(name):
    parsed = docstring_parser.google.parse(inspect.getdoc(getattr(widefed, name)))
    assert [each.arg_name for each in parsed.params] == list(parameters_of(name))
    assert parsed.returns
    assert parsed.raises
    assert parsed.examples


def test_jedi_completes_the_keywords_as_ipython_asks_it_to():
    jedi = pytest.importorskip("jedi")
    completions = jedi.Interpreter("run(local_", [{"run": widefed.run}]).complete()
    assert [each.name for each in completions] == ["local_epochs=", "local_steps="]
