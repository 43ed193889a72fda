"""The server and the sites, joined in one process, against the simulation of the same split."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import sites
import torch
from federated.test_contract import FEDSAM, assert_same_outcome
from helpers import assert_same_model, run

import widefed
from widefed.cli.app import execute
from widefed.deployment.messages import STRANGER, Message
from widefed.deployment.plan import Plan
from widefed.deployment.server import serve
from widefed.deployment.site import Site
from widefed.deployment.site_table import read_site
from widefed.deployment.survey import Sums, Survey
from widefed.report.run_text import cautions
from widefed.reporter import SilentReporter

pytestmark = pytest.mark.usefixtures("without_reports")

NORMALISED = """
from torch import nn
def Net(in_features, outputs):
    return nn.Sequential(nn.Linear(in_features, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, outputs))
"""
LATE = object()


class Network:
    """`meddle(site, letter, answer)` gives what reaches the server in place of a site's answer."""

    def __init__(self, folder, table=None, **settings):
        self.folder, self.meddle, self.sent, self.errors = folder, lambda site, letter, answer: answer, [], []
        common, self.files = sites.write(sites.generated() if table is None else table, folder)
        self.settings = common | {"rounds": 3} | settings
        widefed.deploy(**self.settings, out=folder / "app")
        self.plan = Plan.read(folder / "app")
        self.sites = [Site(self.plan, name, path, folder / "state", {}) for name, path in self.files.items()][
            ::-1
        ]

    def nodes(self):
        return set(range(len(self.sites)))

    def ask(self, letters, seconds):
        answers = {}
        for node, letter in letters.items():
            try:
                answer = self.sites[node].answer(
                    Message(json.loads(json.dumps(letter.fields)), letter.tensors)
                )
                self.sent.append(answer)
                answers[node] = self.meddle(self.sites[node].name, letter.fields, answer)
            except widefed.InputError as error:
                self.errors.append(str(error))
                answers[node] = None
        return {node: answer for node, answer in answers.items() if answer is not LATE}

    def train(self, rounds=3, out="run"):
        return serve(self.plan, self, self.folder / out, rounds, 1, SilentReporter())

    def simulate(self, **changes):
        return widefed.run(**self.settings | {"executor": "reference"} | changes)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"algorithm": name}
            for name in (
                "fedavg",
                "fedsgd",
                "fedprox",
                "scaffold",
                "fednova",
                "feddyn",
                "fedavgm",
                "fedadam",
                "fedyogi",
                "fedadagrad",
                FEDSAM,
            )
        ),
        *(
            {"aggregate": name}
            for name in ("median", "trimmed-mean:fraction=0.25", "krum", "geometric-median")
        ),
        {"aggregate": "barycentre", "model": "wide:width=8", "start": "independent"},
        {"aggregate": "mixture", "model": "wide:width=8", "test_share": 0},
        {"algorithm": "scaffold", "per_round": 2, "validation": 0.2, "eval_every": 2, "seed": 3},
        {"target": "age", "local_epochs": 1, "lr_schedule": "cosine", "weighting": "uniform"},
        {"drop": "age", "scale": "none", "lr": 1e-5, "optimizer": "adam"},
    ],
    ids=lambda each: Path(" ".join(map(str, each.values()))).name,
)
def test_sites_match_the_simulation(settings, tmp_path):
    network = Network(tmp_path, **settings)
    deployed, simulated = network.train(), network.simulate()
    assert_same_outcome(deployed, simulated, 1e-9)
    new_rows = (widefed.predict(each, network.files["North"]) for each in (tmp_path / "run", simulated))
    pd.testing.assert_frame_equal(*new_rows, atol=1e-9)


def test_a_model_of_ones_own_travels_with_its_buffers(tmp_path):
    (tmp_path / "test_net.py").write_text(NORMALISED)
    network = Network(tmp_path, model=f"{tmp_path}/test_net.py:Net")
    simulated = network.simulate()
    (tmp_path / "test_net.py").unlink()
    assert_same_outcome(network.train(), simulated, 1e-9)


