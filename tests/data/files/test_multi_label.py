"""An .npz with several 0/1 labels for each row trains with binary cross-entropy."""

import numpy as np
import pytest
import torch
from helpers import assert_same_model, run, seeded
from sklearn.metrics import hamming_loss, log_loss
from torch import nn

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")
X = np.random.default_rng(0).normal(size=(800, 6))
Y = X[:, :4] + X[:, 1:5] > 0.5


def saved(tmp_path, kind):
    np.savez(
        tmp_path / "a.npz", x=X[:600], y=Y[:600].astype(kind), x_test=X[600:], y_test=Y[600:].astype(kind)
    )
    return tmp_path / "a.npz"


@pytest.mark.parametrize("kind", [bool, np.uint8, int, np.float32])
def test_the_scores_are_means_over_the_labels(kind, tmp_path):
    result = run(data=saved(tmp_path, kind), rounds=30)
    assert (result.settings["loss"], result.summary["executor"]) == ("binary-cross-entropy", "batched")
    answers = widefed.predict(result, X[600:])
    named, chances = (answers.filter(like=prefix).to_numpy(float) for prefix in ("prediction", "probability"))
    assert result.summary["test_accuracy"] == pytest.approx(1 - hamming_loss(Y[600:], named))
    assert result.summary["test_loss"] == pytest.approx(log_loss(Y[600:].ravel(), chances.ravel()), rel=1e-5)
    assert result.summary["test_accuracy"] > 0.9


def test_it_resumes_compares_and_takes_public_rows(tmp_path):
    data = saved(tmp_path, float)
    run(data=data, out=tmp_path / "run")
    assert_same_model(
        widefed.resume(tmp_path / "run", rounds=3, progress=False).model, run(data=data, rounds=3).model
    )
    assert (
        widefed.compare(data=data, clients=3, rounds=30, seeds=2, progress=False).summary["pooled"][
            "test_accuracy"
        ]
        > 0.85
    )
    np.savez(tmp_path / "public.npz", x=X[:20] + 0.1, y=Y[:20])
    assert run(data=data, public=tmp_path / "public.npz").summary["outputs"] == 4


def test_regression_and_a_label_for_each_position_can_still_be_had(tmp_path):
    assert run(data=saved(tmp_path, float), task="regression").settings["loss"] == "mse"
    tokens = np.random.default_rng(0).integers(5, size=(60, 7))
    np.savez(tmp_path / "tags.npz", x=tokens, y=tokens % 2)

    class Tagger(nn.Embedding):
        def forward(self, inputs):
            return super().forward(inputs).transpose(1, 2)

    result = run(data=tmp_path / "tags.npz", model=seeded(lambda: Tagger(5, 2)), rounds=20, lr=2)
    assert (result.settings["loss"], result.summary["test_accuracy"]) == ("cross-entropy", 1)


@pytest.mark.parametrize("kind", [int, float])
def test_pytorchs_own_binary_loss_gives_the_same_model(kind, tmp_path):
    job = {"data": saved(tmp_path, kind), "lr": 0.1, "local_steps": 5, "dtype": "float64"}
    own = run(**job, loss=nn.BCEWithLogitsLoss())
    torch.testing.assert_close(own.model.state_dict(), run(**job).model.state_dict())
