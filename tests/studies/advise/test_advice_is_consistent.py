"""The advisor recommends its pilot's best candidate, and claims nothing from a vacuous bound."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import widefed
from widefed.cli.app import execute
from widefed.studies.advise.record import PilotRow
from widefed.studies.advise.report import _lr_figure

CANDIDATE = ["algorithm", "local_steps", "lr"]

PROBLEMS = st.builds(
    "{}:sigma={},zeta={},condition={}".format,
    st.sampled_from(["quadratic", "logistic"]),
    st.sampled_from([0, 0.3, 3]),
    st.sampled_from([0, 1, 5]),
    st.sampled_from([3, 300]),
)
JOBS = st.fixed_dictionaries(
    {
        "data": PROBLEMS,
        "seed": st.integers(0, 9),
        "round_cost": st.sampled_from([0, 3]),
        "rounds": st.sampled_from([4, 9]),
        "clients": st.just(3),
    },
    optional={
        "per_round": st.just(2),
        "local_steps": st.just(4),
        "algorithm": st.just("fedavg"),
        "lr": st.just(0.05),
    },
)


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])  # Shrinking would take minutes.
@given(job=JOBS)
def test_no_candidate_of_the_pilot_ended_with_a_lower_loss_than_the_recommended_one(job):
    advice = widefed.advise(**job, executor="reference", progress=False, device="cpu")
    # A candidate can be in several searches, and its longest run counts.
    ends = advice.pilot.sort_values(["rounds", "loss"], ascending=[False, True]).groupby(CANDIDATE).head(1)
    safer, chosen = advice.summary["safer_lr"], advice.recommended
    if "lr" in job:
        ends = ends[ends["lr"] < job["lr"] if safer else ends["lr"] == job["lr"]]
    key = chosen["algorithm"].partition(":")[0], chosen["local_steps"], safer or chosen["lr"]
    assert ends.set_index(CANDIDATE)["loss"][key] == ends["loss"].min()
    assert f"loss {ends['loss'].min():.3g}" in advice.reasons


def figures_of(folder):
    return {path.stem: path.read_text(encoding="utf-8") for path in folder.glob("figures/*.svg")}


def test_a_vacuous_bound_is_neither_plotted_nor_called_an_estimate(tmp_path, capsys):
    job = ["--model", "mlp1", "--rounds", "5", "--local-epochs", "1", "--algorithm", "fedavg", "--lr", "0.1"]
    assert execute(["advise", *job, "--out", str(tmp_path)]) == 0
    advice = json.loads((tmp_path / "advice.json").read_text(encoding="utf-8"))
    first, bounds = advice["points"][0], advice["bounds"]
    assert bounds["convex"]["value"] > first["loss"]
    assert bounds["nonconvex"]["value"] > first["gradient_norm"] ** 2
    assert {each["kind"] for key, each in bounds.items() if "convex" in key} == {"vacuous"}
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "The convex bound says nothing here" in text
        assert "The non-convex bound says nothing here" in text
        assert "an estimate" not in text
    assert not {"convex", "nonconvex"} & figures_of(tmp_path).keys()

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    (tmp_path / "report.html").unlink()
    assert execute(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page


@pytest.mark.parametrize(("per_round", "kind"), [("all", "guarantee"), (5, "estimate")])
def test_a_bound_below_the_first_gap_is_still_plotted(per_round, kind, tmp_path):
    job = {"data": "quadratic", "lr": 0.01, "local_steps": 5, "rounds": 200, "algorithm": "fedavg"}
    advice = widefed.advise(**job, per_round=per_round, out=tmp_path, progress=False)
    assert advice.summary["bounds"]["convex"]["kind"] == kind
    assert "The convex bound says nothing" not in advice.reasons
    assert "convex" in figures_of(tmp_path)


def test_the_learning_rate_figure_shows_a_best_run_from_an_earlier_search():
    pilot = [
        ("first lr", "fedavg", 15, 0.5, 8, 0.49),
        ("algorithm", "feddyn", 15, 0.5, 8, 0.3),
        ("algorithm", "feddyn", 15, 0.5, 50, 0.14),
        ("lr", "feddyn", 15, 0.2, 8, 0.22),
        ("lr", "feddyn", 15, 0.2, 22, 0.19),
        ("lr", "feddyn", 15, 0.2, 50, 0.17),
        ("lr", "feddyn", 15, 0.5, 8, 0.3),
    ]
    rows = [PilotRow(**dict(zip(PilotRow.model_fields, (*row, None), strict=True))) for row in pilot]
    lines = _lr_figure(rows).axes[0].lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines} == {
        "after 8 rounds": [[0.2, 0.22], [0.5, 0.3]],
        "after 22 rounds": [[0.2, 0.19]],
        "after 50 rounds": [[0.2, 0.17], [0.5, 0.14]],
    }
    assert len({line.get_color() for line in lines}) == 3
