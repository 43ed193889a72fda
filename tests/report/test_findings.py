"""The sentences with which the reports on runs and sweeps open."""

import re
from dataclasses import replace

import pytest
from helpers import random_clients, run
from scipy import stats

import widefed
from widefed.report.findings import run_finding, runs_finding
from widefed.studies.sweep.finding import finding

DATA = random_clients([40, 50, 60])
JOB = {"model": "linear", "data": DATA, "test": DATA[0], "rounds": 3, "executor": "reference"}


def sweep(**settings):
    return widefed.sweep(**JOB | settings, device="cpu", progress=False)


def accuracy(result, column="test_accuracy"):
    return f"{result.summary[column]:.1%}"


def test_a_page_opens_with_the_runs_score(tmp_path):
    result = run(**JOB, out=tmp_path)
    (shown,) = re.findall('<p class="finding">(.*)</p>', (tmp_path / "report.html").read_text("utf-8"))
    assert shown.startswith(f"After 3 rounds, test accuracy is {accuracy(result)}, against ")


def test_a_runs_finding_is_about_the_model_that_it_keeps():
    best = run(**JOB, validation=0.3, keep="best")
    assert run_finding(best).startswith(f"In round {best.summary['best_round']} of 3, which was best")
    personal = run(**JOB | {"model": "mlp1"}, algorithm="fedper", test_share=0.3)
    expected = f"the personal models' test accuracy is {accuracy(personal, 'personal_test_accuracy')}."
    assert run_finding(personal).endswith(expected)
    assert f"{accuracy(personal, 'personal_test_accuracy')} (a, by personal models)" in runs_finding(
        {"a": personal, "b": best}
    )
    diverged = replace(best, summary=best.summary | {"status": "diverged"})
    assert run_finding(diverged) == "The run diverged after 3 rounds."


def test_several_runs_give_the_range_of_those_that_finished():
    low, high = sorted((run(**JOB, lr=lr) for lr in (1e-6, 1)), key=lambda x: x.summary["test_accuracy"])
    diverged = replace(high, summary=high.summary | {"status": "diverged"})
    assert runs_finding({"a": high, "b": diverged, "c": low}) == (
        "Across the 2 of 3 runs that finished with this score, test accuracy ranges from "
        f"{accuracy(low)} (c) to {accuracy(high)} (a)."
    )
    assert runs_finding({"a": diverged, "b": diverged}) == "None of the 2 runs has finished with a score."


def test_a_sweep_names_a_best_only_from_validation_data_and_counts_its_rivals():
    assert re.fullmatch(
        r"Across 2 settings, test accuracy ranges from .*\(lr=.*\) to .*\(lr=.*\)\.",
        finding(sweep(vary={"lr": [1e-6, 1]})),
    )
    result = sweep(vary={"lr": [1e-6, 0.9, 1], "seed": range(4)}, validation=0.3)
    assert finding(result).startswith(f"Of 3 settings, lr={result.best['lr'].item()} is best on validation")
    scores = result.runs.pivot(index="seed", columns="lr", values="validation_accuracy")
    leads = scores.rsub(scores.pop(result.best["lr"].item()), axis=0)
    rivals = sum(not stats.ttest_1samp(leads[lr], 0).pvalue < 0.05 for lr in leads)
    assert f"its lead over {rivals} of the others" in finding(result)


@pytest.mark.parametrize(("lr", "opening"), [(0.1, "Over 2 seeds, test accuracy is"), (1e30, "No run has")])
def test_a_sweep_over_seeds_alone(lr, opening):
    assert finding(sweep(vary={"seed": [0, 1]}, model="mlp2", lr=lr)).startswith(opening)
