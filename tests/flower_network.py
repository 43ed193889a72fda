"""A real SuperLink and SuperNodes on 127.0.0.1, with TLS and node authentication as in docs/deploy.md."""

import datetime
import ipaddress
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
PATIENCE = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def new_key(path, form):
    key = ec.generate_private_key(ec.SECP384R1())
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
    return key


def write_certificate(folder):
    key, now = (
        new_key(folder / "link.key", serialization.PrivateFormat.PKCS8),
        datetime.datetime.now(datetime.UTC),
    )
    name, day = x509.Name.from_rfc4514_string("CN=superlink"), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    (folder / "link.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def end(process):
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Network:
    """Whatever it starts is ended by `stack`."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.nodes, self.port = folder, stack, {}, free_port()
        write_certificate(folder)
        (folder / "operator").mkdir()
        (folder / "operator/config.toml").write_text(
            f"[superlink]\ndefault = 'ours'\n[superlink.ours]\naddress = '127.0.0.1:{self.port}'\n"
            f"root-certificates = '{folder / 'link.pem'}'\n"
        )
        tls = ["--ssl-ca-certfile=link.pem", "--ssl-certfile=link.pem", "--ssl-keyfile=link.key"]
        self.link = self._start(
            "link",
            "flower-superlink",
            "--host=127.0.0.1",
            f"--port={self.port}",
            *tls,
            "--enable-supernode-auth",
            "--database=link.db",
        )
        self.wait_for(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _start(self, name, *command):
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment |= QUIET | {"FLWR_HOME": str(self.folder / name), "OMP_NUM_THREADS": "1"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        with (self.folder / f"{name}.log").open("a") as log:
            process = psutil.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
        self._stack.callback(end, process)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def logs(self):
        return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in self.folder.glob("*.log"))

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.link.poll() is None, self.logs()
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def flwr(self, *arguments):
        return self._start("operator", "flwr", *arguments)

    def add_node(self, site, data, registered=True):
        key = new_key(self.folder / f"{site}.key", serialization.PrivateFormat.OpenSSH)
        public = key.public_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        (self.folder / f"{site}.pub").write_bytes(public)
        if registered:
            assert self.flwr("supernode", "register", f"{site}.pub", "ours").wait(PATIENCE) == 0, self.logs()
        self.nodes[site] = self._start(
            site,
            "flower-supernode",
            f"--superlink=127.0.0.1:{self.port}",
            "--root-certificates=link.pem",
            f"--auth-supernode-private-key={site}.key",
            "--host=127.0.0.1",
            f"--port={free_port()}",
            f'--node-config=site="{site}" data="{data}"',
        )

    def run(self, app, config=""):
        return self.flwr("run", app, "ours", "--stream", *[f"--run-config={config}"] * bool(config))
