"""Writing a Flower app."""

from pathlib import Path

import tomli_w

from widefed.deployment.plan import PLAN, Plan
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.io.paths import code_file

MODULE = "widefed_app"
CODE = """from pathlib import Path

from widefed.deployment.flower import client_app, server_app

server = server_app(Path(__file__).parent)
client = client_app(Path(__file__).parent)
"""


def write_app(plan: Plan, folder: Path) -> None:
    """A file of the user's code is copied, under a name that Flower does not leave out of a bundle."""
    settings, copies = dict(plan.settings), {}
    for key, value in plan.code.items():
        if file := code_file(key, value):
            copies[f"{key}_code.py"] = file.read_bytes()
            settings[key] = value.replace(str(file), f"{key}_code.py", 1)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new or empty folder.")
    app = {
        "publisher": "widefed",
        "components": {"serverapp": f"{MODULE}:server", "clientapp": f"{MODULE}:client"},
        "config": {"out": f"runs/{folder.resolve().name}", "rounds": settings["rounds"], "wait": plan.wait},
    }
    project = {
        "name": "widefed-app",
        "version": "1.0.0",
        "description": "A federated run of widefed",
        # None, so that Flower never looks for a package: widefed is installed beside it already.
        "dependencies": [],
    }
    contents: dict[str, bytes | str] = {
        **copies,
        f"{MODULE}.py": CODE,
        PLAN: plan.model_copy(update={"settings": settings}).model_dump_json(indent=2) + "\n",
        "pyproject.toml": tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}),
    }
    files.make_folder(folder)
    for name, content in contents.items():
        files.write_whole(folder / name, content)
