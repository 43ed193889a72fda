"""Predicting from a run's folder, or from its two published files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import seeded
from PIL import Image
from sklearn.datasets import load_digits
from tables import COLUMNS, federation_of, patients
from torch import nn

import widefed
from widefed.cli.app import execute

pytestmark = pytest.mark.usefixtures("without_reports")

FRAME = patients(300)


@pytest.fixture
def folder(tmp_path):
    frame = FRAME.assign(patient_id=[f"P{n:03}" for n in range(300)])
    frame.to_csv(tmp_path / "train.csv", index=False)
    widefed.run(data=tmp_path / "train.csv", **COLUMNS, rounds=20, out=tmp_path / "run", progress=False)
    return tmp_path / "run"


def test_predictions_on_the_test_rows_give_the_reported_scores(folder):
    tested = FRAME.loc[federation_of(FRAME, **COLUMNS).own_test.rows].reset_index(drop=True)
    answers, summary = widefed.predict(folder, tested), widefed.load(folder).summary
    assert list(answers.columns) == ["prediction", "probability_no", "probability_yes"]
    assert (answers["prediction"] == tested["ill"]).mean() == summary["test_accuracy"] > 0.8
    shares = np.where(tested["ill"] == "yes", answers["probability_yes"], answers["probability_no"])
    assert -np.log(shares).mean() == pytest.approx(summary["test_loss"], rel=1e-5)


def test_the_command_takes_any_column_order_and_spelling_without_the_training_file(folder, tmp_path):
    (tmp_path / "train.csv").unlink()
    new = patients(30, seed=1).drop(columns=["ill", "site"])
    expected = widefed.predict(folder, new)
    saved = new.assign(blood=new["blood"].str.upper(), Patient_ID="007", extra="x").iloc[:, ::-1]
    saved.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False, date_format="%d.%m.%Y")
    for _ in range(2):
        assert (
            execute(["predict", str(folder), str(tmp_path / "new.csv"), "--out", str(tmp_path / "a.csv")])
            == 0
        )
    written = pd.read_csv(tmp_path / "a.csv", dtype={"Patient_ID": str})
    assert written.pop("Patient_ID").tolist() == ["007"] * 30
    pd.testing.assert_frame_equal(written, expected)


def test_the_saved_files_suffice_without_widefed(folder):
    fitted = json.loads((folder / "preprocessing.json").read_text(encoding="utf-8"))
    row, inputs = {"age": 61, "dose": np.nan, "blood": "B", "smoker": 1, "seen": 18500}, []
    for column in fitted["inputs"]["columns"]:
        value = row[column["name"]]
        if column["kind"] == "category":
            inputs += [
                (value == name) - share
                for name, share in zip(column["categories"], column["shares"], strict=True)
            ]
        else:
            inputs.append(np.nan_to_num((value - column["mean"]) / column["deviation"]))
            if column["missing_share"]:
                inputs.append(np.isnan(value) - column["missing_share"])
    net = nn.Sequential(nn.Flatten(), nn.Linear(len(inputs), 200), nn.ReLU(), nn.Linear(200, 2))
    net.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    answer = widefed.predict(folder, pd.DataFrame([row | {"seen": pd.Timestamp(18500, unit="D")}]))
    expected = net(torch.tensor([inputs]).float()).softmax(1)[0, 1].item()
    assert answer["probability_yes"].item() == pytest.approx(expected, abs=1e-6)


def test_an_unseen_category_counts_as_the_average_and_is_named():
    result = widefed.run(data=FRAME, **COLUMNS, model="linear", rounds=5, dtype="float64", progress=False)
    blood = result.preprocessing.inputs.columns[2]
    rows = FRAME.iloc[[0] * 4].assign(blood=[*blood.categories, "AB"])
    with pytest.warns(widefed.RunWarning, match=r"'blood' training never saw.*1 \('AB'\)"):
        answers = widefed.predict(result, rows)
    odds = np.log(answers["probability_yes"] / answers["probability_no"]).to_numpy()
    assert odds[3] == pytest.approx(odds[:3] @ blood.shares)


def test_regression_is_scored_and_predicted_in_the_targets_own_units():
    price = 2e5 + 3000 * FRAME["age"] + 4e4 * FRAME["smoker"] + np.random.default_rng(0).normal(0, 5000, 300)
    frame = FRAME.assign(price=price).drop(columns="ill")
    result = widefed.run(
        data=frame[:240], test=frame[240:], target="price", client_column="site", progress=False
    )
    errors = widefed.predict(result, frame)["prediction"] - frame["price"]
    assert (errors[240:] ** 2).mean() == pytest.approx(result.summary["test_loss"], rel=1e-4)
    assert result.summary["test_loss"] < 0.03 * price.var()
    assert result.metrics["train_loss"].iloc[-1] == pytest.approx((errors[:240] ** 2).mean(), rel=0.2)


def test_a_frame_keeps_its_index_and_its_empty_rows(folder):
    rows = FRAME[5:9].reindex([5, 99, 8])
    with pytest.warns(widefed.RunWarning, match="never saw"):
        answers = widefed.predict(folder, rows)
    assert answers.index.tolist() == [5, 99, 8]
    pd.testing.assert_frame_equal(answers.loc[[5, 8]], widefed.predict(folder, FRAME.loc[[5, 8]]), atol=1e-6)


@pytest.mark.parametrize(("last", "loss"), [(nn.Identity(), "BCEWithLogitsLoss"), (nn.Sigmoid(), "BCELoss")])
def test_one_output_can_tell_two_classes_apart(last, loss):
    net = nn.Sequential(seeded(lambda: nn.Linear(8, 1)), last)
    job = {
        "data": FRAME[:200],
        "test": FRAME[200:],
        "model": net,
        "loss": f"torch.nn:{loss}",
        "progress": False,
    }
    result = widefed.run(**job, **COLUMNS)
    answers = widefed.predict(result, FRAME[200:])
    assert (answers["prediction"] == FRAME["ill"][200:]).mean() == result.summary["test_accuracy"] > 0.8
    shares = np.where(FRAME["ill"][200:] == "yes", answers["probability_yes"], answers["probability_no"])
    assert -np.log(shares).mean() == pytest.approx(result.summary["test_loss"], rel=1e-4)
    assert result.summary["executor"] == "batched"


def test_labels_stay_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path):
    labels = ["=1+1", "-1", "@x"]
    frame = pd.DataFrame({"x": [0.5, 5.5, 10.5] * 20, "y": labels * 20})
    result = widefed.run(data=frame, target="y", clients=2, progress=False)
    assert widefed.predict(result, frame[:3], out=tmp_path / "a.csv")["prediction"].tolist() == labels
    assert pd.read_csv(tmp_path / "a.csv")["prediction"].tolist() == ["'=1+1", "-1", "'@x"]


def test_images_and_arrays_get_the_scaling_that_training_had(tmp_path):
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 8, 8).astype(np.uint8)
    result = widefed.run(rounds=3, progress=False)
    np.savez(tmp_path / "new.npz", x=images[::5])
    answers = widefed.predict(result, tmp_path / "new.npz")["prediction"]
    assert (answers.astype(int) == labels[::5]).mean() == result.summary["test_accuracy"]
    (tmp_path / "loose").mkdir()
    for row in (0, 2, 10):
        Image.fromarray(images[5 * row]).save(tmp_path / f"loose/{row}.png")
    by_file = widefed.predict(result, tmp_path / "loose")
    assert by_file["file"].tolist() == ["0.png", "2.png", "10.png"]
    assert by_file["prediction"].tolist() == answers[[0, 2, 10]].tolist()


def test_mistakes_get_one_message_and_lose_nothing(folder, tmp_path):
    train, before = tmp_path / "train.csv", (folder / "metrics.csv").read_bytes()
    for data, options, message in (
        (FRAME.drop(columns=["age", "seen"]), {}, "lacks columns that the model needs: 'age', 'seen'"),
        (FRAME.assign(age="old"), {}, "'age' holds numbers, but row 1"),
        (FRAME[:0], {}, "no rows"),
        (np.zeros((2, 8)), {}, "trained on a table"),
        (tmp_path / "nowhere.csv", {}, "no file"),
        (train, {"out": train}, "does not hold predictions"),
        (train, {"out": folder / "metrics.csv"}, "does not hold predictions"),
        (train, {"target": "ill"}, "not target"),
    ):
        with pytest.raises(widefed.InputError, match=message):
            widefed.predict(folder, data, **options)
    assert (folder / "metrics.csv").read_bytes() == before


def published(folder, place):
    place.mkdir()
    for name in ("model.safetensors", "preprocessing.json"):
        shutil.copy(folder / name, place)
    return place


@pytest.mark.parametrize("model", ["linear", "wide:width=7,scaling=lazy", "residual:depth=2"])
def test_the_two_files_that_are_safe_to_publish_are_enough(model, tmp_path):
    job = {"data": FRAME, "public": patients(30, 1), "privacy": "gaussian:noise=1", "model": model, "seed": 3}
    result = widefed.run(**job, **COLUMNS, rounds=2, dtype="float64", out=tmp_path / "run", progress=False)
    place, expected = published(tmp_path / "run", tmp_path / "published"), widefed.predict(result, FRAME)
    assert widefed.predict(place, FRAME).equals(expected)
    FRAME.to_csv(tmp_path / "new.csv", index=False)
    arguments = place / "model.safetensors", tmp_path / "new.csv", "--out", tmp_path / "answers.csv"
    assert execute(["predict", *map(str, arguments)]) == 0
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "answers.csv")["probability_yes"], expected["probability_yes"]
    )


def test_published_files_ask_for_a_model_that_they_do_not_name(tmp_path):
    images = load_digits().images[:5]
    old = Path(__file__).parents[1] / "format-1"
    place = published(old, tmp_path / "published")
    with pytest.raises(widefed.InputError, match="Give model, such as mlp1"):
        widefed.predict(place, images)
    assert widefed.predict(place, images, model="linear").equals(widefed.predict(old, images))
    (place / "preprocessing.json").unlink()
    with pytest.raises(widefed.InputError, match=r"needs the run's preprocessing\.json"):
        widefed.predict(place, images)
