"""Rows that belong together are held out together."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_model, run
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import federation_of, inputs_of

import widefed
from widefed import InputError
from widefed.data.tables import training

pytestmark = pytest.mark.usefixtures("without_reports")


def visits(patients=300, each=6, seed=0):
    """A patient's traits tell who it is, and nothing about the label."""
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.repeat(np.arange(patients), each))
    traits = rng.normal(size=(patients, 20))[who] + 0.01 * rng.normal(size=(len(who), 20))
    return pd.DataFrame(traits).add_prefix("x").assign(patient_id=who, y=rng.integers(2, size=patients)[who])


def splits_of(federation, column):
    splits = federation.train, federation.validation, federation.own_test
    return [set(np.asarray(column)[split.rows]) for split in splits if split]


def assert_apart(federation, column):
    splits = splits_of(federation, column)
    assert len(splits) > 1
    assert sum(map(len, splits)) == len(set().union(*splits)) == len(set(column))


def test_a_random_label_for_each_patient_scores_as_chance():
    job = {"data": visits(), "target": "y", "rounds": 30, "local_steps": 40}
    result = run(**job)
    assert result.settings["group"] == "patient_id"
    assert result.summary["test_accuracy"] < 0.7
    assert run(**job, group="none").summary["test_accuracy"] > 0.9
    assert list(widefed.predict(result, visits(2)).columns[:2]) == ["patient_id", "prediction"]


@pytest.mark.parametrize(
    "name",
    [
        *("patient_id", "PatientID", "patientid", "Patient ID", "PATIENT_NBR", "id_patient", "patient"),
        *(
            "MRN",
            "subject#",
            "Subject",
            "USUBJID",
            "pid",
            "ID",
            "userId",
            "customer_no",
            "device_id",
            "患者ID",
        ),
        *("patient_uid", "patient_barcode", "nhs_number", "email", "RID", "uniquepid", "full_name"),
    ],
)
@pytest.mark.parametrize("spell", [int, "P-{:04}".format])
def test_a_repeating_identifier_is_the_group(name, spell):
    frame = visits(60, 3)
    frame[name] = frame.pop("patient_id").map(spell)
    federation = federation_of(frame, target="y", validation=0.25)
    assert_apart(federation, frame[name])
    assert name not in inputs_of(federation)


@settings(max_examples=25)
@given(
    st.integers(12, 80),
    st.integers(2, 5),
    st.sampled_from(["iid", "shards", "dirichlet", "features", "unbalanced", "sites", "roaming"]),
    st.integers(0, 99),
)
def test_no_group_is_ever_split(patients, each, partition, seed):
    frame = visits(patients, each, seed)
    sites = {"sites": frame["patient_id"] % 3, "roaming": np.arange(len(frame)) % 3}
    job = {"client_column": "site"} if partition in sites else {"partition": partition, "clients": 3}
    frame["site"] = sites.get(partition, 0)
    federation = federation_of(frame, target="y", validation=0.3, seed=seed, **job)
    assert_apart(federation, frame["patient_id"])
    assert federation.train.sizes.all()
    if federation.partitioned:
        owners = pd.Series(federation.partitioned.holders).groupby(
            frame["patient_id"].to_numpy()[federation.partitioned.rows]
        )
        assert owners.nunique().max() == 1


def test_each_client_holds_out_its_share_of_groups_evenly_over_labels():
    frame = visits().assign(site=lambda rows: rows["patient_id"] % 3)
    test = federation_of(frame, target="y", client_column="site").own_test
    assert test.sizes.tolist() == [120] * 3
    assert abs(test.labels().mean() - frame["y"].mean()) < 3 / 60


@pytest.mark.parametrize(("patients", "each"), [(1500, 2), (6, 50)])
def test_very_many_groups_and_very_few(patients, each):
    frame = visits(patients, each).assign(patient_id=lambda rows: "p" + rows["patient_id"].astype(str))
    assert_apart(federation_of(frame, target="y"), frame["patient_id"])


def test_the_group_is_found_when_dropped_in_the_index_partly_missing_or_spelled_two_ways():
    frame = visits(60, 3)
    who = frame["patient_id"].to_numpy()
    assert_apart(federation_of(frame, target="y", drop="patient_id"), who)
    assert_apart(federation_of(frame.set_index("patient_id"), target="y"), who)
    spelled = [("{}", "{}.0", "00{}")[row % 3].format(each) for row, each in enumerate(who)]
    assert_apart(federation_of(frame.assign(patient_id=spelled), target="y"), who)
    federation = federation_of(frame.assign(patient_id=np.where(who < 30, np.nan, who)), target="y")
    assert_apart(federation, np.where(who < 30, -1 - np.arange(180), who))


