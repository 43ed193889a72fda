"""A container's or a batch job's memory limit, in files laid out as the kernel lays them out."""

import pytest
import torch

import widefed
from widefed import memory

CPU, MB = torch.device("cpu"), 10**6
NO_LIMIT = 9223372036854771712


def version_2(folder, limit):
    stat = f"anon {60 * MB}\nfile {35 * MB}\nshmem {10 * MB}\nactive_file {5 * MB}\ninactive_file {20 * MB}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": 95 * MB, f"{folder}/memory.stat": stat}


def version_1(folder, limit, inherited):
    stat = f"inactive_file 1\nhierarchical_memory_limit {inherited}\ntotal_inactive_file {25 * MB}"
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": 95 * MB,
        f"memory/{folder}/memory.stat": stat,
    }


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        pytest.param("0::/", version_2(".", 100 * MB), id="Docker, v2"),
        pytest.param(
            "0::/job/step", version_2("job", 100 * MB) | version_2("job/step", "max"), id="Slurm, v2"
        ),
        pytest.param("0::/a/b", version_2("a", 900 * MB) | version_2("a/b", 100 * MB), id="systemd, v2"),
        pytest.param("4:memory:/docker/ab\n0::/", version_1(".", 100 * MB, 100 * MB), id="Docker, v1"),
        pytest.param("5:cpu:/\n4:memory:/job", version_1("job", 100 * MB, 100 * MB), id="Slurm, v1"),
        pytest.param("4:memory:/pod/ab", version_1(".", NO_LIMIT, 100 * MB), id="a pod's limit, v1"),
    ],
)
def test_what_is_free_is_the_limit_less_what_all_its_processes_hold(cgroups, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    # Of the 95 MB in use, 25 MB are cached files.
    assert (memory.total(CPU), memory.available(CPU)) == (100 * MB, 30 * MB)
    with pytest.raises(widefed.InputError, match="Not enough memory"):
        widefed.run(model="wide:width=200000", rounds=1, device="cpu", progress=False)
