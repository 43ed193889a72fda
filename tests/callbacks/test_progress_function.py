"""A function given as `progress`."""

import errno

import pandas as pd
import pytest
import sites
from helpers import assert_same_run, run

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {"model": "linear", "clients": 3, "local_steps": 1, "executor": "reference", "device": "cpu"}


def test_it_gets_each_row_of_the_metrics_in_a_run_and_in_its_resumption(tmp_path):
    rows = []
    run(**JOB, rounds=2, eval_every=2, out=tmp_path, progress=rows.append)
    result = widefed.resume(tmp_path, rounds=4, progress=rows.append)
    assert {type(row) for row in rows} == {dict}
    pd.testing.assert_frame_equal(pd.DataFrame(rows), result.metrics, check_dtype=False)


def test_changing_the_dict_does_not_change_the_run():
    assert run(**JOB, rounds=2, progress=lambda row: row.clear()).metrics["round"].tolist() == [1, 2]


@pytest.mark.parametrize("error", [ValueError(), StopIteration(), OSError(errno.EPIPE, "Broken pipe")])
def test_its_error_reaches_the_caller_and_the_rounds_are_kept(error, tmp_path):
    def fail(row):
        if row["round"] == 3:
            raise error

    with pytest.raises(type(error)) as caught:
        run(**JOB, rounds=5, out=tmp_path, progress=fail)
    assert caught.value is error
    rows = []
    widefed.resume(tmp_path, progress=rows.append)
    assert [row["round"] for row in rows] == [4, 5]
    assert_same_run(tmp_path, run(**JOB, rounds=5))


def test_a_study_counts_the_rounds_of_all_its_runs():
    counts = []
    widefed.sweep(**JOB, rounds=2, vary={"lr": [0.1, 0.2]}, progress=counts.append)
    assert counts == [{"round": done, "rounds": 4} for done in (1, 2, 3, 4)]
    widefed.compare(**JOB, rounds=2, seeds=2, progress=counts.append)
    assert counts[-1]["round"] == counts[-1]["rounds"] > 4


def test_work_without_rounds_reports_once(tmp_path):
    counts, (settings, files) = [], sites.write(sites.generated(), tmp_path)
    widefed.predict(widefed.run(**settings, rounds=1), files["North"], progress=counts.append)
    widefed.deploy(**settings | {"progress": counts.append}, out=tmp_path / "app")
    assert counts == [{"round": 1, "rounds": 1}] * 2


async def never_awaited(row):
    pass


@pytest.mark.parametrize("progress", ["no", 10, [print], dict, lambda: None, never_awaited])
@pytest.mark.parametrize("command", [widefed.run, widefed.compare, widefed.advise])
def test_anything_else_is_refused(command, progress, tmp_path):
    with pytest.raises(widefed.InputError, match="progress should be"):
        command(**JOB, rounds=1, out=tmp_path / "out", progress=progress)
    assert not (tmp_path / "out").exists()
