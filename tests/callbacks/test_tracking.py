"""Logging, read back with each tracker's own library from local folders."""

import json
import struct
import sys
from unittest.mock import MagicMock

import pytest
from helpers import random_clients, run, seeded
from torch import nn

import widefed
from widefed.callbacks import trackers, tracking
from widefed.errors import RunWarning

pytestmark = pytest.mark.usefixtures("without_reports")

OBJECTS = {"model": seeded(lambda: nn.Linear(6, 3).double()), "data": random_clients([20, 20])}
JOB = {**OBJECTS, "validation": 0.3, "executor": "reference", "progress": False, "rounds": 5}


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")


def interrupt_at_3(r):
    if r.round == 3:
        raise KeyboardInterrupt


def curve(result, column="validation_loss"):
    rows = result.metrics.dropna(subset=column)
    return [(number, pytest.approx(value)) for number, value in zip(rows["round"], rows[column], strict=True)]


def from_tensorboard(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    read = events.EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [(each.step, each.value) for each in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def from_wandb(folder):
    """A file has a header of 7 bytes, and each of its records a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    content, place = path.read_bytes(), 7
    while place < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, place)
        yield Record.FromString(content[place + 7 : place + 7 + length])
        place += 7 + length


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tensorboard_continues_after_an_interrupt_and_an_extension(tmp_path):
    pytest.importorskip("tensorboard")
    folder = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        run(**JOB, log="tensorboard", metrics="f1", out=folder, callbacks=[interrupt_at_3])
    assert len(from_tensorboard(folder / "tensorboard")["train_loss"]) == 3
    for rounds in (5, 5, 6):
        result = widefed.resume(folder, rounds=rounds, progress=False, **OBJECTS)
    logged = from_tensorboard(folder / "tensorboard")
    assert logged["validation_f1"] == curve(result, "validation_f1")
    assert logged["final_validation_loss"] == curve(result)[4:]
    assert "test_loss" not in logged
    assert {each.name for each in tmp_path.iterdir()} == {"run"}


def test_mlflow_has_one_run_for_each_of_a_sweeps(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    folder = tmp_path / "my sweep?"[: 8 if sys.platform == "win32" else 9]
    with pytest.raises(KeyboardInterrupt):
        widefed.sweep(
            vary={"lr": [0.1, 0.2]}, **JOB, eval_every=2, log="mlflow", out=folder, callbacks=[interrupt_at_3]
        )
    assert {each.name for each in tmp_path.iterdir()} == {folder.name}
    assert (folder / "mlflow.db").is_file()
    client = mlflow.MlflowClient(f"sqlite:///{trackers.quote((folder / 'mlflow.db').as_posix(), '/:')}")
    experiments = [client.get_experiment_by_name("widefed").experiment_id]
    assert [each.info.status for each in client.search_runs(experiments)] == ["KILLED"] * 2
    sweep = widefed.resume(folder, progress=False, **OBJECTS)
    runs = client.search_runs(experiments, order_by=["params.lr"])
    for logged, result in zip(runs, sweep.results, strict=True):
        history = client.get_metric_history(logged.info.run_id, "validation_loss")
        assert sorted((each.step, each.value) for each in history) == curve(result)
        assert (logged.info.status, logged.data.params["lr"]) == ("FINISHED", str(result.settings["lr"]))
        assert logged.data.metrics["final_validation_loss"] == result.summary["validation_loss"]
    assert mlflow.active_run() is None


def test_wandb_keeps_a_sweeps_runs_apart_and_marks_one_that_diverges(tmp_path):
    wandb = pytest.importorskip("wandb")
    try:
        job = JOB | {"weight_decay": 1, "log": "wandb"}
        sweep = widefed.sweep(vary={"lr": [0.1, 1e60]}, **job, out=tmp_path / "sweep")
        assert wandb.run is None
    finally:
        wandb.teardown()
    assert sweep.runs["status"].tolist() == ["finished", "diverged"]
    for code, result in enumerate(sweep.results):
        (folder,) = (result.folder / "wandb").glob("offline-run-*")
        records = list(from_wandb(folder))
        rows = [values_of(each.history.item) for each in records if each.HasField("history")]
        assert [(row["_step"], row["validation_loss"]) for row in rows] == curve(result)
        assert rows[-1]["final_validation_loss"] == result.summary["validation_loss"]
        updates = [values_of(each.config.update) for each in records if each.HasField("config")]
        assert [each["lr"] for each in updates if "lr" in each] == [result.settings["lr"]]
        assert [each.exit.exit_code for each in records if each.HasField("exit")] == [code]


def test_a_tracker_that_fails_loses_nothing(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    write = trackers.TensorBoard.write

    def failing(self, steps):
        if steps[-1][0] > 2:
            raise ConnectionError("no answer from https://me:password@tracker.invalid")
        write(self, steps)

    with monkeypatch.context() as patch:
        patch.setattr(tracking, "SHORTEST_INTERVAL_SECONDS", 0)
        patch.setattr(tracking, "WORK_PER_BATCH", 0)
        patch.setattr(trackers.TensorBoard, "write", failing)
        with pytest.warns(RunWarning, match="tensorboard failed .*https://tracker") as caught:
            result = run(**JOB, log="tensorboard", out=tmp_path / "run")
    assert (len(caught), result.summary["status"], len(result.metrics)) == (1, "finished", 5)
    widefed.resume(result.folder, progress=False, **OBJECTS)
    assert from_tensorboard(result.folder / "tensorboard")["validation_loss"] == curve(result)


def test_under_privacy_nothing_from_clients_rows_is_logged(tmp_path):
    pytest.importorskip("tensorboard")
    run(**JOB, test=OBJECTS["data"][0], privacy="gaussian:noise=1", log="tensorboard")
    (folder,) = (tmp_path / "runs").iterdir()
    scores = {f"{when}test_{name}" for when in ("", "final_") for name in ("loss", "accuracy")}
    assert from_tensorboard(folder).keys() == {"lr", "epsilon", *scores}


@pytest.mark.parametrize(("log", "message"), [("wandb", "pip install wandb"), ("tb", "Unknown log")])
def test_a_missing_library_is_reported_before_training(tmp_path, monkeypatch, log, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, log=log, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("has_account", "mode"), [(False, "offline"), (True, "online")])
def test_wandb_is_offline_without_an_account(monkeypatch, has_account, mode):
    library = MagicMock(run=None)
    library.setup().settings.mode, library.login.return_value = "online", has_account
    monkeypatch.setitem(sys.modules, "wandb", library)
    run(**JOB, log="wandb")
    library.login.assert_called_once_with(prompt=False, verify=False)
    assert library.init.call_args.kwargs["mode"] == mode
