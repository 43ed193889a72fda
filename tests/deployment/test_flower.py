"""End to end: four hospitals on a real Flower network, against the simulation of the same split."""

import importlib.util
import re
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import sites
from federated.test_contract import assert_same_outcome

import widefed

if not importlib.util.find_spec("flwr"):
    pytest.skip("needs the extra widefed[flower]", allow_module_level=True)
if not (shutil.which("nginx") and shutil.which("openssl")):
    pytest.skip("needs nginx and openssl, which .ci/run installs", allow_module_level=True)

from flower_network import PATIENCE, Network, end, write_keys
from flwr.supercore.protobuf import translation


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


def test_the_operators_commands_work_on_loopback_and_not_through_the_proxy(hospitals):
    network, settings, _ = hospitals
    write_keys(network.folder / "late.key")
    widefed.deploy(**settings, out=network.folder / "unwanted")
    for command in (["supernode", "register", "late.pub"], ["run", "unwanted"]):
        before = network.log("operator")
        assert network.flwr(*command, "proxied").wait(PATIENCE) != 0
        assert "403" in network.log("operator").removeprefix(before)
    assert network.flwr("supernode", "register", "late.pub", "ours").wait(PATIENCE) == 0
    assert not (network.folder / "runs/unwanted").exists()


def test_the_proxy_passes_only_routes_that_demand_a_nodes_signature(hospitals):
    network = hospitals[0]
    routes = set(re.findall(r'"(/v1/[\w/-]+)"', Path(translation.__file__).read_text(encoding="utf-8")))
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task", "/v1/fleet/register-node"} < routes
    statuses = {route: network.post(network.proxy_port, route) for route in [*routes, "/docs", "/health"]}
    passed = {route: status for route, status in statuses.items() if status != 403}
    assert passed == {route: 401 for route in routes if "/fleet/" in route and "register" not in route}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/control/list-nodes", 403),
        ("/v1/fleet/../control/list-nodes", 403),
        ("/v1/fleet/%2e%2e/control/list-nodes", 403),
        ("/v1/fleet/get-run/..%2f..%2fcontrol/list-nodes", 403),
        ("/v1/fleet/%252e%252e/control/list-nodes", 403),
        ("//v1//control//list-nodes", 403),
        ("/v1/control/list-nodes?/v1/fleet/get-run", 403),
        # These come to a route of the sites, where the missing signature is noticed.
        ("/v1/control/list-nodes/../../fleet/get-run", 401),
        ("/v1/control/list-nodes%3f/../../fleet/get-run", 401),
        ("//v1//fleet//get-run", 401),
    ],
)
def test_no_spelling_of_a_path_takes_a_command_through_the_proxy(hospitals, path, status):
    network = hospitals[0]
    assert network.post(network.link_port, "/v1/control/list-nodes") == 200
    assert network.post(network.proxy_port, path) == status


def test_each_program_listens_on_one_port_of_loopback(hospitals):
    network, _, files = hospitals

    def addresses(program):
        found = set()
        for process in (program, *program.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                found |= {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
        return [each.ip for each in found]

    programs = [network.link, network.proxy, *map(network.nodes.get, files)]
    network.wait_for(lambda: all(map(addresses, programs)))
    assert [addresses(each) for each in programs] == [["127.0.0.1"]] * 6


# The wide model's update is over 5 MiB, so it travels in Flower's largest pieces.
@pytest.mark.parametrize(
    ("algorithm", "more"),
    [("fedavg", {"rounds": 2, "model": "wide:width=100000", "local_steps": 1}), ("scaffold", {})],
)
def test_real_sites_match_the_simulation(hospitals, algorithm, more):
    network, settings, _ = hospitals
    settings = settings | {"algorithm": algorithm} | more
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
