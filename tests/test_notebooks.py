"""Each notebook runs in an empty folder, warns of nothing, and finds what its text leads one to expect."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nbformat
import pytest
from kernels import kernel_for, value_of

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@contextmanager
def executed(name, folder):
    """Gives a function that evaluates an expression in the notebook's kernel."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    with kernel_for(notebook, folder) as client:
        for position, cell in enumerate(notebook.cells):
            client.execute_cell(cell, position)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert [each.text for each in outputs if each.get("name") == "stderr"] == []
        figures = sum(
            cell.source.count("plt.show()") + cell.source.count('.plot("loss")') for cell in notebook.cells
        )
        assert sum("image/png" in each.get("data", ()) for each in outputs) == figures
        yield partial(value_of, client)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_has_a_title_a_test_and_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[0].source.startswith("# ")
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert f"test_{path.stem.replace('-', '_')}" in globals()


def test_first_run(tmp_path):
    with executed("first-run", tmp_path) as found:
        iid, skewed = found("[each.summary['test_accuracy'] for each in (iid, skewed)]")
        assert iid > 0.95
        assert skewed < iid - 0.01
        assert found("int((counts > 0).sum(axis=1).max())") <= 4
        assert found("float(gain.low)") > 0
        # Neither algorithm's best learning rate is at an end of the grid.
        assert set(found("chosen['lr'].tolist()")) <= {0.1, 0.3}
        fedavg, scaffold = found("chosen['bytes_up'].tolist()")
        assert scaffold == 2 * fedavg


def test_your_table(tmp_path):
    with executed("your-table", tmp_path) as found:
        auroc = found("comparison.table['test_auroc'].to_dict()")
        assert auroc["federated"] > auroc["local"] + 0.01
        assert auroc["federated"] == pytest.approx(auroc["pooled"], abs=0.01)
        assert set(found("importance.index[:4].tolist()")) == {"age", "glucose", "stay", "smoker"}
        assert found("float(error / baseline)") < 1 / 3


def test_lora(tmp_path):
    pytest.importorskip("peft")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError):
        pytest.skip(f"{MODEL} is neither in the cache nor to be had from Hugging Face")
    with executed("lora", tmp_path) as found:
        head, lora = found("outcome.to_dict('records')")
        assert lora["test accuracy"] > 0.9 > 0.75 > head["test accuracy"]
        assert min(head["training accuracy"], head["test AUROC"]) > 0.85
        # Six layers have two adapters each, of rank 4 and width 384.
        assert lora["trained weights"] - head["trained weights"] == 6 * 2 * 2 * 4 * 384
        assert lora["kB from a branch in a round"] == pytest.approx(4 * lora["trained weights"] / 1000)
        assert found("answers['prediction'].tolist()")[:2] == ["deposit", "withdrawal"]


def test_infinite_width(tmp_path):
    with executed("infinite-width", tmp_path) as found:
        assert found("float(risk(history.network))") < 1e-3
        solved = found("list(solved.values())")
        assert solved == sorted(solved)
        assert (solved[0] < 15, solved[-1]) == (True, 20)
        change = found("change.to_dict()")
        assert change["mean-field"] < 0.1 < 0.3 < change["standard"]
        assert found("float(fit.slope)") == pytest.approx(-0.5, abs=0.1)
