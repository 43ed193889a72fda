"""Real Jupyter kernels of the running interpreter."""

import json
import sys
import tempfile
from contextlib import contextmanager

import nbclient
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat.v4 import new_code_cell


class _ThisInterpreter(KernelSpecManager):
    def get_kernel_spec(self, _name):
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


@contextmanager
def kernel_for(notebook, folder, **options):
    """A client whose kernel works in `folder`, and is reached without a port where the system allows."""
    with tempfile.TemporaryDirectory() as sockets:  # pytest's folders have too long a path for a socket.
        manager = AsyncKernelManager(kernel_spec_manager=_ThisInterpreter())
        if sys.platform != "win32":
            manager.transport, manager.ip = "ipc", f"{sockets}/kernel"
        # The kernel flushes on a timer, so one print can arrive as two messages.
        client = nbclient.NotebookClient(
            notebook, manager, timeout=900, startup_timeout=300, coalesce_streams=True, **options
        )
        with client.setup_kernel(cwd=folder, cleanup_kc=True):
            yield client


def execute(client, source):
    """Run a further cell, and return its outputs as a saved notebook would have them."""
    client.nb.cells.append(cell := new_code_cell(source))
    return client.execute_cell(cell, len(client.nb.cells) - 1).outputs


def value_of(client, expression):
    """It must be one that JSON can hold."""
    (output,) = execute(client, f"print(__import__('json').dumps({expression}))")
    return json.loads(output.text)
