"""End to end: four hospitals on a real Flower network, against the simulation of the same split."""

import importlib.util
from contextlib import ExitStack

import pytest
import sites
from test_contract import assert_same_outcome

import widefed

if not importlib.util.find_spec("flwr"):
    pytest.skip("needs the extra widefed[flower]", allow_module_level=True)

from flower_network import PATIENCE, Network, end


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    settings, files = sites.write(sites.hospitals(), folder)
    with ExitStack() as stack:
        network = Network(folder, stack)
        for site, path in files.items():
            network.add_node(site, path)
        yield network, settings | {"rounds": 3, "eval_every": 9}, files


def finished(network, running, name):
    running.wait(PATIENCE)
    folder = network.folder / "runs" / name
    assert (folder / "report.html").is_file(), network.logs()
    return widefed.load(folder)


def test_a_node_that_is_not_registered_is_turned_away(hospitals):
    network, _, files = hospitals
    network.add_node("stranger", next(iter(files.values())), registered=False)
    assert network.nodes["stranger"].wait(PATIENCE) != 0


@pytest.mark.parametrize(("algorithm", "rounds"), [("fedavg", 2), ("scaffold", 3)])
def test_real_sites_match_the_simulation(hospitals, algorithm, rounds):
    network, settings, _ = hospitals
    settings = settings | {"algorithm": algorithm, "rounds": rounds}
    widefed.deploy(**settings, out=network.folder / algorithm)
    result = finished(network, network.run(algorithm), algorithm)
    assert result.summary["executor"] == "flower"
    assert_same_outcome(result, widefed.run(**settings), 1e-9)


def test_what_is_wrong_with_a_sites_file_stays_at_the_site(hospitals):
    network, settings, files = hospitals
    site, path = list(files.items())[1]
    whole = path.read_text()
    widefed.deploy(**settings, out=network.folder / "refused")
    try:
        path.write_text(whole.replace(",yes", ",a secret", 1))
        network.run("refused").wait(PATIENCE)
    finally:
        path.write_text(whole)
    assert "a secret" in network.log(site)
    assert f"missing: {site!r}" in network.log("operator")
    assert "a secret" not in network.log("operator") + network.log("link")


def test_the_run_finishes_when_a_site_is_killed(hospitals):
    network, settings, files = hospitals
    victim, metrics = list(files)[-1], network.folder / "runs/killed/metrics.csv"
    widefed.deploy(**settings, algorithm="scaffold", out=network.folder / "killed")
    running = network.run("killed")
    network.wait_for(
        lambda: running.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 1)
    )
    end(network.nodes[victim])
    result = finished(network, running, "killed")
    assert result.summary["status"] == "finished"
    assert result.metrics["accepted"].tolist()[::2] == [4, 3]
    assert result.metrics["dropped"].iloc[-1] + result.metrics["late"].iloc[-1] == 1
    assert result.summary["unscored_sites"] == [victim]
