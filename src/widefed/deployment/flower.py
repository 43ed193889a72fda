"""The two halves of a Flower app, and letters as Flower's messages."""

import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from widefed.callbacks.progress_bar import ProgressBar
from widefed.deployment.messages import STRANGER, Message
from widefed.deployment.plan import Plan
from widefed.deployment.server import serve
from widefed.deployment.site import LOCAL_SETTINGS, Site
from widefed.deployment.site_table import NotASite
from widefed.errors import InputError, unknown
from widefed.io import folder as files

SECONDS_BETWEEN_PULLS = 0.2
# Flower's code for a failure that it knows nothing more of.
UNKNOWN = 0

_log = logging.getLogger("flwr")


def _content(letter: Message) -> RecordDict:
    arrays = {name: Array(each.detach().cpu().numpy()) for name, each in letter.tensors.items()}
    return RecordDict(
        {"fields": ConfigRecord({"json": json.dumps(letter.fields)}), "tensors": ArrayRecord(arrays)}
    )


def _letter(content: RecordDict) -> Message:
    tensors = {name: torch.tensor(each.numpy()) for name, each in content.array_records["tensors"].items()}
    return Message(dict(json.loads(str(content.config_records["fields"]["json"]))), tensors)


class FlowerLink:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def ask(self, letters: Mapping[int, Message], seconds: float) -> dict[int, Message | None]:
        end = time.monotonic() + seconds
        # A letter expires with its round, so that a site which comes back does not work through old ones.
        messages = [
            FlowerMessage(_content(letter), node, "train", ttl=seconds) for node, letter in letters.items()
        ]
        sent = zip(self._grid.push_messages(messages), letters, strict=False)
        due = {identifier: node for identifier, node in sent if identifier}
        answers: dict[int, Message | None] = dict.fromkeys(letters.keys() - due.values())
        while due and time.monotonic() < end:
            time.sleep(SECONDS_BETWEEN_PULLS)
            for message in self._grid.pull_messages(list(due)):
                node = due.pop(message.metadata.reply_to_message_id)
                if not message.has_error():
                    answers[node] = _readable(message.content)
                elif time.monotonic() < end:  # Afterwards the error is only that the letter has expired.
                    answers[node] = None
        return answers


def _readable(content: RecordDict) -> Message:
    try:
        return _letter(content)
    except (KeyError, TypeError, ValueError, EOFError):
        return Message()


def _site(app: Path, context: Context) -> Site:
    config = dict(context.node_config)
    if not config.keys() >= {"site", "data"}:
        raise NotASite("""Start the SuperNode with --node-config 'site="NAME" data="FILE"'.""")
    for key in config.keys() - {"site", "data", *LOCAL_SETTINGS}:
        raise unknown("key of --node-config", key, ("site", "data", *LOCAL_SETTINGS))
    home = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "widefed"
    return Site(
        Plan.read(app), str(config.pop("site")), Path(str(config.pop("data"))).expanduser(), home, config
    )


def server_app(app: Path) -> ServerApp:
    """`app` is the folder that `widefed deploy` wrote, as Flower has unpacked it."""
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        config = context.run_config
        folder = Path(str(config["out"])).expanduser().absolute()
        with ProgressBar(log=True) as display:
            serve(
                Plan.read(app),
                FlowerLink(grid),
                folder,
                int(config["rounds"]),
                float(config["wait"]),
                display,
            )
        _log.info("Report: %s", folder / files.REPORT)

    return server


def client_app(app: Path) -> ClientApp:
    client = ClientApp()

    @client.train()
    def answer(message: FlowerMessage, context: Context) -> FlowerMessage:
        try:
            return FlowerMessage(
                _content(_site(app, context).answer(_letter(message.content))), reply_to=message
            )
        except NotASite as error:
            _log.warning("widefed: %s", error)
            return FlowerMessage(_content(STRANGER), reply_to=message)
        except Exception as error:
            # Flower would send the server the error's text, which can quote a cell of the table.
            _log.error("widefed: %s", error, exc_info=not isinstance(error, InputError))
            return FlowerMessage(Error(UNKNOWN, "The reason is in the site's own log."), reply_to=message)

    return client
