"""The server and the sites, joined in one process, against the simulation of the same split."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import sites
import torch
from deployment.local_network import LATE, LocalNetwork
from federated.combinations import FEDSAM
from helpers import assert_same_model, assert_same_outcome, run

import widefed
from widefed.cli.app import execute
from widefed.deployment.messages import NOT_A_SITE, Message
from widefed.deployment.site_data import read_site
from widefed.deployment.site_statistics import ColumnSums, SiteStatistics
from widefed.report.run_text import cautions

pytestmark = pytest.mark.usefixtures("without_reports")

NORMALISED = """
from torch import nn
def Net(in_features, outputs):
    return nn.Sequential(nn.Linear(in_features, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, outputs))
"""


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"algorithm": name}
            for name in (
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
        {"algorithm": "fedavg", "eval_every": 1},
        {"algorithm": "newton", "model": "linear"},
        {"aggregate": "barycentre", "model": "wide:width=8", "start": "independent"},
        {"aggregate": "mixture", "model": "wide:width=8", "test_share": 0},
        {"algorithm": "scaffold", "per_round": 2, "validation": 0.2, "eval_every": 2, "seed": 3},
        {"target": "age", "local_epochs": 1, "lr_schedule": "cosine", "weighting": "uniform"},
        {"drop": "age", "scale": "none", "lr": 1e-5, "optimizer": "adam"},
    ],
    ids=lambda each: Path(" ".join(map(str, each.values()))).name,
)
def test_sites_match_the_simulation(settings, tmp_path):
    network = LocalNetwork(tmp_path, **settings)
    deployed, simulated = network.train(), network.simulate()
    assert_same_outcome(deployed, simulated, 1e-9)
    new_rows = (widefed.predict(each, network.files["North"]) for each in (tmp_path / "run", simulated))
    pd.testing.assert_frame_equal(*new_rows, atol=1e-9)


def test_a_model_of_ones_own_travels_with_its_buffers(tmp_path):
    (tmp_path / "test_net.py").write_text(NORMALISED)
    network = LocalNetwork(tmp_path, model=f"{tmp_path}/test_net.py:Net", eval_every=1)
    simulated = network.simulate()
    (tmp_path / "test_net.py").unlink()
    assert_same_outcome(network.train(), simulated, 1e-9)


def test_the_modules_that_ones_code_imports_travel_with_it_and_no_others(tmp_path, capsys, monkeypatch):
    code = {
        "net.py": "import torch\nfrom own_layers.dense import Net",
        "own_layers/__init__.py": "",
        "own_layers/dense.py": "import own_sizes\nfrom own_loose import part\n" + NORMALISED,
        "own_sizes.py": "",
        "own_loose/part.py": "",
    }
    monkeypatch.chdir(tmp_path)
    sites.write(sites.generated(), tmp_path)
    for name, text in (code | {"passwords.py": "", "own_loose/other.py": "", "torch/notes.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    flags = "--data all.csv --target disease --client-column hospital --model net.py:Net --out app"
    assert execute(["deploy", *flags.split()]) == 0
    held = {each.relative_to(tmp_path / "app").as_posix() for each in (tmp_path / "app").rglob("*.py")}
    assert held == code.keys() - {"net.py"} | {"model_code.py", "widefed_app.py"}
    assert "own_sizes.py" in capsys.readouterr().err.replace("\n", "")


def test_neither_the_app_nor_any_answer_holds_a_row(tmp_path):
    table = sites.generated()
    table.loc[0, "age"] = 61.234567
    network = LocalNetwork(tmp_path, table)
    network.train(1)
    app = "".join(path.read_text() for path in (tmp_path / "app").glob("*.*"))
    assert all(text not in app for text in ("61.2345", str(tmp_path)))
    assert all(each.mean == 0 for each in network.plan.table.columns if each.kind == "number")
    statistics = [each.fields for each in network.sent if each.fields]
    assert "61.2345" not in json.dumps(statistics)
    assert {key for each in statistics for key in each} == {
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
    network = LocalNetwork(tmp_path, test_share=0, public=tmp_path / "public.csv" if public else None)
    north = pd.read_csv(network.files["North"])
    north.loc[:29, "pain"] = [f"Mrs {row // rows_each}" for row in range(30)]
    north.to_csv(network.files["North"], index=False)
    result = network.train(1)
    schema = {*SiteStatistics.model_fields, *ColumnSums.model_fields}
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
    network = LocalNetwork(tmp_path, table, model="linear", test_share=0, drop="age,chol")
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
    network = LocalNetwork(tmp_path)
    made_up = pd.DataFrame(
        {"age": [1.5] * 5, "chol": 2.5, "pain": ["none", "mild", "sharp", "dull", "unused"], "disease": "no"}
    )
    made_up.loc[0, "disease"] = "yes"
    made_up.to_csv(tmp_path / "made-up.csv", index=False)
    flags = "--target disease --sites East,North,South,West --dtype float64 --device cpu"
    flags += " --rounds 3 --eval-every 3"
    assert execute(f"deploy --data {tmp_path}/made-up.csv {flags} --out {tmp_path}/made-up".split()) == 0
    assert (
        "'pain', which every site can read: 'dull', 'mild', 'none', 'sharp', 'unused'."
        in capsys.readouterr().err
    )
    network.use_app(tmp_path / "made-up")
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
        LocalNetwork(tmp_path, sites.generated().assign(**{column: values}), **settings)
    assert not (tmp_path / "app").exists()


@pytest.mark.filterwarnings("ignore:Rows whose")
def test_a_column_of_which_no_site_has_a_listed_value_is_zero_throughout(tmp_path):
    network = LocalNetwork(tmp_path)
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
    network = LocalNetwork(tmp_path, with_visits(column), validation=0.2, **settings)
    assert_same_outcome(network.train(), network.simulate(), 1e-9)
    assert '"N7"' not in (tmp_path / "app/plan.json").read_text()
    federation = read_site(network.plan, network.plan.settings_with(), "North", network.files["North"])[1]
    patients = pd.read_csv(network.files["North"])[column]
    splits = [
        set(patients[each.rows]) for each in (federation.train, federation.validation, federation.own_test)
    ]
    assert (sum(map(len, splits)) == patients.nunique()) == (settings.get("group") != "none")


def test_a_site_finds_groups_that_the_operators_rows_do_not_show(tmp_path):
    network = LocalNetwork(tmp_path, with_visits("patient_id"))
    with_visits("patient_id").drop_duplicates("patient_id").to_csv(tmp_path / "firsts.csv", index=False)
    widefed.deploy(**network.settings | {"data": tmp_path / "firsts.csv"}, out=tmp_path / "firsts")
    network.use_app(tmp_path / "firsts")
    assert network.plan.table.group is None
    assert_same_model(network.train().model, network.simulate().model, 1e-9)


def test_a_few_made_up_rows_do_not_make_an_identifier_an_input(tmp_path):
    with pytest.raises(widefed.InputError, match="'patient_id' is named like an identifier"):
        LocalNetwork(tmp_path, sites.generated().head(8).assign(patient_id=range(8)))


def test_with_public_rows_sites_send_no_statistics(tmp_path):
    sites.generated().assign(age=lambda table: table["age"] + 1).to_csv(tmp_path / "public.csv", index=False)
    network = LocalNetwork(tmp_path, public=tmp_path / "public.csv")
    assert_same_outcome(network.train(), network.simulate(), 1e-9)
    assert not any(each.fields.get("numbers") or each.fields.get("categories") for each in network.sent)


def corrupted(change):
    return lambda reply: Message(
        tensors={**reply.tensors, "message/update": change(reply.tensors["message/update"])}
    )


@pytest.fixture(scope="module")
def without_north(tmp_path_factory):
    """The run in which North never gets the request for round 2."""
    network = LocalNetwork(tmp_path_factory.mktemp("without_north"), algorithm="scaffold")
    north = [each.name for each in network.sites].index("North")
    send = network.send_and_receive
    network.send_and_receive = lambda requests, timeout: send(
        {node: each for node, each in requests.items() if (node, each.fields.get("round")) != (north, 2)},
        timeout,
    )
    with mock.patch("widefed.report.run_report.write_page"):
        return network.train()


@pytest.mark.parametrize(
    ("fault", "column"),
    [
        (lambda reply: LATE, "late"),
        (lambda reply: None, "dropped"),
        (corrupted(lambda update: update[:, 1:]), "rejected"),
        (corrupted(lambda update: update.float()), "rejected"),
        (corrupted(lambda update: update * torch.inf), "rejected"),
        (lambda reply: Message(), "rejected"),
    ],
)
def test_a_site_that_fails_is_counted_and_its_state_does_not_advance(fault, column, without_north, tmp_path):
    network = LocalNetwork(tmp_path, algorithm="scaffold")
    network.intercept = lambda site, fields, reply: (
        fault(reply) if (site, fields.get("round")) == ("North", 2) else reply
    )
    result = network.train()
    assert result.metrics[column].tolist() == [0, 1, 0]
    assert result.metrics["accepted"].tolist() == [4, 3, 4]
    assert_same_model(result.model, without_north.model)


def test_the_scores_say_whom_they_leave_out(tmp_path):
    network = LocalNetwork(tmp_path)
    network.intercept = lambda site, fields, reply: (
        None if (site, fields["task"]) == ("West", "score") else reply
    )
    result, scored = network.train(), network.simulate().clients.iloc[:3]
    expected = (scored["test_accuracy"] * scored["test_examples"]).sum() / scored["test_examples"].sum()
    assert result.summary["test_accuracy"] == pytest.approx(expected)
    assert "'West'" in cautions(widefed.load(tmp_path / "run"))[0]


def test_running_the_app_again_resumes_after_a_crash(tmp_path):
    def crash(site, fields, reply):
        if (site, fields.get("round")) == ("East", 3):
            raise KeyboardInterrupt
        return reply

    network = LocalNetwork(tmp_path, algorithm="scaffold", eval_every=1)
    network.intercept = crash
    with pytest.raises(KeyboardInterrupt):
        network.train()
    network.intercept = None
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
    first, second = LocalNetwork(tmp_path), LocalNetwork(tmp_path / "other", lr=0.5)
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
    network = LocalNetwork(tmp_path)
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
        ("--privacy gaussian:noise=1,clip=1", "privacy=gaussian does not deploy"),
        ("--privacy dp-sgd:noise=1,seeded=true", "seeded=true does not deploy"),
        ("--privacy dp-sgd:noise=1", "Start from this header: age,chol,pain,disease"),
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
    network = LocalNetwork(tmp_path, table, categorical="code")
    network.files["East"].write_text(network.files["East"].read_text().replace(",7\n", ",7.0\n"))
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_a_sites_own_word_for_no_value_adds_to_the_experiments(tmp_path):
    table = sites.generated()
    table.loc[::7, "age"] = -999
    network = LocalNetwork(tmp_path, table, missing="-999")
    network.files["East"].write_text(network.files["East"].read_text().replace("-999.0", "n.d.", 3))
    network.sites = [replace(site, local={"missing": "n.d."}) for site in network.sites]
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_a_site_may_be_too_small_to_hold_rows_out(tmp_path):
    network = LocalNetwork(tmp_path, validation=0.01)
    assert_same_outcome(network.train(), network.simulate(), 1e-9)


def test_one_bad_update_alone_in_its_round_is_no_divergence_but_all_sites_failing_stops_the_run(tmp_path):
    network = LocalNetwork(tmp_path, per_round=1)
    broken = corrupted(lambda update: update * torch.nan)
    network.intercept = lambda site, fields, reply: broken(reply) if fields.get("round") == 2 else reply
    assert network.train().metrics["rejected"].tolist() == [0, 1, 0]
    network.intercept = lambda site, fields, reply: None if fields["task"] == "train" else reply
    with pytest.raises(widefed.RunError, match="every site has failed"):
        network.train(50)
    assert widefed.load(tmp_path / "run").summary["status"] == "unfinished"


def test_scores_that_left_a_site_out_are_completed_by_running_again(tmp_path):
    network = LocalNetwork(tmp_path)
    network.intercept = lambda site, fields, reply: (
        None if (site, fields["task"]) == ("East", "score") else reply
    )
    assert network.train().summary["unscored_sites"] == ["East"]
    network.intercept = None
    summary = network.train().summary
    assert summary["unscored_sites"] == []
    assert "constant_test_loss" not in summary  # The server has no rows to take it from.
    assert summary["test_loss"] == pytest.approx(network.simulate().summary["test_loss"], abs=1e-9)


def test_an_edited_app_does_not_resume(tmp_path):
    network = LocalNetwork(tmp_path)
    network.train(1)
    network.plan = network.plan.model_copy(update={"settings": network.plan.settings | {"lr": 0.5}})
    with pytest.raises(widefed.RunError, match="the same app"):
        network.train()


def test_the_start_waits_for_a_site_although_another_node_is_there(tmp_path):
    network = LocalNetwork(tmp_path)
    send = network.send_and_receive
    first_polls = iter([{0, 1, 2, 9}] * 2)
    network.online_nodes = lambda: next(first_polls, {0, 1, 2, 3, 9})
    network.send_and_receive = lambda requests, timeout: (
        send({k: v for k, v in requests.items() if k != 9}, timeout) | {9: NOT_A_SITE}
    )
    assert network.train(1, wait=600).metrics["accepted"].tolist() == [4]


def test_two_nodes_cannot_be_the_same_site(tmp_path):
    network = LocalNetwork(tmp_path)
    network.sites.append(network.sites[0])
    with pytest.raises(widefed.RunError, match="Two nodes say that they are the site 'West'"):
        network.train()


@pytest.mark.parametrize(
    "change", [{"numbers": {}}, {"categories": {"pain": [1]}}, {"unlisted": {}}, {"sizes": [0, 0, 0]}]
)
def test_a_site_with_incomplete_statistics_counts_as_missing(change, tmp_path):
    network = LocalNetwork(tmp_path)
    network.intercept = lambda site, fields, reply: (
        Message(reply.fields | change) if site == "West" else reply
    )
    with pytest.raises(widefed.RunError, match=r"missing: 'West'\. See the logs of the 1 node "):
        network.train()