def test_neither_the_app_nor_any_answer_holds_a_row(tmp_path):
    table = sites.generated()
    table.loc[0, "age"] = 61.234567
    network = Network(tmp_path, table)
    network.train(1)
    app = "".join(path.read_text() for path in (tmp_path / "app").glob("*.*"))
    assert all(text not in app for text in ("61.2345", str(tmp_path)))
    assert all(each.mean == 0 for each in network.plan.table.columns if each.kind == "number")
    surveys = [each.fields for each in network.sent if each.fields]
    assert "61.2345" not in json.dumps(surveys)
    assert {key for each in surveys for key in each} == {
        "site",
        "sizes",
        "numbers",
        "categories",
        "unlisted",
        "target",
    }
    assert {key for each in network.sent for key in each.tensors} == {"message/update", "loss_sum", "scores"}


def texts_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(texts_in, value.values()))
    if isinstance(value, list | tuple):
        return set().union(*map(texts_in, value))
    return {value} if isinstance(value, str) else set()


@pytest.mark.parametrize("rows_each", [1, 6, 100])
@pytest.mark.parametrize("public", [False, True])
def test_no_text_of_a_sites_file_leaves_it_and_the_operator_hears_of_unlisted_rows(
    rows_each, public, tmp_path
):
    sites.generated().assign(age=50).to_csv(tmp_path / "public.csv", index=False)
    network = Network(tmp_path, test_share=0, public=tmp_path / "public.csv" if public else None)
    north = pd.read_csv(network.files["North"])
    north.loc[:29, "pain"] = [f"Mrs {row // rows_each}" for row in range(30)]
    north.to_csv(network.files["North"], index=False)
    result = network.train(1)
    schema = {*Survey.model_fields, *Sums.model_fields}
    assert texts_in([each.fields for each in network.sent]) - schema <= {
        *network.files,
        "age",
        "chol",
        "pain",
    }
    assert not any(b"Mrs" in path.read_bytes() for path in (tmp_path / "run").glob("*.*"))
    (note,) = result.summary["data_notes"][1:]
    assert f"'North', 30 of {len(north)} training rows have a value of 'pain'" in note


def test_an_unlisted_value_counts_as_the_average_row(tmp_path):
    table = sites.generated()
    network = Network(tmp_path, table, model="linear", test_share=0, drop="age,chol")
    network.files["West"].write_text(network.files["West"].read_text().replace("dull", "private"))
    result = network.train()

    # By hand: indicators that are centred on the listed rows, and zeros for all of West's rows.
    is_listed = table["pain"] != "dull"
    indicators = pd.get_dummies(table["pain"][is_listed], dtype=float)
    inputs = torch.tensor((indicators - indicators.mean()).reindex(table.index, fill_value=0).to_numpy())
    labels = torch.tensor((table["disease"] == "yes").to_numpy()).long()
    owned = (torch.tensor((table["hospital"] == site).to_numpy()) for site in network.files)
    by_hand = run(
        data=[(inputs[own], labels[own]) for own in owned],
        model="linear",
        rounds=3,
        dtype="float64",
        **{key: result.settings[key] for key in ("lr", "batch_size", "local_steps")},
    )
    assert_same_model(result.model, by_hand.model, 1e-9)


def test_made_up_rows_list_the_categories_and_deploy_prints_them(tmp_path, capsys):
    network = Network(tmp_path)
    made_up = pd.DataFrame(
        {"age": [1.5] * 5, "chol": 2.5, "pain": ["none", "mild", "sharp", "dull", "unused"], "disease": "no"}
    )
    made_up.loc[0, "disease"] = "yes"
    made_up.to_csv(tmp_path / "made-up.csv", index=False)
    flags = "--target disease --sites East,North,South,West --dtype float64 --device cpu --rounds 3"
    assert execute(f"deploy --data {tmp_path}/made-up.csv {flags} --out {tmp_path}/made-up".split()) == 0
    assert (
        "'pain', which every site can read: 'dull', 'mild', 'none', 'sharp', 'unused'."
        in capsys.readouterr().err
    )
    network.plan = Plan.read(tmp_path / "made-up")
    network.sites = [replace(site, plan=network.plan) for site in network.sites]
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


