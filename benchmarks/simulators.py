"""Installing the simulators, and running one job in one of them as a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

RUNNERS = Path(__file__).parent / "runners"
ENVIRONMENTS = Path(__file__).parents[1] / ".venv-peers"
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
    channels_last: bool = False

    def __str__(self):
        if self.name == "widefed":
            return self.name
        layout = ", channels-last" if self.channels_last else ""
        return f"{self.name.replace('_', ' ')} ({self.workers}×{self.threads}{layout})"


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


def python_for(name):
    """A peer gets an environment of its own, with the same release of PyTorch."""
    if name not in PEERS:
        return Path(sys.executable)
    home = ENVIRONMENTS / name
    wanted = [PEERS[name], f"torch=={torch.__version__.partition('+')[0]}"]
    stamp = home / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"Installing {' '.join(wanted)} into {home}", file=sys.stderr)
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return home / "bin/python"


def measure(simulator, job, timings):
    """Run `job` once and add its figures to `timings`."""
    command = [python_for(simulator.name)]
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
        described = json.dumps(job | vars(simulator) | {"figures": str(figures)})
        environment = os.environ | QUIET | {"BENCHMARK_JOB": described, "GLOO_SOCKET_IFNAME": "lo"}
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