def test_any_column_can_be_named_as_the_group():
    frame = visits(60, 3).rename(columns={"patient_id": "litter"})
    federation = federation_of(frame, target="y", group="Litter")
    assert_apart(federation, frame["litter"])
    assert "litter" not in inputs_of(federation)
    for group, message in (("y", "cannot also be the target"), ("liter", "Did you mean 'litter'")):
        with pytest.raises(InputError, match=message):
            federation_of(frame, target="y", group=group)


def test_columns_that_only_look_like_groups_stay_inputs():
    rng = np.random.default_rng(0)
    site = rng.integers(12, size=360)
    extra = {
        "ward_id": rng.integers(4, size=360),
        "uric acid": rng.integers(30, size=360),
        "lipid": rng.integers(30, size=360),
        "category_id": rng.integers(40, size=360),
        "child_num": rng.integers(12, size=360),
        "patient": rng.choice(["in", "out"], 360),
        "subject": rng.choice(list("abcdefghijklmnop"), 360),
        "site_id": site,
        "product_id": rng.integers(25, size=360),
    }
    frame = visits(60).assign(site=site, **extra)
    assert inputs_of(federation_of(frame, target="y", client_column="site"))[20:] == list(extra)
    rest = frame.drop(columns=["patient_id", "product_id"])
    assert federation_of(rest, target="y", client_column="site").source.groups is None