@pytest.mark.parametrize(
    ("column", "values", "settings"),
    [
        (
            "surname",
            lambda table: table["hospital"] + (table.groupby("hospital").cumcount() // 5).astype(str),
            {},
        ),
        ("remark", lambda table: [f"see {row}" if row % 4 == 0 else "nothing" for row in table.index], {}),
        ("remark", lambda table: [f"see {row}" for row in table.index], {"categorical": "remark"}),
        ("patient_id", lambda table: table.index % 12, {"categorical": "patient_id"}),
    ],
)
def test_a_column_that_may_name_people_is_not_put_in_the_app(column, values, settings, tmp_path):
    with pytest.raises(widefed.InputError, match=f"'{column}' .* for every site to read"):
        Network(tmp_path, sites.generated().assign(**{column: values}), **settings)
    assert not (tmp_path / "app").exists()


@pytest.mark.filterwarnings("ignore:Rows whose")
def test_a_column_of_which_no_site_has_a_listed_value_is_zero_throughout(tmp_path):
    network = Network(tmp_path)
    for path in network.files.values():
        pd.read_csv(path).assign(pain="private").to_csv(path, index=False)
    result, rows = network.train(), pd.read_csv(network.files["North"])
    assert len(result.summary["data_notes"][1:]) == 4
    pd.testing.assert_frame_equal(*(widefed.predict(result, rows.assign(pain=each)) for each in ("", "mild")))


def with_visits(column):
    """Each patient has up to four rows, at one hospital."""
    table = sites.generated()
    patients = table["hospital"].str[0] + (table.groupby("hospital").cumcount() // 4).astype(str)
    return table.assign(**{column: patients})


@pytest.mark.parametrize(
    ("column", "settings"),
    [("patient_id", {}), ("kin", {"group": "kin"}), ("patient_id", {"group": "none", "drop": "patient_id"})],
)
def test_sites_hold_groups_out_as_the_simulation_does(column, settings, tmp_path):
    network = Network(tmp_path, with_visits(column), validation=0.2, **settings)
    assert_same_outcome(network.train(), network.simulate(), 1e-9)
    assert '"N7"' not in (tmp_path / "app/plan.json").read_text()
    federation = read_site(network.plan, network.plan.settings_with({}), "North", network.files["North"])[1]
    patients = pd.read_csv(network.files["North"])[column]
    splits = [
        set(patients[each.rows]) for each in (federation.train, federation.validation, federation.own_test)
    ]
    assert (sum(map(len, splits)) == patients.nunique()) == (settings.get("group") != "none")


def test_a_site_finds_groups_that_the_operators_rows_do_not_show(tmp_path):
    network = Network(tmp_path, with_visits("patient_id"))
    with_visits("patient_id").drop_duplicates("patient_id").to_csv(tmp_path / "firsts.csv", index=False)
    widefed.deploy(**network.settings | {"data": tmp_path / "firsts.csv"}, out=tmp_path / "firsts")
    network.plan = Plan.read(tmp_path / "firsts")
    network.sites = [replace(site, plan=network.plan) for site in network.sites]
    assert network.plan.table.group is None
    assert_same_model(network.train().model, network.simulate().model, 1e-9)


def test_a_few_made_up_rows_do_not_make_an_identifier_an_input(tmp_path):
    with pytest.raises(widefed.InputError, match="'patient_id' is named like an identifier"):
        Network(tmp_path, sites.generated().head(8).assign(patient_id=range(8)))


def test_with_public_rows_sites_send_no_statistics(tmp_path):
    sites.generated().assign(age=lambda table: table["age"] + 1).to_csv(tmp_path / "public.csv", index=False)
    network = Network(tmp_path, public=tmp_path / "public.csv")
    assert_same_outcome(network.train(), network.simulate(), 1e-9)
    assert not any(each.fields.get("numbers") or each.fields.get("categories") for each in network.sent)


def spoiled(change):
    return lambda answer: Message(
        tensors={**answer.tensors, "message/update": change(answer.tensors["message/update"])}
    )


@pytest.mark.parametrize(
    ("mishap", "column"),
    [
        (lambda answer: LATE, "late"),
        (lambda answer: None, "dropped"),
        (spoiled(lambda update: update[:, 1:]), "rejected"),
        (spoiled(lambda update: update.float()), "rejected"),
        (spoiled(lambda update: update * torch.inf), "rejected"),
        (lambda answer: Message(), "rejected"),
    ],
)
def test_a_site_that_fails_is_counted_and_its_state_does_not_advance(mishap, column, tmp_path):
    network = Network(tmp_path, algorithm="scaffold")
    network.meddle = lambda site, asked, answer: (
        mishap(answer) if (site, asked.get("round")) == ("North", 2) else answer
    )
    result = network.train()
    assert result.metrics[column].tolist() == [0, 1, 0]
    assert result.metrics["accepted"].tolist() == [4, 3, 4]

    # The same as if the site had never been asked in that round.
    network.meddle, ask = lambda site, asked, answer: answer, network.ask
    north = [each.name for each in network.sites].index("North")
    network.ask = lambda letters, seconds: ask(
        {node: each for node, each in letters.items() if (node, each.fields.get("round")) != (north, 2)},
        seconds,
    )
    assert_same_model(result.model, network.train(out="unasked").model)


def test_the_scores_say_whom_they_leave_out(tmp_path):
    network = Network(tmp_path)
    network.meddle = lambda site, asked, answer: (
        None if (site, asked["task"]) == ("West", "score") else answer
    )
    result, heard = network.train(), network.simulate().clients.iloc[:3]
    expected = (heard["test_accuracy"] * heard["test_examples"]).sum() / heard["test_examples"].sum()
    assert result.summary["test_accuracy"] == pytest.approx(expected)
    assert "'West'" in cautions(widefed.load(tmp_path / "run"))[0]


def test_running_the_app_again_goes_on_after_a_crash(tmp_path):
    def crash(site, asked, answer):
        if (site, asked.get("round")) == ("East", 3):
            raise KeyboardInterrupt
        return answer

    network = Network(tmp_path, algorithm="scaffold")
    usual, network.meddle = network.meddle, crash
    with pytest.raises(KeyboardInterrupt):
        network.train()
    network.meddle = usual
    assert_same_outcome(network.train(5), network.simulate(rounds=5), 1e-9)
    assert len(list((tmp_path / "state").glob("*/*.safetensors"))) == 2 * 4
    with pytest.raises(widefed.InputError, match="run its Flower app again"):
        widefed.resume(tmp_path / "run")

    network.files["East"].write_text(network.files["East"].read_text().replace("yes", "no", 1))
    with pytest.raises(widefed.RunError, match="missing: 'East'"):
        network.train(6)
    assert "has changed since the run began" in network.errors[0]


def test_another_apps_folder_is_left_alone(tmp_path):
    (tmp_path / "other").mkdir()
    first, second = Network(tmp_path), Network(tmp_path / "other", lr=0.5)
    first.train()
    before = (tmp_path / "run/checkpoint.safetensors").read_bytes()
    with pytest.raises(widefed.RunError, match="the same app"):
        second.train(4, out=tmp_path / "run")
    assert (tmp_path / "run/checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, whole: whole, "alone"),
        (lambda own, whole: own.iloc[:11], "needs 10"),
        (lambda own, whole: own.drop(columns="age"), "lacks columns"),
        (lambda own, whole: own.replace("yes", "perhaps"), "has the class 'perhaps'"),
    ],
)
def test_a_wrong_file_is_named_at_its_site_and_the_run_does_not_start(change, message, tmp_path):
    network = Network(tmp_path)
    change(pd.read_csv(network.files["North"]), sites.generated()).to_csv(network.files["North"], index=False)
    with pytest.raises(widefed.RunError, match="missing: 'North'"):
        network.train()
    assert message in network.errors[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (f"--algorithm {name}", f"{name} does not deploy")
            for name in ("fedper", "fedbn", "ditto", "fedbuff", "best-client")
        ),
        ("--privacy gaussian:noise=1,clip=1", "privacy does not deploy"),
        ("--compress topk", "compress does not deploy"),
        ("--speed 10", "speed does not deploy"),
        ("--sites a,a", "twice"),
        ("--per-round 9", "only 4 clients"),
        ("--wait 0", "wait should be"),
    ],
)
def test_what_does_not_deploy_is_refused(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sites.write(sites.generated(), tmp_path)
    assert (
        execute(f"deploy --data all.csv --target disease --client-column hospital --out app {flags}".split())
        == 2
    )
    assert message in capsys.readouterr().err
    assert not Path("app").exists()


def test_codes_that_only_look_alike_stay_apart_and_one_code_stays_one(tmp_path):
    table = sites.generated()
    table["code"] = (["250.1", "250.10", "7", "V45"] * 60)[: len(table)]
    network = Network(tmp_path, table, categorical="code")
    network.files["East"].write_text(network.files["East"].read_text().replace(",7\n", ",7.0\n"))
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_a_sites_own_word_for_no_value_adds_to_the_experiments(tmp_path):
    table = sites.generated()
    table.loc[::7, "age"] = -999
    network = Network(tmp_path, table, missing="-999")
    network.files["East"].write_text(network.files["East"].read_text().replace("-999.0", "n.d.", 3))
    network.sites = [replace(site, local={"missing": "n.d."}) for site in network.sites]
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_a_site_may_be_too_small_to_hold_rows_out(tmp_path):
    network = Network(tmp_path, validation=0.01)
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_one_bad_update_alone_in_its_round_is_no_divergence_but_all_sites_failing_stops_the_run(tmp_path):
    network, broken = Network(tmp_path, per_round=1), spoiled(lambda update: update * torch.nan)
    network.meddle = lambda site, asked, answer: broken(answer) if asked.get("round") == 2 else answer
    assert network.train().metrics["rejected"].tolist() == [0, 1, 0]
    network.meddle = lambda site, asked, answer: None if asked["task"] == "train" else answer
    with pytest.raises(widefed.RunError, match="every site has failed"):
        network.train(50)
    assert widefed.load(tmp_path / "run").summary["status"] == "unfinished"


def test_scores_that_left_a_site_out_are_made_whole_by_running_again(tmp_path):
    network = Network(tmp_path)
    usual, network.meddle = (
        network.meddle,
        lambda site, asked, answer: None if (site, asked["task"]) == ("East", "score") else answer,
    )
    network.train()
    network.meddle = usual
    summary = network.train().summary
    assert summary["unscored_sites"] == []
    assert summary["test_loss"] == pytest.approx(network.simulate().summary["test_loss"], abs=1e-9)


def test_an_edited_app_does_not_resume(tmp_path):
    network = Network(tmp_path)
    network.train(1)
    network.plan = network.plan.model_copy(update={"settings": network.plan.settings | {"lr": 0.5}})
    with pytest.raises(widefed.RunError, match="the same app"):
        network.train()


def test_the_start_waits_for_a_site_although_another_node_is_there(tmp_path):
    network = Network(tmp_path)
    ask, looks = network.ask, iter([{0, 1, 2, 9}] * 2)
    network.nodes = lambda: next(looks, {0, 1, 2, 3, 9})
    network.ask = lambda letters, seconds: (
        ask({k: v for k, v in letters.items() if k != 9}, seconds) | {9: STRANGER}
    )
    assert serve(network.plan, network, tmp_path / "run", 1, 600, SilentReporter()).metrics[
        "accepted"
    ].tolist() == [4]
