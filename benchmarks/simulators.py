"""Installing the simulators, and running one job in one of them as a process of its own."""

import json
import os
import pickle
import site
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jobs import Job

RUNNERS = Path(__file__).parent / "runners"
PEERS = {"pfl": "pfl==0.6.0", "flower": "flwr[simulation]==1.42.0"}
# Flower and Ray call outside hosts unless told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MEMORY_SAMPLE_SECONDS = 1.0


@dataclass(frozen=True)
class Simulator:
    """A simulator and one way to set it up."""

    name: str
    workers: int = 1
    threads: int = 1

    def __str__(self):
        return self.name if self.name == "widefed" else f"{self.name} ({self.workers}×{self.threads})"


@dataclass
class Timings:
    """The measurements of all repeats."""

    rounds: list = field(default_factory=list)
    start_up: list = field(default_factory=list)
    whole: list = field(default_factory=list)
    accuracies: list = field(default_factory=list)
    peak_bytes: int = 0

    def median(self, name):
        return statistics.median(getattr(self, name))


def python_for(name: str, environments: Path) -> Path:
    """A peer gets an environment of its own, which takes what it can from this one, and so its PyTorch."""
    if name not in PEERS:
        return Path(sys.executable)
    home, shared = environments.absolute() / name, site.getsitepackages()
    stamp, wanted = home / "installed.txt", [PEERS[name], *shared]
    if not stamp.exists() or stamp.read_text().splitlines() != wanted:
        print(f"Installing {PEERS[name]} into {home}", file=sys.stderr)
        venv.create(home, clear=True, with_pip=True)
        Path(sysconfig.get_path("purelib", vars={"base": home}), "shared.pth").write_text("\n".join(shared))
        subprocess.run(
            [home / "bin/pip", "install", "--quiet", "--no-warn-conflicts", PEERS[name]], check=True
        )
        stamp.write_text("\n".join(wanted))
    return home / "bin/python"


def measure(simulator: Simulator, python: Path, job: Job, plan: dict, timings: Timings) -> None:
    """Run `job` once and add its figures to `timings`. `plan` is what runners/workload.py describes."""
    command = [python]
    if simulator.name == "pfl" and simulator.workers > 1:
        command += [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={simulator.workers}",
            "--master-addr=127.0.0.1",
        ]
    command.append(RUNNERS / f"with_{simulator.name}.py")
    if simulator.name in PEERS:
        command = [*LOOPBACK_ONLY, *command]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        figures = Path(scratch) / "figures.json"
        described = Path(scratch) / "job.pickle"
        described.write_bytes(pickle.dumps((job, plan | vars(simulator) | {"figures": figures})))
        path = [RUNNERS, RUNNERS.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = (
            os.environ
            | QUIET
            | {
                "BENCHMARK_JOB": str(described),
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": str(simulator.threads),
                "PYTHONPATH": os.pathsep.join(map(str, path)),
            }
        )
        began = time.time()
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log, cwd=scratch)
        timings.peak_bytes = max(timings.peak_bytes, _peak_memory_until_exit(process))
        whole = time.time() - began
        if not figures.exists():
            log.seek(0)
            sys.exit(f"{simulator} failed:\n{log.read()[-4000:]}")
        measured = json.loads(figures.read_text())
    later_rounds = measured["seconds"][1:]
    timings.rounds += later_rounds
    timings.start_up.append(measured["first_round_end"] - began - statistics.median(later_rounds))
    timings.whole.append(whole)
    timings.accuracies += measured["accuracies"]


def _peak_memory_until_exit(process):
    """The largest sample of the process tree's memory, in which a shared page counts once."""
    peak = 0
    while True:
        with suppress(psutil.TimeoutExpired):
            process.wait(MEMORY_SAMPLE_SECONDS)
            return peak
        with suppress(psutil.NoSuchProcess):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in tree))