def test_an_identifier_within_the_group_is_left_out():
    frame = (
        visits(60)
        .sort_values("patient_id")
        .assign(visit_id=np.arange(360) // 2, mrn=lambda rows: rows["patient_id"] + 7)
    )
    fitted = federation_of(frame, target="y").source.preprocessing.inputs
    assert (fitted.group, fitted.identifiers) == ("patient_id", ("visit_id", "mrn"))


@pytest.mark.parametrize(
    "other",
    [{"doctor_id": np.arange(360) % 17}, {"household_id": lambda rows: rows["patient_id"] // 2}],
    ids=list,
)
def test_an_unclear_group_names_the_setting(other):
    frame, (name,) = visits(60).assign(**other), other
    with pytest.raises(InputError, match=f"'patient_id', '{name}'.*Set group"):
        federation_of(frame, target="y")
    assert_apart(federation_of(frame, target="y", group=name), frame[name])


def test_a_given_test_set_must_not_share_a_group():
    frame = visits(60)
    with pytest.raises(InputError, match=r"'patient_id' are in both.*group to none"):
        federation_of(frame[:300], test=frame[300:], target="y")
    assert len(federation_of(frame[:300], test=frame[300:], target="y", group="none").test) == 60
    tested = frame["patient_id"] < 10
    assert len(federation_of(frame[~tested], test=frame[tested], target="y").test) == 60


def test_under_privacy_other_clients_do_not_affect_which_groups_are_held_out():
    frame = visits(90, 4).assign(site=np.arange(360) % 3)
    job = {"target": "y", "client_column": "site", "privacy": "gaussian:noise=1", "public": visits(8, 2, 9)}
    whole, rest = frame, frame[frame["site"] > 0]
    federations = [federation_of(each, **job) for each in (whole, rest)]
    assert_apart(federations[0], frame["patient_id"])
    assert "patient_id" not in inputs_of(federations[0])
    held = [
        set(rows.index[each.own_test.rows]) for rows, each in zip((whole, rest), federations, strict=True)
    ]
    assert held[0] & set(rest.index) == held[1]
    with pytest.raises(InputError, match=r"under privacy.*Set group"):
        federation_of(
            frame.rename(columns={"patient_id": "device_id"}),
            **job | {"public": visits(8, 2, 9).drop(columns="patient_id")},
        )


def test_a_comparisons_intervals_count_a_patient_once():
    def margin(**chosen):
        frame = visits(60, 20).assign(site=lambda rows: rows["patient_id"] % 2)
        job = {
            "data": frame,
            "target": "y",
            "client_column": "site",
            "model": "linear",
            "rounds": 2,
            "seeds": 1,
        }
        return widefed.compare(**job, **chosen, progress=False).summary["federated"]["test_accuracy_margin"]

    assert margin() > 2 * margin(group="none", drop="patient_id")


def test_namesakes_and_quantities_that_grow_together_are_no_obstacle():
    rng = np.random.default_rng(0)
    growth = pd.DataFrame({"x": rng.normal(size=50), "cars": rng.integers(10**5, size=50).cumsum()})
    growth = growth.assign(y=np.sqrt(growth["cars"]), name=[f"Kelly {row % 45}" for row in range(50)])
    federation = federation_of(growth[:45], test=growth[45:], target="y")
    assert (inputs_of(federation), federation.source.groups) == (["x", "cars"], None)


@pytest.mark.parametrize(
    ("name", "spell"), [("sample_id", "S{}".format), ("id", int), ("patient_id", "1.{:03}".format)]
)
def test_an_identifier_that_each_site_has_once(name, spell):
    frame = visits(60).sort_values("patient_id").assign(site=np.arange(360) % 6)
    frame[name] = frame.pop("patient_id").map(spell)
    assert_apart(federation_of(frame, target="y", client_column="site"), frame[name])


def test_a_name_is_the_group_if_its_rows_have_related_numbers_to_predict():
    frame = visits(60).assign(y=lambda rows: rows["x0"] + np.random.default_rng(1).normal(0, 0.5, 360))
    frame["name"] = frame.pop("patient_id").map("Kelly {}".format)
    assert_apart(federation_of(frame, target="y"), frame["name"])


def test_an_identifier_that_is_asked_for_as_an_input_is_still_the_group():
    federation = federation_of(visits(60), target="y", categorical="patient_id")
    assert_apart(federation, visits(60)["patient_id"])
    assert "patient_id" in inputs_of(federation)


@pytest.mark.parametrize(
    "column",
    [
        {"PID": np.arange(360) % 7},
        {"store_id": np.arange(360) % 12},
        {"tag": visits(60)["patient_id"].map("T{}".format)},
    ],
    ids=list,
)
def test_a_column_that_may_or_may_not_be_the_group_names_the_setting(column):
    frame = visits(60).drop(columns="patient_id").assign(**column)
    with pytest.raises(InputError, match="Set group"):
        federation_of(frame, target="y")
    assert inputs_of(federation_of(frame, target="y", group="none"))[20:] == list(column)


def test_pupils_that_each_school_numbers_from_one_are_strangers():
    rng, number = np.random.default_rng(0), np.arange(600) % 30
    frame = pd.DataFrame({"school": np.arange(600) // 30, "student": number, "x": rng.normal(size=600)})
    job, noise = {"target": "y", "client_column": "school"}, rng.normal(size=600)
    federation = federation_of(frame.assign(y=noise), **job)
    assert (inputs_of(federation), federation.source.groups) == (["x"], None)
    assert_apart(federation_of(frame.assign(y=noise + 0.5 * rng.normal(size=30)[number]), **job), number)


def siblings():
    """Each of 4 villages lists its 30 mothers' children together."""
    rng, mom = np.random.default_rng(0), np.arange(360) // 3
    columns = {"village": mom // 30, "mom": mom, "income": rng.permutation(120)[mom] * 317}
    return pd.DataFrame(columns).assign(y=rng.normal(size=120)[mom] + 0.7 * rng.normal(size=360))


@pytest.mark.parametrize("spell", [int, "M{}".format])
def test_individuals_that_each_client_lists_in_turn_are_the_group_under_any_name(spell):
    frame, job = siblings(), {"target": "y", "client_column": "village"}
    frame["mom"] = frame["mom"].map(spell)
    federation = federation_of(frame, **job)
    assert_apart(federation, frame["mom"])
    assert inputs_of(federation) == ["income"]
    assert federation.fingerprint == federation_of(frame, **job, group="mom").fingerprint


def test_a_quantity_that_the_table_is_sorted_by_is_not_the_group():
    frame = siblings().rename(columns={"mom": "age"})
    frame["y"] = frame["age"] / 30 + np.random.default_rng(1).normal(0, 0.3, 360)
    assert inputs_of(federation_of(frame, target="y", client_column="village")) == ["age", "income"]


def test_a_run_that_started_before_its_group_was_recognised_resumes(tmp_path, monkeypatch):
    siblings().to_csv(tmp_path / "t.csv", index=False)
    job = {"data": tmp_path / "t.csv", "target": "y", "client_column": "village", "model": "linear"}
    with monkeypatch.context() as earlier:
        earlier.setattr(training, "find_unnamed_group", lambda *_: None)
        run(**job, out=tmp_path / "run")
    resumed = widefed.resume(tmp_path / "run", rounds=2, progress=False)
    assert_same_model(resumed.model, run(**job, group="none", rounds=2).model)
