import tomllib

import numpy as np
import pytest
from helpers import assert_same_metrics, assert_same_model, run
from hypothesis import given
from hypothesis import strategies as st

import widefed
from widefed.algorithms.optimizers import OPTIMIZERS, SGD, Adam
from widefed.config.settings import cohort_size, read_settings
from widefed.config.toml import read_config
from widefed.parts import parse_part


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_epoch": 2}, "Unknown setting 'local_epoch'. Did you mean 'local_epochs'"),
        ({"model": "mpl2"}, "Did you mean 'mlp2'"),
        ({"data": "MNIST"}, "Did you mean 'mnist'"),
        ({"partition": "dirichlet:alfa=1"}, "Did you mean 'alpha'"),
        ({"partition": "dirichlet:0.5"}, "name:key=value"),
        ({"partition": "dirichlet:alpha=0"}, "alpha should be greater than 0"),
        ({"partition": "dirichlet:alpha=1,alpha=2"}, "alpha twice"),
        ({"learning_rate": 1}, r"The nearest names are: lr, server_lr, lr_schedule\.$"),
        ({"strategy": "fedavg"}, r"The nearest names are: algorithm\.$"),
        ({"accountant": "pld"}, r"The nearest names are: privacy\.$"),
        ({"zzz": 1}, r"The nearest names are: \w+, \w+, \w+\.$"),
        ({"optimizer": "lion"}, "Choose from: sgd, adam"),
        ({"optimizer": "sgd:nesterov=true"}, "nesterov needs a momentum"),
        ({"optimizer": {"momentum": 0.9}}, "'name' key"),
        ({"lr": -1}, "lr should be greater than or equal to 0"),
        ({"lr": float("inf")}, "lr should be a finite number"),
        ({"lr": 1e39}, "lr .* too large for float32"),
        ({"rounds": 0}, "rounds should be greater than or equal to 1"),
        ({"rounds": True}, "rounds should be a number"),
        ({"rounds": 2.5}, "rounds should be a valid integer"),
        ({"batch_size": 0}, "batch_size should be a count"),
        ({"per_round": 0.1}, "such as '10%'"),
        ({"per_round": "101%"}, "up to 100%"),
        ({"per_round": 11}, "only 10 clients"),
        ({"clients": 10**12}, "the data have 1,437"),
        ({"validation": 1}, "validation should be less than 1"),
        ({"validation": 0.0001}, "holds out no rows"),
        ({"local_epochs": 1, "local_steps": 1}, "not both"),
        ({"algorithm": "fedsgd", "local_epochs": 5}, "one gradient"),
        ({"algorithm": "fedsgd", "optimizer": "adam"}, "cannot use adam"),
        ({"lr_schedule": "cosine:rounds=2", "rounds": 3}, "rate of 0 after round 2"),
        ({"dtype": "float16"}, "'float32' or 'float64'"),
    ],
)
def test_a_wrong_setting_gets_one_message_and_leaves_no_folder(settings, message, tmp_path):
    with pytest.raises(widefed.InputError, match=message) as caught:
        run(**settings, out=tmp_path / "run")
    assert "\n" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("per_round", "clients", "size"),
    [
        ("10%", 100, 10),
        ("29%", 100, 29),
        ("0.1%", 10, 1),
        ("15%", 10, 1),
        ("all", 7, 7),
        ("3", 7, 3),
        (np.int64(3), 7, 3),
    ],
)
def test_cohort_sizes(per_round, clients, size):
    assert cohort_size(read_settings({"per_round": per_round}).per_round, clients) == size


@pytest.mark.parametrize("form", ["sgd: momentum = 0.9", {"name": "sgd", "momentum": 0.9}, SGD(0.9)])
def test_a_part_is_a_string_a_table_or_an_object(form):
    assert parse_part("optimizer", form, OPTIMIZERS) == SGD(0.9)


@given(st.builds(Adam, st.floats(0, 0.999), st.floats(0, 0.999), st.floats(1e-300, 1e300)))
def test_a_parts_spelling_loses_nothing(part):
    assert parse_part("optimizer", str(part), OPTIMIZERS) == part


def test_keywords_override_the_file_and_one_kind_of_local_work_replaces_the_other(tmp_path):
    path = tmp_path / "job.toml"
    path.write_bytes(b"\xef\xbb\xbflr = 0.5\r\nrounds = 3\r\nlocal_epochs = 2\r\n")
    settings = read_config(path, {"lr": "0.25", "rounds": None, "local_steps": 4})
    assert (settings.lr, settings.rounds, settings.local_epochs, settings.local_steps) == (0.25, 3, None, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"lr = ", "not valid TOML"),
        ("lr = 1".encode("utf-16"), "not UTF-8"),
        (b"local-epochs = 1", "'local_epochs'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(widefed.InputError, match=message):
        read_config(tmp_path / "job.toml")


@pytest.mark.parametrize(
    "settings", [{"algorithm": "fedsgd"}, {"optimizer": "adam", "lr_schedule": "cosine"}]
)
def test_the_saved_config_is_resolved_and_repeats_the_run(tmp_path, without_reports, settings):
    first = run(**settings, partition="dirichlet", per_round="30%", rounds=3, seed=5, out=tmp_path / "first")
    saved = tomllib.loads((tmp_path / "first/config.toml").read_text())
    assert {"lr", "batch_size", "clients", "dtype", "loss"} <= saved.keys()
    again = widefed.run(tmp_path / "first/config.toml", progress=False)
    assert again.settings == saved
    assert_same_model(first.model, again.model)
    assert_same_metrics(first.metrics, again.metrics)


@pytest.mark.parametrize(
    ("line", "key", "spelled"),
    [
        ('model = { name = "residual", width = 4, depth = 1 }', "model", "residual:width=4,depth=1"),
        ('data = { name = "quadratic", L = 2 }', "data", "quadratic:L=2"),
    ],
)
def test_a_file_may_write_a_model_or_a_generated_problem_as_a_table(tmp_path, line, key, spelled):
    (tmp_path / "job.toml").write_text(line)
    short = {"rounds": 1, "local_steps": 1, "executor": "reference", "progress": False}
    from_table = widefed.run(tmp_path / "job.toml", **short)
    assert from_table.settings == widefed.run(**{key: spelled}, **short).settings
